"""Does MaxQInit help DQN? Each task of a world starts from the others' Q-functions.

python benchmarks/dqn_max_q_init.py --first-seed 100 --seeds 3
"""

import argparse
import os
from functools import partial

import numpy as np
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env

from lispr_wrappers import max_q_init
from lispr_wrappers.benchmark.analysis.intervals import Interval
from lispr_wrappers.benchmark.workers import run_jobs
from lispr_wrappers.envs.task_families import WORLDS
from lispr_wrappers.recipes.recipe import use_threads
from lispr_wrappers.storage.tables import format_markdown_table

STEPS = 15_000
STARTS = "scratch", "the previous task's weights", "max_q_init"
SETTINGS = {
    "gamma": 0.95,
    "learning_rate": 1e-3,
    "n_steps": 5,
    "buffer_size": STEPS,
    "target_update_interval": 250,
    "exploration_fraction": 0.3,
    "policy_kwargs": {"optimizer_kwargs": {"fused": True}},
}


def count_goals(world: str, seed: int) -> dict[str, float]:
    """For each start, the reward of all training episodes, as a mean over the world's tasks."""
    tasks = range(len(WORLDS[world].tasks))
    models: dict[str, list[DQN]] = {start: [] for start in STARTS}
    earlier = models["scratch"]
    for start, trained in models.items():
        for task in tasks:
            env = make_vec_env(f"lispr/{world.title()}-v0", env_kwargs={"task": task})
            model = DQN("MlpPolicy", env, seed=len(tasks) * seed + task, **SETTINGS)
            if start == "max_q_init":
                max_q_init(model, earlier[:task] + earlier[task + 1 :], updates=500)
            elif start != "scratch":
                model.policy.load_state_dict(earlier[task - 1].policy.state_dict())
            trained.append(model.learn(STEPS))
    return {
        start: float(np.mean([sum(model.env.env_method("get_episode_rewards")[0]) for model in trained]))
        for start, trained in models.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--world", choices=["tight", "spread"], default="tight")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    use_threads(1)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    jobs = {seed: partial(count_goals, arguments.world, seed) for seed in seeds}
    done = dict(run_jobs(jobs, arguments.workers, partial(use_threads, 1)))
    rows = [
        {"starts from": start, "goals": Interval.from_values([done[seed][start] for seed in seeds])} for start in STARTS
    ]
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
