"""Relabels each minibatch of an off-policy recovery option with the current predictor."""

import copy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.vec_env import VecNormalize

from lispr_wrappers.gating.gate import Gate, compute_recovery_bonus
from lispr_wrappers.sb3.preprocessing import Stage, undo_stages


def _to_learner_units(values: np.ndarray, env: VecNormalize | None) -> np.ndarray:
    """Values in the units of the learner's rewards. They are not clipped as those are: each sums many."""
    scale = np.sqrt(env.ret_rms.var + env.epsilon) if env is not None and env.norm_reward else 1.0
    return (values / scale).astype(np.float32)


def map_observations(observations: Any, function: Any) -> Any:
    """Apply a function to a batch of observations, or to each entry of a `Dict` of them."""
    is_dict = isinstance(observations, dict)
    return {key: function(part) for key, part in observations.items()} if is_dict else function(observations)


def _to_numpy(observations: Any) -> Any:
    return map_observations(observations, lambda tensor: tensor.cpu().numpy())


class _RewardsOnly:
    """A proxy for `VecNormalize` in `sample`. G needs raw observations, and clipping cannot be undone."""

    def __init__(self, env: VecNormalize) -> None:
        self.normalize_reward = env.normalize_reward

    def normalize_obs(self, observations: Any) -> Any:
        return observations


class BufferView:
    """A proxy for a replay buffer during updates, which changes its samples but not the buffer."""

    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer

    def __getattr__(self, name: str) -> Any:
        return getattr(self.buffer, name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return copy.copy, (self.buffer,)  # Whoever saves the learner's buffer during an update gets the real one.


class RecoveryView(BufferView):
    """Equations 4 and 5: a sample ends on entering the initiation set, with G(s′).

    An n-step sample is ended by its last state only. If it entered the set earlier, the rewards that follow in the
    window are those of the source, which acts there, so they and the bootstrap estimate that same G.

    Args:
        buffer: The learner's replay buffer.
        gate: The training gate, with the current G.
        stages: The preprocessing that the buffer's observations have had.
        gamma: The discount of a one-step sample.
    """

    def __init__(self, buffer: Any, gate: Gate, stages: list[Stage], gamma: float) -> None:
        super().__init__(buffer)
        self._gate, self._stages, self._gamma = gate, stages, gamma

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """A relabelled minibatch, normalised as the buffer would have done."""
        batch = self.buffer.sample(batch_size, env=env and _RewardsOnly(env))
        leaves = undo_stages(self._stages, self._gate.predictor.observations, _to_numpy(batch.next_observations))
        is_inside, values = compute_recovery_bonus(self._gate, leaves)

        def to_tensor(array: np.ndarray) -> torch.Tensor:
            return torch.as_tensor(array, device=batch.rewards.device)

        ends = to_tensor(is_inside.astype(np.float32))[:, None] * (1 - batch.dones)
        discounts = self._gamma if batch.discounts is None else batch.discounts
        rewards = batch.rewards + ends * discounts * to_tensor(_to_learner_units(values, env))[:, None]
        batch = batch._replace(rewards=rewards, dones=batch.dones + ends)
        if env is None:
            return batch
        fields = ("observations", "next_observations")
        normalised = {field: env.normalize_obs(_to_numpy(getattr(batch, field))) for field in fields}
        return batch._replace(**{field: map_observations(arrays, to_tensor) for field, arrays in normalised.items()})
