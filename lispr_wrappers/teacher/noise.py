"""The perturbations of actions from which the world model learns what an action does."""

import numpy as np
from gymnasium import spaces

from lispr_wrappers.spaces.actions import Actions

CORRELATION = 0.7  # From one step to the next: a plant with lag filters white noise out.
# At each step, of drawing again whether noise is on. Without pauses a source may never settle.
SWITCH_PROBABILITY = 0.02


class NoiseProcess:
    """One env's `ActionNoise`."""

    def __init__(self, actions: Actions) -> None:
        self._actions, self._is_on, self._noise = actions, True, np.zeros(actions.space.shape)
        self.step_count = 0

    def perturb(
        self, action: np.ndarray, size: float, share: float, reach: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray | None:
        """The action with this step's noise, or `None` if there is none. `size` and `share` are as in `ActionNoise`."""
        space = self._actions.space
        self.step_count += 1
        if rng.random() < SWITCH_PROBABILITY:
            self._is_on = rng.random() < share
        if not self._is_on:
            return None
        if isinstance(space, spaces.Box):
            self._noise = CORRELATION * self._noise + (1 - CORRELATION**2) ** 0.5 * rng.standard_normal(space.shape)
            return self._actions.shift(action, size * reach.reshape(space.shape) * self._noise)
        is_redrawn = rng.random(space.shape) < size
        categories = space.start + rng.integers(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        return np.where(is_redrawn, categories, action).astype(space.dtype) if np.any(is_redrawn) else None
