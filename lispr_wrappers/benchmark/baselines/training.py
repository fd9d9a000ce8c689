"""Trains a stock SB3 learner the way a baseline prescribes, with the same accounting of steps as LISPR."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from lispr_wrappers.benchmark.baselines.base import Baseline, BaselineState
from lispr_wrappers.sb3.adapters import write_back
from lispr_wrappers.sb3.learner import FrozenLearner, LearnerState
from lispr_wrappers.sources.env_runner import EnvRunner
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.observations import Leaves, Observations
from lispr_wrappers.spaces.states import StateEncoder, has_images


def _normalize_observations(model: Any, batch: Any) -> Any:
    normalize = model.get_vec_normalize_env()
    return normalize.normalize_obs(batch) if normalize else batch


class GuidedEnv(gym.Wrapper):
    """Runs the first source where the baseline says. For an on-policy learner, those steps run inside `reset`."""

    def __init__(self, env: gym.Env, sources: Sequence[Source], baseline: Baseline, state: BaselineState) -> None:
        super().__init__(env)
        self.runner = EnvRunner(
            env, sources[:1], Observations(env.observation_space), baseline.make_actions(env.action_space)
        )
        self.action_space = self.runner.actions.learner_space
        self._baseline, self._state = baseline, state
        observations = self.runner.observations
        has_states = baseline.sees_source_action and not has_images(observations)
        self._encoder = StateEncoder(observations, self.runner.actions) if has_states else None
        self.learner_observations = self._encoder.learner_observations if self._encoder else observations
        self.observation_space = self.learner_observations.space

    def get_guided_env(self) -> "GuidedEnv":
        """This wrapper, for a caller outside any others."""
        return self

    def to_learner(self, leaves: Leaves, source_actions: np.ndarray) -> Leaves:
        """The learner's observations for a batch."""
        return (
            self._encoder.to_learner(self._encoder.encode(leaves, source_actions), leaves) if self._encoder else leaves
        )

    def prefers_source(self, learner_leaves: Leaves, outputs: np.ndarray, source_actions: np.ndarray) -> np.ndarray:
        """For a batch, where the baseline runs the source's action instead of the learner's output."""
        model = self._state.model
        batch = _normalize_observations(model, self.learner_observations.join(learner_leaves))
        return self._baseline.prefers_source(model, batch, outputs, self.runner.actions.to_learner(source_actions))

    def _get_observation(self) -> Any:
        self._learner_leaves = self.to_learner(self.runner.leaves, self.runner.source_actions)
        return self.learner_observations.join(self._learner_leaves, 0)

    def _is_source_phase(self) -> bool:
        return self._state.steps < self._baseline.demonstration_steps or self.runner.length < self._guide_steps

    def _start_episode(self, seed: int | None) -> dict[str, Any]:
        self._guide_steps = self._baseline.get_guide_steps(self._state, training=True)
        return self.runner.reset(seed)

    def _step_env(self, action: np.ndarray) -> tuple[float, bool, bool, dict[str, Any]]:
        runner, state = self.runner, self._state
        if state.steps < self._baseline.demonstration_steps:
            state.demonstrations.append(
                (self.to_learner(runner.leaves, runner.source_actions), runner.actions.to_learner(action))
            )
        state.steps += 1
        reward, terminated, truncated, info = runner.step(action)
        if (terminated or truncated) and state.horizon is None:
            state.horizon = runner.length
        return reward, terminated, truncated, info

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        info, state = self._start_episode(seed), self._state
        skips_source_steps = not isinstance(state.model, OffPolicyAlgorithm)
        while skips_source_steps and self._is_source_phase() and state.steps < state.budget:
            _, terminated, truncated, info = self._step_env(self.runner.source_actions[0, ...])
            if terminated or truncated:
                info = self._start_episode(None)
        return self._get_observation(), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        runner, output = self.runner, np.asarray(action)
        source_action = runner.source_actions[0, ...]
        source_acts = (
            self._is_source_phase()
            or self._baseline.skips_learner(self._state)
            or self.prefers_source(self._learner_leaves, output[None], source_action[None])[0]
        )
        *outcome, info = self._step_env(
            source_action if source_acts else runner.actions.from_learner(output, source_action)
        )
        info = info | {"executed": runner.actions.to_learner(source_action) if source_acts else None}
        return self._get_observation(), *outcome, info  # type: ignore[return-value]


