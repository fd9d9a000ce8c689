"""Actions in their three forms: as the env takes them, as the learner gives them, and as G reads them."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lispr_wrappers.spaces.observations import LEAF_SPACES, Flattener, is_finite

FULL_REACH = 2.0  # From one bound to the other, in the units of `Actions.to_features`.


class Actions:
    """An env's action space, for a learner that proposes whole actions.

    Args:
        space: The env's action space.
        max_deviation: The largest distance from the source's action in the env's units, for all dimensions or for each.

    Attributes:
        learner_space: What the learner is shown. It differs from `space` only where SB3 would go wrong: SB3 counts
            categories from 0, and would store an integer `Box` action, scaled to [-1, 1], as an integer.
    """

    def __init__(self, space: spaces.Space, max_deviation: Any = None) -> None:
        if not isinstance(space, LEAF_SPACES):
            raise TypeError(f"Expected Box, Discrete, MultiDiscrete or MultiBinary actions, got {space}.")
        self.space: Any = space
        self.learner_space: Any = space
        self.flatten = Flattener(space)
        self._is_box = isinstance(space, spaces.Box)
        self._is_integer = self.space.dtype.kind != "f"
        self._start: Any = getattr(space, "start", 0)
        self._choices = range(space.start, space.start + space.n) if isinstance(space, spaces.Discrete) else ()
        self._is_shifted = bool(np.any(self._start))
        if isinstance(space, spaces.Box):
            if not space.is_bounded():
                raise ValueError(f"Expected finite action bounds, got {space}. Give the env's Box its real limits.")
            self._middle = (space.high.astype(np.float64) + space.low) / 2
            self._reach = np.where(space.high > space.low, space.high - self._middle, 1.0)
            if self._is_integer:
                self.learner_space = spaces.Box(space.low.astype(np.float32), space.high.astype(np.float32))
        elif isinstance(space, spaces.Discrete):
            self.learner_space = spaces.Discrete(space.n) if space.start else space
        elif isinstance(space, spaces.MultiDiscrete):
            self.learner_space = spaces.MultiDiscrete(space.nvec) if space.start.any() else space
        self.max_deviation = None if max_deviation is None else self._resolve_max_deviation(max_deviation)

    def _resolve_max_deviation(self, max_deviation: Any) -> np.ndarray:
        """One value for each dimension, lowered so that rounding to the space's dtype cannot exceed it."""
        space, values = self.space, np.array(max_deviation, np.float64)
        if values.ndim and values.size != np.prod(space.shape):
            raise ValueError(f"Expected one max_deviation, or one for each dimension of {space}, got {max_deviation}.")
        values = values.reshape(space.shape) if values.ndim else np.full(space.shape, values)
        if self._is_integer:
            return np.floor(values)
        return np.maximum(values - np.spacing(np.maximum(np.abs(space.low), np.abs(space.high))), 0)

    @property
    def max_reach(self) -> Any:
        """The largest change of each dimension, in the units of `to_features`."""
        if self.max_deviation is None or not self._is_box:
            return FULL_REACH
        return np.minimum(self.max_deviation / self._reach, FULL_REACH).ravel()

    def limit(self, actions: np.ndarray, source_actions: np.ndarray) -> np.ndarray:
        """Actions within `max_deviation` of the source's. A category beyond it becomes the source's, which is valid."""
        if (bound := self.max_deviation) is None:
            return actions
        low, high = source_actions - bound, source_actions + bound
        if self._is_box:
            return self._clip_and_cast(np.minimum(np.maximum(actions, low), high))
        return np.where((actions < low) | (actions > high), source_actions, actions)

    @property
    def resolution(self) -> Any:
        """The step between two actions of an integer `Box` in the units of `to_features`, and 0 for other spaces."""
        return 1 / self._reach.ravel() if self._is_box and self._is_integer else 0.0

    def cast(self, value: Any) -> np.ndarray:
        """Makes whatever a controller returned into a new array of the space, clipped to a `Box`'s bounds.

        Raises:
            ValueError: If it is no number, has another shape, is not finite or names no category of the space.
        """
        if (
            type(value) in (int, np.int64) and int(value) in self._choices
        ):  # The commonest case, at a tenth of the cost.
            return np.array(value, self.space.dtype)
        array = np.asarray(value.detach().cpu() if hasattr(value, "detach") else value)  # A tensor.
        if array.dtype.kind not in "fiub":
            raise ValueError(f"expected numbers in {self.space}, got {value!r}")
        if array.shape != self.space.shape:
            if array.squeeze().shape != tuple(n for n in self.space.shape if n != 1):
                raise ValueError(f"expected shape {self.space.shape} for {self.space}, got shape {array.shape}")
            array = array.reshape(self.space.shape)
        if array.dtype.kind == "f" and not is_finite(array):
            raise ValueError(f"expected a finite action, got {array}")
        if self._is_box:
            return self._clip_and_cast(array)
        action = array.astype(self.space.dtype)
        if not (self.space.contains(action) and (array.dtype == action.dtype or np.array_equal(action, array))):
            raise ValueError(f"expected an action in {self.space}, got {array}")
        return action

    def copy_or_cast(self, value: Any) -> np.ndarray:
        """A cheaper `cast` for one row of a batch. It leaves a float `Box` action to be checked by `cast_batch`."""
        array = np.array(value) if self._is_box and type(value) in (np.ndarray, list) else None
        is_plain = array is not None and array.shape == self._middle.shape and array.dtype.kind == "f"
        return array if is_plain else self.cast(value)  # type: ignore[return-value]

    def cast_batch(self, rows: list[np.ndarray]) -> np.ndarray | None:
        """The actions for results of `copy_or_cast`, or `None` if one is not finite."""
        batch = np.array(rows)
        return batch if not self._is_box else self._clip_and_cast(batch) if is_finite(batch) else None

    def _clip_and_cast(self, array: np.ndarray) -> np.ndarray:
        clipped = np.minimum(np.maximum(array, self.space.low), self.space.high)
        return (np.rint(clipped) if self._is_integer else clipped)[...].astype(self.space.dtype)

    def to_features(self, batch: np.ndarray) -> np.ndarray:
        """A batch of env actions as rows of floats in [-1, 1]."""
        return self.flatten((batch - self._middle) / self._reach if self._is_box else batch)

    def from_learner(self, proposal: np.ndarray, source_action: np.ndarray) -> np.ndarray:
        """The env action that the learner's output stands for. Takes one action or a batch."""
        if self._is_box:
            return self._clip_and_cast(proposal)
        return (proposal + self._start if self._is_shifted else proposal)[...].astype(self.space.dtype)

    def shift(self, actions: np.ndarray, changes: np.ndarray) -> np.ndarray:
        """`Box` actions plus changes in the units of `to_features`, within the bounds."""
        return self._clip_and_cast(actions + changes * self._reach)

    def to_learner(self, action: np.ndarray, source_action: np.ndarray | None = None) -> np.ndarray:
        """The inverse of `from_learner`. By default `action` is the source's."""
        return action - self._start if self._is_shifted else action


