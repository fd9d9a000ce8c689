"""The contract of every env in the package."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check

import lispr_wrappers  # noqa: F401

IDS = [name for name in gym.registry if name.startswith("lispr/") and "PickAndPlace" not in name]  # That is not ours.
PLANTS = [f"lispr/{name}-v0" for name in ("QuadrupleTank", "StirredReactor", "Inventory", "Battery")]


def test_the_papers_worlds_are_registered():
    assert {f"lispr/{name}-v0" for name in ("MultiRoom", "BoxWorld", "SocialNavigation", "Octogrid")} <= set(IDS)


@pytest.mark.parametrize("name", IDS)
def test_both_checkers_pass(name):
    gymnasium_check(gym.make(name).unwrapped, skip_render_check="Walker" in name)
    sb3_check(gym.make(name), warn=False)


@pytest.mark.parametrize("name", IDS)
def test_a_used_env_repeats_a_seed_exactly(name):
    def record_trace(env, seed):
        env.action_space.seed(seed)
        seen = [env.reset(seed=seed)[0]]
        for _ in range(80):
            observation, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            seen += [env.reset()[0] if terminated or truncated else observation, reward]
        return np.hstack(seen).tolist()

    env = gym.make(name)
    first, other, again = record_trace(env, 1), record_trace(env, 2), record_trace(env, 1)
    assert first == again != other


@pytest.mark.parametrize("name", [name for name in IDS if name not in PLANTS])
def test_render_changes_when_the_agent_moves(name):
    env = gym.make(name, render_mode="rgb_array")
    env.reset(seed=0)
    env.action_space.seed(0)
    pictures = {env.render().tobytes()}
    for _ in range(5):
        env.step(env.action_space.sample())
        pictures.add(env.render().tobytes())
    assert len(pictures) > 1
