"""Lets torch trace code that is written for numpy, so that an export runs the very gate that Python does."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import numpy as np
import torch
from numpy.lib.mixins import NDArrayOperatorsMixin
from torch.overrides import TorchFunctionMode


def _to_torch_dtype(dtype: Any) -> torch.dtype:
    """Runtimes for small devices have no 64-bit floats, and do no arithmetic on short integers."""
    return {"f": torch.float32, "b": torch.bool}.get(np.dtype(dtype).kind, torch.int64)


def to_tensor(value: Any) -> torch.Tensor:
    """A traced array's tensor, or a constant."""
    if isinstance(value, Traced):
        return value.tensor
    array = np.array(value)
    return torch.tensor(array.tolist(), dtype=_to_torch_dtype(array.dtype))


def _to_common_dtype(*values: Any) -> list[torch.Tensor]:
    tensors = [to_tensor(value) for value in values]
    common = reduce(torch.promote_types, (tensor.dtype for tensor in tensors))
    return [tensor.to(common) for tensor in tensors]


def _to_torch_index(key: Any) -> Any:
    parts = key if isinstance(key, tuple) else (key,)
    return tuple(to_tensor(part) if isinstance(part, Traced | np.ndarray) else part for part in parts)


def _select_where(condition: Any, *choices: Any) -> torch.Tensor:
    mask, (first, second) = to_tensor(condition), _to_common_dtype(*choices)
    if first.dtype == torch.bool:  # onnxruntime has no such `Where`.
        return (mask & first) | (~mask & second)
    return torch.where(mask, first, second)


UFUNC_NAMES = {
    "absolute": "abs",
    "equal": "eq",
    "invert": "bitwise_not",
    "power": "pow",
    "less": "lt",
    "greater": "gt",
    "rint": "round",
}
FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    np.clip: lambda array, low, high: to_tensor(array).clamp(low, high),
    np.concatenate: lambda arrays, axis=0: torch.cat(_to_common_dtype(*arrays), axis),
    np.full_like: lambda array, value: torch.full_like(to_tensor(array), value),
    np.nan_to_num: lambda array, nan: to_tensor(array).nan_to_num(nan),
    np.split: lambda array, parts, axis: to_tensor(array).chunk(parts, axis),
    np.take_along_axis: lambda array, indices, axis: to_tensor(array).take_along_dim(to_tensor(indices), axis),
    np.where: _select_where,
    np.zeros: lambda shape, dtype: torch.zeros(shape, dtype=_to_torch_dtype(dtype)),
}


class Traced(NDArrayOperatorsMixin):
    """A tensor that answers as a numpy array does, as far as a main policy asks."""

    def __init__(self, values: torch.Tensor) -> None:
        self.tensor, self.shape, self.ndim = values, tuple(values.shape), values.ndim

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, dtype: Any = None, axis: int = 0, keepdims: bool = False
    ) -> "Traced":
        if (ufunc, method) == (np.add, "reduce"):
            return Traced(self.tensor.sum(axis, keepdim=keepdims))
        return Traced(getattr(torch, UFUNC_NAMES.get(ufunc.__name__, ufunc.__name__))(*_to_common_dtype(*inputs)))

    def __array_function__(self, function: Any, types: Any, arguments: Any, keywords: Mapping[str, Any]) -> Any:
        result = FUNCTIONS[function](*arguments, **keywords)
        return list(map(Traced, result)) if isinstance(result, tuple) else Traced(result)

    def __bool__(self) -> bool:
        raise TypeError("A graph cannot branch on the values that will flow through it.")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Traced":
        return Traced(self.tensor[_to_torch_index(key)])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[_to_torch_index(key)] = to_tensor(value)

    def __getattr__(self, name: str) -> Callable[..., "Traced"]:
        """Methods such as `reshape` and `argmax`, which torch has too."""
        if name.startswith("_"):
            raise AttributeError(name)
        method = getattr(self.tensor, {"transpose": "permute", "copy": "clone"}.get(name, name))
        return lambda *arguments, **keywords: Traced(method(*arguments, **keywords))

    def astype(self, dtype: Any) -> "Traced":
        """As numpy's, but with 32-bit floats and 64-bit integers."""
        return Traced(self.tensor.to(_to_torch_dtype(dtype)))


class Tracing(TorchFunctionMode):
    """Where code passes from numpy to torch and back, keeps the tensor."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is torch.Tensor.numpy:
            return Traced(arguments[0])
        if function is torch.as_tensor and isinstance(arguments[0], Traced):
            return arguments[0].tensor
        return function(*arguments, **(keywords or {}))
