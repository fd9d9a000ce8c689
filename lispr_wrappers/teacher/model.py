"""A learned model of one step of the plant and its source, with the value of the state that follows."""

from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.functional import softplus

from lispr_wrappers.predictor.arrays import Array, add_product, clip, get_namespace, hardswish, sigmoid
from lispr_wrappers.predictor.ensemble import Ensemble
from lispr_wrappers.predictor.network import INPUT_LIMIT
from lispr_wrappers.predictor.seeding import fork_torch_seed
from lispr_wrappers.predictor.weights import Weights, add_prefix, read_weights, select_prefix, write_weights
from lispr_wrappers.spaces.states import StateEncoder

MEMBER_COUNT = 2
WIDTH, DYNAMICS_WIDTH = 64, 96
LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION = -5.0, 2.0
TERMINATION_LOGIT = -4.0  # Of an untrained model: termination is rare.


class Prediction(NamedTuple):
    """The outputs of the dynamics network, standardised.

    Attributes:
        means: Of the change of state, and last of the reward of a step that does not terminate.
        raw_deviations: Their logarithms, before the bounds.
        terminal_reward: The reward of a step that terminates.
    """

    means: Array
    raw_deviations: Array
    terminal_reward: Array
    termination_logit: Array

    @property
    def log_deviations(self) -> torch.Tensor:
        """The log standard deviations of `means`."""
        return softplus(self.raw_deviations - LOWEST_LOG_DEVIATION) + LOWEST_LOG_DEVIATION


