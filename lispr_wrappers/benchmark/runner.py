"""Runs methods × tasks × seeds in parallel, reuses current stored runs, and selects the runs to report."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import gymnasium as gym
from tqdm import tqdm

from lispr_wrappers.benchmark.analysis.report import write_report
from lispr_wrappers.benchmark.analysis.summary import Row, RunGroup, summarise_groups
from lispr_wrappers.benchmark.baselines.base import Baseline
from lispr_wrappers.benchmark.baselines.registry import BASELINES
from lispr_wrappers.benchmark.digest import TaskCode, list_entry_modules, list_method_code
from lispr_wrappers.benchmark.jobs import DEFAULT_METHODS, Job, run_job
from lispr_wrappers.benchmark.results import LISPR_METHODS, Run
from lispr_wrappers.benchmark.store import RUNS_FILE, RunStore
from lispr_wrappers.benchmark.workers import run_jobs, run_jobs_on_ray
from lispr_wrappers.recipes.recipe import Recipe, list_zoo_recipes, use_threads

EVALUATIONS, EPISODES = 20, 30
METHOD_ORDER = {name: index for index, name in enumerate([*LISPR_METHODS, *BASELINES])}
RECIPE_ERRORS = ValueError, OSError, gym.error.Error  # A stored task's recipe, env or source is unavailable.


def _set_budget(recipe: Recipe, steps: float) -> Recipe:
    """Return `recipe` with `steps`. A method's own budget keeps its ratio to the task's."""
    methods = {
        method: changes | {"steps": round(changes["steps"] * steps / recipe.steps)}
        if changes and "steps" in changes
        else changes
        for method, changes in recipe.methods.items()
    }
    return recipe.changed({"steps": steps, "methods": methods})


def load_tasks(names: Iterable[str], steps: float | None = None) -> dict[str, Recipe]:
    """Load recipes by name. The name of a zoo directory stands for all its recipes."""
    tasks = []
    for name in names:
        tasks += [task for task in list_zoo_recipes() if task.startswith(f"{name}/")] or [name]
    recipes = {name: Recipe.load(name) for name in tasks}
    return recipes if steps is None else {name: _set_budget(recipe, steps) for name, recipe in recipes.items()}


def _is_supported(job: Job) -> bool:
    method = job.resolve_method()
    return not isinstance(method, Baseline) or method.supports_algorithm(job.recipe.algorithm)


def _start_node(method_code: Mapping[str, list[str]]) -> None:
    """Raise if this node would run other code than `method_code`, by which its results are labelled."""
    use_threads(1)
    if any(list_method_code(name) != code for name, code in method_code.items()):
        raise RuntimeError(
            "A node has another version of lispr-wrappers, SB3, sb3-contrib or Gymnasium. Install the same on all."
        )


def _describe_code(run: Run) -> str:
    if run.digest is not None:
        return f"other code {run.digest[:8]}"
    return "unknown code" if run.defaults == 1 else f"unknown code, defaults {run.defaults}"


def _group_runs(runs: Sequence[Run], solved: float | None, benchmark: "Benchmark | None" = None) -> list[RunGroup]:
    """Group one task's runs by version, and sort the groups by method, current and recent versions first.

    A version is omitted if a preceding version of its method has all its seeds.
    """
    versions: dict[object, list[Run]] = {}
    newest_first = runs[::-1]
    for run in sorted(newest_first, key=lambda run: (run.digest is None, -run.defaults)):
        if run.is_valid_for(solved):
            versions.setdefault(run.version, []).append(run)
    groups = []
    for version_runs in versions.values():
        stale = benchmark.describe_staleness(version_runs[0]) if benchmark else _describe_code(version_runs[0])
        groups.append(RunGroup(sorted(version_runs, key=lambda run: run.seed), solved, stale))
    by_method: dict[str, list[RunGroup]] = {}
    for group in sorted(groups, key=lambda group: group.stale is not None):
        selected = by_method.setdefault(group.runs[0].configuration.method, [])
        if not any({run.seed for run in group.runs} <= {run.seed for run in other.runs} for other in selected):
            is_duplicate = any(other.stale == group.stale for other in selected)
            selected.append(group._replace(stale=f"{group.stale}, #{len(selected) + 1}") if is_duplicate else group)
    methods = sorted(by_method, key=lambda name: (METHOD_ORDER.get(name.partition(":")[0], len(METHOD_ORDER)), name))
    return [group for method in methods for group in by_method[method]]


@dataclass(frozen=True)
class Benchmark:
    """Tasks, their evaluation protocol and the output directory. See `bench` for the fields."""

    tasks: Mapping[str, Recipe]
    out: Path
    evaluations: int
    episodes: int
    fast: bool
    _task_code: dict[str, TaskCode] = field(default_factory=dict, init=False)
    _method_code: dict[str, list[str]] = field(default_factory=dict, init=False)

    def make_job(self, task: str, method: str, seed: int) -> Job:
        """Return the job, with the recipe's overrides for `method`."""
        recipe = self.tasks[task]
        return Job(
            task=task,
            method=method,
            recipe=recipe.changed((recipe.methods.get(method) or {}) | {"seed": seed}),
            evaluations=self.evaluations,
            episodes=self.episodes,
            fast=self.fast and recipe.algo == "SAC",
        )

    def _get_task_code(self, recipe: Recipe) -> TaskCode:
        key = recipe.model_dump_json(include={"env", "env_kwargs", "source"}) + str(list_entry_modules(recipe))
        if key not in self._task_code:
            self._task_code[key] = TaskCode(recipe)
        return self._task_code[key]

    def compute_digest(self, job: Job) -> str:
        """Return the digest of the job's code. Files are read once, so an edit during a benchmark does not alter it."""
        name = job.method.partition(":")[0]
        if name not in self._method_code:
            self._method_code[name] = list_method_code(name)
        return self._get_task_code(job.recipe).compute_digest(self._method_code[name])

    def run_jobs(
        self,
        jobs: Sequence[Job],
        workers: int,
        progress_bar: bool,
        ray_address: str | None = None,
        until_mark: bool = False,
    ) -> list[Run]:
        """Return the run of each job that supports its learner, executing those with no current stored run."""
        jobs = [job for job in jobs if _is_supported(job)]
        if not jobs:
            raise ValueError("There is nothing to run: no seeds, or no method that supports the tasks' learners.")
        by_key = {(job.configuration.key, self.compute_digest(job), job.recipe.seed): job for job in jobs}
        store, runs = RunStore(self.out), {}
        for run in store.load_runs():
            job = by_key.get(key := (run.configuration.key, run.digest or "", run.seed))
            if job and run.is_valid_for(job.recipe.solved if until_mark else None):
                runs[key] = run
        pending = {key: partial(run_job, job, until_mark) for key, job in by_key.items() if key not in runs}
        if ray_address is None:
            results = run_jobs(pending, workers, partial(use_threads, 1))
        else:
            files = {file for key in pending for file in self._get_task_code(by_key[key].recipe).local_files}
            results = run_jobs_on_ray(pending, ray_address, partial(_start_node, self._method_code), files)
        with closing(results), tqdm(total=len(by_key), initial=len(runs), unit="run", disable=not progress_bar) as bar:
            for key, run in results:
                runs[key] = run.model_copy(update={"digest": key[1]})
                store.add_runs([runs[key]])
                bar.update()
        return [runs[key] for key in by_key]

    def describe_staleness(self, run: Run) -> str | None:
        """Return how `run` differs from a new run of its job, or `None` if it is current."""
        job = self.make_job(run.configuration.task, run.configuration.method, run.seed)
        with suppress(*RECIPE_ERRORS):
            if run.digest is not None and run.digest == self.compute_digest(job):
                return None if run.configuration == job.configuration else "other settings"
        return _describe_code(run)

    def select_groups(self, task: str, runs: Sequence[Run]) -> list[RunGroup]:
        """Group the runs that have the env, source, learner, budget and evaluation protocol of `task`."""
        runs = [run for run in runs if run.configuration.task == task]
        expected = {
            method: self.make_job(task, method, 0).configuration.drop_method_settings()
            for method in {run.configuration.method for run in runs}
        }
        matching = [
            run for run in runs if run.configuration.drop_method_settings() == expected[run.configuration.method]
        ]
        return _group_runs(matching, self.tasks[task].solved, self)


