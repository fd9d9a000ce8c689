"""Fingerprints, which tell whether sources are the ones that an agent was trained and tested with.

A source's fingerprint holds its actions on stored probe observations. A source that cannot be probed safely and
repeatably is represented by a digest of its code and parameters instead.

Probes match any code with the same actions, within `RELATIVE_TOLERANCE`, so a branch that no probe reaches is not
compared. The digest is used if the source takes `env` or `info`, cannot be copied, has external state or is not
repeatable. It ignores comments and local names, and under another Python version only parameters are compared.
"""

import base64
import copy
import platform
import random
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import FunctionType
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lispr_wrappers.sources.adapters.registry import resolve_source
from lispr_wrappers.sources.digest import compute_digest, compute_parameter_digest
from lispr_wrappers.sources.generators import preserve_global_generators, reseed_generator
from lispr_wrappers.sources.isolation.copying import CopyError, copy_controller, has_shared_state
from lispr_wrappers.sources.isolation.references import SCALARS
from lispr_wrappers.sources.source import ResolvedSource, Source, SourceError, SourceInstance
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.limits import SafetyCheck, get_bounds
from lispr_wrappers.spaces.observations import Leaves, Observations

MIN_PROBES, MAX_PROBES = 16, 256
MAX_LEAF_BYTES = 32_768  # Compressed. A leaf that needs more for `MIN_PROBES` rows is generated from a seed.
RELATIVE_TOLERANCE = 1e-4  # Of each action dimension's largest value; float32 rounding stays well below it.
PROBE_TIME_STEP = 0.1  # A PID is probed with this, so that its fingerprint needs no env.
PYTHON_VERSION = f"{platform.python_implementation()} {platform.python_version()}"  # A patch can change bytecode.
SAFETY_ANSWERS = Actions(gym.spaces.Box(0.0, 1.0, (16,)))  # Of `is_safe` on one probe, each for another action.


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    data = base64.b64encode(zlib.compress(array.tobytes())).decode()
    return {"dtype": array.dtype.str, "shape": list(array.shape), "data": data}


