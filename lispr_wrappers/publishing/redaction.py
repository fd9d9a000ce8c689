"""Removes credentials and local paths from an agent's manifest before it is published."""

import re
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import Any

from lispr_wrappers.sources.fingerprint import remove_probes

REDACTED = "<redacted>"
SECRET_NAME_PATTERN = re.compile(r"secret|passw|passphrase|credential|token$|(api|access|private)_?key", re.IGNORECASE)
IDENTIFIER_NAME_PATTERN = re.compile(r"key|pass|auth|account|user|serial|code|(^|_)(pin|id|otp)($|_)", re.IGNORECASE)
ABSOLUTE_PATH_PATTERN = re.compile(r"(~?/|\\\\|[A-Za-z]:[\\/]|file:)\S")
MAX_PUBLIC_INTEGER = 1000  # A larger integer can be a PIN or an account number.
NUMERIC_TAGS = {"$tuple", "$dict"}
LOCAL_RECIPE_KEYS = "logs", "methods", "peers"  # They can hold paths and `env_kwargs`, and do not describe the agent.


def _is_numeric_data(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"$float"} or (value.keys() <= NUMERIC_TAGS and _is_numeric_data(list(value.values())))
    if isinstance(value, list):
        return all(map(_is_numeric_data, value))
    return value is None or isinstance(value, float) or (isinstance(value, int) and abs(value) <= MAX_PUBLIC_INTEGER)


def _is_public(name: str, value: Any) -> bool:
    if value is None or isinstance(value, bool) or name == "max_episode_steps":
        return True
    return _is_numeric_data(value) and not (SECRET_NAME_PATTERN.search(name) or IDENTIFIER_NAME_PATTERN.search(name))


def _redact_env_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value if _is_public(name, value) else REDACTED for name, value in arguments.items()}


def _remove_directories(source: str | list[str]) -> Any:
    """A source that is a model file keeps only its file name."""
    if isinstance(source, list):
        return list(map(_remove_directories, source))
    return ", ".join(PureWindowsPath(name).name if re.search(r"[\\/]", name) else name for name in source.split(", "))


def _check_publishable(name: str, value: Any) -> None:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key != "$bytes":  # Base64 can start with a slash.
                _check_publishable(f"{name}.{key}", item)
    elif value != REDACTED and isinstance(value, str):
        is_secret = SECRET_NAME_PATTERN.search(name.rpartition(".")[2])
        if is_secret or ABSOLUTE_PATH_PATTERN.match(value):
            raise ValueError(
                f"{name} holds {'a credential' if is_secret else 'a local path'}, which a push cannot remove. "
                "Pass --no-redact to publish the manifest unchanged."
            )


def redact_manifest(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """A copy without local paths or observations, whose `env_kwargs` keep only booleans, floats and small integers."""
    info = dict(manifest["info"])
    info["source_name"] = _remove_directories(info["source_name"])
    info["env_kwargs"] = info["env_kwargs"] and _redact_env_arguments(info["env_kwargs"])
    if info.get("fingerprint"):
        info["fingerprint"] = remove_probes(info["fingerprint"])
    if info.get("recipe"):
        recipe = info["recipe"] = {key: value for key, value in info["recipe"].items() if key not in LOCAL_RECIPE_KEYS}
        recipe["source"] = _remove_directories(recipe["source"])
        recipe["env_kwargs"] = _redact_env_arguments(recipe["env_kwargs"])
        recipe["hyperparameters"] = dict(recipe["hyperparameters"])
        recipe["hyperparameters"].pop("tensorboard_log", None)
    redacted = {**manifest, "info": info}
    _check_publishable("manifest", redacted)
    return redacted