def _report_groups(directory: Path, groups: Sequence[RunGroup]) -> list[Row]:
    rows = summarise_groups(groups)
    write_report(directory, groups, rows)
    return rows


def _select_stored_groups(out: Path, task: str, recipe: Recipe | None, runs: Sequence[Run]) -> list[RunGroup]:
    """Group the runs of `task` that share the protocol of its newest run, and match `recipe` if any do."""
    newest = runs[-1].configuration
    with suppress(*RECIPE_ERRORS):
        tasks = {task: recipe or Recipe.load(task)}
        if groups := Benchmark(tasks, out, newest.evaluations, newest.episodes, newest.fast).select_groups(task, runs):
            return groups
    protocol = newest.evaluations, newest.episodes
    runs = [run for run in runs if (run.configuration.evaluations, run.configuration.episodes) == protocol]
    groups = _group_runs(runs, runs[-1].solved)
    return [group._replace(stale=f"other recipe, {(group.stale or '').removeprefix('other ')}") for group in groups]


def rebuild_report(
    out: str | Path,
    tasks: Mapping[str, Recipe] | None = None,
    evaluations: int | None = None,
    episodes: int | None = None,
) -> list[Row]:
    """Write the report of the runs stored in `out`, without training.

    Args:
        out: The output directory of `bench`.
        tasks: Recipes by name. By default all stored tasks.
        evaluations: Selects runs by their evaluation count. By default that of each task's newest run.
        episodes: Selects runs by their episodes per evaluation, with the same default.
    """
    store = RunStore(Path(out))
    if not store.directory.is_dir():
        raise FileNotFoundError(f"Expected stored runs in {store.directory / RUNS_FILE}, but {out} is no directory.")
    with store.lock:
        by_task: dict[str, list[Run]] = {}
        for run in store.load_runs():
            stored = run.configuration
            if evaluations in (None, stored.evaluations) and episodes in (None, stored.episodes):
                by_task.setdefault(stored.task, []).append(run)
        groups = [
            group
            for task in tasks or sorted(by_task)
            if task in by_task
            for group in _select_stored_groups(store.directory, task, (tasks or {}).get(task), by_task[task])
        ]
        if not groups:
            raise ValueError(f"{out} has no stored run of these tasks with {evaluations=} and {episodes=}.")
        return _report_groups(store.directory, groups)


