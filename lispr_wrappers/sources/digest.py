"""A hash of a controller's code and parameters. Comments, docstrings and the names of functions do not affect it."""

import dis
import hashlib
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lispr_wrappers.sources.generators import GENERATOR_TYPES
from lispr_wrappers.sources.isolation.closures import get_state_attributes
from lispr_wrappers.sources.isolation.copying import is_sb3
from lispr_wrappers.sources.isolation.references import (
    MUTABLE_CONTAINERS,
    analyze_code,
    get_attributes,
    get_captured_variables,
    get_methods,
    is_opaque,
    is_user_function,
)
from lispr_wrappers.sources.pid_clock import is_pid

# Instructions that depend on the line layout or on how the module was compiled.
IGNORED_OPCODES = "NOP", "EXTENDED_ARG", "PUSH_NULL", "PRECALL", "RESUME", "COPY_FREE_VARS"
MAX_DEPTH = 40
PID_STATE = {"_proportional", "_integral", "_derivative", "_last_time", "_last_output", "_last_error", "_last_input"}


def _describe_code(code: CodeType) -> Iterator[Any]:
    instructions = [item for item in dis.get_instructions(code) if item.opname not in IGNORED_OPCODES]
    offsets = [item.offset for item in instructions]
    for item in instructions:
        yield item.opname.replace("LOAD_METHOD", "LOAD_ATTR")
        if item.opcode in dis.hasjrel:
            yield bisect_left(offsets, item.argval)
        elif item.opcode in dis.hasconst:
            yield code.co_consts[item.arg or 0]
        else:
            yield item.arg if item.opcode in dis.haslocal else item.argval


def _describe_function(function: FunctionType) -> list[Any]:
    usage = analyze_code(function.__code__)
    parameters = {
        name: value
        for name, value in get_captured_variables(function).items()
        if name not in usage.append_only | usage.rebound | {"__class__"}
        and not (isinstance(value, gym.Env) or is_sb3(value, "VecEnv"))  # It may not exist yet when an agent is loaded.
        and not (name in usage.mutated and isinstance(value, (*MUTABLE_CONTAINERS, SimpleNamespace)))
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, parameters]


def _describe_class(cls: type) -> list[Any]:
    methods = get_methods(cls)
    if not methods:
        return [cls.__qualname__]
    usages = [analyze_code(method.__code__) for method in methods.values()]
    names = {name for usage in usages for name in usage.attributes} - get_state_attributes(cls)
    constants = {
        name: value
        for base in reversed(cls.__mro__)
        for name, value in vars(base).items()
        if name in names and not hasattr(value, "__get__")
    }
    return [methods, constants]


def _describe_object(value: Any) -> list[Any]:
    """Its class and parameters. An attribute that is assigned after construction is state, and is left out."""
    state_names = get_state_attributes(type(value))  # type: ignore[arg-type]
    if is_pid(value):
        state_names |= PID_STATE
    return [type(value), {name: item for name, item in get_attributes(value).items() if name not in state_names}]


def _describe(value: Any) -> Any:
    """The bytes that represent `value`, or a list of its components."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, float | np.ndarray | np.generic):
        array = np.asarray(value)
        if array.dtype.kind == "O":
            return array.ravel().tolist()
        with np.errstate(over="ignore"):  # float32 hides the rounding errors of parameters that were computed.
            return repr(array.shape).encode() + (array.astype("f4") if array.dtype.kind == "f" else array).tobytes()
    if isinstance(value, int | complex | str | bytes | range | None):
        return repr(value).encode()
    if isinstance(value, CodeType):
        return list(_describe_code(value))
    if is_user_function(value):
        return _describe_function(value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, type):
        return _describe_class(value)
    if isinstance(value, dict):
        return [item for pair in sorted(value.items(), key=lambda pair: compute_digest(pair[0])) for item in pair]
    if isinstance(value, set | frozenset):
        return sorted(map(compute_digest, value))
    if isinstance(value, list | tuple | deque):
        return list(value)
    if isinstance(value, torch.nn.Module):
        return [[type(module) for module in value.modules()], list(value.state_dict().values())]
    if is_sb3(value, "BaseAlgorithm"):
        return [value.policy]
    if hasattr(type(value), "for_env"):  # A main policy.
        return [[source.parts for source in value.sources], repr(value)]
    if isinstance(value, gym.Env):
        return b"env"
    if isinstance(value, FunctionType | ModuleType | np.ufunc):
        return value.__name__.encode()
    if is_opaque(value) or isinstance(value, GENERATOR_TYPES):
        return type(value).__name__.encode()
    return _describe_object(value)


def _walk(value: Any, visited: dict[int, tuple[int, Any]], depth: int = 0) -> Iterator[tuple[Any, bytes]]:
    """Each value that is reachable from `value`, with the bytes that it adds to a digest."""
    if id(value) in visited or depth > MAX_DEPTH:
        yield None, b"@%d" % visited.get(id(value), (-1,))[0]
        return
    description = _describe(value)
    yield value, b"%d:" % len(description) + (description if isinstance(description, bytes) else b"")
    if isinstance(description, bytes):
        return
    if not isinstance(value, tuple | frozenset | CodeType):  # The compiler may or may not merge equal constants.
        visited[id(value)] = len(visited), value
    for component in description:
        yield from _walk(component, visited, depth + 1)


def compute_digest(root: Any) -> str:
    """The SHA-256 of the code and data that are reachable from `root`. It is specific to the Python version."""
    return hashlib.sha256(b"".join(data for _, data in _walk(root, {}))).hexdigest()


def compute_parameter_digest(root: Any) -> str:
    """The SHA-256 of the set of floats and arrays in that code and data, which no Python version changes."""
    parameters = {data for value, data in _walk(root, {}) if isinstance(value, float | np.ndarray | torch.Tensor)}
    return hashlib.sha256(b"".join(sorted(parameters))).hexdigest()
