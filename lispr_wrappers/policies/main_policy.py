"""The main policy, which is the one to deploy."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lispr_wrappers.policies.agent import Agent, load_agent, save_agent
from lispr_wrappers.policies.gated_learner import OptionState
from lispr_wrappers.sources.env_layers import get_action_masks, list_layers
from lispr_wrappers.sources.fingerprint import check_fingerprint, check_safety_fingerprint
from lispr_wrappers.sources.pool import SourcePool, format_source_names, resolve_sources
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.limits import SafetyCheck
from lispr_wrappers.spaces.observations import copy_observation


class PolicyState(NamedTuple):
    """What `MainPolicy.predict` remembers about a batch of episodes."""

    pools: list[SourcePool]
    option: OptionState | None

    @property
    def source_acted(self) -> np.ndarray:
        """For each episode, whether the latest action was the source's."""
        return np.ones(len(self.pools), bool) if self.option is None else self.option.dwell_counts > 0


class MainPolicy:
    """Runs the source in its initiation set and the learner outside it. It takes the plain env's observations.

    Get one from `SuccessPredictorCallback.main_policy` or `.latest_policy`, or from `load`.

    Attributes:
        info: Where it came from, and the evidence for it.
        sources: Its sources. With no learner, the best in training acts.
        predictor: The latest G.
        learner: The learner and the gate that it was tested with, or `None` if this is the source alone.
    """

    def __init__(self, agent: Agent, source: Any, is_safe: SafetyCheck | None = None) -> None:
        self.info, self.predictor, learner = agent
        self.learner = learner and dataclasses.replace(learner, is_safe=is_safe)
        self.sources = resolve_sources(source)
        if self.info.settings.has_safety_check and is_safe is None:
            raise ValueError(
                "This agent was trained with is_safe, which is code and so was not saved. Pass the same check as "
                "MainPolicy.load(..., is_safe=...), or as --is-safe module:attr."
            )
        if len(self.sources) != self.predictor.sources:
            raise ValueError(
                f"This agent was trained with {self.predictor.sources} sources ({self.info.source_name}), but got "
                f"{len(self.sources)}. Pass the same ones, in the same order."
            )
        self._get_pool_actions: Callable[[], np.ndarray] | None = None
        self._envs: Sequence[gym.Env] = ()
        self._rng = np.random.default_rng(0)
        self._state: PolicyState | None = None
        self._is_nested = False

    @property
    def source(self) -> Source:
        """Its source, or of several the best in training."""
        return self.sources[self.info.fallback_source]

    @property
    def is_source(self) -> bool:
        """Whether this is only the source, because no learner has been shown to be as good."""
        return self.learner is None

    @property
    def block_steps(self) -> int | None:
        """The length of the blocks that it was tested in, if its plant has no episodes."""
        return None if self.info.comparison is None else self.info.comparison.block_steps

    def __repr__(self) -> str:
        if self.is_source:
            return f"MainPolicy(the source {self.source.name} alone: no learner has yet been shown to be as good)"
        evidence = self.info.evidence or "untested"
        return (
            f"MainPolicy({format_source_names(self.sources)} with the learner of step {self.info.steps:,}; {evidence})"
        )

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = True,
        action_masks: np.ndarray | None = None,
        info: Any = None,
    ) -> tuple[Any, Any]:
        """The action for one observation or a batch, and the state to pass in next time, as in SB3.

        Args:
            observation: As the plain env gives it.
            state: From the previous call. Without it, the policy continues from its own previous call.
            episode_start: Which episodes start here. That resets a stateful source, a frame stack and an LSTM.
            deterministic: Whether the learner proposes its best action or draws one.
            action_masks: For a MaskablePPO learner. They are required, unless `set_env` has named the env.
            info: For a source that takes it: the env's, or a list with one for each row of a batch.
        """
        observations = self.predictor.observations
        if isinstance(observation, tuple) and isinstance(observation[-1], dict):
            raise ValueError("Expected an observation, got the pair from env.reset(). Pass its first item.")
        leaves = observations.split(observation)
        count = len(leaves[0])
        starts = np.zeros(count, bool)
        if episode_start is not None:
            starts[:] = episode_start
        if state is None and self._state and len(self._state.pools) == count and not starts.all():
            state = self._state
        if state is None:
            state, starts[:] = PolicyState(self._make_pools(count), None), True
        elif len(state.pools) != count:
            raise ValueError(f"Expected a batch of {len(state.pools)}, as in the state passed in, got {count}.")
        for index in starts.nonzero()[0]:
            state.pools[index].reset(int(self._rng.integers(2**63)))
        is_batch = observations.is_batch(observation)
        if self._get_pool_actions is not None:
            pool_actions = self._get_pool_actions()[None]
        elif is_batch:
            pool_actions = SourcePool.act_on_batch(
                state.pools, observation, info or [None] * count, self.predictor.actions
            )
        else:
            pool_actions = state.pools[0].act(partial(copy_observation, observation), info)[None]
        actions = pool_actions[:, self.info.fallback_source]
        if self.learner is not None:
            masks = self._get_masks(count) if action_masks is None else action_masks
            actions, option = self.learner.choose(leaves, pool_actions, state.option, starts, deterministic, masks)
            state = PolicyState(state.pools, option)
        self._state = state
        if not self._is_nested:
            self.executed(actions)
        return (actions if is_batch else actions[0]), state

    def _get_masks(self, count: int) -> np.ndarray | None:
        if self.learner is None or not self.learner.learner.takes_masks:
            return None
        if len(self._envs) != count or (masks := [get_action_masks(env) for env in self._envs])[0] is None:
            raise ValueError(
                "This agent was trained with action masks. Pass predict(..., action_masks=env.action_masks()), or "
                "call policy.set_env(env)."
            )
        return np.array(masks)

    def executed(self, action: np.ndarray) -> None:
        """Tells the source what ran. `predict` does that itself, unless this policy is the source of another."""
        if self._state is not None and self._state.pools[0].needs_executed:
            actions = np.reshape(action, (-1, *self.predictor.actions.space.shape))
            for row, pool in enumerate(self._state.pools):
                pool.executed(actions[row, ...])

    def _make_pools(self, count: int) -> list[SourcePool]:
        self._state = None  # Release the previous pools first: a source may hold a port.
        envs = self._envs if len(self._envs) == count else [None] * count
        return [SourcePool(() if self._get_pool_actions else self.sources, self.predictor.actions, env) for env in envs]

    def success(self, observation: Any, action: Any, source: int = 0) -> Any:
        """G(s, a): the discounted return, in the env's reward units, of this action and the source's from then on.

        One observation and action give a float, and batches give an array. `source` is an index into `sources`.
        """
        observations, space = self.predictor.observations, self.predictor.actions
        leaves, is_batch = observations.split(observation), observations.is_batch(observation)
        actions = np.array([space.cast(item) for item in (action if is_batch else [action])])
        if len(actions) != len(leaves[0]):
            raise ValueError(f"Expected one action for each of {len(leaves[0])} observations, got {len(actions)}.")
        values = self.predictor.estimate(leaves, [actions])[:-1][source, 0].mean(axis=0)
        return values if is_batch else float(values[0])

    def check_env(self, env: gym.Env) -> None:
        """Raises `ValueError` unless this policy can act in the env."""
        if any(hasattr(layer, "lispr_sources") for layer in list_layers(env)):
            raise ValueError(f"A main policy has its own source and gate, so it needs the plain env, not {env}.")
        expected = self.predictor.observations.space, self.predictor.actions.space
        if (env.observation_space, env.action_space) != expected:
            raise ValueError(
                f"This agent takes observations in {expected[0]} and acts in {expected[1]}, but the env has "
                f"{env.observation_space} and {env.action_space}. Use the env that it was trained on."
            )

    def set_env(self, env: gym.Env | Sequence[gym.Env]) -> None:
        """Names the env, or one for each row of a batch, for a source that reads the simulator."""
        envs = [env] if isinstance(env, gym.Env) else list(env)
        for item in envs:
            self.check_env(item)
        self._envs, self._state = envs, None

    def for_env(
        self, env: gym.Env | None, rng: np.random.Generator, offered: Callable[[], np.ndarray] | None
    ) -> "MainPolicy":
        """A copy that serves as the source of another learner, possibly in an env with other spaces.

        With `offered`, its own sources run in that learner's pool, and this gives their actions.
        """
        policy = copy.copy(self)
        policy._get_pool_actions = offered
        policy._envs, policy._rng, policy._state, policy._is_nested = [env] if env else (), rng, None, True
        return policy

    def check_sources(self, env: gym.Env | None = None) -> None:
        """Drop the verdict, with a warning, if the sources or `is_safe` do not behave as those it was tested with."""
        info, spaces = self.info, (self.predictor.observations, self.predictor.actions)
        is_safe = self.learner and self.learner.is_safe
        if info.fingerprint is not None and not check_fingerprint(info.fingerprint, self.sources, *spaces, env):
            cause = (
                f"The source {format_source_names(self.sources)} does not behave as {info.source_name} did in training"
            )
        elif is_safe and not (
            info.settings.has_safety_check and check_safety_fingerprint(info.fingerprint, is_safe, *spaces)
        ):
            cause = "is_safe vetoes other actions than in training"
        else:
            return
        warnings.warn(f"{cause}, so this agent is untested with it. Run evaluate before you deploy it.", stacklevel=3)
        self.info = info.model_copy(update={"evidence": None, "evaluation": None, "seed_returns": None})

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Save all but the source to a directory, atomically and with no pickle.

        An agent of another training run is replaced only with `overwrite`.
        """
        save_agent(path, Agent(self.info, self.predictor, self.learner), overwrite)

    @classmethod
    def load(
        cls,
        path: str | Path,
        source: Any = None,
        env: gym.Env | None = None,
        custom_objects: Mapping[str, Any] | None = None,
        is_safe: SafetyCheck | None = None,
    ) -> "MainPolicy":
        """Loads a saved agent. It runs no code from the directory.

        Args:
            path: The directory.
            source: The source that it was trained with, or the list of them. They are code and so were not saved.
            env: If given, it is checked against the agent's spaces and passed to a source that takes `env`.
            custom_objects: Any classes of your own that the learner's policy uses, by name.
            is_safe: The check that it was trained with, if any.
        """
        agent = load_agent(path, custom_objects or {})
        if source is None:
            raise ValueError(
                f"The agent in {path} needs its source, {agent.info.source_name}, which is code and so was not saved. "
                "Pass MainPolicy.load(path, source=...)."
            )
        policy = cls(agent, source, is_safe)
        if env is not None:
            policy.set_env(env)
        policy.check_sources(env)
        return policy
