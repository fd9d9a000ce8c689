import csv
import json

import numpy as np
import pytest
from typer.testing import CliRunner

from lispr_wrappers import Recipe, bench, tune
from lispr_wrappers.benchmark import runner
from lispr_wrappers.benchmark.baselines.registry import BLACK_BOX_BASELINES
from lispr_wrappers.benchmark.jobs import DEFAULT_METHODS, Job
from lispr_wrappers.benchmark.results import Point
from lispr_wrappers.benchmark.runner import load_tasks
from lispr_wrappers.cli import main

SMALL = {"policy_kwargs": {"net_arch": [16]}}
LEARNERS = {
    "DQN": SMALL | {"learning_starts": 20, "buffer_size": 1000},
    "PPO": SMALL | {"n_steps": 32, "n_epochs": 1, "batch_size": 32},
}


def make_recipe(algo="DQN", steps=120):
    return Recipe(env="Corridor-v0", source="toy:stuck_at_two", algo=algo, steps=steps, hyperparameters=LEARNERS[algo])


@pytest.mark.usefixtures("quick_fit")
def test_every_method_that_supports_the_learner_runs_on_the_same_budget(tmp_path):
    tasks = {algo: make_recipe(algo) for algo in LEARNERS}
    rows = bench(tasks, tmp_path, seeds=[0], evaluations=3, episodes=4)
    assert [row.method for row in rows if row.task == "DQN"] == ["lispr", "paper", *BLACK_BOX_BASELINES]
    assert {row.method for row in rows if row.task == "PPO"} == set(DEFAULT_METHODS) - {
        "prefill",
        "critic-switch",
        "policy-decorator",
        "ibrl",
    }
    with (tmp_path / "results.csv").open() as file:
        points = list(csv.DictReader(file))
    assert len(points) == 3 * len(rows)
    assert all(120 <= int(point["steps"]) <= 120 + 32 for point in points[2::3])
    assert (tmp_path / "curves.png").stat().st_size > 0


@pytest.mark.usefixtures("executed_jobs")
def test_an_interrupted_benchmark_resumes_and_a_changed_job_runs_again(tmp_path, monkeypatch):
    def run_benchmark(out, recipe):
        bench({"corridor": recipe}, out, ["scratch", "residual"], [0, 1], evaluations=2, episodes=4)
        return (out / "results.csv").read_text()

    full, started, run_job = run_benchmark(tmp_path / "full", make_recipe()), [], runner.run_job

    def record_job(job, until_mark):
        started.append(job)
        if len(started) == 3:
            raise KeyboardInterrupt
        return run_job(job, until_mark)

    monkeypatch.setattr(runner, "run_job", record_job)
    with pytest.raises(KeyboardInterrupt):
        run_benchmark(tmp_path / "interrupted", make_recipe())
    assert (run_benchmark(tmp_path / "interrupted", make_recipe()), len(started)) == (full, 5)
    run_benchmark(
        tmp_path / "interrupted", make_recipe().model_copy(update={"solved": 1.0, "peers": {"residual": {"scale": 1}}})
    )
    assert [job.method for job in started[5:]] == ["residual"] * 2


@pytest.mark.usefixtures("no_plots")
def test_a_run_can_stop_at_the_mark_and_be_repeated_in_full(tmp_path):
    task = {"corridor": make_recipe().changed({"source": "toy:stand_still", "solved": 0.1})}
    arguments = task, tmp_path, ["scratch"], range(4)
    (stopped,) = bench(*arguments, evaluations=8, episodes=10, until_mark=True)
    points = len((tmp_path / "results.csv").read_text().splitlines())
    harder = {"corridor": task["corridor"].changed({"solved": 1})}
    assert bench(harder, tmp_path, ["scratch"], [0], evaluations=8, episodes=10, until_mark=True)[0].seeds == 1
    (full,) = bench(*arguments, evaluations=8, episodes=10)
    assert (stopped.whole_seeds, full.whole_seeds) == (0, 4)
    assert points < 4 * 8
    assert (stopped.steps_to_mark, stopped.reached) == (full.steps_to_mark, full.reached)


