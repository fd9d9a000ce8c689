"""Logs that are a table with one row for each step."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pydantic
from gymnasium import spaces

from lispr_wrappers.logs.steps import Field, LoggedSteps, build_steps, cast_flags
from lispr_wrappers.spaces.observations import Observations

ColumnNames = Annotated[
    list[str], pydantic.BeforeValidator(lambda names: [names] if isinstance(names, str | int) else names)
]


class LogTable(pydantic.BaseModel):
    """A CSV or Parquet file with one row for each step, in time order, and the names of its columns.

    A CSV file may be UTF-8, UTF-16 or Windows-1252, delimited by commas, semicolons, tabs or `|`. Decimal commas,
    thousands separators, a preamble, a units row and empty rows are accepted. Column names ignore case and spacing.
    Flags may be 0/1, true/false or yes/no. Interleaved episode ids, as from a vector env, are grouped.

    Attributes:
        path: The file. It is read as Parquet if its suffix is `.parquet` or `.pq`.
        observations: One column for each element of the observation. For a `Dict` space, such a list for each key.
        actions: One column for each element of the action that was applied after that observation.
        reward: The reward for that action.
        next_observations: As `observations`. By default the next row's observation, so the last row of an episode
            that did not terminate is only an observation.
        episode: An episode id of any type.
        terminated: Whether the step reached a terminal state.
        truncated: Whether the episode was cut off after the step.
        time: The timestamps. A gap in them truncates the episode. By default every other column of dates or times
            is used, and with `False` none.
        decimal: The decimal separator of a CSV file, if its numbers do not show it.
    """

    model_config = pydantic.ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    path: Path
    observations: ColumnNames | dict[str, ColumnNames]
    actions: ColumnNames
    reward: str
    next_observations: ColumnNames | dict[str, ColumnNames] | None = None
    episode: str | None = None
    terminated: str | None = None
    truncated: str | None = None
    time: str | Literal[False] | None = None
    decimal: Literal[".", ","] | None = None


def _check_column_count(key: str, names: list[str], space: Any) -> list[str]:
    if len(names) != math.prod(space.shape):
        raise ValueError(f"logs.{key}: expected {math.prod(space.shape)} columns for {space}, got {names}.")
    return names


def _group_by_leaf(key: str, names: list[str] | dict[str, list[str]], observations: Observations) -> list[list[str]]:
    if observations.keys is None and isinstance(names, list):
        return [_check_column_count(key, names, observations.space)]
    if isinstance(names, list) or set(names) != set(observations.keys or ()):
        expected = f"columns for each of the keys {observations.keys}" if observations.keys else "a list of columns"
        raise ValueError(f"logs.{key}: expected {expected}, got {names}.")
    leaves = zip(observations.keys or (), observations.leaves, strict=True)
    return [_check_column_count(f"{key}.{name}", names[name], space) for name, space in leaves]


def _order_rows(episode_ids: np.ndarray) -> np.ndarray:
    """Groups the rows by episode if episodes are interleaved, as in the log of a vector env.

    Otherwise the order is kept, so that an id that recurs in concatenated logs starts a new episode.
    """
    is_interleaved = 2 * np.count_nonzero(np.diff(episode_ids)) > len(episode_ids)
    return np.argsort(episode_ids, kind="stable") if is_interleaved else np.arange(len(episode_ids))


def read_table(table: LogTable, observations: Observations, action_space: spaces.Space) -> LoggedSteps:
    """Reads the named columns, and pairs each row with its next observation."""
    from lispr_wrappers.logs.columns import read_columns  # Needs an extra.
    from lispr_wrappers.logs.timestamps import find_gaps

    leaf_names = next_leaf_names = _group_by_leaf("observations", table.observations, observations)
    if table.next_observations is not None:
        next_leaf_names = _group_by_leaf("next_observations", table.next_observations, observations)
    step_names = [*_check_column_count("actions", table.actions, action_space), table.reward]
    flag_names = [name for name in (table.terminated, table.truncated) if name is not None]
    names = [name for group in (*leaf_names, *next_leaf_names, step_names, flag_names) for name in group]
    time = table.time if table.next_observations is None else False  # A row is then a whole transition.
    columns = read_columns(table.path, list(dict.fromkeys(names)), table.episode, table.decimal, time)

    def select_field(names: list[str], rows: np.ndarray, shape: Any = ()) -> Field:
        values = np.stack([columns.numbers[name][rows] for name in names], axis=1).reshape(len(rows), *shape)
        return Field(str(table.path), values, lambda row, column: columns.describe_cell(names[column], rows[row]))

    def select_leaves(groups: list[list[str]], rows: np.ndarray) -> list[Field]:
        return [select_field(names, rows, leaf.shape) for names, leaf in zip(groups, observations.leaves, strict=True)]

    # The arrays below are indexed by position in `order`.
    order = _order_rows(columns.episode_ids)
    has_step = np.any([~np.isnan(columns.numbers[name][order]) for name in step_names], axis=0)
    terminations, truncations = np.zeros((2, len(order)), bool)
    for flags, name in ((terminations, table.terminated), (truncations, table.truncated)):
        if name is not None:
            field = select_field([name], order)
            is_omitted = np.isnan(field.values) & ~has_step
            flags[:] = cast_flags(field._replace(values=np.where(is_omitted, 0, field.values)), len(order))
    is_last_of_id = np.append(np.diff(columns.episode_ids[order]) != 0, True)
    is_flagged = terminations | truncations
    for name, cells in columns.times.items():
        label = f"{table.path}, column {name!r}"
        is_last_of_id[:-1] |= find_gaps(label, cells.take(order), ~(is_last_of_id | is_flagged)[:-1], bool(time))
    # A row with no action and no reward at the end of an episode holds its final observation.
    is_final_observation = ~has_step & (is_last_of_id | is_flagged | np.append(False, is_flagged[:-1]))
    precedes_final = np.append(is_final_observation[1:], False) & ~is_last_of_id & ~is_final_observation
    terminations |= precedes_final & np.append(terminations[1:], False)
    ends_episode = is_last_of_id | is_flagged | precedes_final
    is_step, next_positions = ~is_final_observation, np.arange(len(order))
    if table.next_observations is None:
        has_next = ~ends_episode | precedes_final
        # A terminal state has no value, so a terminating step is complete without its next observation.
        is_step &= has_next | terminations
        next_positions += has_next
    if not is_step.any():
        raise ValueError(f"{table.path}: expected at least one step with a next observation, got {len(order)} rows.")
    rows = order[is_step]
    return build_steps(
        select_leaves(leaf_names, rows),
        select_field(table.actions, rows, action_space.shape),
        select_field([table.reward], rows),
        select_leaves(next_leaf_names, order[next_positions[is_step]]),
        terminations[is_step],
        (ends_episode | np.append(~is_step[1:], True))[is_step],
        observations.leaves,
        action_space,
    )
