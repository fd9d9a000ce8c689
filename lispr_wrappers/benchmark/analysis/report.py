"""A benchmark's report: Markdown tables, a CSV file of all evaluations, and plots."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path, PurePath
from statistics import geometric_mean
from typing import Any

from lispr_wrappers.benchmark.analysis.intervals import Interval, format_number
from lispr_wrappers.benchmark.analysis.plots import write_plots
from lispr_wrappers.benchmark.analysis.summary import Row, RunGroup, compare_regrets, compare_steps
from lispr_wrappers.storage.archive import write_text
from lispr_wrappers.storage.tables import escape_markdown, format_csv_table, format_markdown_table

STALE_NOTE = (
    "A method followed by a note in parentheses was not run with the current code and recipe. "
    '"Other code" gives the digest of its code; "unknown code" was stored without one.\n'
)
Cells = dict[str, Any]


def _format_count(count: int | None, row: Row) -> str | None:
    return None if count is None else f"{count} of {row.seeds}"


def _divide(numerator: Interval | float | None, denominator: Interval | float | None) -> float | None:
    top, bottom = (value.mean if isinstance(value, Interval) else value for value in (numerator, denominator))
    return None if top is None or not bottom else top / bottom


def _make_task_cells(row: Row) -> Cells:
    return {"task": row.task, "lispr is from": row.stale}


def _tabulate_regrets(rows: Sequence[Row]) -> Iterator[Cells]:
    for comparison in compare_regrets(rows):
        lispr, baseline = comparison.lispr, comparison.baseline
        yield _make_task_cells(lispr) | {
            "source": format_number(lispr.solved - lispr.source),
            "latest policy": lispr.regret,
            "main policy": lispr.main_regret,
            "best baseline": baseline.label,
            "its regret": baseline.regret,
            "seeds": f"{lispr.whole_seeds}, {baseline.whole_seeds}",
            "baseline / latest": comparison.ratio,
            "baseline / main": _divide(baseline.regret, lispr.main_regret),
        }


def _tabulate_steps(rows: Sequence[Row]) -> Iterator[Cells]:
    for comparison in compare_steps(rows):
        lispr, baseline = comparison.lispr, comparison.baseline
        yield _make_task_cells(lispr) | {
            "latest policy": lispr.steps_to_mark,
            "reached": _format_count(lispr.reached, lispr),
            "best baseline": baseline.label,
            "its steps": baseline.steps_to_mark,
            "it reached": _format_count(baseline.reached, baseline),
            "baseline / latest": comparison.ratio,
        }


def _tabulate_main_steps(rows: Sequence[Row]) -> Iterator[Cells]:
    baseline_steps = {comparison.lispr.task: comparison.baseline_cost for comparison in compare_steps(rows)}
    for task, task_rows in groupby(rows, lambda row: row.task):
        lispr = next((row for row in task_rows if row.method == "lispr"), None)
        if lispr and lispr.main_steps_to_mark:
            yield _make_task_cells(lispr) | {
                "main policy": lispr.main_steps_to_mark,
                "reached": _format_count(lispr.main_reached, lispr),
                "main / latest": _divide(lispr.main_steps_to_mark, lispr.steps_to_mark),
                "main / baseline": _divide(lispr.main_steps_to_mark, baseline_steps.get(task)),
            }


def _tabulate_seconds(rows: Sequence[Row]) -> Iterator[Cells]:
    for lispr, baseline, *_ in compare_steps(rows):
        if lispr.seconds_to_mark and baseline.seconds_to_mark:
            yield _make_task_cells(lispr) | {
                "latest policy": lispr.seconds_to_mark,
                "best baseline": baseline.label,
                "its seconds": baseline.seconds_to_mark,
                "it reached": _format_count(baseline.reached, baseline),
                "baseline / latest": _divide(baseline.seconds_to_mark, lispr.seconds_to_mark),
            }


def _average_ratios(table: Sequence[Cells]) -> Iterator[Cells]:
    """Yield the geometric means of the ratio columns for each directory of tasks, and for all tasks."""
    groups: dict[str, list[Cells]] = {}
    for cells in table:
        groups.setdefault(f"{PurePath(cells['task']).parent.as_posix()}/", []).append(cells)
    for name, group in ((groups if len(groups) > 1 else {}) | {"all": list(table)}).items():
        means = dict.fromkeys(table[0]) | {"task": f"geometric mean, {name} ({len(group)})"}
        for column in (column for column in table[0] if " / " in column):
            ratios = [cells[column] for cells in group]
            if any(ratio is not None for ratio in ratios):
                is_defined = all(ratio is not None and ratio > 0 for ratio in ratios)
                means[column] = geometric_mean(ratios) if is_defined else "undefined"
        yield means


def _format_comparison(title: str, table: list[Cells]) -> list[str]:
    lines = [
        {column: f"{value:.2f}" if isinstance(value, float) else value for column, value in cells.items()}
        for cells in (*table, *(_average_ratios(table) if len(table) > 1 else ()))
    ]
    return [f"**{title}**\n", format_markdown_table(lines)] if lines else []


def _make_method_cells(row: Row, first: Row) -> Cells:
    source = format_number(row.source, 4)
    return {
        "method": row.label,
        "its source": None if source == format_number(first.source, 4) else source,
        "seeds": row.seeds,
        "reached": row.reached,
        "steps to the mark": row.steps_to_mark,
        "full runs": None if row.whole_seeds == row.seeds else row.whole_seeds,
        "mean over the run": row.mean_return,
        "regret": row.regret,
        "final": row.final_return,
        **row.infos,
        "source's share": row.source_share,
        "in training": row.training_return,
        "main: final": row.main_return,
        "main: reached": row.main_reached,
        "main: steps to the mark": row.main_steps_to_mark,
        "main: regret": row.main_regret,
    }


def format_markdown(rows: Sequence[Row]) -> str:
    """Return the comparisons of LISPR with the best baseline, then a table for each task."""
    parts = [STALE_NOTE] if any(row.stale for row in rows) else []
    parts += _format_comparison("Regret", list(_tabulate_regrets(rows)))
    parts += _format_comparison("Steps to the mark", list(_tabulate_steps(rows)))
    parts += _format_comparison("Steps to the mark of the main policy", list(_tabulate_main_steps(rows)))
    parts += _format_comparison("Processor seconds to the mark", list(_tabulate_seconds(rows)))
    for task, task_rows in groupby(rows, lambda row: row.task):
        first, *others = task_rows
        levels = {"source": first.source, **first.source_infos} | ({} if first.mark is None else {"mark": first.mark})
        heading = escape_markdown(", ".join(f"{name} {format_number(value, 4)}" for name, value in levels.items()))
        table = format_markdown_table([_make_method_cells(row, first) for row in (first, *others)])
        parts += [f"**{escape_markdown(task)}**: {heading}\n", table]
    return "\n".join(parts)


def _format_csv(groups: Sequence[RunGroup], rows: Sequence[Row]) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row.source_infos))
    header = ["task", "method", "seed", "steps", "all_steps", "return", "main_return", "source_return", "source_share"]
    lines = []
    for group, row in zip(groups, rows, strict=True):
        for run in group.runs:
            for point in run.curve:
                values = point.steps, point.all_steps, point.latest, point.main, run.source, point.source_share
                lines.append([row.task, row.method, run.seed, *values, *map(point.infos.get, keys), row.stale])
    return format_csv_table([*header, *keys, "stale"], lines)


def write_report(directory: Path, groups: Sequence[RunGroup], rows: Sequence[Row]) -> None:
    """Write `results.csv`, `table.md` and the plots. `rows` has one row for each group."""
    write_text(directory / "results.csv", _format_csv(groups, rows))
    write_text(directory / "table.md", format_markdown(rows))
    write_plots(directory, groups, rows)
