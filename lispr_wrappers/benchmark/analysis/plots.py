"""A benchmark's plots."""

import importlib.util
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lispr_wrappers.benchmark.analysis.summary import Row, RunGroup
from lispr_wrappers.benchmark.results import Run

MAX_COLUMNS = 3


class Panel(NamedTuple):
    """One task's runs by method label, the function that draws them, and the reference lines."""

    task: str
    methods: Mapping[str, Sequence[Run]]
    draw: Callable[[Any, Sequence[Run], str], Any]
    source: float
    mark: float | None = None


def _draw_learning_curve(axes: Any, runs: Sequence[Run], colour: str, key: str | None = None) -> Any:
    """Draw the return, or `info[key]` if `key` is given."""
    is_lispr = runs[0].configuration.method == "lispr"
    steps = np.mean([[point.steps for point in run.curve] for run in runs], axis=0)
    values = np.array([[point.latest if key is None else point.infos[key] for point in run.curve] for run in runs])
    axes.fill_between(
        steps, *np.percentile(values, [25, 75], axis=0), color=colour, alpha=0.2 if is_lispr else 0.07, lw=0
    )
    axes.set_xlabel("environment steps")
    axes.set_ylabel(f"{key or 'return'}\n(mean and quartiles of seeds)", parse_math=False)
    return axes.plot(steps, values.mean(axis=0), color=colour, lw=2.8 if is_lispr else 1.2, zorder=2 + is_lispr)[0]


def _draw_main_policy(axes: Any, runs: Sequence[Run], colour: str) -> Any:
    axes.set(xlabel="environment steps, evidence included", ylabel="return of main_policy (each seed)")
    for run in runs:
        changes, last = [(point.main_since or point.all_steps, point.main) for point in run.curve], run.curve[-1]
        steps, returns = zip((0, run.source), *changes, (last.all_steps, last.main), strict=True)
        (line,) = axes.step(steps, returns, where="post", color=colour, alpha=0.6)
    return line


def _plot_panels(path: Path, panels: Sequence[Panel], methods: Sequence[str]) -> None:
    from matplotlib.figure import Figure

    column_count, row_count = min(len(panels), MAX_COLUMNS), -(-len(panels) // MAX_COLUMNS)
    figure = Figure(figsize=(4.6 * column_count + 3, 3.5 * row_count), layout="constrained")
    lines, references = {}, {}
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(row_count, column_count, index + 1)
        for method, runs in panel.methods.items():
            lines[method] = panel.draw(axes, runs, f"C{methods.index(method)}")
        references["the source"] = axes.axhline(panel.source, color="black", linestyle="--", linewidth=1)
        if panel.mark is not None:
            references["the mark"] = axes.axhline(panel.mark, color="black", linestyle=":", linewidth=1)
        axes.set_title(panel.task, parse_math=False)
        axes.locator_params("x", nbins=5)
    legend = {method: lines[method] for method in methods if method in lines} | references
    figure.legend(legend.values(), legend.keys(), loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def write_plots(directory: Path, groups: Sequence[RunGroup], rows: Sequence[Row]) -> None:
    """With the `plots` extra, write those of `curves.png`, `infos.png` and `main_policy.png` that have any runs."""
    first_rows = {row.task: row for row in reversed(rows)}
    full_runs: dict[str, dict[str, Sequence[Run]]] = {}
    main_runs: dict[str, dict[str, Sequence[Run]]] = {}
    # A method keeps one colour and legend entry over all tasks, unless a task has several versions of it.
    version_counts = Counter((row.task, row.method) for row in rows)
    labels = [row.label if version_counts[row.task, row.method] > 1 else row.method for row in rows]
    for group, row, label in zip(groups, rows, labels, strict=True):
        if group.full_runs:
            full_runs.setdefault(row.task, {})[label] = group.full_runs
        if row.worst_main is not None:
            main_runs.setdefault(row.task, {})[label] = group.runs
    levels = {task: (row.source, row.mark) for task, row in first_rows.items()}
    plots = {
        "curves": [Panel(task, runs, _draw_learning_curve, *levels[task]) for task, runs in full_runs.items()],
        "infos": [
            Panel(task, runs, partial(_draw_learning_curve, key=key), source)
            for task, runs in full_runs.items()
            for key, source in first_rows[task].source_infos.items()
        ],
        "main_policy": [Panel(task, runs, _draw_main_policy, *levels[task]) for task, runs in main_runs.items()],
    }
    for name, panels in plots.items():
        if not panels:
            (directory / f"{name}.png").unlink(missing_ok=True)
        elif importlib.util.find_spec("matplotlib"):
            _plot_panels(directory / f"{name}.png", panels, list(dict.fromkeys(labels)))
