"""Statistics over a benchmark's runs, and comparisons of LISPR with the best baseline."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from lispr_wrappers.benchmark.analysis.intervals import Interval
from lispr_wrappers.benchmark.results import Run, compute_mark, find_main_mark_point, find_mark_point


class RunGroup(NamedTuple):
    """The runs of one version of a method on one task, by seed.

    Attributes:
        solved: The task's solved return, if its recipe has one.
        stale: How this version differs from the current code and recipe, or `None` if it is current.
    """

    runs: Sequence[Run]
    solved: float | None
    stale: str | None = None

    @property
    def full_runs(self) -> list[Run]:
        """The runs that were not to stop at the mark. Of the others only the slow ones continue, which is a bias."""
        return [run for run in self.runs if run.until is None]


class Row(BaseModel):
    """One version of one method on one task.

    Attributes:
        stale: How this version differs from the current code and recipe, or `None` if it is current.
        whole_seeds: The number of full runs. Returns, shares and costs are over those alone.
        mark: `None` if the source already reaches the solved return.
        reached: The number of seeds in which `latest_policy` reached the mark.
        steps_to_mark: The steps at the first of two consecutive evaluations at the mark, or else the budget.
        seconds_to_mark: The processor time at that evaluation, or else that of the whole run.
        main_reached: `reached` for `main_policy`.
        main_steps_to_mark: `steps_to_mark` for `main_policy`, evidence included.
        mean_return: The mean of the learning curve.
        regret: The solved return minus `mean_return`.
        main_regret: `regret` for `main_policy`.
        main_return: The final return of `main_policy`.
        worst_main: Its lowest return at any evaluation of any seed.
        source_share: The source's share of the final policy's steps.
        infos: The final policy's means of the recipe's `info_keys`.
    """

    task: str
    method: str
    stale: str | None
    seeds: int
    whole_seeds: int
    budget: int
    source: float
    source_infos: dict[str, float]
    solved: float
    mark: float | None
    reached: int | None = None
    steps_to_mark: Interval | None = None
    seconds_to_mark: Interval | None = None
    main_reached: int | None = None
    main_steps_to_mark: Interval | None = None
    mean_return: Interval | None
    regret: Interval | None
    main_regret: Interval | None
    final_return: Interval | None
    main_return: Interval | None
    worst_main: float | None
    training_return: Interval | None
    source_share: Interval | None
    infos: dict[str, Interval | None]
    evidence_steps: Interval | None
    seconds: Interval | None

    @property
    def label(self) -> str:
        """The method's name in tables and plots."""
        return self.method if self.stale is None else f"{self.method} ({self.stale})"


def _compute_interval(values: Iterable[float | None]) -> Interval | None:
    present = [value for value in values if value is not None]
    return Interval.from_values(present) if present else None


def _measure_mark(runs: Sequence[Run], mark: float) -> dict[str, int | Interval | None]:
    points = [(run, find_mark_point(run.curve, mark)) for run in runs]
    main_points = [(run, find_main_mark_point(run.curve, mark)) for run in runs if run.curve[-1].main is not None]
    seconds = [point.seconds if point else run.seconds for run, point in points]
    return {
        "reached": sum(point is not None for _, point in points),
        "steps_to_mark": _compute_interval(point.steps if point else run.budget for run, point in points),
        "seconds_to_mark": None if None in seconds else _compute_interval(seconds),
        "main_reached": sum(point is not None for _, point in main_points) if main_points else None,
        "main_steps_to_mark": _compute_interval(
            (point.main_since or point.all_steps)
            if point
            else run.budget + run.curve[-1].all_steps - run.curve[-1].steps
            for run, point in main_points
        ),
    }


