"""Small networks that are evaluated together, and their optimiser."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import nn

from lispr_wrappers.predictor.arrays import Array, add_product, normalize_layer
from lispr_wrappers.predictor.weights import Weights, add_prefix, select_prefix

MAX_NUMPY_ROWS = 32  # Above this, torch's fused operations are faster.
EPSILON = 1e-30  # Replaces a spread of zero. Anything larger would be a default in reward units.


class Ensemble(nn.ParameterDict):
    """Several multilayer perceptrons of one shape, evaluated in one batched product for each layer.

    Args:
        member_count: The number of networks.
        sizes: The widths from input to output.
        activation: The activation function of the hidden layers.
        layer_norm: Whether to normalise before each activation, which keeps outputs bounded far from the data.
        output_scale: A factor on the initial weights of the last layer.
    """

    _affine: list[tuple[nn.Parameter, nn.Parameter]]
    _numpy_affine: list[tuple[np.ndarray, np.ndarray]] | None
    _activation: Callable[[Array], Array]

    def __init__(
        self,
        member_count: int,
        sizes: Sequence[int],
        activation: Callable[[Array], Array],
        layer_norm: bool = False,
        output_scale: float = 1.0,
    ) -> None:
        super().__init__()
        for layer, (fan_in, fan_out) in enumerate(pairwise(sizes)):
            scale = output_scale if layer == len(sizes) - 2 else 1.0
            for name, rows in (("weight", fan_in), ("bias", 1)):
                initial = torch.empty(member_count, rows, fan_out).uniform_(-1, 1) / math.sqrt(fan_in)
                self[f"{name}{layer}"] = nn.Parameter(scale * initial)
        # Looking parameters up through the module would cost as much as the arithmetic of one decision.
        affine = [(self[f"weight{layer}"], self[f"bias{layer}"]) for layer in range(len(sizes) - 1)]
        vars(self).update(_affine=affine, _numpy_affine=None, _activation=activation, _layer_norm=layer_norm)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_numpy_affine": None}  # In a copy they would no longer be views.

    @property
    def output_weights(self) -> nn.Parameter:
        """The weights of the last layer."""
        return self._affine[-1][0]

    def evaluate(self, inputs: Array) -> Array:
        """Outputs of shape (members, rows, outputs), for inputs that the members share or that have such an axis."""
        if isinstance(inputs, torch.Tensor):
            return self._apply_layers(inputs, self._affine)
        weights = self.output_weights
        if inputs.shape[-2] > MAX_NUMPY_ROWS or not weights.is_cpu:
            with torch.inference_mode():
                return self.evaluate(torch.as_tensor(inputs, device=weights.device)).cpu().numpy()
        if self._numpy_affine is None:
            vars(self)["_numpy_affine"] = [tuple(part.detach().numpy() for part in layer) for layer in self._affine]
        return self._apply_layers(inputs, self._numpy_affine)

    def _apply_layers(self, hidden: Array, layers: Any) -> Array:
        for weight, bias in layers[:-1]:
            hidden = add_product(bias, hidden, weight)
            hidden = self._activation(normalize_layer(hidden) if self._layer_norm else hidden)
        weight, bias = layers[-1]
        return add_product(bias, hidden, weight)

    def restandardize(self, old: Sequence[float], new: Sequence[float]) -> None:
        """Move the outputs to another mean and deviation, with the same predictions (Pop-Art, van Hasselt, 2016)."""
        (old_mean, old_deviation), (mean, deviation) = old, new
        weight, bias = self._affine[-1]
        with torch.no_grad():
            weight.mul_(old_deviation / deviation)
            bias.mul_(old_deviation / deviation).add_((old_mean - mean) / deviation)


class Optimizer:
    """Adam on some parameters, which leaves the gradients of all others alone."""

    def __init__(self, parameters: Sequence[nn.Parameter], learning_rate: float, weight_decay: float = 0.0) -> None:
        self.parameters, self._learning_rate = list(parameters), learning_rate
        self._adam = torch.optim.AdamW(self.parameters, learning_rate, weight_decay=weight_decay, fused=True)

    def minimize(self, loss: torch.Tensor, rate_factor: float = 1.0, max_norm: float | None = None) -> None:
        """One gradient step, with the gradient clipped to any `max_norm`."""
        for parameter, gradient in zip(self.parameters, torch.autograd.grad(loss, self.parameters), strict=True):
            parameter.grad = gradient.contiguous()
        if max_norm is not None:
            nn.utils.clip_grad_norm_(self.parameters, max_norm, foreach=True)
        self._adam.param_groups[0]["lr"] = rate_factor * self._learning_rate
        self._adam.step()

    def update_average(self, averages: Sequence[nn.Parameter], weight: float) -> None:
        """Move a running average of the parameters towards them."""
        with torch.no_grad():
            torch._foreach_lerp_(list(averages), self.parameters, weight)  # type: ignore[arg-type]

    def get_state(self) -> Weights:
        """The moments, as plain arrays."""
        state: Weights = {}
        for index, slots in self._adam.state_dict()["state"].items():
            state |= add_prefix(f"adam{index}", {name: tensor.cpu().numpy() for name, tensor in slots.items()})
        return state

    def set_state(self, state: Weights) -> None:
        """The inverse of `get_state`."""
        slots = {
            index: {name: torch.tensor(array) for name, array in select_prefix(f"adam{index}", state).items()}
            for index in range(len(self.parameters))
        }
        self._adam.load_state_dict(self._adam.state_dict() | {"state": slots})
