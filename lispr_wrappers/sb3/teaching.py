"""Teaches a stock learner the plan, by changing only the data that it trains on.

Each sample becomes an episode of one step, whose reward says how close the action is to the plan. So the learner's
problem has no units and needs no bootstrapping, and its hyperparameters matter little.
"""

from typing import Any

import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize, unwrap_vec_wrapper

from lispr_wrappers.sb3.relabel import BufferView, map_observations
from lispr_wrappers.teacher.trainer import TeacherTrainer

REWARD_SCALE = 10.0  # Large beside SAC's initial entropy weight of 1.


def supports_teacher(model: BaseAlgorithm) -> bool:
    """False for a learner that knows what the world model does not: earlier observations, or other goals."""
    has_memory = hasattr(model.policy, "lstm_actor") or unwrap_vec_wrapper(model.get_env(), VecFrameStack) is not None  # type: ignore[arg-type]
    return not has_memory and not isinstance(getattr(model, "replay_buffer", None), HerReplayBuffer)


class TeachingView(BufferView):
    """A replay buffer whose samples are stored states, with new actions and the teacher's rewards for them."""

    def __init__(self, buffer: Any, teacher: TeacherTrainer) -> None:
        super().__init__(buffer)
        self._teacher = teacher

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A minibatch, with the observations normalised as the buffer would have done."""
        teacher, model = self._teacher, self._teacher.model
        reader = teacher.reader
        states, leaves = reader.encode_states(reader.buffer.rows, reader.buffer.sample(teacher.rng, batch_size))
        standardized = model.standardize(states)
        with torch.no_grad():
            inputs = model.to_tensor(standardized)
            outputs = teacher.planner.sample_outputs(inputs, teacher.rng)
            rewards = REWARD_SCALE * teacher.planner.score_outputs(inputs, outputs)[:, None]
        batch = model.encoder.learner_observations.join(model.encoder.to_learner(standardized, leaves))
        observations = map_observations(env.normalize_obs(batch) if env else batch, self.buffer.to_torch)
        samples: Any = DictReplayBufferSamples if isinstance(batch, dict) else ReplayBufferSamples
        return samples(observations, outputs, observations, torch.ones_like(rewards), rewards)


def teach_rollout(buffer: Any, teacher: TeacherTrainer, transitions: np.ndarray) -> None:
    """Replace the returns and advantages of an on-policy rollout, whose actions and rewards stay as they are.

    Args:
        buffer: The learner's rollout buffer, once it has computed its own advantages.
        teacher: The trainer whose plan scores the actions.
        transitions: The rollout's records, by step and then by env.
    """
    model = teacher.model
    states, _ = teacher.reader.encode_states(transitions, np.arange(len(transitions)))
    with torch.no_grad():
        outputs = model.to_tensor(buffer.actions.reshape(len(states), -1))
        scores = teacher.planner.score_outputs(model.to_tensor(model.standardize(states)), outputs)
    buffer.returns = scores.cpu().numpy().reshape(buffer.values.shape)
    buffer.advantages = buffer.returns - buffer.values
