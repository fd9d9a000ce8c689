"""Spaces, recipe values and policy arguments as JSON and back, with no pickle and no import of a stored name.

A value that JSON cannot represent exactly becomes an object with one of `TAGS` as a key.
"""

import base64
import dataclasses
import datetime
import enum
import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib import QRDQN, TQC, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common import torch_layers

MAX_BOX_SIZE = 2**26
_ALGORITHMS = (SAC, TD3, DQN, PPO, TQC, QRDQN, CrossQ, RecurrentPPO, MaskablePPO)
# The only classes that a saved agent can name without `custom_objects`.
KNOWN_CLASSES: dict[str, Any] = {
    **{f"{algo.__name__}.{alias}": policy for algo in _ALGORITHMS for alias, policy in algo.policy_aliases.items()},
    **{name: getattr(torch.nn, name) for name in (*torch.nn.modules.activation.__all__, "Identity")},
    **{name: getattr(torch_layers, name) for name in ("FlattenExtractor", "NatureCNN", "CombinedExtractor")},
}


def _bound_to_json(bound: np.ndarray) -> Any:
    # Strings, because JSON has no infinity. A uniform bound, such as an image's, is stored as a scalar.
    values = bound.flat[0] if (bound == bound.flat[0]).all() else bound
    return np.asarray(values).astype(np.uint8 if bound.dtype == bool else bound.dtype).astype(str).tolist()