@pytest.mark.usefixtures("no_plots")
def test_the_command_prints_the_rows_that_report_only_rebuilds(tmp_path):
    (tmp_path / "task.yaml").write_text(make_recipe(steps=30).model_dump_json())
    command = ["bench", str(tmp_path / "task.yaml"), "--out", str(tmp_path), "--json"]
    options = "--method jump-start:anneal=1,random=true --seeds 2 --evaluations 2 --episodes 2 --workers 1"
    rows = json.loads(CliRunner().invoke(main, command + options.split()).stdout)
    assert [(row["seeds"], row["stale"]) for row in rows] == [(2, None)]
    assert json.loads(CliRunner().invoke(main, [*command, "--report-only"]).stdout) == rows


@pytest.mark.parametrize(
    ("method", "message"),
    [("residul", "Did you mean 'residual'"), ("residual:scal=1", "scal"), ("lispr:dwel=1", "dwell")],
)
def test_a_bad_method_is_rejected_before_any_run(method, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        bench({"corridor": make_recipe()}, tmp_path, ["scratch", method])
    assert not list(tmp_path.iterdir())


def test_tune_halves_the_candidates_after_each_seed(tmp_path, monkeypatch):
    def run_job(job, until_mark):
        curve = [Point(steps=1, all_steps=1, latest=-abs(job.resolve_method().scale - 3))]
        return job.make_run(source=0, curve=curve, training_return=None, seconds=1)

    monkeypatch.setattr(runner, "run_job", run_job)
    ranked = tune({"corridor": make_recipe()}, tmp_path, ["resfit:scale=1|2.5|3|9,updates=1"])
    expected = [(3, 3), (2.5, 2), (1, 1), (9, 1)]
    assert [(candidate.method, candidate.seed_count) for candidate in ranked] == [
        (f"resfit:scale={a},updates=1", b) for a, b in expected
    ]


def test_another_budget_scales_a_methods_own():
    (recipe,) = load_tasks(["paper/navigation-sac"], steps=900).values()
    assert recipe.methods["scratch"] == {"steps": 10_000}


@pytest.mark.usefixtures("no_plots")
def test_later_calls_add_to_the_results_and_a_recipe_can_list_its_methods(tmp_path):
    recipe = make_recipe().changed({"methods": {"scratch": {"steps": 60}}, "info_keys": ["is_success"]})
    bench({"corridor": recipe, "other": recipe}, tmp_path, seeds=[0], evaluations=2, episodes=4)
    rows = bench({"corridor": recipe}, tmp_path, ["residual"], [1, 2], evaluations=2, episodes=4)
    assert [(row.method, row.seeds, row.budget) for row in rows] == [("scratch", 1, 60), ("residual", 2, 120)]
    assert rows[0].infos["is_success"].mean == rows[0].final_return.mean


@pytest.mark.parametrize("name", [name for name in load_tasks(["paper"]) if "full" not in name and "box" not in name])
def test_every_method_of_the_papers_tasks_can_start(name):
    recipe = Recipe.load(name, env_kwargs={"max_episode_steps": 3})
    small = {"steps": 8, "n_envs": min(recipe.n_envs, 4)}
    for method, changes in recipe.methods.items():
        job = Job(task=name, method=method, recipe=recipe.changed((changes or {}) | small), evaluations=2, episodes=1)
        assert [point.steps for point in runner.run_job(job).curve] == [4, 8]


def test_the_suite_loads_and_its_sources_act():
    tasks = load_tasks(["suite", "held-out"])
    assert "suite/pendulum" in tasks
    for recipe in tasks.values():
        env = recipe.make_training_env()
        assert np.isfinite(env.reset()).all()


def test_a_recipe_method_overrides_settings():
    recipe = make_recipe().changed({"methods": {"lispr:dwell=2": {"settings": {"harm_limit": None}}}})
    job = runner.Benchmark({"task": recipe}, None, 2, 2, False).make_job("task", "lispr:dwell=2", 0)
    assert job.resolve_method().settings == {"dwell": 2, "harm_limit": None}
