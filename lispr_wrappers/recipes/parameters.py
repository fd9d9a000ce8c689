"""Checks a recipe's names and values against the signature of the callable that receives them."""

import difflib
import inspect
import reprlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import TypeAdapter

from lispr_wrappers.storage.yaml_files import BOOLEAN_WORDS

SCALAR_TYPES = {bool, int, float, str, NoneType}
NONE_WORDS = "none", "null"
_NUMBER_ADAPTER = TypeAdapter[int | float](int | float)


def check_names(names: Iterable[Any], known: Iterable[str], label: str) -> None:
    """Raises `ValueError` for a name that is not in `known`, and suggests the closest match."""
    known = list(known)
    for name in names:
        if name not in known:
            closest = difflib.get_close_matches(str(name)[:100], known, n=1, cutoff=0)[0]
            raise ValueError(f"Unknown {label} {name!r:.100}. Did you mean {closest!r}? Known: {', '.join(known)}.")


def parse_scalar(value: Any) -> Any:
    """The boolean, `None` or number that a string spells. Any other value is returned unchanged."""
    if isinstance(value, str):
        if (word := value.strip().lower()) in (*BOOLEAN_WORDS, *NONE_WORDS):
            return BOOLEAN_WORDS.get(word)
        with suppress(ValueError):
            return _NUMBER_ADAPTER.validate_python(word)
    return value


def _get_types(parameter: inspect.Parameter) -> set[Any]:
    annotation = parameter.annotation
    if isinstance(annotation, str):  # Postponed evaluation of annotations.
        scalar_types = {scalar_type.__name__: scalar_type for scalar_type in SCALAR_TYPES} | {"None": NoneType}
        return {scalar_types.get(name.strip(), object) for name in annotation.split("|")}
    if annotation is parameter.empty:
        return set() if parameter.default is None or parameter.default is parameter.empty else {type(parameter.default)}
    members = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else [annotation]
    return {get_origin(member) or member for member in members}


def get_parameter_types(function: Callable[..., Any]) -> dict[str, set[Any]]:
    """Each parameter's types, from its annotation or else its default. A class includes those of its base classes."""
    functions = [vars(base).get("__init__") for base in function.__mro__] if isinstance(function, type) else [function]
    return {
        name: types
        for signature in map(inspect.signature, filter(None, reversed(functions)))
        for name, parameter in signature.parameters.items()
        if (types := _get_types(parameter))
    }


def convert_value(value: Any, types: set[Any]) -> Any:
    """Converts a string that spells a value of one of `types`, and a whole float such as 1e6 for an integer."""
    parsed = value if str in types else parse_scalar(value)
    if isinstance(parsed, float) and parsed.is_integer() and int in types and float not in types:
        return int(parsed)
    if bool in types and isinstance(value, str) and value.lower() in BOOLEAN_WORDS:
        return BOOLEAN_WORDS[value.lower()]
    return parsed if type(parsed) in types or (type(parsed) in (int, float) and types & {int, float}) else value


def check_value(name: str, value: Any, types: set[Any]) -> None:
    """Raises `ValueError` if a scalar, or any value for a scalar parameter, has none of `types`."""
    is_compatible = type(value) in types or (
        type(value) is int and (float in types or (bool in types and value in (0, 1)))
    )
    is_checkable = type(value) in SCALAR_TYPES or (isinstance(value, list | dict) and types <= SCALAR_TYPES)
    if types & {bool, int, float, dict} and is_checkable and not is_compatible:
        expected = " or ".join(sorted(getattr(member, "__name__", str(member)) for member in types))
        raise ValueError(f"Expected {name} to be of type {expected}, got {reprlib.repr(value)}.")
