"""The experiments of Abel et al. (2018), with their tables and plots."""

import importlib.util
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from tqdm import tqdm

from lispr_wrappers.benchmark.analysis.intervals import Interval
from lispr_wrappers.benchmark.workers import run_jobs
from lispr_wrappers.lifelong.learners import LEARNERS
from lispr_wrappers.lifelong.max_q_init import (
    INITIALISATIONS,
    Lifetime,
    LifetimeResult,
    check_choices,
    live,
    tasks_needed,
)
from lispr_wrappers.lifelong.tasks import TaskDistribution
from lispr_wrappers.storage.archive import write_text
from lispr_wrappers.storage.tables import format_csv_table, format_markdown_table

TASKS_PER_POINT = 5
LifetimeResults = dict[tuple[str, str, str], list[LifetimeResult]]


def format_jumpstart_table(returns: Mapping[str, float]) -> str:
    """The result of `jumpstart_returns`, in Markdown."""
    return format_markdown_table(
        [{"policy": kind.replace("_", " "), "return": f"{value:.3f}"} for kind, value in returns.items()]
    )


def write_jumpstart(out: str | Path, title: str, returns: Mapping[str, float]) -> None:
    """Writes `table.md` and, with the `plots` extra, `returns.png`."""
    Path(out).mkdir(parents=True, exist_ok=True)
    write_text(Path(out) / "table.md", format_jumpstart_table(returns))
    if importlib.util.find_spec("matplotlib"):
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3), layout="constrained")
        axes = figure.subplots()
        axes.bar_label(axes.barh([kind.replace("_", " ") for kind in returns], list(returns.values())), fmt=" %.3f ")
        axes.set(xlabel="exact return of the first episode")
        axes.set_title(title, parse_math=False)
        axes.margins(x=0.2)
        axes.invert_yaxis()
        figure.savefig(Path(out) / "returns.png", dpi=100)


class InitialisationRow(BaseModel):
    """One learner with one initialisation in one world.

    Attributes:
        reward: The mean total reward of a task.
        later_reward: The same, over the tasks after the first n, for which MaxQInit starts from Vmax.
        gap_closed: The share of the `later_reward` gap from Vmax to the true Qmax, if both were run.
        extra_steps: Spent on solving tasks fully, as a share of the steps of the episodes.
    """

    world: str
    learner: str
    initialisation: str
    reward: Interval
    later_reward: Interval | None
    gap_closed: Interval | None
    extra_steps: float


def _summarise_results(results: LifetimeResults, warmup_task_counts: Mapping[str, int]) -> list[InitialisationRow]:
    rewards = {key: np.array([lifetime.rewards.sum(axis=1) for lifetime in group]) for key, group in results.items()}
    later = {
        key: by_task[:, warmup_task_counts[key[0]] :].mean(axis=1)
        for key, by_task in rewards.items()
        if by_task.shape[1] > warmup_task_counts[key[0]]
    }
    rows = []
    for key, group in results.items():
        low, high = (later.get((*key[:2], end)) for end in ("vmax", "qmax"))
        gap_closed = None
        if low is not None and high is not None and high.mean() > low.mean() and key[2].startswith("maxqinit"):
            gap_closed = Interval.from_values(((later[key] - low) / (high - low).mean()).tolist())
        row = InitialisationRow(
            world=key[0],
            learner=key[1],
            initialisation=key[2],
            reward=Interval.from_values(rewards[key].mean(axis=1).tolist()),
            later_reward=Interval.from_values(later[key].tolist()) if key in later else None,
            gap_closed=gap_closed,
            extra_steps=sum(lifetime.extra_steps for lifetime in group) / sum(lifetime.steps for lifetime in group),
        )
        rows.append(row)
    return rows


def format_initialisation_table(rows: Sequence[InitialisationRow]) -> str:
    """Format the rows as a Markdown table."""
    return format_markdown_table(
        [
            {
                "world": row.world,
                "learner": row.learner,
                "starts from": row.initialisation,
                "reward per task": row.reward,
                "after the first n": row.later_reward,
                "gap closed": row.gap_closed,
                "extra steps": f"{row.extra_steps:.1%}" if row.extra_steps else None,
            }
            for row in rows
        ]
    )


def _plot_rewards(path: Path, results: LifetimeResults) -> None:
    from matplotlib.figure import Figure

    worlds, learners, initialisations = (list(dict.fromkeys(column)) for column in zip(*results, strict=True))
    figure = Figure(figsize=(4 * len(learners) + 2, 3.2 * len(worlds)), layout="constrained")
    panels = figure.subplots(len(worlds), len(learners), squeeze=False, sharey="row")
    for (world, learner, initialisation), group in results.items():
        axes, rewards = (
            panels[worlds.index(world), learners.index(learner)],
            np.mean([lifetime.rewards for lifetime in group], axis=0),
        )
        blocks = np.array_split(np.arange(len(rewards)), -(-len(rewards) // TASKS_PER_POINT))
        axes.plot(
            [block.mean() + 1 for block in blocks],
            [rewards[block].sum() / len(block) for block in blocks],
            label=initialisation,
        )
        axes.set_title(f"{world}, {learner}", parse_math=False)
        axes.set(xlabel="task", ylabel="reward in the task")
    figure.legend(panels[0, 0].lines, initialisations, loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def compare_initialisations(
    worlds: Mapping[str, TaskDistribution],
    out: str | Path | None = None,
    learners: Sequence[str] = tuple(LEARNERS),
    initialisations: Sequence[str] = INITIALISATIONS,
    seeds: Sequence[int] = range(10),
    lifetime: Lifetime | None = None,
    workers: int = 1,
    progress_bar: bool = False,
) -> list[InitialisationRow]:
    """Worlds × learners × initialisations × seeds. In `out` it writes `results.csv`, `table.md` and `rewards.png`."""
    lifetime, keys = lifetime or Lifetime(), list(product(worlds, learners, initialisations))
    for _, learner, initialisation in keys:
        check_choices(learner, initialisation)
    if not (keys and seeds):
        raise ValueError("Expected at least one world, learner, initialisation and seed.")
    if out is not None:
        Path(out).mkdir(parents=True, exist_ok=True)
    jobs = {(key, seed): partial(live, worlds[key[0]], *key[1:], lifetime, seed) for key in keys for seed in seeds}
    completed = dict(tqdm(run_jobs(jobs, workers), total=len(jobs), unit="run", disable=not progress_bar))
    results = {key: [completed[key, seed] for seed in seeds] for key in keys}
    rows = _summarise_results(results, {name: tasks_needed(tasks, lifetime.delta) for name, tasks in worlds.items()})
    if out is not None:
        lines = (
            [*key, seed, task, total]
            for key, seed in jobs
            for task, total in enumerate(completed[key, seed].rewards.sum(axis=1))
        )
        header = "world", "learner", "initialisation", "seed", "task", "reward"
        write_text(Path(out) / "results.csv", format_csv_table(header, lines))
        write_text(Path(out) / "table.md", format_initialisation_table(rows))
        if importlib.util.find_spec("matplotlib"):
            _plot_rewards(Path(out) / "rewards.png", results)
    return rows