def _decode_array(record: Mapping[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    """Reads at most the bytes of an array of the expected `shape`."""
    dtype = np.dtype(record["dtype"])
    if tuple(record["shape"]) != shape or dtype.kind not in "fiub":
        raise ValueError(f"expected numbers of shape {shape}, got {dtype} of shape {record['shape']}")
    data = zlib.decompressobj().decompress(base64.b64decode(record["data"]), int(np.prod(shape)) * dtype.itemsize + 1)
    return np.frombuffer(data, dtype).reshape(shape)


def _select_rows(probes: Leaves) -> np.ndarray:
    """The row indices to keep, in order: a consecutive run, each feature's extremes, and an even sample."""
    row_count = len(probes[0])
    limit = int(np.clip(MAX_LEAF_BYTES // max(leaf[0].nbytes for leaf in probes), MIN_PROBES, MAX_PROBES))
    if row_count <= limit:
        return np.arange(row_count)
    tables = [leaf.reshape(row_count, -1)[:, : limit // 8] for leaf in probes]
    extremes = np.concatenate([rows for table in tables for rows in (table.argmin(0), table.argmax(0))])
    rows = np.union1d(np.arange(limit // 4), extremes[: limit // 4])
    return np.union1d(rows, np.linspace(0, row_count - 1, limit - len(rows)).astype(int))


def _encode_leaf(leaf: np.ndarray) -> dict[str, Any]:
    record = _encode_array(leaf)
    if len(record["data"]) * 3 // 4 <= MAX_LEAF_BYTES * 1.01:  # zlib adds a little to incompressible data.
        return record
    return {"low": leaf.min().item(), "high": leaf.max().item()}


def _decode_leaf(record: Mapping[str, Any], space: Any, row_count: int) -> np.ndarray:
    if "data" in record:
        return _decode_array(record, (row_count, *space.shape))
    generator = np.random.RandomState(0)  # Unlike `Generator`, its stream is the same in every numpy version.
    # Blocks and a brightness for each row, since plain noise averages to the same value in every region.
    blocks = generator.uniform(size=(row_count, *(min(size, 4) for size in space.shape)))
    blocks *= generator.uniform(size=(row_count,) + (1,) * len(space.shape)) ** 0.5
    indices = np.ix_(np.arange(row_count), *(np.arange(size) * min(size, 4) // size for size in space.shape))
    return (record["low"] + blocks[indices] * (record["high"] - record["low"])).astype(space.dtype)


def _is_captured_data(function: FunctionType, name: str, value: Any) -> bool:
    return not isinstance(value, (*SCALARS, type, FunctionType))


def _isolate_source(source: ResolvedSource) -> ResolvedSource:
    """A copy that shares no mutable object with the running instances or with the user.

    Raises:
        CopyError: If there can be no such copy.
    """
    parts = source.copied_parts
    if not source.is_copyable or has_shared_state(parts):
        raise CopyError(f"The state of {source.name} cannot be isolated.")
    (controller, observation_map, action_map), generators = copy_controller(parts, None, _is_captured_data)
    for index, generator in enumerate(generators):
        reseed_generator(generator, [index])
    if source.is_main_policy:
        controller = copy.copy(source.controller)
        controller.sources = tuple(_isolate_source(_freeze_source(nested, None)) for nested in controller.sources)
    return replace(
        source, controller=controller, observation_map=observation_map, action_map=action_map, time_step=PROBE_TIME_STEP
    )


def _freeze_source(source: Source, env: gym.Env | None) -> ResolvedSource:
    resolved = resolve_source(source)
    resolved.freeze(env)
    return resolved


def _probe_source(source: ResolvedSource, observations: Observations, actions: Actions, probes: Leaves) -> Any:
    """The actions of a new seeded instance along `probes`, with NaN where it raises, or `None` if it cannot run."""
    outputs = np.full((len(probes[0]), *actions.space.shape), np.nan, np.float32)
    with preserve_global_generators():
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        torch.default_generator.manual_seed(0)
        try:
            instance = SourceInstance(_isolate_source(source), actions, None)
            instance.reset(0)
        except Exception:  # It needs an env, or its constructor opens a device that a running instance holds.
            return None
        if instance.takes_info and not source.is_main_policy:
            return None
        for row in range(len(outputs)):
            try:
                outputs[row] = action = instance.act(observations.join(probes, row))
            except SourceError:
                continue
            instance.executed(action)
    return None if np.isnan(outputs).all() else outputs


def _match_actions(actual: np.ndarray, expected: np.ndarray) -> bool:
    tolerance = RELATIVE_TOLERANCE * np.abs(np.nan_to_num(expected)).max(axis=0) + 1e-9
    return bool(np.all((np.abs(actual - expected) <= tolerance) | (np.isnan(actual) & np.isnan(expected))))


def _decode_probes(fingerprint: Mapping[str, Any], observations: Observations) -> Leaves:
    row_count = fingerprint["probe_count"]
    if not 0 < row_count <= MAX_PROBES:
        raise ValueError(f"expected 1 to {MAX_PROBES} probes, got {row_count}")
    records = zip(fingerprint["probes"], observations.leaves, strict=True)
    return tuple(_decode_leaf(record, space, row_count) for record, space in records)


def _record_source(source: ResolvedSource, observations: Observations, actions: Actions, probes: Leaves) -> Any:
    digests = {"digest": compute_digest(source.parts), "parameters": compute_parameter_digest(source.parts)}
    record: dict[str, Any] = {"python": PYTHON_VERSION, **digests}
    if (first := _probe_source(source, observations, actions, probes)) is not None:
        second = _probe_source(source, observations, actions, probes)
        if second is not None and _match_actions(second, first):
            record["actions"] = _encode_array(first)
    return record


def record_fingerprint(
    sources: Sequence[Source], observations: Observations, actions: Actions, probes: Leaves, env: gym.Env | None = None
) -> dict[str, Any]:
    """The fingerprint of `sources`, as JSON-serializable data. It holds some of the `probes`.

    Args:
        sources: From `resolve_sources`.
        observations: The env's observation space.
        actions: The env's action space.
        probes: One or more consecutive observations from the env. Up to `MAX_PROBES` are selected from any number.
        env: The env that the sources act in, if they have not yet run in one. It is never stepped.
    """
    if not len(probes[0]):
        raise ValueError("Expected at least one probe observation, got none.")
    rows = _select_rows(probes)
    fingerprint: dict[str, Any] = {"probe_count": len(rows), "probes": [_encode_leaf(leaf[rows]) for leaf in probes]}
    probes = _decode_probes(fingerprint, observations)
    records = [_record_source(_freeze_source(source, env), observations, actions, probes) for source in sources]
    return fingerprint | {"sources": records}


def check_fingerprint(
    fingerprint: Mapping[str, Any],
    sources: Sequence[Source],
    observations: Observations,
    actions: Actions,
    env: gym.Env | None = None,
) -> bool:
    """False if `sources` differ from those that `fingerprint` was recorded from.

    Under another Python version, a source with no recorded actions is compared by its parameters alone.

    Raises:
        ValueError: If `fingerprint` is malformed.
    """
    try:
        probes = _decode_probes(fingerprint, observations)
        shape = len(probes[0]), *actions.space.shape
        records = [
            (
                record["python"],
                record["digest"],
                record.get("parameters"),
                _decode_array(record["actions"], shape) if "actions" in record else None,
            )
            for record in fingerprint["sources"]
        ]
    except (KeyError, TypeError, ValueError, zlib.error) as error:
        raise ValueError(f"The source fingerprint is malformed: {type(error).__name__}: {error}") from error
    if len(records) != len(sources):
        return False
    for (python_version, digest, parameters, expected), given in zip(records, sources, strict=True):
        source = _freeze_source(given, env)
        actual = None if expected is None else _probe_source(source, observations, actions, probes)
        if expected is not None and actual is not None:
            is_match = _match_actions(actual, expected)
        elif python_version == PYTHON_VERSION:
            is_match = compute_digest(source.parts) == digest
        else:
            is_match = parameters in (None, compute_parameter_digest(source.parts))
        if not is_match:
            return False
    return True


def remove_probes(fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with no observations or actions, which compares digests alone."""

    def remove_actions(record: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in record.items() if key != "actions"}

    safety = {"is_safe": remove_actions(fingerprint["is_safe"])} if "is_safe" in fingerprint else {}
    probes = [{"low": 0, "high": 0} for _ in fingerprint["probes"]]
    return {"probe_count": 1, "probes": probes, "sources": list(map(remove_actions, fingerprint["sources"])), **safety}


class SafetyProbe:
    """`is_safe` in the form of a source: its answers for a fixed sequence of actions that cover the space."""

    def __init__(self, is_safe: SafetyCheck, actions: Actions) -> None:
        space, self.is_safe = actions.space, is_safe
        low, high = (space.low, space.high) if isinstance(space, gym.spaces.Box) else get_bounds(space) or (0, 1)
        # Unlike `Generator`, its stream is the same in every numpy version.
        shares = np.random.RandomState(0).uniform(size=(MAX_PROBES, *SAFETY_ANSWERS.space.shape, *space.shape))
        values = low + shares * (high - low) if space.dtype.kind == "f" else np.floor(low + shares * (high + 1.0 - low))
        self.remaining_actions = values.astype(space.dtype)

    def __call__(self, observation: Any) -> list[bool]:
        actions, self.remaining_actions = self.remaining_actions[0], self.remaining_actions[1:]
        return [bool(self.is_safe(copy.deepcopy(observation), action)) for action in actions]


def add_safety_fingerprint(
    fingerprint: Any, is_safe: SafetyCheck | None, observations: Observations, actions: Actions
) -> None:
    """Records the behavior of `is_safe` in a fingerprint that does not have it yet."""
    if fingerprint and is_safe and "is_safe" not in fingerprint:
        probe, probes = (
            _freeze_source(Source(SafetyProbe(is_safe, actions)), None),
            _decode_probes(fingerprint, observations),
        )
        fingerprint["is_safe"] = _record_source(probe, observations, SAFETY_ANSWERS, probes)


def check_safety_fingerprint(
    fingerprint: Any, is_safe: SafetyCheck | None, observations: Observations, actions: Actions
) -> bool:
    """False if `is_safe` differs from the check that `fingerprint` records."""
    if not (fingerprint and is_safe and "is_safe" in fingerprint):
        return True
    probe = Source(SafetyProbe(is_safe, actions))
    return check_fingerprint(fingerprint | {"sources": [fingerprint["is_safe"]]}, [probe], observations, SAFETY_ANSWERS)