class WorldModel(nn.Module):
    """Predicts from standardised states, and actions as `Actions.to_features` encodes them.

    Rewards and values are in the env's units, less the mean reward of a step and its infinite discounted sum.
    So a constant in the reward matters only where it should: to the value of terminating.

    Attributes:
        scales: The statistics of the data and of training, as plain arrays. Change them with `set_scales`.
        tensors: The same as 32-bit floats on the model's device.
        arrays: The same as 32-bit numpy arrays. The methods take tensors, or arrays if the model is on the CPU.
    """

    def __init__(self, encoder: StateEncoder, seed: int = 0) -> None:
        super().__init__()
        self.encoder, size, action_size = encoder, encoder.size, encoder.action_size
        self._output_sizes = [size + 1, size + 1, 1, 1]
        self._output_slices = [slice(*ends) for ends in pairwise([0, *accumulate(self._output_sizes)])]
        input_size, output_size = size + action_size, sum(self._output_sizes)
        with fork_torch_seed(seed):
            self.dynamics = Ensemble(
                MEMBER_COUNT, [input_size, DYNAMICS_WIDTH, DYNAMICS_WIDTH, output_size], hardswish, output_scale=0.3
            )
            self.value = Ensemble(MEMBER_COUNT, [size, WIDTH, WIDTH, 1], hardswish, layer_norm=True)
        # Many plants are close to linear, and this term extrapolates where the hidden layers would saturate.
        self.linear_dynamics = nn.Parameter(torch.zeros(MEMBER_COUNT, input_size, output_size))
        self.device = torch.device("cpu")
        self.scales: Weights = {}
        self.tensors, self.arrays = SimpleNamespace(), SimpleNamespace()
        by_state = {"state_mean": 0, "state_deviation": 1, "change_mean": 0, "change_deviation": 1, "low": 0, "high": 0}
        by_action = {"action_mean": 0, "action_deviation": 1, "reach": np.minimum(encoder.actions.max_reach, 1)}
        self.set_scales(
            {name: np.full(size, value) for name, value in by_state.items()}
            | {name: np.full(action_size, value) for name, value in by_action.items()}
            | {name: np.zeros(2) for name in ("reward", "terminal_reward", "value")}  # A mean and a deviation.
            | {name: np.zeros(1) for name in ("can_terminate", "gamma", "typical_gain", "ignores_source")}
        )

    def move_to(self, device: torch.device) -> "WorldModel":
        """Move the networks and the scales."""
        self.device = device
        self.set_scales(self.scales)
        return self.to(device)

    def set_scales(self, scales: Weights) -> None:
        """Replace some of `scales`."""
        for name, array in list(scales.items()):
            self.scales[name] = np.array(array, np.float64)
            setattr(self.arrays, name, self.scales[name].astype(np.float32))
            setattr(self.tensors, name, self.to_tensor(self.scales[name]))

    def _get_scales_like(self, values: Array) -> SimpleNamespace:
        return self.tensors if isinstance(values, torch.Tensor) else self.arrays

    def to_tensor(self, array: np.ndarray) -> torch.Tensor:
        """As floats on the model's device."""
        return torch.as_tensor(array.astype(np.float32), device=self.device)

    def standardize(self, states: np.ndarray) -> np.ndarray:
        """From the encoder's state vectors."""
        standardized = (states - self.scales["state_mean"]) / self.scales["state_deviation"]
        return clip(standardized, -INPUT_LIMIT, INPUT_LIMIT).astype(np.float32)

    def get_source_actions(self, states: Array) -> Array:
        """The source's actions within standardised states."""
        scales, part = self._get_scales_like(states), slice(-self.encoder.action_size, None)
        return clip(states[..., part] * scales.state_deviation[part] + scales.state_mean[part], -1, 1)

    def compute_corrections(self, source_actions: Array, outputs: Array) -> Array:
        """What outputs in [-1, 1] add to `Box` actions: ±1 goes to the reach or the bound, whichever is nearer."""
        namespace = get_namespace(outputs)
        distances = 1 - namespace.sign(outputs) * source_actions
        return outputs * namespace.minimum(distances, self._get_scales_like(outputs).reach)

    def predict(self, states: Array, actions: Array) -> Prediction:
        """Each member's outputs. The members share the inputs unless these have an axis for them."""
        scales = self._get_scales_like(states)
        inputs = get_namespace(states).concatenate(
            [states, (actions - scales.action_mean) / scales.action_deviation], -1
        )
        if isinstance(inputs, torch.Tensor):
            outputs = add_product(self.dynamics.evaluate(inputs), inputs, self.linear_dynamics)
            return Prediction(*outputs.split(self._output_sizes, -1))
        outputs = add_product(self.dynamics.evaluate(inputs), inputs, self.linear_dynamics.detach().cpu().numpy())
        return Prediction(*(outputs[..., part] for part in self._output_slices))

    def advance(self, states: Array, prediction: Prediction, noise: torch.Tensor | None = None) -> Array:
        """The next states, kept near the range of the data. With standard normal `noise`, a sample of them."""
        scales, changes = self._get_scales_like(states), prediction.means
        if noise is not None:
            log_deviations = prediction.raw_deviations.detach().clamp(LOWEST_LOG_DEVIATION, HIGHEST_LOG_DEVIATION)
            changes = torch.addcmul(changes, noise, log_deviations.exp())
        return clip(states + scales.change_mean + changes[..., :-1] * scales.change_deviation, scales.low, scales.high)

    @property
    def termination_value(self) -> float:
        """The value of a terminal state: the mean reward is no longer earned."""
        return float(-self.scales["reward"][0] / (1 - self.scales["gamma"][0]))

    def compute_rewards(self, prediction: Prediction) -> tuple[Array, Array]:
        """The expected rewards with the value of terminating included, and the discounts of the next state's value."""
        (mean, deviation), gamma = self.scales["reward"].tolist(), float(self.scales["gamma"][0])
        rewards = deviation * prediction.means[..., -1]
        if not self.scales["can_terminate"][0]:
            return rewards, get_namespace(rewards).full_like(rewards, gamma)
        terminal_mean, terminal_deviation = self.scales["terminal_reward"].tolist()
        offset = terminal_mean - mean + gamma * self.termination_value
        terminal_rewards = terminal_deviation * prediction.terminal_reward[..., 0] + offset
        probabilities = sigmoid(prediction.termination_logit[..., 0] + TERMINATION_LOGIT)
        return rewards + probabilities * (terminal_rewards - rewards), gamma - gamma * probabilities

    def estimate_values(self, states: Array) -> Array:
        """Each member's value of following the plan from the states."""
        mean, deviation = self.scales["value"].tolist()
        return deviation * self.value.evaluate(states)[..., 0] + mean

    def estimate_action_values(self, states: Array, *actions: Array) -> Array:
        """r(s, a) + γ·V(s′(s, a)) for each batch of actions, of shape (batches, members, states)."""
        concatenate = get_namespace(states).concatenate
        states = concatenate([states] * len(actions))
        prediction = self.predict(states, concatenate(actions))
        rewards, discounts = self.compute_rewards(prediction)
        values = rewards + discounts * self.estimate_values(self.advance(states, prediction))
        return values.reshape(MEMBER_COUNT, len(actions), -1).swapaxes(0, 1)

    def read(self) -> Weights:
        """A copy of all that was learned."""
        return add_prefix("networks", read_weights(self)) | add_prefix("scales", self.scales)

    def write(self, weights: Weights) -> None:
        """The inverse of `read`."""
        write_weights(self, select_prefix("networks", weights))
        self.set_scales(select_prefix("scales", weights))
