"""MaxQInit for a stock DQN."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3 import DQN

BATCH_SIZE, LEARNING_RATE = 256, 1e-3


def max_q_init(model: DQN, earlier: Sequence[DQN], observations: Any = None, updates: int = 2000) -> float:
    """Fits a new DQN's Q-network, and its target, to the maximum of earlier tasks' Q-functions.

    Args:
        model: The new learner. Its optimiser and its random streams are not touched.
        earlier: Trained on tasks with the same spaces and discount.
        observations: A batch of those at which to fit. By default, all in the earlier models' replay buffers.
        updates: Gradient steps.

    Returns:
        The root mean square error of the fit on the last minibatch.
    """
    if not earlier or updates < 1:
        raise ValueError(f"Expected at least one earlier model and one update, got {len(earlier)} and {updates}.")
    for dqn in (model, *earlier):
        if not isinstance(dqn, DQN):
            raise TypeError(f"Expected SB3's DQN, got {type(dqn).__name__}.")
        if dqn.get_vec_normalize_env() is not None:
            raise ValueError("Q-functions behind VecNormalize are each in their own units. Train without it.")
        for name in ("observation_space", "action_space", "gamma"):
            if getattr(dqn, name) != getattr(model, name):
                raise ValueError(
                    f"Expected the {name} {getattr(model, name)} in every model, got {getattr(dqn, name)}."
                )
    if observations is None:
        observations = _collect_stored_observations(earlier)
    is_dict, rng = isinstance(observations, dict), np.random.default_rng(model.seed)
    count = len(next(iter(observations.values())) if is_dict else observations)
    optimizer = torch.optim.Adam(model.q_net.parameters(), LEARNING_RATE)
    for _ in range(updates):
        rows = rng.integers(count, size=BATCH_SIZE)
        batch = {key: part[rows] for key, part in observations.items()} if is_dict else observations[rows]
        with torch.no_grad():
            values = [dqn.q_net(dqn.policy.obs_to_tensor(batch)[0]).to(model.device) for dqn in earlier]
        loss = torch.nn.functional.mse_loss(
            model.q_net(model.policy.obs_to_tensor(batch)[0]), torch.stack(values).amax(0)
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.q_net_target.load_state_dict(model.q_net.state_dict())
    return loss.item() ** 0.5


def _collect_stored_observations(models: Sequence[Any]) -> Any:
    buffers = [model.replay_buffer for model in models if model.replay_buffer.size()]
    if not buffers:
        raise ValueError("The earlier models' replay buffers are empty. Load them, or pass `observations`.")

    def concatenate_filled(arrays: list[np.ndarray], space: Any) -> np.ndarray:
        filled = (array[: buffer.size()] for array, buffer in zip(arrays, buffers, strict=True))
        return np.concatenate([array.reshape(-1, *space.shape) for array in filled])

    space = models[0].observation_space
    if isinstance(buffers[0].observations, dict):
        return {key: concatenate_filled([buffer.observations[key] for buffer in buffers], space[key]) for key in space}
    return concatenate_filled([buffer.observations for buffer in buffers], space)
