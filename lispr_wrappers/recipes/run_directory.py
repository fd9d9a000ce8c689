"""The output directory of `lispr train`: its lock, and the checks before a run starts or resumes in it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_json

from lispr_wrappers.recipes.recipe import Recipe
from lispr_wrappers.storage.archive import MANIFEST

CHECKPOINT, RECIPE, LOGS, LOCK = "checkpoint", "recipe.json", "logs", ".lock"
MAY_CHANGE_ON_RESUME = {
    *("steps", "checkpoint_every", "evaluation_envs", "observation_names", "action_names"),
    *("solved", "info_keys", "methods", "peers"),
}


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Excludes other runs. The operating system releases the lock if the process is killed."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / LOCK).acquire(blocking=False)
    except Timeout:
        raise FileExistsError(f"Another run is training in {directory}. Choose another directory.") from None
    with lock:
        yield


def find_checkpoint(directory: Path, resume: bool) -> Path | None:
    """The checkpoint to resume, or `None` for a new run. Raises if a new run would replace earlier work."""
    if (directory / CHECKPOINT / MANIFEST).exists():
        if resume:
            return directory / CHECKPOINT
        raise FileExistsError(
            f"{directory} already holds a run. Pass --resume to continue it, or choose another directory."
        )
    if (directory / MANIFEST).exists():
        raise FileExistsError(
            f"{directory} already holds an agent, and no checkpoint to resume from. Choose another directory."
        )
    if resume and (directory / RECIPE).exists():
        raise FileNotFoundError(
            f"The run in {directory} has no checkpoint to resume from. Omit --resume to restart it at step 0."
        )
    return None


def _is_unchanged(recipe: Recipe, key: str, stored: Any, current: Any) -> bool:
    if key == "evidence" and recipe.evidence and isinstance(stored, dict):
        # The checkpoint's own settings apply, and format 1 stored other defaults for them.
        explicit_names = recipe.evidence.model_fields_set
        return all(current.get(name) == value for name, value in stored.items() if name in explicit_names)
    # Format 1 stored plain JSON: keys as strings, tuples as lists, and infinities as strings.
    plain_json = to_json(getattr(recipe, key), inf_nan_mode="strings", serialize_unknown=True)
    return stored in (current, json.loads(plain_json))


def check_same_recipe(directory: Path, recipe: Recipe) -> None:
    """Raises `ValueError` if `recipe` describes another run than the one in `directory`."""
    path = directory / RECIPE
    try:
        stored = Recipe.model_construct(**json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{path} is not a stored recipe: {error}") from error
    changed_keys = [
        key
        for key, value in recipe.to_json().items()
        if key not in MAY_CHANGE_ON_RESUME and not _is_unchanged(recipe, key, getattr(stored, key, None), value)
    ]
    if changed_keys:
        raise ValueError(
            f"The run in {directory} began with another {', '.join(changed_keys)}. Choose another directory."
        )
