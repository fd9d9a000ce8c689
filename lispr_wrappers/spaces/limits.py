"""Hard limits on what the learner may do. They hold in training, in tests and in saved policies.

The learner's outputs from −1 to 1 map into `max_deviation`. With HER, `VecFrameStack` or `RecurrentPPO` in a default
wrapper, its actions are clipped instead. The distance between two categories is that between their indices.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from lispr_wrappers.spaces.observations import Leaves, Observations

SafetyCheck = Callable[[Any, Any], bool]


def get_bounds(leaf: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """The lowest and highest valid values of a leaf, or `None` if its dtype can hold no others."""
    if isinstance(leaf, spaces.MultiBinary):
        return None
    if not isinstance(leaf, spaces.Box):
        return leaf.start, leaf.start + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    lowest, highest = (0, 255) if leaf.dtype == np.uint8 else (-np.inf, np.inf)
    return None if (leaf.low == lowest).all() and (leaf.high == highest).all() else (leaf.low, leaf.high)


class ObservationBounds:
    """Finds the observations that are outside the env's declared space."""

    def __init__(self, observations: Observations) -> None:
        self._bounds = {index: bounds for index, leaf in enumerate(observations.leaves) if (bounds := get_bounds(leaf))}

    def find_outside(self, leaves: Leaves) -> Any:
        """A mask over the batch, or `False` if the space has no bounds."""
        is_outside: Any = False
        for index, (low, high) in self._bounds.items():
            leaf = leaves[index]
            is_outside = is_outside | ((leaf < low) | (leaf > high)).reshape(len(leaf), -1).any(axis=1)
        return is_outside


def find_unsafe(
    is_safe: SafetyCheck, observations: Observations, leaves: Leaves, actions: np.ndarray, is_proposed: Any
) -> np.ndarray:
    """A mask of the rows in `is_proposed` whose action the user's check vetoes. Its exceptions propagate."""
    is_unsafe = np.zeros(len(actions), bool)
    for row in np.flatnonzero(is_proposed).tolist():
        answer = is_safe(observations.join(leaves, row), actions[row].copy())
        if np.asarray(answer).dtype != bool or np.size(answer) != 1:
            raise TypeError(f"Expected is_safe(observation, action) to return one bool, got {answer!r}.")
        is_unsafe[row] = not answer
    return is_unsafe
