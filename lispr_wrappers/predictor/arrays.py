"""Functions that take either torch tensors or numpy arrays, so that one network serves training and decisions.

On the few numbers of one decision, a numpy operation takes a fifth of the time of a torch one.
"""

from typing import Any

import numpy as np
import torch
from torch.nn import functional

Array = Any  # A torch tensor, or a numpy array.
LAYER_NORM_EPSILON = 1e-5


def get_namespace(values: Array) -> Any:
    """`torch` or `numpy`, for the functions that have one name in both."""
    return torch if isinstance(values, torch.Tensor) else np


def clip(values: Array, low: Any, high: Any) -> Array:
    """As `numpy.clip`, whose checks cost more than the clipping."""
    return values.clamp(low, high) if isinstance(values, torch.Tensor) else np.minimum(np.maximum(values, low), high)


def relu(values: Array) -> Array:
    """max(x, 0)."""
    return values.relu() if isinstance(values, torch.Tensor) else np.maximum(values, 0)


def hardswish(values: Array) -> Array:
    """x · clip(x / 6 + 1/2, 0, 1)."""
    return functional.hardswish(values) if isinstance(values, torch.Tensor) else values * clip(values / 6 + 0.5, 0, 1)


def sigmoid(values: Array) -> Array:
    """The logistic function."""
    return values.sigmoid() if isinstance(values, torch.Tensor) else 0.5 + 0.5 * np.tanh(0.5 * values)


def normalize_layer(values: Array) -> Array:
    """Standardise along the last axis."""
    if isinstance(values, torch.Tensor):
        return torch.layer_norm(values, values.shape[-1:], eps=LAYER_NORM_EPSILON)
    width = values.shape[-1]
    offsets = values - np.add.reduce(values, -1, keepdims=True) / width
    return offsets / np.sqrt(np.add.reduce(offsets * offsets, -1, keepdims=True) / width + LAYER_NORM_EPSILON)


def add_product(bias: Array, inputs: Array, weights: Array) -> Array:
    """`bias + inputs @ weights` for each member. The members share `inputs` unless those have an axis for them."""
    if not isinstance(inputs, torch.Tensor):
        return inputs @ weights + bias
    return torch.baddbmm(bias, inputs if inputs.ndim == 3 else inputs.expand(len(weights), -1, -1), weights)
