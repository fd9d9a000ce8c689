"""Ten pendulums in a row: from scratch, from the previous one's weights, and with a growing library of sources.

python benchmarks/library.py --first-seed 100 --seeds 3 --out zoo/results/library.csv
"""

import argparse
import csv
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.env_util import make_vec_env

from lispr_wrappers import MainPolicy, Recipe, Source, StudentWrapper, SuccessPredictorCallback
from lispr_wrappers.benchmark.analysis.intervals import Interval
from lispr_wrappers.benchmark.workers import run_jobs
from lispr_wrappers.evaluation.comparison import FIRST_SEED
from lispr_wrappers.evaluation.rollouts import play_seeds
from lispr_wrappers.recipes.recipe import use_threads
from lispr_wrappers.storage.tables import format_markdown_table

TASKS, GRAVITY = 10, (6.0, 11.0)
MARK, BUDGET, PERIOD, EPISODES = -250, 8000, 400, 10
METHODS = "scratch", "warm-start", "library"


def make_pendulum(gravity: float, direction: int) -> gym.Env:
    """Its motor may be wired either way round."""
    env = gym.make("Pendulum-v1", g=gravity)
    return gym.wrappers.TransformAction(env, lambda action: direction * action, env.action_space)


def measure_mean_return(policy: Any, make_env: Callable[[], gym.Env]) -> float:
    sources, chooser = (policy.sources, policy.learner) if isinstance(policy, MainPolicy) else ([Source(policy)], 0)
    outcomes = play_seeds(make_env, range(FIRST_SEED, FIRST_SEED + EPISODES), sources, chooser, EPISODES)
    return float(np.mean([outcome.total for outcome in outcomes]))


def run_task_sequence(method: str, seed: int) -> list[int]:
    """Each task's steps until the policy as it stands is at the mark, or its budget. The first has nothing to reuse."""
    rng, source_pool, steps = np.random.default_rng(seed), list[Any](), []
    model: SAC | None = None
    for task in range(TASKS):
        make_env = partial(make_pendulum, rng.uniform(*GRAVITY), rng.choice([-1, 1]))
        lispr = SuccessPredictorCallback(evidence=None) if method == "library" and source_pool else None
        env = make_vec_env(make_env, wrapper_class=partial(StudentWrapper, source=source_pool) if lispr else None)
        previous, model = model, Recipe.load("suite/pendulum", seed=TASKS * seed + task).make_model(env)
        if method == "warm-start" and previous is not None:
            model.policy.load_state_dict(previous.policy.state_dict())
        while model.num_timesteps < BUDGET:
            model.learn(PERIOD, callback=lispr, reset_num_timesteps=False)
            policy = lispr.latest_policy if lispr else model
            if measure_mean_return(policy, make_env) >= MARK:
                break
        steps.append(model.num_timesteps)
        if lispr is None or lispr.progress.harm_budget.source.mean < MARK:  # Or else a source could do it already.
            source_pool = [policy, *source_pool]
    return steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--out", type=Path, required=True, help="A CSV file. Runs that it holds are not repeated.")
    arguments = parser.parse_args()
    use_threads(1)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    jobs = {(method, seed): partial(run_task_sequence, method, seed) for seed in seeds for method in METHODS}
    arguments.out.touch()
    with arguments.out.open("r+", newline="", buffering=1) as file:
        done = {(method, int(seed)): list(map(int, steps)) for method, seed, *steps in csv.reader(file)}
        pending = {key: job for key, job in jobs.items() if key not in done}
        for key, steps in run_jobs(pending, arguments.workers, partial(use_threads, 1)):
            done[key] = steps
            csv.writer(file, lineterminator="\n").writerow([*key, *steps])
    totals = defaultdict(list)
    for method, seed in jobs:
        totals[method].append(sum(done[method, seed]))
    print(
        format_markdown_table(
            [{"method": name, "steps for all tasks": Interval.from_values(sums)} for name, sums in totals.items()]
        )
    )


if __name__ == "__main__":
    main()