def _make_row(group: RunGroup, solved: float) -> Row:
    runs, first, full_runs = group.runs, group.runs[0], group.full_runs
    mark, final_points = compute_mark(first.source, solved), [run.curve[-1] for run in full_runs]
    main_means = [mean for run in full_runs if (mean := run.mean_main_return) is not None]
    row = Row(
        task=first.configuration.task,
        method=first.configuration.method,
        stale=group.stale,
        seeds=len(runs),
        whole_seeds=len(full_runs),
        budget=first.budget,
        source=first.source,
        source_infos=first.source_infos,
        solved=solved,
        mark=mark,
        mean_return=_compute_interval(run.mean_return for run in full_runs),
        regret=_compute_interval(solved - run.mean_return for run in full_runs),
        main_regret=_compute_interval(solved - mean for mean in main_means),
        final_return=_compute_interval(point.latest for point in final_points),
        main_return=_compute_interval(point.main for point in final_points),
        worst_main=min((point.main for run in runs for point in run.curve if point.main is not None), default=None),
        training_return=_compute_interval(run.training_return for run in full_runs),
        source_share=_compute_interval(point.source_share for point in final_points),
        infos={key: _compute_interval(point.infos[key] for point in final_points) for key in first.source_infos},
        evidence_steps=_compute_interval(point.evidence_steps for point in final_points),
        seconds=_compute_interval(run.seconds for run in full_runs),
    )
    return row if mark is None else row.model_copy(update=_measure_mark(runs, mark))


def summarise_groups(groups: Sequence[RunGroup]) -> list[Row]:
    """Return a row for each group. A task with no `solved` return takes the best method's final return."""
    best_returns: dict[str, float] = {}
    for group in groups:
        task, final_return = group.runs[0].configuration.task, np.mean([run.curve[-1].latest for run in group.runs])
        best_returns[task] = max(best_returns.get(task, -np.inf), float(final_return))
    return [
        _make_row(group, best_returns[group.runs[0].configuration.task] if group.solved is None else group.solved)
        for group in groups
    ]


class BaselineComparison(NamedTuple):
    """LISPR's defaults and a task's best baseline, each with its cost: the steps to the mark, or the regret."""

    lispr: Row
    baseline: Row
    lispr_cost: float
    baseline_cost: float

    @property
    def ratio(self) -> float:
        """The baseline's cost over LISPR's."""
        return self.baseline_cost / self.lispr_cost


def _compare_costs(rows: Sequence[Row], get_cost: Callable[[Row, Row], float | None]) -> list[BaselineComparison]:
    """Compare each task's first `lispr` row, the newest, with the baseline of lowest `get_cost(lispr, row)`."""
    comparisons = []
    for task in dict.fromkeys(row.task for row in rows):
        task_rows = [row for row in rows if row.task == task]
        lispr = next((row for row in task_rows if row.method == "lispr"), None)
        if lispr is None or (lispr_cost := get_cost(lispr, lispr)) is None or lispr_cost <= 0:
            continue
        candidates = [
            BaselineComparison(lispr, row, lispr_cost, cost)
            for row in task_rows
            if not row.method.startswith("lispr") and (cost := get_cost(lispr, row)) is not None
        ]
        comparisons += sorted(
            candidates, key=lambda comparison: (comparison.baseline_cost, -comparison.baseline.seeds)
        )[:1]
    return comparisons


def _get_censored_steps(rows: Sequence[Row], lispr: Row, row: Row) -> float | None:
    largest_budget = max(other.budget for other in rows if other.task == lispr.task)
    miss_share = 1 - (row.reached or 0) / row.seeds
    return None if row.steps_to_mark is None else row.steps_to_mark.mean + (largest_budget - row.budget) * miss_share


def compare_steps(rows: Sequence[Row]) -> list[BaselineComparison]:
    """Compare steps to the mark. The paper's preset counts as a baseline.

    A miss counts as the task's largest budget, so that a smaller budget is no advantage.
    """
    return _compare_costs(rows, partial(_get_censored_steps, rows))


def compare_regrets(rows: Sequence[Row]) -> list[BaselineComparison]:
    """Compare regrets on the tasks where both methods have full runs of one budget, and LISPR's regret is positive."""
    return _compare_costs(
        rows, lambda lispr, row: row.regret.mean if row.regret and row.budget == lispr.budget else None
    )
