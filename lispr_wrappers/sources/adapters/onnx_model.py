"""Adapter for an ONNX file or an `onnxruntime.InferenceSession`.

The model's only input is the observation, or for a `Dict` each key is an input. The action is the output named `action`
or `actions`, or else the first output.
"""

from pathlib import Path
from typing import Any

import numpy as np

from lispr_wrappers.sources.isolation.references import has_base
from lispr_wrappers.sources.source import Source

DTYPE_NAMES = {"float": "float32", "double": "float64"}  # ONNX's other names are numpy's.
ACTION_OUTPUTS = "action", "actions", "continuous_actions", "discrete_actions"


def _open_session(path: Path) -> Any:
    try:
        import onnxruntime
    except ImportError as error:
        raise ImportError("An ONNX source needs the extra: pip install 'lispr-wrappers[onnx]'.") from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # One observation at a time; a thread pool would not survive a fork either.
    try:
        return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    except Exception as error:  # ONNX Runtime's errors have no common base class.
        raise ValueError(f"Cannot load the ONNX model {path}: {error}") from error


class OnnxController:
    """Feeds the observation to the model's input, or a Dict observation to the inputs with the same names.

    The action is the output with a name in `ACTION_OUTPUTS`, or else the first.
    """

    def __init__(self, model: Any) -> None:
        self.path = model.resolve() if isinstance(model, Path) else None
        self.session = _open_session(model) if isinstance(model, Path) else model
        self.inputs = []
        for item in self.session.get_inputs():
            type_name = item.type.removeprefix("tensor(").removesuffix(")")
            shape = [size if isinstance(size, int) else None for size in item.shape]
            self.inputs.append((item.name, DTYPE_NAMES.get(type_name, type_name), shape))
        outputs = [item.name for item in self.session.get_outputs()]
        self.output = next((name for name in outputs if name in ACTION_OUTPUTS), outputs[0])

    def __deepcopy__(self, memo: dict) -> "OnnxController":
        return self  # A session keeps no state between calls.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path or self.session,)  # A session cannot be pickled for another process.

    def __call__(self, observation: Any) -> Any:
        names = [name for name, _, _ in self.inputs]
        entries = observation if isinstance(observation, dict) else {names[0]: observation}
        if not entries.keys() >= set(names):
            raise ValueError(f"the ONNX model has the inputs {names}, but the observation gives {list(entries)}")
        feed = {}
        for name, dtype, shape in self.inputs:
            array = np.asarray(entries[name], dtype)
            feed[name] = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
        return self.session.run([self.output], feed)[0]


def adapt_onnx_model(source: Source) -> OnnxController | None:
    """The controller for the path of an ONNX file or for a session, or `None` for any other source."""
    model = source.controller
    is_file = isinstance(model, Path) and model.suffix.lower() == ".onnx"
    return OnnxController(model) if is_file or has_base(model, "onnxruntime", "InferenceSession") else None