def space_to_json(space: Any) -> dict[str, Any]:
    """Describes a space that `Observations` or `Actions` accepts."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "spaces": {key: space_to_json(leaf) for key, leaf in space.spaces.items()}}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Box):
        low, high = _bound_to_json(space.low), _bound_to_json(space.high)
        return {"type": "Box", "dtype": str(space.dtype), "shape": list(space.shape), "low": low, "high": high}
    kind, counts = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
    return {"type": kind, "dtype": str(space.dtype), "n": counts.tolist(), "start": space.start.tolist()}


def space_from_json(data: Mapping[str, Any]) -> spaces.Space:
    """The inverse of `space_to_json`."""
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(leaf)) for key, leaf in data["spaces"].items()])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Box":
            dtype = np.dtype(data["dtype"])
            if np.prod(data["shape"], dtype=float) > MAX_BOX_SIZE:
                raise ValueError(f"Expected a Box of at most {MAX_BOX_SIZE:,} elements, got shape {data['shape']}.")
            low, high = (
                np.array(data[end]).astype(np.uint8 if dtype.kind == "b" else dtype) for end in ("low", "high")
            )
            return spaces.Box(np.full(data["shape"], low, dtype), np.full(data["shape"], high, dtype), dtype=dtype.type)
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
    raise ValueError(f"Expected a known type of space, got {data['type']!r}.")


def _encode_bytes(value: bytes) -> str:
    return base64.b64encode(value).decode()


def _encode_array(array: np.ndarray | np.generic) -> list[Any]:
    return [array.dtype.str, list(array.shape), array.tobytes()]


def _decode_array(content: list[Any]) -> np.ndarray:
    dtype, shape, data = content
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _encode_slice(value: slice | range) -> list[Any]:
    return [value.start, value.stop, value.step]


_TORCH_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_STORED_SPACES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary
# For each tag: its exact types, the conversion to simpler values, and the inverse.
_CODECS: dict[str, tuple[tuple[type, ...], Callable[[Any], Any], Callable[[Any], Any]]] = {
    "$float": ((float,), repr, float),
    "$complex": ((complex,), repr, complex),
    "$bytes": ((bytes,), _encode_bytes, base64.b64decode),
    "$dict": ((dict, OrderedDict, defaultdict), lambda value: list(map(list, value.items())), dict),
    "$tuple": ((tuple,), list, tuple),
    "$set": ((set,), partial(sorted, key=repr), set),
    "$frozenset": ((frozenset,), partial(sorted, key=repr), frozenset),
    "$slice": ((slice,), _encode_slice, lambda content: slice(*content)),
    "$range": ((range,), _encode_slice, lambda content: range(*content)),
    "$date": ((datetime.date,), datetime.date.isoformat, datetime.date.fromisoformat),
    "$datetime": ((datetime.datetime,), datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "$path": ((type(Path()),), str, Path),
    "$array": ((np.ndarray,), _encode_array, _decode_array),
    "$scalar": (tuple(np.sctypeDict.values()), _encode_array, lambda content: _decode_array(content)[()]),
    "$tensor": ((torch.Tensor,), lambda value: value.numpy(force=True), torch.from_numpy),
    "$size": ((torch.Size,), list, torch.Size),
    "$dtype": ((torch.dtype,), str, _TORCH_DTYPES.__getitem__),
    "$space": (_STORED_SPACES, space_to_json, space_from_json),
    "$partial": (
        (partial,),
        lambda value: [value.func, list(value.args), value.keywords],
        lambda content: partial(content[0], *content[1], **content[2]),
    ),
}
TAGS = {*_CODECS, "$known", "$custom"}


def _encode(value: Any, encode_custom: Callable[[Any], Any]) -> Any:
    value_type, encode = type(value), partial(_encode, encode_custom=encode_custom)
    if value is None or value_type in (bool, int) or (value_type is float and math.isfinite(value)):
        return value
    if isinstance(value, str) and not isinstance(value, enum.Enum):
        return str(value)
    if value_type is list:
        return list(map(encode, value))
    if value_type in _CODECS["$dict"][0] and all(isinstance(key, str) and key not in TAGS for key in value):
        return {str(key): encode(item) for key, item in value.items()}
    is_raw_data = not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "OV"
    for tag, (types, simplify, _) in _CODECS.items():
        if value_type in types and is_raw_data:
            return {tag: encode(simplify(value))}
    known_name = next((name for name, known_class in KNOWN_CLASSES.items() if known_class is value), None)
    return {"$known": known_name} if known_name else encode_custom(value)


def value_to_json(value: Any) -> Any:
    """JSON data from which `arguments_from_json` restores an equal value of the same type, with no custom objects."""

    def refuse_object(item: Any) -> None:
        raise ValueError(f"Cannot store a value of type {type(item).__name__}. Use numbers, strings, lists or dicts.")

    return _encode(value, refuse_object)


def _get_constructor_arguments(value: Any) -> dict[str, Any] | None:
    """The keyword arguments that rebuild an enum member, a named tuple or a dataclass instance from its class."""
    if isinstance(value, enum.Enum):
        return {"value": value.value}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return None


def arguments_to_json(value: Any) -> Any:
    """Describes a policy's class or arguments. A custom class, function or other object is stored by name.

    Distinct objects with the same name get the suffixes `#1`, `#2`, and so on, in order of occurrence.
    """
    references: list[tuple[Any, dict[str, Any]]] = []

    def encode_custom(item: Any) -> dict[str, Any]:
        arguments = _get_constructor_arguments(item)
        target = item if arguments is None else type(item)
        reference: dict[str, Any] = {"$custom": getattr(target, "__name__", type(target).__name__)}
        references.append((target, reference))
        if arguments is not None:
            reference["arguments"] = _encode(arguments, encode_custom)
        elif not hasattr(target, "__name__"):
            reference["is_instance"] = True
        return reference

    data = _encode(value, encode_custom)
    names = {id(target): reference["$custom"] for target, reference in references}
    name_counts = Counter(names.values())
    for target, reference in references:
        if name_counts[name := names[id(target)]] > 1:
            reference["$custom"] += f"#{[key for key in names if names[key] == name].index(id(target)) + 1}"
    return data


def _resolve_custom_object(reference: Mapping[str, Any], custom_objects: Mapping[str, Any]) -> Any:
    if (name := reference["$custom"]) not in custom_objects:
        numbering = " Objects with the same name are numbered in their order in policy_kwargs." * ("#" in name)
        raise ValueError(
            f"This agent's learner uses {name!r}, and loading imports nothing that a file names. "
            f"Pass MainPolicy.load(..., custom_objects={{{name!r}: ...}}).{numbering}"
        )
    target = custom_objects[name]
    if reference.get("is_instance") and isinstance(target, type):
        raise ValueError(f"Expected custom_objects[{name!r}] to be the instance used in training, got a class.")
    if "arguments" in reference and isinstance(target, type):
        return target(**arguments_from_json(reference["arguments"], custom_objects))
    return target


def arguments_from_json(value: Any, custom_objects: Mapping[str, Any]) -> Any:
    """The inverse of `arguments_to_json` and `value_to_json`, given the custom objects by name."""
    if isinstance(value, list):
        return [arguments_from_json(item, custom_objects) for item in value]
    if not isinstance(value, dict):
        return value
    match next((key for key in value if key in TAGS), None):
        case None:
            return {key: arguments_from_json(item, custom_objects) for key, item in value.items()}
        case "$custom":
            return _resolve_custom_object(value, custom_objects)
        case "$known":
            return _resolve_custom_object({"$custom": value["$known"]}, KNOWN_CLASSES)
        case tag:
            return _CODECS[tag][2](arguments_from_json(value[tag], custom_objects))