def bench(
    tasks: Mapping[str, Recipe],
    out: str | Path,
    methods: Sequence[str] | None = None,
    seeds: Iterable[int] = range(3),
    workers: int = 1,
    evaluations: int = EVALUATIONS,
    episodes: int = EPISODES,
    progress_bar: bool = False,
    ray_address: str | None = None,
    until_mark: bool = False,
    fast: bool = False,
) -> list[Row]:
    """Run each method on each task whose learner it supports, with each seed, and write the report.

    Finished runs are stored in `out` and reused until their code or recipe changes, so the same call resumes after an
    interruption. The report covers all stored runs of these tasks, evaluations and episodes, and labels stale ones.

    Args:
        tasks: Recipes by display name. Every method gets a recipe's learner and budget.
        out: The output directory.
        methods: See `docs/benchmark.md`. By default those that a recipe lists, or else LISPR and the baselines.
        seeds: Training seeds.
        workers: Worker processes, with one thread each. With 1, jobs run in this process.
        evaluations: Evaluations per run.
        episodes: Episodes per evaluation.
        progress_bar: Whether to show a progress bar on standard error.
        ray_address: The address of a running Ray cluster, which then replaces `workers`.
        until_mark: Whether a run stops at the mark. A later call without it repeats the run in full.
        fast: Whether every method's SAC takes its gradient steps in numpy, which is several times faster.
    """
    benchmark = Benchmark(tasks, Path(out), evaluations, episodes, fast)
    jobs = [
        benchmark.make_job(task, method, seed)
        for seed in seeds
        for task, recipe in tasks.items()
        for method in methods or recipe.methods or DEFAULT_METHODS
    ]
    benchmark.run_jobs(jobs, workers, progress_bar, ray_address, until_mark)
    store = RunStore(benchmark.out)
    with store.lock:
        runs = store.load_runs()
        return _report_groups(
            store.directory, [group for task in tasks for group in benchmark.select_groups(task, runs)]
        )
