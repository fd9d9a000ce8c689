"""Plots of returns and of G."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lispr_wrappers.reporting.corrections import STEP, Regressor
from lispr_wrappers.reporting.figures import (
    LEARNER_COLOUR,
    SOURCE_COLOUR,
    create_figure,
    encode_figure,
    plot_points,
    set_labels,
)
from lispr_wrappers.reporting.regression import assign_bins, compute_explained_variance
from lispr_wrappers.reporting.traces import Trace, concatenate_field

WORST_EPISODE_COUNT = 5
MAP_BINS = 30  # Along each axis.


def plot_returns(policy_traces: Sequence[Trace], source_traces: Sequence[Trace], source_label: str) -> str:
    """Each episode's return, sorted by the source's."""
    figure, (axes,) = create_figure(3)
    source_returns = np.array([trace.outcome.total for trace in source_traces])
    order, ranks = np.argsort(source_returns), np.arange(1, len(source_returns) + 1)
    axes.plot(ranks, source_returns[order], "o", color=SOURCE_COLOUR, markersize=4, label=source_label)
    if policy_traces:
        policy_returns = np.array([trace.outcome.total for trace in policy_traces])[order]
        axes.vlines(ranks, source_returns[order], policy_returns, color="0.85", zorder=0)
        axes.plot(ranks, policy_returns, "D", color=LEARNER_COLOUR, markersize=3.5, label="main policy")
    axes.set(xlabel=f"episodes, sorted by the return of the {source_label}", ylabel="return")
    axes.locator_params(axis="x", integer=True)
    axes.legend()
    return encode_figure(figure)


def select_map_axes(traces: Sequence[Trace], candidates: Sequence[Regressor]) -> list[Regressor]:
    """The two candidates that each explain most of G's variance. The step makes up for a missing one."""
    success = concatenate_field(traces, "success")
    scores = [compute_explained_variance(assign_bins(item.compute_values(traces)), success) for item in candidates]
    best = [candidates[index] for index in sorted(np.argsort(scores)[-2:])]
    return [*best, Regressor(STEP, None)][:2]


def plot_maps(policy_traces: Sequence[Trace], source_traces: Sequence[Trace], map_axes: Sequence[Regressor]) -> str:
    """G over two variables, and with a learner the share of the steps that the source takes."""
    from matplotlib.colors import LinearSegmentedColormap

    figure, panels = create_figure(3.8 if policy_traces else 5, columns=2 if policy_traces else 1)
    share_colours = LinearSegmentedColormap.from_list("", [LEARNER_COLOUR, "0.9", SOURCE_COLOUR])
    share_style = {"cmap": share_colours, "vmin": 0, "vmax": 1}
    maps = [
        (source_traces, "success", "G in the source's states", {}),
        (policy_traces, "source_acted", "The source's share of the main policy's steps", share_style),
    ]
    for axes, (traces, field, title, style) in zip(panels, maps, strict=False):
        x, y = (regressor.compute_values(traces) for regressor in map_axes)
        counts, *edges = np.histogram2d(x, y, MAP_BINS)
        sums = np.histogram2d(x, y, edges, weights=concatenate_field(traces, field))[0]
        figure.colorbar(axes.pcolormesh(*edges, (sums / np.where(counts, counts, np.nan)).T, **style))
        axes.set_title(title, fontsize=10)
        set_labels(axes, map_axes[0].variable.label, map_axes[1].variable.label)
    return encode_figure(figure)


def plot_calibration(traces: Sequence[Trace], gamma: float) -> dict[str, Any] | None:
    """G against the returns, the mean absolute errors of G and the best constant, and G's mean bootstrap weight."""
    success, returns = concatenate_field(traces, "success"), concatenate_field(traces, "returns")
    is_known = np.isfinite(returns)
    if not is_known.any():
        return None
    success, returns = success[is_known], returns[is_known]
    figure, (axes,) = create_figure(3.6)
    plot_points(axes, success, returns, SOURCE_COLOUR)
    axes.axline((success.mean(), success.mean()), slope=1, color="black", linewidth=1)
    axes.set(xlabel="G", ylabel="discounted return that followed")
    errors = {"error": abs(success - returns).mean(), "baseline": abs(returns - np.median(returns)).mean()}
    # The last return is NaN exactly if the episode was truncated.
    weights = [np.isnan(trace.returns[-1]) * gamma ** np.arange(len(trace.returns))[::-1] for trace in traces]
    return {"image": encode_figure(figure), "bootstrap_weight": np.concatenate(weights)[is_known].mean(), **errors}


def plot_worst_episodes(traces: Sequence[Trace], id_label: str) -> str:
    """G at each step of the episodes with the lowest returns, on the colour of the option that acted."""
    worst = sorted(traces, key=lambda trace: trace.outcome.total)[:WORST_EPISODE_COUNT]
    figure, panels = create_figure(1.25 * len(worst) + 0.4, rows=len(worst))
    for axes, trace in zip(panels, worst, strict=True):
        edges, transform = np.arange(len(trace.success) + 1), axes.get_xaxis_transform()
        for acted, colour in ((trace.source_acted, SOURCE_COLOUR), (~trace.source_acted, LEARNER_COLOUR)):
            axes.fill_between(
                edges, np.append(acted, 0), step="post", color=colour, alpha=0.4, lw=0, transform=transform
            )
        axes.plot(edges, np.append(trace.success, trace.success[-1]), drawstyle="steps-post", color="black", lw=1)
        axes.set(xlim=(0, edges[-1]), ylabel="G")
        axes.set_title(f"{id_label} {trace.episode_id}, return {trace.outcome.total:.4g}", fontsize=9, loc="left")
    panels[-1].set(xlabel=STEP.label)
    return encode_figure(figure)
