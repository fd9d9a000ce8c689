"""Copies of functions with private closure variables and globals, which `copy.deepcopy` does not make."""

import copy
from collections.abc import Callable, Iterable
from functools import lru_cache
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType
from typing import Any

from lispr_wrappers.sources.isolation.references import (
    MAX_CONTAINER_LENGTH,
    MUTABLE_CONTAINERS,
    SCALARS,
    analyze_code,
    find_references,
    get_captured_variables,
    get_class_attributes,
    get_methods,
    is_opaque,
    is_user_function,
)
from lispr_wrappers.sources.pid_clock import is_pid

CLASS_EXPRESSIONS = frozenset({"type", "__class__", "cls"})
VariableFilter = Callable[[FunctionType, str, Any], bool]


class GlobalsOverlay(dict):
    """A function's globals: its own entries, and otherwise the live ones of its module."""

    def __init__(self, module_globals: dict[str, Any]) -> None:
        names = ("__builtins__", "__name__", "__package__")  # The interpreter reads these without `__missing__`.
        super().__init__({name: module_globals[name] for name in names if name in module_globals})
        self.module_globals = module_globals

    def __missing__(self, name: str) -> Any:
        return self.module_globals[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.module_globals


@lru_cache(maxsize=1024)
def get_state_attributes(cls: type) -> frozenset[str]:
    """The attributes that user-defined methods of `cls` assign or mutate, apart from constructors and setters."""
    usages = [
        analyze_code(method.__code__)
        for method in get_methods(cls).values()
        if not (method.__name__.endswith("init__") or method.__name__.lstrip("_").startswith("set"))
    ]
    return frozenset().union(*(usage.stored_attributes | (usage.mutated & usage.attributes) for usage in usages))


def is_stateful_object(value: Any) -> bool:
    """Whether a user-defined method of `value` changes its attributes after construction."""
    if isinstance(value, (*SCALARS, type, FunctionType)) or is_opaque(value):
        return False
    return bool(get_state_attributes(type(value)))  # type: ignore[arg-type]


def _get_class_state(cls: type) -> dict[str, Any]:
    """The class attributes that methods change in place and read."""
    return {
        name: value
        for name, value in get_class_attributes(cls).items()
        if (isinstance(value, MUTABLE_CONTAINERS) and name in get_state_attributes(cls))
        or is_stateful_object(value)
        or is_pid(value)
    }


def has_class_state(value: Any) -> bool:
    """Whether `value` is a class whose methods keep state in its attributes, in globals or in closure variables."""
    if not (isinstance(value, type) and get_methods(value)):
        return False
    for method in get_methods(value).values():
        usage = analyze_code(method.__code__)
        if not method.__name__.endswith("init__") and (
            (usage.stored_attributes and usage.mutated & CLASS_EXPRESSIONS)
            or any(is_state_variable(method, *variable) for variable in get_captured_variables(method).items())
        ):
            return True
    return bool(_get_class_state(value))


def is_state_variable(function: FunctionType, name: str, value: Any) -> bool:
    """Whether `function` can carry state from one call to the next in its captured variable `name`."""
    usage = analyze_code(function.__code__)
    if name in usage.rebound:
        return True
    if name in usage.append_only:
        return False
    if isinstance(value, type | FunctionType):
        if not name:
            return has_class_state(value)
        return name in usage.mutated and bool(usage.stored_attributes)
    if name in usage.mutated:
        return isinstance(value, MUTABLE_CONTAINERS) or not is_opaque(value)
    owners = value if isinstance(value, list | tuple) else [value.__self__ if isinstance(value, MethodType) else value]
    return any(map(is_stateful_object, owners[:MAX_CONTAINER_LENGTH]))


def list_functions(references: Iterable[Any]) -> list[FunctionType]:
    """The user-defined functions among `references` that can be replaced by a copy.

    Those exclude methods, unless their class `has_class_state`.
    """
    references = list(references)
    classes = [item for item in references if isinstance(item, type)]
    methods = {method for cls in classes for method in get_methods(cls).values()}
    methods -= {method for cls in filter(has_class_state, classes) for method in get_methods(cls).values()}
    return [item for item in references if is_user_function(item) and item not in methods]


def select_variables(references: list[Any], is_selected: VariableFilter) -> dict[FunctionType, set[str]]:
    """For each function that needs a copy, the captured variables that the copy has to own.

    Those are the ones that pass `is_selected`, their uses in other functions, and references to copied functions.
    """
    functions = list_functions(references)
    captured = {function: get_captured_variables(function) for function in functions}
    variables = [(function, name, value) for function in functions for name, value in captured[function].items()]
    selected: dict[FunctionType, set[str]] = {}
    for function in functions:  # `lambda observation, model=model: ...` captures by a default value.
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        if any(is_selected(function, "", value) for value in defaults):
            selected[function] = set()
    for cls in filter(has_class_state, references):
        selected |= {method: set() for method in get_methods(cls).values() if is_selected(method, "", cls)}
    keys: set[tuple[int, str]] = set()
    additions = [(function, name) for function, name, value in variables if is_selected(function, name, value)]
    while True:
        for function, name in additions:
            selected.setdefault(function, set()).add(name)
            keys.add(get_variable_key(function, name))
        additions = [
            (function, name)
            for function, name, value in variables
            if name not in selected.get(function, ())
            and (
                get_variable_key(function, name) in keys
                or (
                    selected
                    and any(isinstance(item, FunctionType) and item in selected for item in find_references(value))
                )
            )
        ]
        if not additions:
            return selected


def get_variable_key(function: FunctionType, name: str) -> tuple[int, str]:
    """Identifies the cell or the global that `name` refers to in `function`."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    return id(cells.get(name, function.__globals__)), name


def _replace_functions(member: Any, memo: dict[int, Any]) -> Any:
    if isinstance(member, staticmethod | classmethod):
        return type(member)(_replace_functions(member.__func__, memo))
    if isinstance(member, property):
        return member.getter(_replace_functions(member.fget, memo))
    return memo.get(id(member), member) if isinstance(member, FunctionType) else member


def _copy_class(cls: type, classes: list[type], memo: dict[int, Any]) -> type:
    """A class with the copied methods in `memo`. Those of its bases that are in `classes` are copied too."""
    if cls in classes and id(cls) not in memo:
        bases = tuple(_copy_class(base, classes, memo) for base in cls.__bases__)
        members = {
            name: _replace_functions(member, memo)
            for name, member in vars(cls).items()
            if not isinstance(member, MemberDescriptorType | GetSetDescriptorType)  # A new class makes its own.
        }
        memo[id(cls)] = type(cls)(cls.__name__, bases, members)
    return memo.get(id(cls), cls)


def copy_functions(references: list[Any], is_selected: VariableFilter, memo: dict[int, Any]) -> None:
    """Adds to a `deepcopy` memo a copy of each function or class that needs one, with its selected variables."""
    selected = select_variables(references, is_selected)
    if not selected:
        return
    cells: dict[int, CellType] = {}
    overlays: dict[int, GlobalsOverlay] = {}
    for function, names in selected.items():
        code, namespace = function.__code__, function.__globals__
        closure = tuple(
            cells.setdefault(id(cell), CellType()) if name in names else cell
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        )
        if names - set(code.co_freevars):
            namespace = overlays.setdefault(id(namespace), GlobalsOverlay(namespace))
        memo[id(function)] = FunctionType(code, namespace, function.__name__, None, closure)
    bases = {base for item in references if isinstance(item, type) for base in item.__mro__}
    classes = [cls for cls in bases if not selected.keys().isdisjoint(get_methods(cls).values())]
    classes += [  # A class with no methods can serve as a namespace.
        value
        for function, names in selected.items()
        for name, value in get_captured_variables(function).items()
        if name in names and isinstance(value, type)
    ]
    duplicates = [_copy_class(cls, classes, memo) for cls in classes]
    for method in references:
        if isinstance(method, MethodType) and method.__func__ in selected:
            memo[id(method)] = MethodType(memo[id(method.__func__)], copy.deepcopy(method.__self__, memo))
    for cls, duplicate in zip(classes, duplicates, strict=True):
        for name, value in _get_class_state(cls).items():
            setattr(duplicate, name, copy.deepcopy(value, memo))
    for function, names in selected.items():  # A second pass, since the functions may reference each other.
        duplicate, captured = memo[id(function)], get_captured_variables(function)
        duplicate_cells = dict(zip(function.__code__.co_freevars, duplicate.__closure__ or (), strict=True))
        defaults = copy.deepcopy((function.__defaults__, function.__kwdefaults__), memo)
        duplicate.__defaults__, duplicate.__kwdefaults__ = defaults
        vars(duplicate).update(vars(function))
        for name in names:
            value = copy.deepcopy(captured[name], memo)
            if name in duplicate_cells:
                duplicate_cells[name].cell_contents = value
            else:
                duplicate.__globals__[name] = value
