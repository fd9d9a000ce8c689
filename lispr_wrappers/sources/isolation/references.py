"""Finds what a controller references: its attributes, closure variables and globals, transitively."""

import dis
import sysconfig
from collections import deque
from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import pairwise
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch

SCALARS = (type(None), bool, int, float, complex, str, bytes, np.generic)
MUTABLE_CONTAINERS = (list, dict, set, deque, np.ndarray)
MAX_CONTAINER_LENGTH = 1000  # A longer container is a lookup table, and searching it would delay every new env.
LIBRARY_PATHS = ("<frozen", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
APPEND_METHODS = frozenset({"append", "appendleft", "add", "extend"})
MUTATING_METHODS = APPEND_METHODS | {"pop", "popleft", "clear", "update", "setdefault", "insert", "fill"}
# Objects that are handled as a whole, by top-level package and class name.
OPAQUE_TYPES = frozenset(
    {
        ("stable_baselines3", "BaseAlgorithm"),
        ("stable_baselines3", "VecEnv"),
        ("onnxruntime", "InferenceSession"),
        ("logging", "Logger"),
    }
)


class CodeUsage(NamedTuple):
    """How a code object, with those nested in it, uses names.

    Attributes:
        variables: The globals and closure variables that it uses.
        rebound: Those that it assigns to.
        append_only: Those that it only appends to, such as a log.
        read_attributes: The `attributes` that it does not only append to.
        attributes: The attribute names that it reads.
        stored_attributes: The attribute names that it assigns to.
        mutated: The variables and attributes that it changes in place, as in `name[0] = 1` or `self.name.pop()`.
    """

    variables: frozenset[str]
    rebound: frozenset[str]
    append_only: frozenset[str]
    read_attributes: frozenset[str]
    attributes: frozenset[str]
    stored_attributes: frozenset[str]
    mutated: frozenset[str]


def _list_instructions(code: CodeType) -> list[dis.Instruction]:
    nested = [
        item for constant in code.co_consts if isinstance(constant, CodeType) for item in _list_instructions(constant)
    ]
    return [*dis.get_instructions(code), *nested]


def _get_start(item: dis.Instruction) -> tuple[int | None, int | None] | None:
    """The instructions of one target, such as `self.name[0]`, all start at the same source position."""
    return item.positions and (item.positions.lineno, item.positions.col_offset)


def _find_mutated(instructions: list[dis.Instruction]) -> frozenset[str]:
    starts = {
        _get_start(item)
        for item in instructions
        if item.opname in ("STORE_SUBSCR", "STORE_SLICE", "STORE_ATTR")
        or (item.opname in ("LOAD_ATTR", "LOAD_METHOD") and item.argval in MUTATING_METHODS)
    }
    targets = {item.argval for item in instructions if item.opname.startswith("LOAD_") and _get_start(item) in starts}
    aliased = {
        item.argval
        for item, next_item in pairwise(instructions)
        if next_item.opname == "STORE_FAST"
        and next_item.argval in targets
        and item.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
    }
    return frozenset(name for name in targets | aliased if isinstance(name, str))


@lru_cache(maxsize=4096)
def analyze_code(code: CodeType) -> CodeUsage:
    """Reads the `CodeUsage` from bytecode."""
    instructions = _list_instructions(code)

    def select_names(*opnames: str) -> frozenset[str]:
        return frozenset(item.argval for item in instructions if item.opname in opnames)

    loaded, rebound = select_names("LOAD_GLOBAL", "LOAD_DEREF"), select_names("STORE_GLOBAL", "STORE_DEREF")
    read = {
        item.argval
        for item, next_item in pairwise(instructions)
        if item.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        and not (next_item.opname in ("LOAD_ATTR", "LOAD_METHOD") and next_item.argval in APPEND_METHODS)
    }
    loads = [item for item in instructions if item.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    append_starts = {_get_start(item) for item in loads if item.argval in APPEND_METHODS}
    read_attributes = frozenset(item.argval for item in loads if _get_start(item) not in append_starts)
    attributes, stored_attributes = select_names("LOAD_ATTR", "LOAD_METHOD"), select_names("STORE_ATTR")
    return CodeUsage(
        loaded | rebound,
        rebound,
        loaded - read,
        read_attributes,
        attributes,
        stored_attributes,
        _find_mutated(instructions),
    )


@lru_cache(maxsize=4096)
def _get_base_names(cls: type) -> frozenset[tuple[str, str]]:
    return frozenset((str(base.__module__).partition(".")[0], base.__name__) for base in cls.__mro__)


def has_base(value: Any, package: str, class_name: str) -> bool:
    """`isinstance` for a class that is identified by name, so that its package need not be imported."""
    return (package, class_name) in _get_base_names(type(value))  # type: ignore[arg-type]


def is_user_function(value: Any) -> bool:
    """Whether `value` is a Python function from outside this package, the standard library and installed packages."""
    return (
        isinstance(value, FunctionType)
        and not value.__code__.co_filename.startswith(LIBRARY_PATHS)
        and not str(value.__module__).startswith("lispr_wrappers.")
    )


def get_captured_variables(function: FunctionType) -> dict[str, Any]:
    """The current values of the globals and closure variables that `function` uses, by name."""
    code, namespace = function.__code__, function.__globals__
    local_names = {*code.co_cellvars, *code.co_freevars}
    names = sorted(analyze_code(code).variables - local_names)
    captured = {name: namespace[name] for name in names if name in namespace}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            captured[name] = cell.cell_contents
        except ValueError:  # The enclosing scope has not assigned it yet.
            continue
    return captured


@lru_cache(maxsize=1024)
def get_methods(cls: type) -> dict[str, FunctionType]:
    """The user-defined methods and property getters of `cls` and its bases, by qualified position."""
    members = [(f"{depth}.{name}", item) for depth, base in enumerate(cls.__mro__) for name, item in vars(base).items()]
    methods: dict[str, Any] = {
        name: item.fget if isinstance(item, property) else item.__func__
        for name, item in members
        if isinstance(item, property | staticmethod | classmethod)
    }
    return {name: item for name, item in (dict(members) | methods).items() if is_user_function(item)}


def get_class_attributes(cls: type) -> dict[str, Any]:
    """The data attributes of `cls` and its bases that its user-defined methods read."""
    names = {name for method in get_methods(cls).values() for name in analyze_code(method.__code__).read_attributes}
    members = {name: vars(base)[name] for base in reversed(cls.__mro__) for name in sorted(names & vars(base).keys())}
    return {name: value for name, value in members.items() if not hasattr(value, "__get__")}


def get_attributes(value: Any) -> dict[str, Any]:
    """The instance attributes of `value`, including slots, without running its `__getattr__` or `__getstate__`."""
    try:
        state = object.__getstate__(value)
    except TypeError:  # An extension type with hidden state.
        return {}
    parts: Any = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if part for name, item in part.items()}


def is_opaque(value: Any) -> bool:
    """Whether `find_references` stops at `value`."""
    return _is_opaque_type(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=4096)
def _is_opaque_type(cls: type) -> bool:
    bases = gym.Env, gym.Space, ModuleType, np.ndarray, torch.Tensor, torch.nn.Module
    return issubclass(cls, bases) or not OPAQUE_TYPES.isdisjoint(_get_base_names(cls))  # type: ignore[arg-type]


def _list_children(value: Any) -> list[Any]:
    if is_opaque(value):
        return []
    if isinstance(value, FunctionType):
        if not is_user_function(value):
            return []
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        return [*get_captured_variables(value).values(), *defaults]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, type):
        return [*get_methods(value).values(), *get_class_attributes(value).values()]
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        return [] if len(value) > MAX_CONTAINER_LENGTH else list(value.values() if isinstance(value, dict) else value)
    return [*get_attributes(value).values(), type(value)]


def find_references(root: Any) -> Iterator[Any]:
    """Yields `root` and every non-scalar object that is reachable from it, once each."""
    visited, pending = {}, [root]
    while pending:
        value = pending.pop()
        if not isinstance(value, SCALARS) and id(value) not in visited:
            visited[id(value)] = value
            yield value
            pending += _list_children(value)
