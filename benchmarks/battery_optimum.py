"""The return of the optimal policy on the battery task's evaluation episodes: python benchmarks/battery_optimum.py

It is the task's `solved` return. The policy comes from dynamic programming on a grid, with the true price process.
"""

import gymnasium as gym
import numpy as np

from lispr_wrappers.benchmark.runner import EPISODES
from lispr_wrappers.envs.operations import Battery
from lispr_wrappers.evaluation.comparison import FIRST_SEED

ENV_ID = "lispr/Battery-v0"
OFFSET_PERSISTENCE, OFFSET_DEVIATION = 0.95, 5.6  # Of the random part of the price, as in `Battery.step`.
ENERGIES, OFFSETS, POWERS = np.linspace(0, Battery.CAPACITY, 81), np.linspace(-80, 80, 81), np.linspace(-500, 500, 11)


def compute_base_prices(step_count: int) -> np.ndarray:
    """The price of each hour without its random part, as in `Battery._observe`."""
    angles = 2 * np.pi * np.arange(step_count) / 24
    return 85 - 25 * np.sin(angles) - 20 * np.cos(2 * angles - 0.8)


def solve_policy(base_prices: np.ndarray) -> np.ndarray:
    """The best power by hour, stored energy and price offset. The load's bill does not depend on it."""
    transitions = np.exp(-0.5 * ((OFFSETS - OFFSET_PERSISTENCE * OFFSETS[:, None]) / OFFSET_DEVIATION) ** 2)
    transitions /= transitions.sum(1, keepdims=True)
    energies, efficiency = ENERGIES[:, None], Battery.EFFICIENCY
    powers = np.clip(POWERS, -energies * efficiency, (Battery.CAPACITY - energies) / efficiency)
    next_energies = energies + np.where(powers > 0, powers * efficiency, powers / efficiency)
    values, policy = np.zeros((len(ENERGIES), len(OFFSETS))), []
    for base_price in base_prices[::-1]:
        next_values = np.stack([np.interp(next_energies, ENERGIES, row) for row in transitions @ values.T], -1)
        costs = (base_price + OFFSETS).clip(0) / 1000 * powers[..., None] + Battery.WEAR_COST * abs(powers)[..., None]
        values = (next_values - costs).max(1)
        policy.append(POWERS[(next_values - costs).argmax(1)])
    return np.array(policy[::-1])


def main() -> None:
    env, base_prices = gym.make(ENV_ID), compute_base_prices(gym.spec(ENV_ID).max_episode_steps or 0)
    policy, total = solve_policy(base_prices), 0.0
    for seed in range(FIRST_SEED, FIRST_SEED + EPISODES):
        observation, _ = env.reset(seed=seed)
        for base_price, powers in zip(base_prices, policy, strict=True):
            energy, price = observation[:2]
            power = powers[abs(ENERGIES - energy).argmin(), abs(base_price + OFFSETS - price).argmin()]
            observation, reward, *_ = env.step(np.array([power]))
            total += float(reward)
    print(f"{total / EPISODES:.0f}")


if __name__ == "__main__":
    main()
