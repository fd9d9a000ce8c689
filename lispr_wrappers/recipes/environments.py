"""Builds a registered env from a recipe's `env` and `env_kwargs`."""

import importlib
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from lispr_wrappers.publishing.redaction import REDACTED
from lispr_wrappers.recipes.parameters import check_value, convert_value, get_parameter_types
from lispr_wrappers.sources.adapters.registry import add_working_directory_to_path
from lispr_wrappers.storage.yaml_files import UnquotedBoolean


def _get_env_parameter_types(env_id: str) -> dict[str, set[Any]]:
    module, _, name = env_id.rpartition(":")
    if module:
        importlib.import_module(module)
    types = {"max_episode_steps": {int, type(None)}, "disable_env_checker": {bool, type(None)}}
    if (spec := gym.registry.get(name)) is None or spec.entry_point is None:
        return types
    creator = load_env_creator(spec.entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
    registered_types = {key: {type(value)} for key, value in spec.kwargs.items() if value is not None}
    return registered_types | get_parameter_types(creator) | types


def _check_unambiguous(name: str, value: Any) -> None:
    if isinstance(value, UnquotedBoolean):
        raise ValueError(
            f"{name} is {value}, and the env does not declare whether it takes a boolean or a string there. "
            f"Write true or false for a boolean, or '{value}' in quotes for a string."
        )
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _check_unambiguous(f"{name}.{key}", item)


def _convert_env_argument(name: str, value: Any, types: set[Any]) -> Any:
    if isinstance(value, str) and value == REDACTED:
        raise ValueError(
            f"{name} was redacted when the agent was pushed. Set its value in the recipe or with --env-kwargs."
        )
    if isinstance(value, str):
        value = convert_value(value, types)
        if str in types and isinstance(value, str):
            return str(value)
        if bool in types and isinstance(value, str):
            check_value(name, str(value), types)
    elif isinstance(value, float) and name == "env_kwargs.max_episode_steps":
        return convert_value(value, types)
    _check_unambiguous(name, value)
    return value


def make_env(env_id: str, arguments: Mapping[str, Any]) -> gym.Env:
    """A registered env. An id of the form `module:Name-v0` first imports that module, also from the working directory.

    A string in `arguments` is converted if the env's parameter is a boolean or a number.
    """
    add_working_directory_to_path()
    try:
        types = _get_env_parameter_types(env_id) if arguments else {}
        converted = {
            name: _convert_env_argument(f"env_kwargs.{name}", value, types.get(name, set()))
            for name, value in arguments.items()
        }
        return gym.make(env_id, **converted)
    except ImportError as error:
        raise ValueError(f"Cannot import the env {env_id!r}: {error}") from error
    except TypeError as error:  # Gymnasium appends all arguments, which can hold credentials.
        raise TypeError(str(error).partition(" with kwargs (")[0]) from None
