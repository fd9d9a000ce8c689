"""Chooses a method's settings from a grid, by successive halving over seeds."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from lispr_wrappers.benchmark.runner import Benchmark
from lispr_wrappers.recipes.recipe import Recipe


class Candidate(NamedTuple):
    """One method with its settings on one task, and its mean return over the runs of its first `seed_count` seeds."""

    task: str
    method: str
    seed_count: int
    mean_return: float


def expand_grid(method: str) -> list[str]:
    """Each combination of a grid such as `resfit:scale=0.1|0.3,updates=1|2`, as a method of its own."""
    name, _, settings = method.partition(":")
    if "|" not in settings:
        return [method]
    axes = []
    for setting in settings.split(","):
        key, _, values = setting.partition("=")
        axes.append([f"{key}={value}" for value in values.split("|")])
    return [f"{name}:{','.join(combination)}" for combination in product(*axes)]


def tune(
    tasks: Mapping[str, Recipe],
    out: str | Path,
    methods: Sequence[str],
    seeds: Iterable[int] = range(3),
    workers: int = 1,
    evaluations: int = 10,
    episodes: int = 10,
    fast: bool = False,
    progress_bar: bool = False,
) -> list[Candidate]:
    """Ranks candidates on each task by their mean return over the run. After each seed, the worse half is dropped.

    Runs are stored and reused as in `bench`, which describes the other arguments.

    Args:
        tasks: Recipes by name.
        out: The output directory.
        methods: As for `bench`, with `|` between a setting's values, as in `resfit:scale=0.1|0.3|1`.

    Returns:
        Each task's candidates, the best first.
    """
    benchmark = Benchmark(tasks, Path(out), evaluations, episodes, fast)
    remaining = {task: [candidate for method in methods for candidate in expand_grid(method)] for task in tasks}
    scores: dict[tuple[str, str], list[float]] = {}
    for seed in seeds:
        jobs = [benchmark.make_job(task, method, seed) for task in tasks for method in remaining[task]]
        runs = benchmark.run_jobs(jobs, workers, progress_bar)
        for run in runs:
            scores.setdefault((run.configuration.task, run.configuration.method), []).append(run.mean_return)
        for task in tasks:
            ranked = sorted(
                (-fmean(scores[task, run.configuration.method]), run.configuration.method)
                for run in runs
                if run.configuration.task == task
            )
            remaining[task] = [method for _, method in ranked[: (len(ranked) + 1) // 2]]
    candidates = [Candidate(task, method, len(values), fmean(values)) for (task, method), values in scores.items()]
    return sorted(candidates, key=lambda row: (list(tasks).index(row.task), -row.seed_count, -row.mean_return))
