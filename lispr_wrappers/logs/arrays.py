"""Logs that are arrays: a mapping, an .npz file or a Minari dataset.

Arrays are in the env's units, and a `Dict` space has `observations.KEY` and `next_observations.KEY`. An episode is
truncated where a next observation differs from the observation in the following row.
"""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from lispr_wrappers.logs.steps import Field, LoggedSteps, build_steps, cast_flags
from lispr_wrappers.spaces.observations import Observations


def _flatten_keys(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces `{"observations": {"KEY": array}}` by `{"observations.KEY": array}`."""
    flat: dict[str, Any] = {}
    for name, value in arrays.items():
        flat |= {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, Mapping) else {name: value}
    return flat


def _get_array_names(name: str, observations: Observations) -> list[str]:
    return [name] if observations.keys is None else [f"{name}.{key}" for key in observations.keys]


def _read_arrays(
    arrays: Mapping[str, Any], origin: str, observations: Observations, action_space: spaces.Space
) -> LoggedSteps:
    def read_field(name: str) -> Field:
        if name not in arrays:
            raise ValueError(f"{origin}: expected an array {name!r}, got only {list(arrays)}.")
        try:
            values = np.atleast_1d(arrays[name])
        except ValueError as error:  # Rows of different lengths, or pickled objects.
            raise ValueError(f"{origin}, array {name!r}: expected a rectangular numeric array: {error}") from error

        def describe_cell(row: int, column: int) -> str:
            return f"{origin}, array {name!r}, row {row}" + (f", column {column}" if values.ndim > 1 else "")

        return Field(f"{origin}, array {name!r}", values, describe_cell)

    fields = [read_field(name) for name in _get_array_names("observations", observations)]
    actions, rewards = read_field("actions"), read_field("rewards")
    next_fields = [read_field(name) for name in _get_array_names("next_observations", observations)]
    flags = read_field("terminations"), read_field("truncations")
    # The median is the count that most arrays have, so the error names the array that differs.
    row_count = int(np.median([len(field.values) for field in (fields[0], actions, rewards, *flags)]))
    if not row_count:
        raise ValueError(f"{origin}: expected at least one step, got empty arrays.")
    terminations, truncations = (cast_flags(field, row_count) for field in flags)
    return build_steps(
        fields, actions, rewards, next_fields, terminations, truncations, observations.leaves, action_space
    )


def read_mapping(arrays: Mapping[str, Any], observations: Observations, action_space: spaces.Space) -> LoggedSteps:
    """Reads arrays by name. `Dict` observations are a nested mapping, or arrays named `observations.KEY`."""
    return _read_arrays(_flatten_keys(arrays), "logs", observations, action_space)


def read_npz(path: Path, observations: Observations, action_space: spaces.Space) -> LoggedSteps:
    """Reads a file from `numpy.savez`, without unpickling anything."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            return _read_arrays(arrays, str(path), observations, action_space)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"{path}: expected a complete file from numpy.savez: {error}") from error


def load_minari_dataset(dataset_id: str) -> Any:
    """A dataset from Minari's local storage."""
    try:
        import minari
    except ImportError as error:
        raise ValueError(
            f"The Minari dataset {dataset_id} needs the extra: pip install 'lispr-wrappers[minari]'"
        ) from error
    try:
        return minari.load_dataset(dataset_id, download=False)
    except FileNotFoundError as error:
        raise FileNotFoundError(
            f"There is no local Minari dataset {dataset_id}. Run `minari download {dataset_id}` first."
        ) from error


def read_minari(dataset: Any, observations: Observations, action_space: spaces.Space) -> LoggedSteps:
    """Concatenates the episodes of a `MinariDataset`. Each has one more observation than it has steps."""
    parts: dict[str, list[np.ndarray]] = {}
    for episode in dataset.iterate_episodes():
        arrays = {"actions": episode.actions, "rewards": episode.rewards, "terminations": episode.terminations}
        arrays["truncations"] = np.append(episode.truncations[:-1], True)
        for name, values in _flatten_keys({"observations": episode.observations}).items():
            arrays |= {name: values[:-1], f"next_{name}": values[1:]}
        for name, values in arrays.items():
            parts.setdefault(name, []).append(values)
    arrays = {name: np.concatenate(values) for name, values in parts.items()}
    return _read_arrays(arrays, f"Minari dataset {dataset.id}", observations, action_space)
