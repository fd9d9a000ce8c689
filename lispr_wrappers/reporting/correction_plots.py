"""Plots of what an agent changed in its source's actions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lispr_wrappers.reporting.corrections import STEP, Correction
from lispr_wrappers.reporting.figures import (
    LEARNER_COLOUR,
    SOURCE_COLOUR,
    create_figure,
    encode_figure,
    plot_points,
    set_labels,
)
from lispr_wrappers.reporting.loops import Loop
from lispr_wrappers.reporting.regression import assign_bins, compute_bin_means, compute_explained_variance, fit_line
from lispr_wrappers.reporting.traces import Trace, concatenate_field

MAX_PLOTTED_ACTIONS, MAX_EPISODE_ACTIONS, MAX_EPISODE_REGRESSORS, MAX_PLOTTED_LOOPS = 8, 4, 4, 3


def select_largest(corrections: Sequence[Correction], count: int) -> list[Correction]:
    """The `count` largest corrections that are not zero throughout, in the order of the action's elements."""
    nonzero = [correction for correction in corrections if correction.explanations]
    return sorted(sorted(nonzero, key=lambda item: -item.relative_size)[:count], key=lambda item: item.column)


def _plot_dependence(axes: Any, inputs: np.ndarray, correction: Correction, label: str) -> None:
    x, y, action = inputs[correction.is_fitted], correction.values[correction.is_fitted], correction.action
    bins = assign_bins(x)
    means = compute_bin_means(bins, x), compute_bin_means(bins, y)
    if action.bounds is None:
        axes.plot(*means, "o-", color=LEARNER_COLOUR, markersize=4)
        axes.set_ylim(bottom=0)
        set_labels(axes, label, f"share of steps with {action.name} changed", 24)
        return
    axes.axhline(0, color=SOURCE_COLOUR, linewidth=1)
    plot_points(axes, x, y, LEARNER_COLOUR)
    axes.plot(*means, "o", color="black", markersize=3)
    ends, fit = np.array([x.min(), x.max()]), fit_line(x, y)
    axes.set_ylim(axes.get_ylim())  # The line must not widen the range.
    axes.plot(ends, fit.intercept + fit.slope * ends, color="black", linewidth=1)
    axes.set_title(f"slope {fit.slope:.3g}, explains {compute_explained_variance(bins, y):.0%}", fontsize=10)
    set_labels(axes, label, f"correction of {action.label}", 28)


def _plot_substitutions(axes: Any, source_actions: np.ndarray, actions: np.ndarray, name: str) -> None:
    """The share of the changed steps with each pair of the source's category and the agent's."""
    edges = np.arange(min(source_actions.min(), actions.min()), max(source_actions.max(), actions.max()) + 2) - 0.5
    is_changed = source_actions != actions
    shares = np.histogram2d(source_actions, actions, [edges, edges], weights=is_changed / is_changed.sum())[0]
    axes.figure.colorbar(axes.pcolormesh(edges, edges, shares.T, cmap="Oranges", vmin=0))
    axes.locator_params(integer=True)
    axes.set_title("share of the changes", fontsize=10)
    set_labels(axes, f"source's {name}", f"agent's {name}", 24)


def plot_corrections(traces: Sequence[Trace], corrections: Sequence[Correction]) -> str:
    """One row for each correction: against its regressors, and against the source's action."""
    column_count = len(corrections[0].explanations) + 1
    figure, panels = create_figure(2.8 * len(corrections), len(corrections), column_count)
    source_actions, actions = concatenate_field(traces, "source_actions"), concatenate_field(traces, "actions")
    for row, correction in zip(panels.reshape(-1, column_count), corrections, strict=True):
        for axes, (regressor, *_) in zip(row, correction.explanations, strict=False):
            _plot_dependence(axes, regressor.compute_values(traces), correction, regressor.variable.label)
        index, label = correction.column, correction.action.label
        if correction.action.bounds is None:
            _plot_substitutions(row[-1], source_actions[:, index], actions[:, index], label)
        else:
            _plot_dependence(row[-1], source_actions[:, index], correction, f"source's {label}")
    return encode_figure(figure)


def plot_gains(loops: Sequence[Loop]) -> str:
    """For each loop, the increments of both policies' actions against those of the error. The slopes are the gains."""
    loops = loops[:MAX_PLOTTED_LOOPS]
    figure, panels = create_figure(3.4, columns=len(loops))
    for axes, loop in zip(panels, loops, strict=True):
        x, source_y, policy_y = loop.increments.T
        policies = (
            ("main policy", policy_y, loop.policy_gain, LEARNER_COLOUR),
            ("source", source_y, loop.source_gain, SOURCE_COLOUR),
        )
        for name, y, gain, colour in policies:
            plot_points(axes, x, y, colour)
            if gain is not None:
                axes.axline((x.mean(), y.mean()), slope=gain, color=colour, label=f"{name}: gain {gain:.2g}")
        axes.legend(fontsize=9)
        set_labels(axes, f"increment of {loop.error.label}", f"increment of {loop.action.label}", 40)
    return encode_figure(figure)


def select_median_pair(policy_traces: Sequence[Trace], source_traces: Sequence[Trace]) -> tuple[Trace, Trace]:
    """Of the pairs of episodes in which the agent changed an action, that with the median difference in return."""
    all_pairs = zip(policy_traces, source_traces, strict=True)
    pairs = [(policy, source) for policy, source in all_pairs if (policy.actions != policy.source_actions).any()]
    return sorted(pairs, key=lambda pair: pair[0].outcome.total - pair[1].outcome.total)[len(pairs) // 2]


def plot_episode(policy_trace: Trace, source_trace: Trace, corrections: Sequence[Correction]) -> str:
    """The regressors, the actions and the reward of both policies, from the same seed."""
    corrections = select_largest(corrections, MAX_EPISODE_ACTIONS)
    explanations = [item for rank in zip(*(item.explanations for item in corrections), strict=True) for item in rank]
    regressors = {
        frozenset(item.regressor[1:]): item.regressor for item in explanations if item.regressor.column is not None
    }
    traces = source_trace, policy_trace
    series = [
        (regressor.variable.label, [regressor.compute_values([trace]) for trace in traces], "default")
        for regressor in list(regressors.values())[:MAX_EPISODE_REGRESSORS]
    ]
    series += [
        (item.action.label, [trace.actions[:, item.column] for trace in traces], "steps-post") for item in corrections
    ]
    series.append(("cumulative reward", [trace.rewards.cumsum() for trace in traces], "default"))
    figure, panels = create_figure(1.35 * len(series) + 0.7, rows=len(series), sharex=True)
    for axes, (label, (source_values, policy_values), drawstyle) in zip(panels, series, strict=True):
        axes.plot(source_values, color=SOURCE_COLOUR, drawstyle=drawstyle, linewidth=1.8, label="source")
        axes.plot(policy_values, color=LEARNER_COLOUR, drawstyle=drawstyle, linewidth=1.2, label="main policy")
        axes.grid(color="0.92")
        set_labels(axes, y=label, width=16)
    panels[-1].set(xlabel=STEP.label)
    figure.align_ylabels()
    figure.legend(handles=panels[0].lines, loc="outside upper center", ncols=2, frameon=False)
    return encode_figure(figure)
