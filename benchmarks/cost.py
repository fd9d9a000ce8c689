"""Times LISPR beside plain SB3 with its default settings, on one thread: python benchmarks/cost.py SAC 5000"""

import argparse
import time
import timeit
from itertools import pairwise
from typing import Any

import gymnasium as gym
import numpy as np
import psutil
import torch
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env

from lispr_wrappers import StudentWrapper, SuccessPredictorCallback
from lispr_wrappers.envs import lander

TASKS = {
    "SAC": (SAC, "LunarLanderContinuous-v3", lander.crippled),
    "PPO": (PPO, "LunarLander-v3", lander.crippled_discrete),
}
TURN, PARTS = 500, 10  # The fewest steps in a turn, and the parts of a run that are reported.


class InterleavingCallback(BaseCallback):
    """Trains the plain learner in turns with ours, so that a change in the machine's speed slows both alike.

    Attributes:
        totals: After each turn, the steps, the evidence steps, the seconds of each learner, and the process's memory.
    """

    def __init__(self, plain: BaseAlgorithm, lispr: SuccessPredictorCallback) -> None:
        super().__init__()
        self._plain, self._lispr = plain, lispr
        self.totals = [(0.0, 0.0, 0.0, 0.0, 0.0)]

    def _on_training_start(self) -> None:
        self._since = time.process_time()

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps - self._plain.num_timesteps >= TURN:
            self._on_training_end()

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        steps, paused, (_, _, lispr_times, plain, _) = self.model.num_timesteps, time.process_time(), self.totals[-1]
        self._plain.learn(steps - self._plain.num_timesteps, reset_num_timesteps=False)
        seconds = lispr_times + paused - self._since, plain + time.process_time() - paused
        self.totals.append((steps, self._lispr.progress.evidence.steps, *seconds, psutil.Process().memory_info().rss))
        self._since = time.process_time()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("learner", choices=TASKS)
    parser.add_argument("steps", type=int)
    parser.add_argument("--envs", type=int, default=1)
    arguments = parser.parse_args()
    algorithm, env_id, source = TASKS[arguments.learner]
    torch.set_num_threads(1)

    def make(wrapper: Any) -> BaseAlgorithm:
        # Given an id, SB3 would turn rendering on, and the exhaust particles of the lander would hide our cost.
        env = make_vec_env(lambda: gym.make(env_id), arguments.envs, wrapper_class=wrapper)
        return algorithm("MlpPolicy", env, seed=0)

    model, lispr = make(lambda env: StudentWrapper(env, source)), SuccessPredictorCallback()
    plain_model = make(None)
    turns = InterleavingCallback(plain_model, lispr)
    model.learn(arguments.steps, callback=[lispr, turns])
    steps, evidence_steps, lispr_times, plain, memory = np.array(turns.totals).T
    print(f"training: {lispr_times[-1]:.1f} s against {plain[-1]:.1f} s, {lispr_times[-1] / plain[-1]:.2f} times")
    print(f"evidence: {evidence_steps[-1]:,.0f} steps, included above")
    bounds = np.unique(np.linspace(0, len(steps) - 1, PARTS + 1).round().astype(int))
    for start, end in pairwise(bounds):
        learned, tested, lispr_seconds, plain_seconds = (
            totals[end] - totals[start] for totals in (steps, evidence_steps, lispr_times, plain)
        )
        print(
            f"  to step {steps[end]:,.0f}: {lispr_seconds / learned * 1e6:.0f} µs a step "
            f"against {plain_seconds / learned * 1e6:.0f}, "
            f"with {tested:,.0f} evidence steps; {memory[end] / 2**20:.0f} MiB"
        )

    observation, _ = gym.make(env_id).reset(seed=0)
    policy = lispr.latest_policy
    calls = (
        lambda: policy.predict(observation),
        lambda: plain_model.predict(observation, deterministic=True),
        lambda: source(observation),
    )
    lispr_seconds, learner, plain_seconds = np.min(
        [[timeit.timeit(call, number=100) * 1e4 for call in calls] for _ in range(30)], axis=0
    )
    print(
        f"predict: {lispr_seconds:.0f} µs against plain SB3's {learner:.0f} µs and the source's {plain_seconds:.0f} µs"
    )


if __name__ == "__main__":
    main()
