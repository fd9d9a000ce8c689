"""A small plant, and sources run in it without training."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lispr_wrappers.sources.env_runner import EnvRunner
from lispr_wrappers.sources.pool import resolve_sources
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations


class Tank(gym.Env):
    """The action fills a tank. The observation and `info` hold its level."""

    observation_space = spaces.Box(-100.0, 100.0, (1,))
    action_space = spaces.Box(-10.0, 10.0, (1,))

    def __init__(self, initial_level=1.0, dt=0.5):
        self.initial_level, self.dt, self.level = initial_level, dt, initial_level

    def reset(self, *, seed=None, options=None):
        self.level = self.initial_level
        return np.float32([self.level]), {"level": self.level}

    def step(self, action):
        self.level += 0.5 * float(action[0])
        return np.float32([self.level]), -abs(self.level), False, False, {"level": self.level}


def make_runner(source, env=None):
    env = env or Tank()
    return EnvRunner(env, resolve_sources(source), Observations(env.observation_space), Actions(env.action_space))


def run_episodes(runners, step_count=4):
    """Each runner's actions in one episode, with their steps interleaved as in a vector env."""
    actions = [[] for _ in runners]
    for runner in runners:
        runner.reset(0)
    for _ in range(step_count):
        for runner, history in zip(runners, actions, strict=True):
            history.append(runner.source_actions[0].item())
            runner.step(runner.source_actions[0])
    return actions


def run_source(source, env=None):
    return run_episodes([make_runner(source, env)])[0]
