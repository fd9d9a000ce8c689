from types import SimpleNamespace

import numpy as np
import pytest
from matplotlib.figure import Figure

from lispr_wrappers.benchmark import jobs
from lispr_wrappers.benchmark.analysis.intervals import Interval, format_number
from lispr_wrappers.benchmark.analysis.report import format_markdown, write_report
from lispr_wrappers.benchmark.analysis.summary import RunGroup, compare_regrets, compare_steps, summarise_groups
from lispr_wrappers.benchmark.results import Configuration, Point, Run


def make_run(returns, method="scratch", task="task", main_returns=None, budget=400):
    """The source scores 0, so the mark is 9."""
    configuration = Configuration(task=task, method=method, recipe={"steps": budget}, evaluations=4, episodes=1)
    curve = [
        Point(steps=100 * index, all_steps=100 * index, latest=latest, main=main, seconds=index)
        for index, (latest, main) in enumerate(zip(returns, main_returns or [None] * len(returns), strict=True), 1)
    ]
    return Run(configuration=configuration, seed=0, source=0, curve=curve, training_return=None, seconds=5)


def summarise_runs(*runs):
    return summarise_groups([RunGroup([run], 10) for run in runs])


def test_the_mark_needs_two_consecutive_evaluations_and_a_miss_counts_as_the_budget():
    runs = [make_run([9, 0, 9, 10]), make_run([9, 9, 0, 0]), make_run([0, 0, 0, 10])]
    (row,) = summarise_groups([RunGroup(runs, 10)])
    assert (row.mark, row.reached) == (9, 2)
    assert row.steps_to_mark.mean == pytest.approx(np.mean([300, 100, 400]))
    assert row.seconds_to_mark.mean == pytest.approx(np.mean([3, 1, 5]))


def test_the_best_baseline_is_the_first_to_reach_the_mark():
    returns = {"lispr": [9] * 4, "lispr:dwell=2": [9] * 4, "scratch": [0] * 4, "paper": [0, 0, 9, 9]}
    (comparison,) = compare_steps(summarise_runs(*(make_run(curve, name) for name, curve in returns.items())))
    assert (comparison.baseline.method, comparison.ratio) == ("paper", 3)


def test_regret_starts_from_the_source_and_ranks_the_baselines():
    returns = {"lispr": [10] * 4, "scratch": [0] * 4, "resfit": [0, 10, 10, 10]}
    rows = summarise_runs(*(make_run(curve, name) for name, curve in returns.items()))
    assert [row.regret.mean for row in rows] == [1.25, 10, 3.75]
    (comparison,) = compare_regrets(rows)
    assert (comparison.baseline.method, comparison.ratio) == ("resfit", 3)


def test_a_smaller_budget_is_no_advantage_for_a_miss():
    runs = make_run([0] * 4, "lispr"), make_run([0] * 4, "paper"), make_run([0, 0, 0, 0, 9, 9], budget=1000)
    (comparison,) = compare_steps(summarise_runs(*runs))
    assert (comparison.baseline.method, comparison.ratio) == ("scratch", 0.5)


@pytest.mark.parametrize(
    ("main_returns", "reached", "steps", "regret"),
    [([0, 10, 10, 10], 1, 200, 3.75), ([10, 0, 0, 10], 1, 400, 6.25), ([10, 0, 0, 0], 0, 400, 7.5)],
)
def test_main_policy_steps_and_regret(main_returns, reached, steps, regret):
    (row,) = summarise_runs(make_run([10] * 4, main_returns=main_returns))
    assert (row.main_reached, row.main_steps_to_mark.mean, row.main_regret.mean) == (reached, steps, regret)


def test_a_revoked_promotion_restores_the_earlier_score(monkeypatch):
    progress = SimpleNamespace(steps=50, evidence=SimpleNamespace(steps=5))
    lispr = SimpleNamespace(progress=progress, true_steps=50, latest_policy=SimpleNamespace(learner=-1))
    monkeypatch.setattr(jobs, "SuccessPredictorCallback", lambda *_, **__: lispr)
    recipe = jobs.Recipe(env="Corridor-v0", source="toy:stuck_at_two", algo="DQN", steps=50)
    monkeypatch.setattr(jobs.Recipe, "make_model", lambda *_: None)
    monkeypatch.setattr(jobs.Recipe, "make_training_env", lambda *_: None)
    *_, evaluate = jobs._set_up_lispr(recipe, lambda learner, steps: Point(steps=steps, all_steps=0, latest=learner))
    scores = []
    for version in (0, 10, 20, 10, 0):
        info = SimpleNamespace(steps=version, fallback_source=0)
        lispr.main_policy = SimpleNamespace(is_source=not version, learner=version, info=info)
        scores.append(evaluate().main)
    assert scores == [0, 10, 20, 10, 0]


def test_geometric_means_are_reported_for_each_task_directory():
    baselines = {"suite/a": [10] * 4, "suite/b": [0, 0, 0, 10], "held-out/c": [0, 10, 10, 10]}
    runs = [
        run
        for task, returns in baselines.items()
        for run in (make_run([10] * 4, "lispr", task, [0, 10, 10, 10]), make_run(returns, task=task))
    ]
    lines = [line for line in format_markdown(summarise_runs(*runs)).splitlines() if "geometric mean" in line]
    cells = [[cell.strip() for cell in line.split("|") if cell.strip()] for line in lines]
    assert cells[:3] == [  # The regret ratios are 1, 7 and 3, and a third of those for the main policy.
        ["geometric mean, suite/ (2)", "2.65", "0.88"],
        ["geometric mean, held-out/ (1)", "3.00", "1.00"],
        ["geometric mean, all (3)", "2.76", "0.92"],
    ]
    assert cells[6] == ["geometric mean, suite/ (2)", "2.00", "1.00"]  # The main policy's steps.


def test_intervals_use_the_t_distribution():
    assert Interval.from_values([1, 2, 3]).half_width == pytest.approx(4.303 / np.sqrt(3), rel=1e-3)


def test_numbers_have_no_exponent():
    assert [format_number(value, 4) for value in (537433.2, -5.4496, -0.0)] == ["537,433", "-5.450", "0.000"]


def test_each_info_key_is_plotted_against_the_source(tmp_path, monkeypatch):
    figures, key = {}, "$\\x$"
    monkeypatch.setattr(Figure, "savefig", lambda figure, path, dpi: figures.update({path.name: figure}))
    runs = [make_run([0] * 4).model_copy(update={"source_infos": {key: 7.0}}) for _ in range(2)]
    for run, values in zip(runs, ([0, 1, 2, 3], [2, 3, 4, 5]), strict=True):
        for point, value in zip(run.curve, values, strict=True):
            point.infos = {key: value}
    groups = [RunGroup(runs, 10)]
    write_report(tmp_path, groups, summarise_groups(groups))
    assert set(figures) == {"curves.png", "infos.png"}
    figures["infos.png"].draw_without_rendering()  # Fails if the key is parsed as a formula.
    (axes,) = figures["infos.png"].axes
    assert [list(line.get_ydata()) for line in axes.lines] == [[1, 2, 3, 4], [7, 7]]


def test_task_names_are_escaped(tmp_path):
    groups = [RunGroup([make_run([0] * 4, task="=<b>|$\\x$")], 10)]
    write_report(tmp_path, groups, summarise_groups(groups))
    assert (tmp_path / "results.csv").read_text().splitlines()[1].startswith("'=<b>")
    assert r"=\<b\>\|" in (tmp_path / "table.md").read_text()
