"""Network weights as plain arrays, which can be sent to another process or saved with no pickle."""

import numpy as np
import torch

Weights = dict[str, np.ndarray]


def read_weights(module: torch.nn.Module) -> Weights:
    """A copy of the module's parameters and buffers."""
    return {name: tensor.cpu().numpy().copy() for name, tensor in module.state_dict().items()}


def write_weights(module: torch.nn.Module, weights: Weights) -> None:
    """Overwrites the module's parameters and buffers."""
    module.load_state_dict({name: torch.from_numpy(array) for name, array in weights.items()})


def add_prefix(prefix: str, weights: Weights) -> Weights:
    """The same arrays, named as one section of a larger file."""
    return {f"{prefix}/{name}": array for name, array in weights.items()}


def select_prefix(prefix: str, weights: Weights) -> Weights:
    """The inverse of `add_prefix`."""
    return {name.removeprefix(f"{prefix}/"): array for name, array in weights.items() if name.startswith(f"{prefix}/")}
