"""Reads logs in any supported format."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gymnasium import spaces

from lispr_wrappers.logs.arrays import load_minari_dataset, read_mapping, read_minari, read_npz
from lispr_wrappers.logs.steps import LoggedSteps
from lispr_wrappers.logs.table import LogTable, read_table
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations

MINARI_ID = re.compile(r"([\w-]+/)*[\w-]+-v\d+")


def read_logs(logs: Any, observation_space: spaces.Space, action_space: spaces.Space) -> LoggedSteps:
    """Reads logged steps, and validates them against an env's spaces.

    Args:
        logs: The path of an .npz file, or a mapping, with the arrays `observations`, `actions`, `rewards`,
            `next_observations`, `terminations` and `truncations`; a `MinariDataset` or the id of a local one; or a
            `LogTable` or a mapping of its fields.
        observation_space: The env's observation space.
        action_space: The env's action space.

    Raises:
        ValueError: For a wrong shape, a missing or infinite value, or an action outside `action_space`. The message
            names the column and the row.
    """
    env_spaces = Observations(observation_space), Actions(action_space).space
    if isinstance(logs, LogTable) or (isinstance(logs, Mapping) and "path" in logs):
        return read_table(LogTable.model_validate(logs), *env_spaces)
    if isinstance(logs, Mapping):
        return read_mapping(logs, *env_spaces)
    if hasattr(logs, "iterate_episodes"):
        return read_minari(logs, *env_spaces)
    if not isinstance(logs, str | os.PathLike):
        raise TypeError(f"Expected logs to be a path, a mapping, a LogTable or a Minari dataset, got {type(logs)}.")
    if isinstance(logs, str) and MINARI_ID.fullmatch(logs):
        return read_minari(load_minari_dataset(logs), *env_spaces)
    if Path(logs).suffix.lower() != ".npz":
        raise ValueError(
            f"Expected logs to be an .npz file or a Minari id, got {logs}. A CSV or Parquet table needs the names of "
            "its columns: logs={'path': ..., 'observations': [...], 'actions': [...], 'reward': ...}."
        )
    return read_npz(Path(logs), *env_spaces)
