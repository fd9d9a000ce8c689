"""The digest of the code and files that determine a job's result.

It covers the following, without comments or docstrings:

- the modules of the env and of the source, and the local modules that they import;
- files that `env_kwargs` or a string literal in those modules names. A computed path is not detected;
- the versions of SB3, sb3-contrib and Gymnasium, and the code of this package that the method runs.

A report gives each version of a method its own row, until a newer version has all of its seeds. Stale rows are
labelled `other code`, `other settings`, `other recipe`, or `unknown code` if their runs have no digest.
"""

import hashlib
import importlib
import json
import sys
import uuid
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, parse_env_id

from lispr_wrappers.benchmark import jobs
from lispr_wrappers.benchmark.baselines.registry import BASELINES
from lispr_wrappers.benchmark.dependencies import (
    ENTRY_POINT,
    PACKAGE,
    VERSIONED_PACKAGES,
    Dependencies,
    Reference,
    find_module_file,
    get_zoo_directory,
    is_installed,
    list_data_files,
)
from lispr_wrappers.recipes.recipe import Recipe
from lispr_wrappers.sources.adapters.registry import add_working_directory_to_path
from lispr_wrappers.sources.pool import as_list

# Shared modules import these packages for LISPR's use. A baseline runs only what `baselines/` imports from them.
LISPR_PACKAGES = tuple(
    f"{PACKAGE}.{name}." for name in ("wrappers", "training", "safety", "gating", "teacher", "predictor", "policies")
)
BASELINES_PACKAGE = f"{PACKAGE}.benchmark.baselines."
_loaded_fingerprints: dict[tuple[Path | None, ...], list[str]] = {}


def _is_excluded(is_baseline: bool, module: str, reference: Reference) -> bool:
    if reference.module == f"{BASELINES_PACKAGE}registry":
        return True
    if not is_baseline:
        return reference == (jobs.__name__, jobs._set_up_baseline.__name__)
    if reference.name in (jobs._set_up_lispr.__name__, "LISPR_METHODS", "LISPR_KEYS"):
        return True
    return reference.module.startswith(LISPR_PACKAGES) and not module.startswith((BASELINES_PACKAGE, *LISPR_PACKAGES))


def _find_env_spec(env_id: str) -> EnvSpec:
    module, _, env_id = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise ValueError(f"Cannot import the module {module!r} of env={env_id!r}: {error}") from error
    namespace, name, version = parse_env_id(env_id)
    return gym.spec(get_env_id(namespace, name, find_highest_version(namespace, name) if version is None else version))


def _find_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str | Path):
        yield str(value)
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _find_strings(item)


def _fingerprint_dependencies(found: Dependencies) -> list[str]:
    return found.list_code() + sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in found.data_files)


def list_entry_modules(recipe: Recipe) -> list[str]:
    """Return the modules that `recipe` names: those of its env, of its sources and of any `module:attribute` value."""
    sources = [source.strip() for source in as_list(recipe.source) if not list_data_files(Path.cwd(), source)]
    values = _find_strings(recipe.model_dump(exclude={"env", "source", "methods", "peers"}))
    names = [*recipe.env.split(":")[:-1], *sources, *filter(ENTRY_POINT.fullmatch, values)]
    return [name.partition(":")[0] for name in names]


class TaskCode:
    """The code and files of a recipe's env and sources, as they are at construction.

    Attributes:
        local_files: Those under the working directory, relative to it, except hidden and installed files.
    """

    def __init__(self, recipe: Recipe) -> None:
        add_working_directory_to_path()
        importlib.invalidate_caches()
        modules = list_entry_modules(recipe)
        _unload_edited_modules(modules)
        recipe.make_sources()  # Their modules may register the env.
        spec = _find_env_spec(recipe.env)
        for entry_point in (spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)):
            entry_point = getattr(entry_point, "func", entry_point)  # Unwraps functools.partial.
            modules.append(entry_point.partition(":")[0] if isinstance(entry_point, str) else entry_point.__module__)
        found = _find_task_dependencies(modules)
        arguments = _find_strings([recipe.source, recipe.env_kwargs, spec.kwargs])
        found.data_files.update(*(list_data_files(Path.cwd(), text) for text in arguments))
        registration = json.dumps([spec.max_episode_steps, spec.kwargs], default=_describe_object)
        self._parts = [registration, *_fingerprint_dependencies(found)]
        if "__main__" in modules and find_module_file("__main__") is None:
            self._parts.append(uuid.uuid4().hex)  # Interactive code has no file, so its runs are never reused.
        paths = [path for path in found.data_files.union(found.user_modules.values()) if not is_installed(path)]
        paths = [path for path in paths if not path.is_relative_to(get_zoo_directory())]
        relative = [path.relative_to(Path.cwd()) for path in paths if path.is_relative_to(Path.cwd())]
        self.local_files = {path for path in relative if not any(part.startswith(".") for part in path.parts)}

    def compute_digest(self, method_code: list[str]) -> str:
        """Return the digest of this task with the result of `list_method_code`."""
        return hashlib.sha256(json.dumps([self._parts, method_code]).encode()).hexdigest()[:16]


def _describe_object(value: Any) -> Any:
    """Serialize an env's registered argument without its memory address."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__qualname__", type(value).__qualname__)


def _find_task_dependencies(modules: list[str]) -> Dependencies:
    return Dependencies([Reference(PACKAGE), *map(Reference, modules)], lambda *_: False)


def _unload_edited_modules(modules: list[str]) -> None:
    """Make the next import read the edited files, so that this process runs the code that the digest describes."""
    found, key = _find_task_dependencies(modules), tuple(map(find_module_file, modules))
    fingerprint = _fingerprint_dependencies(found)
    if _loaded_fingerprints.setdefault(key, fingerprint) != fingerprint:
        _loaded_fingerprints[key] = fingerprint
        for module in found.user_modules.keys() - {"__main__"}:
            sys.modules.pop(module, None)


def list_method_code(method: str) -> list[str]:
    """Return the library versions and the definitions of this package that `method` runs."""
    roots = [Reference(jobs.__name__, "run_job")]
    if baseline := BASELINES.get(method.partition(":")[0]):
        roots.append(Reference(baseline.__module__, baseline.__name__))
    found = Dependencies(roots, partial(_is_excluded, baseline is not None))
    versions = [importlib.import_module(name).__version__ for name in VERSIONED_PACKAGES]
    return versions + _fingerprint_dependencies(found)
