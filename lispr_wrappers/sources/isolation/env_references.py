"""Tells a controller's references to a live env from those to a private simulator or to an env's constants."""

import weakref
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.sources.env_layers import list_layers
from lispr_wrappers.sources.isolation.closures import is_stateful_object
from lispr_wrappers.sources.isolation.references import (
    SCALARS,
    analyze_code,
    find_references,
    has_base,
    is_user_function,
)

# The unwrapped envs that a wrapper is around, by id. A source may read one only while it acts in it.
TRAINING_ENVS: weakref.WeakValueDictionary[int, gym.Env] = weakref.WeakValueDictionary()
SPACE_ATTRIBUTES = frozenset({"action_space", "observation_space"})
VEC_ENV_ACCESSORS = frozenset({"envs", "get_attr", "env_method"})
NEUTRAL_ATTRIBUTES = SPACE_ATTRIBUTES | {"env", "unwrapped", "spec", "metadata", "render_mode", "reset"}


def _get_attribute_names(references: list[Any]) -> set[str]:
    return {name for item in references if is_user_function(item) for name in analyze_code(item.__code__).attributes}


def _get_state_attributes(env: gym.Env) -> set[str]:
    """The attributes that an env assigns or mutates after construction."""
    usages = [
        analyze_code(method.__code__)
        for base in type(env).__mro__
        for name, method in vars(base).items()
        if isinstance(method, FunctionType) and name != "__init__"
    ]
    return {name for usage in usages for name in usage.stored_attributes | usage.mutated}


def reads_env_state(references: list[Any], env: gym.Env) -> bool:
    """False if the code among `references` reads only the spaces of `env` or its constants, such as a nominal mass."""
    names, core = _get_attribute_names(references), env.unwrapped
    state_attributes = _get_state_attributes(core)
    used = names & (state_attributes.union(*map(dir, list_layers(env))) - NEUTRAL_ATTRIBUTES)
    if not used:  # It may hand the env to a library function.
        return not names & SPACE_ATTRIBUTES
    values = vars(type(core)) | vars(core)
    constant_types = (int, float, str, tuple, np.generic, np.ndarray)
    return any(name in state_attributes or not isinstance(values.get(name), constant_types) for name in used)


def find_live_envs(references: list[Any], env: gym.Env | None) -> list[gym.Env]:
    """The referenced envs that the controller observes, as opposed to a private simulator that it steps itself."""
    core = None if env is None else env.unwrapped
    return [
        item
        for item in references
        if isinstance(item, gym.Env)
        and (
            item.unwrapped is core
            or id(item.unwrapped) in TRAINING_ENVS
            or (type(item.unwrapped) is type(core) and "step" not in _get_attribute_names(references))
        )
    ]


def reads_vec_env(references: list[Any], vec_env: Any, env: gym.Env) -> bool:
    """Whether the code among `references` reads the members of `vec_env`, and those are not `env` alone."""
    if not VEC_ENV_ACCESSORS & _get_attribute_names(references):
        return False
    return [member.unwrapped for member in getattr(vec_env.unwrapped, "envs", ())] != [env.unwrapped]


def reads_part_of_other_env(root: tuple[Any, ...], env: gym.Env) -> bool:
    """Whether `root` references a mutable attribute of a training env other than `env`, such as its physics state."""
    ids = set(map(id, find_references(root))) - set(map(id, (*root, *vars(env.unwrapped).values())))
    return any(
        is_stateful_object(part) or has_base(part, "mujoco", "MjData") or name in _get_state_attributes(other)
        for other in list(TRAINING_ENVS.values())
        for name, part in vars(other).items()
        if id(part) in ids and not isinstance(part, (*SCALARS, tuple, gym.Space))
    )
