"""Logged steps, validated against the env's spaces.

An action that exceeds a bound only by rounding, such as 3.142 for π, is clipped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from lispr_wrappers.spaces.observations import Leaves

REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float64)
FLAG_SPACE = spaces.Box(0, 1, (), np.bool_)  # type: ignore[arg-type]
# A bound printed with few digits may lie outside the space, by at most this share of the action range.
MAX_BOUND_ROUNDING = 0.01
FLOAT32_TOLERANCE = 1e-6


class LoggedSteps(NamedTuple):
    """Steps in the order of their episodes. Each array has one row for each step, in the dtype of its space.

    Attributes:
        observations: One array for each key of a `Dict` space, in the space's order, or else one array.
        truncations: True at the last step of every episode that did not terminate.
    """

    observations: Leaves
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Leaves
    terminations: np.ndarray
    truncations: np.ndarray

    @property
    def episode_starts(self) -> np.ndarray:
        """Whether each step is the first of its episode."""
        return np.append(True, (self.terminations | self.truncations)[:-1])


class Field(NamedTuple):
    """The unvalidated values of one logged quantity.

    Attributes:
        name: The prefix of error messages about the whole array.
        describe_cell: Names the cell at a row and a flat column index in error messages.
    """

    name: str
    values: np.ndarray
    describe_cell: Callable[[int, int], str]


def _check_cells(field: Field, is_valid: np.ndarray, describe_expected: Callable[[int], str]) -> None:
    if not is_valid.all():
        row, column = divmod(int(is_valid.argmin()), is_valid.shape[1])
        value = np.ravel(field.values[row])[column]
        actual = "NaN (a missing value)" if np.isnan(value) else str(value)
        raise ValueError(f"{field.describe_cell(row, column)}: expected {describe_expected(column)}, got {actual}.")


def _flatten_rows(field: Field, space: Any, row_count: int) -> np.ndarray:
    """The values as a matrix, after checking their type and shape. Axes of length 1 may be added or omitted."""
    values = field.values
    if values.dtype.kind not in "fiub":
        raise ValueError(f"{field.name}: expected numbers, got dtype {values.dtype}.")
    actual_axes, expected_axes = ([size for size in shape if size != 1] for shape in (values.shape[1:], space.shape))
    if values.shape[:1] != (row_count,) or actual_axes != expected_axes:
        raise ValueError(
            f"{field.name}: expected shape {(row_count, *space.shape)}, one row for each step, got {values.shape}."
        )
    rows = values.reshape(row_count, -1)
    if rows.dtype.kind == "f":
        _check_cells(field, np.isfinite(rows), lambda _: "a finite number")
    return rows


def _get_bounds(space: Any) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(space, spaces.Box):
        return space.low.ravel(), space.high.ravel()
    if isinstance(space, spaces.MultiBinary):
        return np.zeros(space.shape, int).ravel(), np.ones(space.shape, int).ravel()
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return np.ravel(space.start), np.ravel(space.start + counts - 1)


def _check_integers(field: Field, rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> None:
    is_valid = (rows >= low) & (rows <= high)
    if rows.dtype.kind == "f":
        is_valid &= rows == np.rint(rows)
    _check_cells(field, is_valid, lambda column: f"an integer from {int(low[column])} to {int(high[column])}")


def _cast_observations(field: Field, space: Any, row_count: int) -> np.ndarray:
    """A `Box` value only has to fit the dtype, since sensors do exceed their declared range."""
    rows = _flatten_rows(field, space, row_count)
    if space.dtype.kind == "f":
        limit = np.finfo(space.dtype).max
        _check_cells(field, (rows >= -limit) & (rows <= limit), lambda _: f"a number that fits {space.dtype}")
    elif not isinstance(space, spaces.Box) or space.dtype.kind == "b":
        _check_integers(field, rows, *_get_bounds(space))
    elif rows.dtype != space.dtype:
        limits = np.iinfo(space.dtype)
        _check_integers(field, rows, np.full(rows.shape[1], limits.min), np.full(rows.shape[1], limits.max))
    return rows.astype(space.dtype, copy=False).reshape(row_count, *space.shape)


def _cast_actions(field: Field, space: Any, row_count: int) -> np.ndarray:
    rows, (low, high) = _flatten_rows(field, space, row_count), _get_bounds(space)
    if space.dtype.kind != "f":
        _check_integers(field, rows, low, high)
        return rows.astype(space.dtype, copy=False).reshape(row_count, *space.shape)
    clipped = np.clip(rows, low, high)
    is_valid = clipped == rows
    outside = np.nonzero(~is_valid)
    values, bounds = rows[outside].astype(np.float64), clipped[outside].astype(np.float64)
    action_range = (high.astype(np.float64) - low)[outside[1]]
    tolerance = FLOAT32_TOLERANCE * np.maximum(abs(bounds), action_range)
    is_rounded_bound = np.any([abs(values - bounds.round(decimals)) <= tolerance for decimals in range(16)], axis=0)
    is_valid[outside] = is_rounded_bound & (abs(values - bounds) <= MAX_BOUND_ROUNDING * action_range + tolerance)
    _check_cells(field, is_valid, lambda column: f"an action from {low[column]:g} to {high[column]:g}")
    return clipped.astype(space.dtype, copy=False).reshape(row_count, *space.shape)


def cast_flags(field: Field, row_count: int) -> np.ndarray:
    """Booleans from values that must be 0 or 1."""
    return _cast_observations(field, FLAG_SPACE, row_count)


def build_steps(
    observations: Sequence[Field],
    actions: Field,
    rewards: Field,
    next_observations: Sequence[Field],
    terminations: np.ndarray,
    truncations: np.ndarray,
    leaf_spaces: Sequence[spaces.Space],
    action_space: spaces.Space,
) -> LoggedSteps:
    """Validates the fields, and truncates an episode wherever a step does not start at the previous step's end."""
    row_count = len(terminations)
    leaves, next_leaves = (
        tuple(_cast_observations(field, space, row_count) for field, space in zip(fields, leaf_spaces, strict=True))
        for fields in (observations, next_observations)
    )
    is_last = np.append(truncations[:-1], True)
    for leaf, next_leaf in zip(leaves, next_leaves, strict=True):
        is_last[:-1] |= (next_leaf[:-1] != leaf[1:]).any(axis=tuple(range(1, leaf.ndim)))
    return LoggedSteps(
        leaves,
        _cast_actions(actions, action_space, row_count),
        _cast_observations(rewards, REWARD_SPACE, row_count),
        next_leaves,
        terminations,
        is_last & ~terminations,
    )