class BaselinePolicyState(NamedTuple):
    """A `BaselinePolicy`'s state in a batch of episodes. The source acted last where `dwell_counts` is positive."""

    learner: LearnerState
    dwell_counts: np.ndarray
    time: int


@dataclass
class BaselinePolicy:
    """A baseline's current deterministic policy, for `play`."""

    env: GuidedEnv
    learner: FrozenLearner
    guide_steps: float

    def choose(
        self,
        leaves: Leaves,
        all_source_actions: np.ndarray,
        state: Any,
        starts: np.ndarray,
        *,
        masks: np.ndarray | None,
    ) -> tuple[np.ndarray, BaselinePolicyState]:
        """The actions for a batch of episodes that started together, and the next state."""
        time, source_actions = state.time if state else 0, all_source_actions[:, 0]
        leaves = self.env.to_learner(leaves, source_actions)
        outputs, memory = self.learner.propose(leaves, state and state.learner, starts, True, masks)
        source = self.env.prefers_source(leaves, outputs, source_actions)
        source |= time < self.guide_steps
        actions = self.env.runner.actions.from_learner(outputs, source_actions)
        actions[source] = source_actions[source]
        return actions, BaselinePolicyState(memory, source.astype(int), time + 1)


class BaselineCallback(BaseCallback):
    """Writes back the source's actions, prepares the learner after the demonstrations, and stops at the budget."""

    def __init__(self, baseline: Baseline, state: BaselineState) -> None:
        super().__init__()
        self._baseline, self._state, self._is_prepared = baseline, state, False

    @property
    def policy(self) -> BaselinePolicy:
        """The policy to score. Until the demonstrations are complete, that is the source."""
        guide_steps = self._baseline.get_guide_steps(self._state, training=False) if self._is_prepared else np.inf
        learner = FrozenLearner.from_model(self.model, self._env.learner_observations)
        return BaselinePolicy(self._env, learner, guide_steps)

    def _on_training_start(self) -> None:
        self._env = self.training_env.env_method("get_guided_env", indices=0)[0]

    def _on_rollout_start(self) -> None:
        state = self._state
        if self._is_prepared or state.steps < self._baseline.demonstration_steps:
            return
        batch, actions = None, np.array([action for _, action in state.demonstrations])
        if state.demonstrations:
            columns = zip(*(leaves for leaves, _ in state.demonstrations), strict=True)
            batch = self._env.learner_observations.join(tuple(map(np.concatenate, columns)))
            self._update_normalization(batch)
            batch = _normalize_observations(self.model, batch)
        self._baseline.prepare_model(self.model, batch, actions, state.rng)
        self._is_prepared = True

    def _update_normalization(self, batch: Any) -> None:
        """Steps inside `reset` never passed through `VecNormalize`, but the learner is cloned on its statistics."""
        normalize = self.model.get_vec_normalize_env()
        if normalize and not isinstance(self.model, OffPolicyAlgorithm):
            by_key = normalize.obs_rms if isinstance(normalize.obs_rms, dict) else {None: normalize.obs_rms}
            for key, statistics in by_key.items():
                statistics.update(batch if key is None else batch[key])

    def _on_step(self) -> bool:
        self.model.num_timesteps = self._state.steps
        for env, info in enumerate(self.locals["infos"]):
            if isinstance(self.model, OffPolicyAlgorithm) and info["executed"] is not None:
                write_back(self.model, self.locals, env, info["executed"])
        return self._state.steps < self._state.budget
