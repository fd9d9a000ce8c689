"""Statistics of actions and `info` entries, for a table that compares policies."""

from collections.abc import Sequence

import numpy as np

from lispr_wrappers.reporting.traces import Trace, concatenate_field
from lispr_wrappers.reporting.variables import Variable

Metrics = dict[tuple[str, str], float]  # By quantity and statistic.


def compute_metrics(traces: Sequence[Trace], actions: Sequence[Variable]) -> Metrics:
    """The variability of each action element, and the means of each numeric `info` entry."""
    values = concatenate_field(traces, "actions")
    changes = abs(np.concatenate([np.diff(trace.actions, axis=0) for trace in traces]))
    is_switch = np.concatenate([np.diff(trace.source_acted) for trace in traces])
    metrics: Metrics = {}
    for index, action in enumerate(actions):
        if action.bounds:
            metrics[action.label, "mean"] = values[:, index].mean()
            metrics[action.label, "standard deviation"] = values[:, index].std()
            if len(changes):
                metrics[action.label, "mean absolute change between steps"] = changes[:, index].mean()
            if 0 < is_switch.sum() < len(changes):
                metrics[action.label, "the same, without switches of option"] = changes[~is_switch, index].mean()
        elif len(changes):
            metrics[action.label, "share of steps with a change"] = (changes[:, index] > 0).mean()
    if is_switch.any():
        metrics["option", "share of steps with a switch to or from the source"] = is_switch.mean()
    for name in dict.fromkeys(name for trace in traces for name in trace.infos):
        episodes = [trace.infos[name] for trace in traces if name in trace.infos]
        metrics[f"info: {name}", "mean"] = np.concatenate(episodes).mean()
        metrics[f"info: {name}", "mean of each episode's last value"] = np.mean([episode[-1] for episode in episodes])
    return metrics


def join_metrics(columns: Sequence[Metrics]) -> dict[tuple[str, str], list[float | None]]:
    """One row for each metric that any policy has, with `None` for a policy that lacks it."""
    return {key: [column.get(key) for column in columns] for metrics in columns for key in metrics}
