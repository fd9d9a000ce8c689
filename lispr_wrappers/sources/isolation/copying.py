"""Copies of controllers that share no state with the user's objects or with other envs."""

import copy
import io
import pickle
import threading
from collections.abc import Hashable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import torch

from lispr_wrappers.sources.env_layers import list_layers
from lispr_wrappers.sources.generators import GENERATOR_TYPES
from lispr_wrappers.sources.isolation.closures import (
    VariableFilter,
    copy_functions,
    get_variable_key,
    has_class_state,
    is_state_variable,
    is_stateful_object,
    list_functions,
    select_variables,
)
from lispr_wrappers.sources.isolation.env_references import find_live_envs, reads_env_state, reads_vec_env
from lispr_wrappers.sources.isolation.references import (
    MUTABLE_CONTAINERS,
    analyze_code,
    find_references,
    get_captured_variables,
    get_methods,
    has_base,
)
from lispr_wrappers.sources.pid_clock import is_pid

SHARED_TYPES = ModuleType, type(threading.Lock()), type(threading.RLock())
TRAINING_ATTRIBUTES = "env", "replay_buffer", "rollout_buffer", "_logger", "lispr_state"


class CopyError(TypeError):
    """The controller holds something that cannot be copied, such as a socket."""


class ControllerCopy(NamedTuple):
    """A copy of a controller, with the random number generators that belong to the copy."""

    value: Any
    generators: list[Any]


