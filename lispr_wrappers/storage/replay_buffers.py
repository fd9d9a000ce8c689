"""Pickles an SB3 replay buffer without its unused rows. SB3's `load_replay_buffer` reads the result."""

import copy
import pickle
from pathlib import Path
from typing import Any

import numpy as np

# SB3 never reads the unused rows of these. A subclass's own array is trimmed only if its unused rows are zero.
SB3_ARRAYS = "observations", "next_observations", "actions", "rewards", "dones", "timeouts", "infos"


def pad_rows(rows: np.ndarray, row_count: int) -> np.ndarray:
    """Restores a trimmed array to `row_count` rows. Checkpoints refer to this function by its module and name."""
    array = np.zeros((row_count, *rows.shape[1:]), rows.dtype)
    if rows.dtype == object:  # HER's `infos`, whose entries are replaced and never mutated.
        array.fill({})
    array[: len(rows)] = rows
    return array


class _TrimmedArray:
    def __init__(self, array: np.ndarray, used_row_count: int) -> None:
        self._arguments = array[:used_row_count], len(array)

    def __reduce__(self) -> tuple[Any, ...]:
        return pad_rows, self._arguments


def save_replay_buffer(buffer: Any, path: Path) -> None:
    """Writes a file whose size follows the number of stored transitions."""
    # With `optimize_memory_usage`, the row at `pos` holds the last next observation.
    used_row_count = buffer.buffer_size if buffer.full else buffer.pos + 1

    def trim_array(name: str, value: Any) -> Any:
        if type(value) is dict:
            return {key: trim_array(name, item) for key, item in value.items()}
        if type(value) is not np.ndarray or value.shape[:1] != (buffer.buffer_size,):
            return value
        is_unused = name in SB3_ARRAYS or (value.dtype.kind in "biuf" and not value[used_row_count:].any())
        return _TrimmedArray(value, used_row_count) if is_unused else value

    trimmed = copy.copy(buffer)
    vars(trimmed).update({name: trim_array(name, value) for name, value in vars(trimmed).items()})
    with path.open("wb") as file:
        pickle.dump(trimmed, file, pickle.HIGHEST_PROTOCOL)