class ScaledActions(Actions):
    """A `Box` of actions, for a learner that proposes whole actions scaled to [-1, 1]."""

    def __init__(self, space: spaces.Box, max_deviation: Any = None) -> None:
        super().__init__(space, max_deviation)
        self.learner_space = spaces.Box(-1.0, 1.0, space.shape, np.float32)

    def from_learner(self, proposal: np.ndarray, source_action: np.ndarray) -> np.ndarray:
        return self.shift(self._middle, proposal)

    def to_learner(self, action: np.ndarray, source_action: np.ndarray | None = None) -> np.ndarray:
        return (action - self._middle) / self._reach


class Corrections(ScaledActions):
    """A `Box` of actions, for a learner that proposes a correction to the source's action.

    A correction of 0 is the source's action, and ±1 goes from there to a bound or to `max_deviation`. So an untrained
    learner starts near the source, yet can reach every permitted action.
    """

    def _measure_distances(self, is_upwards: np.ndarray, source_action: np.ndarray) -> np.ndarray:
        """The signed distances from the source's action to the farthest permitted one."""
        distances = np.subtract(np.where(is_upwards, self.space.high, self.space.low), source_action, dtype=np.float64)
        bound = self.max_deviation
        return distances if bound is None else np.minimum(np.maximum(distances, -bound), bound)

    def from_learner(self, proposal: np.ndarray, source_action: np.ndarray) -> np.ndarray:
        return self._clip_and_cast(
            source_action + np.abs(proposal) * self._measure_distances(proposal > 0, source_action)
        )

    def to_learner(self, action: np.ndarray, source_action: np.ndarray | None = None) -> np.ndarray:
        if source_action is None:
            return np.zeros(action.shape, np.float32)
        changes = np.subtract(action, source_action, dtype=np.float64)
        sizes = np.maximum(np.abs(self._measure_distances(changes > 0, source_action)), np.abs(changes))
        return (changes / np.where(sizes > 0, sizes, 1)).astype(np.float32)
