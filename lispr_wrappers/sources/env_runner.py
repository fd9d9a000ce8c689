"""An env with its own copies of the sources running beside it."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.sources.env_layers import get_task_wrappers, list_layers
from lispr_wrappers.sources.pool import SourcePool
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Leaves, Observations, are_all_finite, copy_observation

GYMNASIUM_API = (
    "Expected the Gymnasium API: reset(seed=None) returns (observation, info), and step(action) returns (observation, "
    "reward, terminated, truncated, info). shimmy converts an env of the old gym package."
)
SINGLE_ENV = "Expected one env with a scalar reward, not a batched (vectorized) one. Wrap each env separately."


def get_time_limit(env: gym.Env) -> int | None:
    """The most steps that an episode can have, if the env has a `TimeLimit`."""
    limits = [layer._max_episode_steps for layer in list_layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]
    return min(limits, default=None)


def _survives_json(value: Any) -> bool:
    """Whether a JSON round trip preserves the value and its type. A tuple, an enum or an integer key changes."""
    if type(value) is dict:
        return all(type(key) is str and _survives_json(item) for key, item in value.items())
    if type(value) is list:
        return all(map(_survives_json, value))
    return math.isfinite(value) if type(value) is float else value is None or type(value) in (bool, int, str)


def get_make_arguments(env: gym.Env) -> dict[str, Any] | None:
    """What `gymnasium.make` needs to build the same task again, or `None` if JSON cannot represent it."""
    if env.spec is None or get_task_wrappers(env):
        return None
    arguments = {key: value for key, value in env.spec.kwargs.items() if key != "render_mode"}
    arguments["max_episode_steps"] = int(get_time_limit(env) or -1)
    return copy.deepcopy(arguments) if _survives_json(arguments) else None


class EnvRunner:
    """Steps an env, checks what it returns, and asks each source once in each state where an action could follow.

    Attributes:
        leaves: A copy of the current observation, as a batch of one.
        source_actions: What each source would do now.
        total: The episode's return so far.
        length: Its steps so far.
    """

    leaves: Leaves

    def __init__(self, env: gym.Env, sources: Sequence[Source], observations: Observations, actions: Actions) -> None:
        self.env, self.observations, self.actions = env, observations, actions
        self.name = env.spec.id if env.spec else type(env.unwrapped).__name__
        self.pool = SourcePool(sources, actions, env)
        self.source_actions = np.zeros((len(sources), *actions.space.shape), actions.space.dtype)
        self.total, self.length = 0.0, 0

    def observation(self) -> Any:
        """A new copy of the current observation, in the dtype of the observation space."""
        return self.observations.join(self.leaves, 0)

    def _copy_raw_observation(self) -> Any:
        return copy_observation(self._raw_observation)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> dict[str, Any]:
        """Starts an episode, and returns its `info`."""
        try:
            result = self._reset_env(seed, options)
        except TypeError as error:
            if "unexpected keyword argument 'seed'" not in str(error):
                raise
            raise TypeError(f"{self.name}.reset takes no `seed`. {GYMNASIUM_API}") from error
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise TypeError(f"{self.name}.reset did not return (observation, info). {GYMNASIUM_API}")
        observation, info = result
        self.total, self.length = 0.0, 0
        self._store_observation(observation)
        self.pool.reset(seed)
        self.source_actions = self.pool.act(self._copy_raw_observation, info)
        return info

    def _reset_env(self, seed: int | None, options: dict[str, Any] | None) -> Any:
        # As in SB3, `options` is passed only if there are any, since many envs do not take it.
        return self.env.reset(seed=seed) if options is None else self.env.reset(seed=seed, options=options)

    def step(self, action: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        """Runs an action, and returns the reward, `terminated`, `truncated` and the `info`."""
        self.pool.executed(action)
        result = self.env.step(action.copy()[()])
        if len(result) != 5:
            raise TypeError(f"{self.name}.step returned {len(result)} values. {GYMNASIUM_API}")
        observation, reward, terminated, truncated, info = result
        reward = float(reward) if isinstance(reward, float | int | np.generic) else self._convert_reward(reward)
        self.length += 1
        if not math.isfinite(reward):
            raise ValueError(f"{self.name} gave the reward {reward} at step {self.length} of an episode, for {action}.")
        self.total += reward
        self._store_observation(observation)
        if not terminated:  # After a truncation, G still bootstraps from the source's next action.
            self.source_actions = self.pool.act(self._copy_raw_observation, info)
        return reward, bool(terminated), bool(truncated), info

    def _convert_reward(self, reward: Any) -> float:
        array = np.asarray(reward, np.float64)
        if array.size != 1:
            raise ValueError(f"{self.name} returned rewards of shape {array.shape}. {SINGLE_ENV}")
        return array.item()

    def _store_observation(self, observation: Any) -> None:
        leaves = self.observations.split(observation)
        if len(leaves[0]) != 1:
            raise ValueError(f"{self.name} returned a batch of {len(leaves[0])} observations. {SINGLE_ENV}")
        if not are_all_finite(leaves):
            raise ValueError(f"{self.name} gave the observation {observation} at step {self.length} of an episode.")
        self.leaves, self._raw_observation = leaves, observation
