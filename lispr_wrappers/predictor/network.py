"""The success predictor: G(s, a), the return of taking an action and leaving the rest to the source.

Its target bootstraps at a time limit, but not at a termination. 8-bit images go through a convolutional encoder.
"""

from collections.abc import Sequence

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from lispr_wrappers.predictor.arrays import clip, relu
from lispr_wrappers.predictor.ensemble import Ensemble
from lispr_wrappers.predictor.seeding import fork_torch_seed
from lispr_wrappers.predictor.weights import Weights, add_prefix, read_weights, select_prefix, write_weights
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Flattener, Leaves, Observations, is_image

WIDTH = 64
INPUT_LIMIT = 10.0  # In standard deviations, as in SB3's VecNormalize.


class ImageEncoder(nn.Module):
    """Halves an image until it is a few pixels wide, then maps it to a vector."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.channels_last = shape[-1] < shape[0]
        channels, height, width = (shape[2], *shape[:2]) if self.channels_last else shape
        layers: list[nn.Module] = []
        while min(height, width) > 6:
            filters = 32 if layers else 16
            layers += [nn.Conv2d(channels, filters, 4, stride=2, padding=1), nn.ReLU()]
            channels, height, width = filters, height // 2, width // 2
        self.layers = nn.Sequential(*layers, nn.Flatten(), nn.Linear(channels * height * width, WIDTH))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers((images.permute(0, 3, 1, 2) if self.channels_last else images) / 255.0)


class SuccessPredictor(nn.Module):
    """An ensemble of small networks, evaluated together, on standardised inputs and values.

    Each source has an output of its own.

    Asked with no action, it gives the value of the state: G(s) = G(s, μ(s)). That is learned only for gates that
    decide on the state alone.

    Attributes:
        scales: The mean and deviation of the inputs and of the values, and the sources' head starts. The trainer
            keeps them up to date.
    """

    def __init__(self, observations: Observations, actions: Actions, members: int, sources: int, seed: int = 0) -> None:
        super().__init__()
        self.observations, self.actions, self.members, self.sources = observations, actions, members, sources
        self.device = torch.device("cpu")
        leaves = dict(enumerate(observations.leaves))
        self._images = [i for i, leaf in leaves.items() if is_image(leaf)]
        self._vectors = {i: Flattener(leaf) for i, leaf in leaves.items() if not is_image(leaf)}
        boxes = [np.full(flat.size, isinstance(leaves[i], spaces.Box)) for i, flat in self._vectors.items()]
        self.is_continuous = np.concatenate([np.zeros(0, bool), *boxes])
        inputs = len(self.is_continuous)
        self.scales: Weights = {
            "input_mean": np.zeros(inputs, np.float32),
            "input_deviation": np.ones(inputs, np.float32),
            "value": np.zeros(2),  # So that G is 0 everywhere until it is trained.
            "head_starts": np.zeros(sources),
        }
        sizes = [inputs + actions.flatten.size + 1 + WIDTH * len(self._images), WIDTH, WIDTH, sources + 1]
        self.layers: Ensemble
        self.register_module("layers", None)  # A checkpoint lists the parameters in this order.
        with fork_torch_seed(seed):
            self.encoders = nn.ModuleList(ImageEncoder(leaves[i].shape) for i in self._images)
            self.layers = Ensemble(members, sizes, relu, layer_norm=True)

    def move_to(self, device: torch.device) -> "SuccessPredictor":
        """Moves the network, and its inputs from now on."""
        self.device = device
        return self.to(device)

    @property
    def value_scale(self) -> float:
        """The typical spread of values, which is the unit of every default that would otherwise be in reward units."""
        return float(self.scales["value"][1])

    @property
    def head_starts(self) -> np.ndarray:
        """What is added to each source's G when the primal is chosen. Only agents of format 1 have any."""
        return self.scales["head_starts"] * self.value_scale

    def flatten_vectors(self, leaves: Leaves) -> np.ndarray:
        """All but the images, as rows of floats."""
        parts = [flatten(leaves[i]) for i, flatten in self._vectors.items()]
        if not parts:
            return np.zeros((len(leaves[0]), 0), np.float32, like=leaves[0])
        return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)

    def _encode_rows(self, leaves: Leaves, actions: Sequence[np.ndarray | None]) -> np.ndarray:
        """One row for each state with each batch of actions in turn. A first `None` asks for the state's own value."""
        states = (self.flatten_vectors(leaves) - self.scales["input_mean"]) / self.scales["input_deviation"]
        count, width = states.shape
        rows = np.zeros((len(actions), count, width + self.actions.flatten.size + 1), np.float32, like=states)
        rows[:, :, :width] = clip(states, -INPUT_LIMIT, INPUT_LIMIT)
        state_row_count = int(actions[0] is None)
        if state_row_count:
            rows[0, :, -1] = 1.0
        if action_batches := [batch for batch in actions if batch is not None]:
            rows[state_row_count:, :, width:-1] = self.actions.to_features(np.concatenate(action_batches)).reshape(
                len(action_batches), count, -1
            )
        return rows.reshape(len(actions) * count, -1)

    def encode_inputs(self, leaves: Leaves, actions: Sequence[np.ndarray | None]) -> torch.Tensor:
        """The inputs of `forward`, in the order of `estimate`'s `actions`."""
        inputs = torch.as_tensor(self._encode_rows(leaves, actions), device=self.device)
        if not self._images:
            return inputs
        images = [torch.as_tensor(leaves[i].copy(), device=self.device) for i in self._images]
        codes = [encode(image).repeat(len(actions), 1) for encode, image in zip(self.encoders, images, strict=True)]
        return torch.cat([inputs, *codes], dim=1)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        """Standardised outputs, of shape (members, rows, outputs)."""
        return self.layers.evaluate(inputs)

    def estimate(self, leaves: Leaves, actions: Sequence[np.ndarray | None]) -> np.ndarray:
        """Values in reward units, of shape (outputs, batches of actions, members, states)."""
        if self._images:
            with torch.inference_mode():
                outputs = self.forward(self.encode_inputs(leaves, actions)).cpu().numpy()
        else:
            outputs = self.layers.evaluate(self._encode_rows(leaves, actions))
        mean, deviation = self.scales["value"]
        values = (outputs * deviation + mean).reshape(self.members, len(actions), -1, self.sources + 1)
        return values.transpose(3, 1, 0, 2)

    def read(self) -> Weights:
        """A copy of all that was learned."""
        return read_weights(self) | add_prefix("scales", {name: array.copy() for name, array in self.scales.items()})

    def write(self, weights: Weights) -> "SuccessPredictor":
        """The inverse of `read`."""
        write_weights(self, {name: array for name, array in weights.items() if not name.startswith("scales/")})
        self.scales = self.scales | select_prefix("scales", weights)
        return self
