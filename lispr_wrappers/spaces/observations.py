"""Observations as the buffer and the success predictor hold them: a tuple of arrays, one for each leaf of the space."""

import copy
import math
from typing import Any

import numpy as np
from gymnasium import spaces

Leaves = tuple[np.ndarray, ...]
LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
MIN_IMAGE_SIDE = 8  # Anything smaller is a grid of numbers, which a convolution does not help with.


def is_image(space: spaces.Space) -> bool:
    """Whether a leaf holds 8-bit images, with their channels first or last."""
    return (
        isinstance(space, spaces.Box)
        and space.dtype == np.uint8
        and len(space.shape) == 3
        and sorted(space.shape)[1] >= MIN_IMAGE_SIDE
    )


def copy_observation(observation: Any) -> Any:
    """A deep copy of an observation, in the types that the env gave it."""
    if type(observation) is np.ndarray:
        return observation.copy()
    if type(observation) is dict:
        return {key: copy_observation(value) for key, value in observation.items()}
    return observation if isinstance(observation, int | float | np.generic) else copy.deepcopy(observation)


def copy_row(batch: Any, row: int) -> Any:
    """A copy of one observation of a batch, in the batch's own dtype."""
    if isinstance(batch, dict):
        return {key: copy_row(value, row) for key, value in batch.items()}
    return copy_observation(batch[row])


def _to_batch(value: Any, leaf: Any) -> np.ndarray:
    array, shape = np.array(value, leaf.dtype), leaf.shape
    if array.shape == shape:
        return array[None]
    if array.shape[1:] == shape:
        return array
    if array.ndim == 0 and math.prod(shape) == 1:
        return array.reshape(1, *shape)
    raise ValueError(f"Expected an observation of shape {shape} or a batch of them, got {array.shape}.")


class Flattener:
    """Turns a batch of one leaf's values into rows of floats, one-hot where the leaf is categorical."""

    def __init__(self, space: spaces.Space, dtype: Any = np.float32) -> None:
        self.size, self._dtype = spaces.flatdim(space), dtype
        self._parts: np.ndarray | None = None
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            counts = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).astype(np.int64)
            # For each column, the part of the value that it reads and the category that it stands for.
            self._parts = np.repeat(np.arange(len(counts)), counts)
            self._categories = np.arange(self.size) - (np.cumsum(counts) - counts - np.ravel(space.start))[self._parts]

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        rows = batch.reshape(len(batch), -1)
        if self._parts is not None:
            rows = (rows if rows.shape[1] == 1 else rows[:, self._parts]) == self._categories
        return rows.astype(self._dtype)


class Observations:
    """Splits the observations of one space into leaves."""

    def __init__(self, space: spaces.Space) -> None:
        self.space = space
        self.keys = list(space.spaces) if isinstance(space, spaces.Dict) else None
        self.leaves: list[Any] = list(space.spaces.values()) if isinstance(space, spaces.Dict) else [space]
        if not all(isinstance(leaf, LEAF_SPACES) for leaf in self.leaves):
            raise TypeError(
                f"Expected Box, Discrete, MultiDiscrete or MultiBinary observations, or one Dict of them, got {space}. "
                "Put gymnasium.wrappers.FlattenObservation around the env first."
            )
        self.dtype = np.dtype([(str(i), leaf.dtype, leaf.shape) for i, leaf in enumerate(self.leaves)])

    def split(self, observation: Any) -> Leaves:
        """Copies one observation, or a batch of them, into leaves that have a batch axis."""
        if self.keys is None:
            return (_to_batch(observation, self.leaves[0]),)
        return tuple([_to_batch(observation[key], leaf) for key, leaf in zip(self.keys, self.leaves, strict=True)])

    def is_batch(self, observation: Any) -> bool:
        """Whether the observation has a batch axis."""
        first = observation if self.keys is None else observation[self.keys[0]]
        return np.ndim(first) > len(self.leaves[0].shape)

    def join(self, leaves: Leaves, row: int | slice = slice(None)) -> Any:
        """The inverse of `split`: a copy of the whole batch, or of one row, as the env would give it."""
        if self.keys is None:
            return leaves[0][row].copy()
        return {key: leaf[row].copy() for key, leaf in zip(self.keys, leaves, strict=True)}

    def gather(self, column: np.ndarray, rows: np.ndarray) -> Leaves:
        """Takes rows from an array of this space's `dtype`."""
        return tuple(column[str(i)][rows] for i in range(len(self.leaves)))


def is_finite(array: np.ndarray) -> bool:
    """Whether `array` has no NaN or infinity. It is false for a traced array, whose values are unknown."""
    # This runs at every step, and counting is faster than numpy's `all`.
    return isinstance(array, np.ndarray | np.generic) and np.count_nonzero(np.isfinite(array)) == array.size


def are_all_finite(leaves: Leaves) -> bool:
    """Whether no leaf holds a NaN or an infinity."""
    for leaf in leaves:  # noqa: SIM110 (this runs at every step, and a generator is slower)
        if leaf.dtype.kind == "f" and not is_finite(leaf):
            return False
    return True