class DetachingCopyMode(torch.overrides.TorchFunctionMode):
    """Lets `deepcopy` copy non-leaf tensors, which a module keeps from its latest forward pass in training."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))


def is_sb3(value: Any, *class_names: str) -> bool:
    """Whether `value` is an instance of one of these Stable-Baselines3 classes."""
    return any(has_base(value, "stable_baselines3", name) for name in class_names)


def _needs_snapshot(value: Any) -> bool:
    """Whether `value` is copied even where a closure variable or a global holds it."""
    return isinstance(value, torch.nn.Module) or is_sb3(value, "BaseAlgorithm", "VecNormalize") or is_pid(value)


def _is_shared(value: Any) -> bool:
    """Whether `value` holds no per-episode state, so that copies of a controller can share it."""
    return (
        isinstance(value, SHARED_TYPES)
        or (isinstance(value, io.TextIOWrapper) and (value.closed or not value.readable()))  # A log file.
        or has_base(value, "onnxruntime", "InferenceSession")
        or is_sb3(value, "BaseAlgorithm", "BasePolicy", "VecEnv")
    )


def freeze_sb3_object(value: Any) -> Any:
    """A copy of a model, policy or `VecNormalize` for inference, which training the original does not change."""
    if is_sb3(value, "BasePolicy"):
        memo: dict[int, Any] = {
            id(module.optimizer): None for module in value.modules() if hasattr(module, "optimizer")
        }
        with DetachingCopyMode():
            return copy.deepcopy(value, memo).eval()
    frozen = object.__new__(type(value))
    attributes = dict(vars(value))
    if is_sb3(value, "VecNormalize"):
        attributes["obs_rms"] = copy.deepcopy(attributes.get("obs_rms"))
    else:
        policy = freeze_sb3_object(value.policy)
        aliases = dict(zip(map(id, value.policy.modules()), policy.modules(), strict=True))  # Such as `model.actor`.
        attributes = {name: aliases.get(id(item), item) for name, item in attributes.items()}
        attributes |= dict.fromkeys(TRAINING_ATTRIBUTES)
        if (normalizer := attributes["_vec_normalize_env"]) is not None:
            attributes["_vec_normalize_env"] = freeze_sb3_object(normalizer)
    vars(frozen).update(attributes)
    return frozen


def _list_env_parts(env: gym.Env | None) -> list[Any]:
    return [] if env is None else [*list_layers(env), *vars(env.unwrapped).values()]


def _copy(root: Any, references: list[Any], memo: dict[int, Any], is_selected: VariableFilter) -> list[Any]:
    """The deep copy of `root`, followed by every new object in it."""
    memo = {id(item): item for item in references if _is_shared(item)} | memo
    preset_keys = set(memo)
    try:
        with DetachingCopyMode():
            copy_functions(references, is_selected, memo)
            duplicate = copy.deepcopy(root, memo)
    except (TypeError, RuntimeError, ValueError, copy.Error, pickle.PickleError) as error:
        raise CopyError(str(error)) from error
    return [duplicate, *(item for key, item in memo.items() if key not in preset_keys)]


def _pin_env(root: tuple[Any, ...], references: list[Any], env: gym.Env | None) -> dict[int, Any]:
    """A `deepcopy` memo under which references to live envs and to the parts of `env` keep their targets."""
    owners = {id(item.__self__ if isinstance(item, MethodType) else item) for item in root}
    parts = [part for part in _list_env_parts(env) if isinstance(part, gym.Env) or id(part) not in owners]
    return {id(item): item for item in (*parts, *find_live_envs(references, env))}


def freeze_controller(root: tuple[Any, ...], env: gym.Env | None) -> tuple[Any, ...]:
    """A snapshot of a controller and its maps, with every network frozen and in eval mode.

    Raises:
        CopyError: If they cannot be copied.
    """
    references = list(find_references(root))
    memo = _pin_env(root, references, env)
    sb3_objects = [item for item in references if is_sb3(item, "BaseAlgorithm", "BasePolicy", "VecNormalize")]
    memo |= {id(item): freeze_sb3_object(item) for item in sb3_objects}
    has_targets = any(map(_needs_snapshot, references))

    def holds_target(function: FunctionType, name: str, value: Any) -> bool:
        return has_targets and any(map(_needs_snapshot, find_references(value)))

    snapshot, *new_objects = _copy(root, references, memo, holds_target)
    for item in new_objects:
        if isinstance(item, torch.nn.Module):
            item.eval()
    return snapshot


def get_captured_state_keys(root: Any) -> set[Hashable]:
    """Identifies the closure variables, globals and classes in which the functions of `root` keep state."""
    references = list(find_references(root))
    return set(map(id, filter(has_class_state, references))) | {
        get_variable_key(function, name) if name in analyze_code(function.__code__).rebound else id(value)
        for function in list_functions(references)
        for name, value in get_captured_variables(function).items()
        if is_state_variable(function, name, value)
    }


def has_shared_state(root: Any) -> bool:
    """Whether a copy of `root` may depend on earlier calls, or may write to or read a live object outside itself."""
    references = list(find_references(root))
    if get_captured_state_keys(root):
        return True
    if any(isinstance(item, gym.Env | io.TextIOWrapper) or is_sb3(item, "VecEnv") for item in references):
        return True
    # Methods are not copied, so they keep the globals of their module and the attributes of their class.
    for cls in (item for item in references if isinstance(item, type)):
        for method in get_methods(cls).values():
            usage = analyze_code(method.__code__)
            values = {
                name: item for base in cls.__mro__ for name, item in vars(base).items() if name in usage.attributes
            }
            values |= get_captured_variables(method)
            if usage.rebound - set(method.__code__.co_cellvars) or any(
                isinstance(value, (*GENERATOR_TYPES, gym.Space))
                or is_stateful_object(value)
                or (name in usage.mutated and isinstance(value, MUTABLE_CONTAINERS))
                for name, value in values.items()
            ):
                return True
    return False


def copy_controller(root: tuple[Any, ...], env: gym.Env | None, is_private: VariableFilter) -> ControllerCopy:
    """A copy of a controller and its maps that acts in `env`.

    A closure variable or global that holds a live env of the same class is bound to `env` in the copy.

    Args:
        root: The controller and its maps.
        env: The env that the copy acts in, if there is one.
        is_private: Selects the closure variables and globals to copy too.

    Raises:
        CopyError: If they cannot be copied.
    """
    references = list(find_references(root))
    memo = _pin_env(root, references, env)
    core = None if env is None else env.unwrapped
    matching_envs = {id(item): item for item in find_live_envs(references, env) if type(item.unwrapped) is type(core)}
    captured_envs: dict[int, Any] = {}
    has_pids = any(map(is_pid, references))

    def is_selected(function: FunctionType, name: str, value: Any) -> bool:
        owner = value.__self__ if isinstance(value, MethodType) else value
        if id(owner) in matching_envs:
            captured_envs[id(owner)] = owner
        holds_pid = has_pids and any(map(is_pid, find_references(value)))
        return id(owner) in matching_envs or holds_pid or is_private(function, name, value)

    if matching_envs:
        select_variables(references, is_selected)
        for key, twin in captured_envs.items():
            if twin.unwrapped is not core and reads_env_state(references, twin):
                memo[key] = next((layer for layer in list_layers(env) if type(layer) is type(twin)), env)
    duplicate, *new_objects = _copy(root, references, memo, is_selected)
    return ControllerCopy(duplicate, [item for item in new_objects if isinstance(item, GENERATOR_TYPES)])


def find_foreign_env(root: Any, env: gym.Env) -> Any:
    """A live env or vector env other than `env` whose state `root` reads, or `None`."""
    references = list(find_references(root))
    for other in find_live_envs(references, env):
        if other.unwrapped is not env.unwrapped and reads_env_state(references, other):
            return other
    return next((item for item in references if is_sb3(item, "VecEnv") and reads_vec_env(references, item, env)), None)
