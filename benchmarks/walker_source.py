"""Trains the walker's source on flat ground, keeping its best evaluation: python benchmarks/walker_source.py"""

from pathlib import Path

import gymnasium as gym
import numpy as np
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor

from lispr_wrappers.recipes.recipe import use_threads
from lispr_wrappers.sb3.networks import save_network

OUT = Path(__file__).parents[1] / "zoo" / "sources" / "walker"
ROUND, MAX_ROUNDS, EPISODES, GOOD_ENOUGH = 10_000, 20, 10, 290


def main() -> None:
    use_threads(1)
    policy = {"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}}
    settings = {"learning_rate": 1e-3, "batch_size": 128, "n_steps": 3, "train_freq": 2, "gamma": 0.98}
    model = SAC(
        "MlpPolicy", gym.make("lispr/Walker-v0"), learning_starts=2000, policy_kwargs=policy, seed=0, **settings
    )
    env, best = Monitor(gym.make("lispr/Walker-v0")), -np.inf
    env.reset(seed=1)
    for _ in range(MAX_ROUNDS):
        score, _ = evaluate_policy(model.learn(ROUND, reset_num_timesteps=False), env, EPISODES)
        print(f"{model.num_timesteps:,} steps: {score:.0f}", flush=True)
        if score > best:
            best = score
            save_network(OUT, model)
        if best >= GOOD_ENOUGH:
            break


if __name__ == "__main__":
    main()
