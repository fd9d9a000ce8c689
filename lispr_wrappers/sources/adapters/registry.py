"""Turns what the user passes as a source into a controller that `SourceInstance` can call."""

import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from lispr_wrappers.sources.adapters.onnx_model import adapt_onnx_model
from lispr_wrappers.sources.adapters.pid import adapt_pid
from lispr_wrappers.sources.adapters.sb3_file import adapt_sb3_file, load_normalizer
from lispr_wrappers.sources.adapters.sb3_model import adapt_sb3_model
from lispr_wrappers.sources.adapters.torch_module import adapt_torch_module
from lispr_wrappers.sources.signatures import is_policy
from lispr_wrappers.sources.source import ResolvedSource, Source

# Each returns a controller, or None if the source is not of its kind; the first match applies. A file arrives as a
# `Path`. Besides `reset` and `executed`, a controller may have `attach_env(env)`, which is called on each env's copy.
ADAPTERS: tuple[Callable[[Source], Any], ...] = (
    adapt_sb3_file,
    adapt_sb3_model,
    adapt_onnx_model,
    adapt_pid,
    adapt_torch_module,
)
IMPORT_NAME = re.compile(r"[\w.]+:[\w.]+")


def add_working_directory_to_path() -> None:
    """Makes the user's modules in the working directory importable, as they are when Python runs a script."""
    if (directory := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, directory)


def _import_controller(name: str) -> Any:
    add_working_directory_to_path()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(
            f"Cannot import the source {name!r} from {Path.cwd()}: {error}. Expected the path of a .zip or .onnx "
            "file, or module:attr, such as my_controller:act for the function act in my_controller.py."
        ) from error


def _locate(source: Source) -> Source:
    """Replaces a controller that is given by name with the imported object, or with the `Path` of its file."""
    text = os.fspath(source.controller).strip()
    if match := re.fullmatch(r"(.+\.zip)\+(.+)", text, re.IGNORECASE):
        text, source = match[1], replace(source, vec_normalize=match[2])
    if not IMPORT_NAME.fullmatch(text):
        path = Path(text).expanduser()
        for candidate in (path, Path(f"{path}.zip")):  # As in SB3, the suffix is optional.
            if candidate.is_file():
                return replace(source, controller=candidate)
        if isinstance(source.controller, os.PathLike) or path.suffix.lower() in (".zip", ".onnx"):
            raise ValueError(f"The source file {path.absolute()} does not exist.")
    found = _import_controller(text)
    if not isinstance(found, Source):
        source = replace(source, controller=found)
    elif source == Source(source.controller):
        source = found
    else:
        raise ValueError(f"{text} is already a Source. Set its maps and options where it is defined.")
    return _locate(source) if isinstance(source.controller, str | os.PathLike) else source


def resolve_source(value: Any) -> ResolvedSource:
    """Imports or loads a source, and applies the adapter for its kind. A `ResolvedSource` is returned as it is."""
    source = value if isinstance(value, Source) else Source(value)
    if isinstance(source.controller, str | os.PathLike):
        source = _locate(source)
    if isinstance(source, ResolvedSource):
        return source
    controller = source.controller
    owner: Any = controller.__self__ if inspect.ismethod(controller) else None
    if is_policy(owner) and controller == owner.predict:
        controller = owner
    origin = id(controller), id(source.observation_map), id(source.action_map)
    source = replace(source, controller=controller, vec_normalize=load_normalizer(source.vec_normalize))
    controller = next((adapted for adapt in ADAPTERS if (adapted := adapt(source)) is not None), controller)
    if isinstance(controller, Path):
        raise ValueError(
            f"Expected the source file {controller} to be an SB3 .zip or an .onnx model. "
            "Name Python code as module:attr, such as my_controller:act."
        )
    if not (callable(controller) or hasattr(controller, "predict")):
        raise TypeError(
            f"Expected a source that is callable or has a `predict` method, got {controller!r}. "
            "Pass the controller itself, such as `lambda observation: action`."
        )
    return ResolvedSource(
        controller, source.observation_map, source.action_map, source.name, None, source.time_step, origin
    )
