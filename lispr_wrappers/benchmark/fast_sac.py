"""SAC's gradient step in numpy. With small networks, torch's overhead is most of a stock step.

It trains the stock model's own weights and draws the same random numbers, so a test can hold it to SB3's result.

The two agree within 2e-5 after 40 gradient steps. It requires a ReLU `MlpPolicy` on the CPU and a learned entropy
weight.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from stable_baselines3 import SAC
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import nn


class FlatParameters:
    """Moves parameters into one array, of which they become views, and applies Adam to it."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self.values = np.concatenate([parameter.detach().numpy().ravel() for parameter in parameters])
        self._gradient, self._mean, self._variance = np.zeros((3, len(self.values)), np.float32)
        self._step_count, offset = 0, 0
        self.gradients = {}
        for parameter in parameters:
            span = slice(offset, offset := offset + parameter.numel())
            parameter.data = torch.from_numpy(self.values[span].reshape(parameter.shape))
            self.gradients[parameter] = self._gradient[span].reshape(parameter.shape)

    def step(self, learning_rate: float) -> None:
        """One step of Adam with torch's default settings."""
        self._step_count += 1
        self._mean += 0.1 * (self._gradient - self._mean)
        self._mean[np.abs(self._mean) < 1e-30] = 0  # Arithmetic on subnormal numbers is many times slower.
        self._variance += 0.001 * (self._gradient**2 - self._variance)
        deviation = np.sqrt(self._variance / (1 - 0.999**self._step_count)) + 1e-8
        self.values -= learning_rate / (1 - 0.9**self._step_count) * self._mean / deviation


class NumpyNetwork:
    """The forward and backward passes of `Linear`, `ReLU` and plain `LayerNorm` layers."""

    def __init__(self, layers: Any, parameters: FlatParameters) -> None:
        self._layers: list[tuple[type, Any]] = []
        for layer in layers:
            tensors = list(layer.parameters())
            if not isinstance(layer, nn.Linear if tensors else nn.ReLU | nn.LayerNorm):
                raise ValueError(f"The fast SAC takes Linear, ReLU and plain LayerNorm layers, got {layer}.")
            arrays = [tensor.detach().numpy() for tensor in tensors] + [parameters.gradients[key] for key in tensors]
            self._layers.append((type(layer), arrays))

    def forward(self, inputs: np.ndarray) -> np.ndarray:
        """The outputs. It keeps what `backward` needs."""
        self._saved: list[Any] = []
        for layer_type, arrays in self._layers:
            if layer_type is nn.Linear:
                self._saved.append(inputs)
                inputs = inputs @ arrays[0].T
                inputs += arrays[1]
            elif layer_type is nn.ReLU:
                self._saved.append(inputs > 0)
                inputs = inputs * self._saved[-1]
            else:
                inputs = inputs - _average_rows(inputs)
                scale = (_average_rows(inputs * inputs) + 1e-5) ** -0.5
                inputs *= scale
                self._saved.append((inputs, scale))
        return inputs

    def backward(self, gradient: np.ndarray, trains: bool = True) -> np.ndarray:
        """The gradient at the inputs. With `trains`, it also stores the gradients of the parameters."""
        for (layer_type, arrays), saved in zip(reversed(self._layers), reversed(self._saved), strict=True):
            if layer_type is nn.Linear:
                if trains:
                    np.dot(gradient.T, saved, out=arrays[2])
                    np.dot(np.ones(len(gradient), np.float32), gradient, out=arrays[3])
                gradient = np.dot(gradient, arrays[0])
            elif layer_type is nn.ReLU:
                gradient = gradient * saved
            else:
                outputs, scale = saved
                gradient = scale * (gradient - _average_rows(gradient) - outputs * _average_rows(gradient * outputs))
        return gradient


def _average_rows(array: np.ndarray) -> np.ndarray:
    return array @ np.full((array.shape[1], 1), 1 / array.shape[1], np.float32)


class FastSACUpdate:
    """Replaces `SAC.train`. It writes no training log, and the model's optimisers do not hold its state."""

    def __init__(self, model: Any) -> None:
        self._model, actor = model, model.actor
        is_supported = isinstance(actor.features_extractor, FlattenExtractor) and not model.use_sde
        if not is_supported or model.log_ent_coef is None or model.device.type != "cpu":
            raise ValueError("The fast SAC needs an MlpPolicy on the CPU, with a learned ent_coef and no gSDE.")
        self._actor_weights, self._critic_weights, self._target_weights = (
            FlatParameters(list(network.parameters())) for network in (actor, model.critic, model.critic_target)
        )
        self._log_entropy_weight = FlatParameters([model.log_ent_coef])
        self._trunk, self._mean, self._log_std = (
            NumpyNetwork(layers, self._actor_weights) for layers in (actor.latent_pi, [actor.mu], [actor.log_std])
        )
        self._critics = [NumpyNetwork(network, self._critic_weights) for network in model.critic.q_networks]
        self._targets = [NumpyNetwork(network, self._target_weights) for network in model.critic_target.q_networks]

    def __call__(self, gradient_steps: int, batch_size: int) -> None:
        model = self._model
        for step in range(gradient_steps):
            batch = model.replay_buffer.sample(batch_size, env=model.get_vec_normalize_env())
            self._update(batch, model.lr_schedule(model._current_progress_remaining))
            if step % model.target_update_interval == 0:
                self._target_weights.values += model.tau * (self._critic_weights.values - self._target_weights.values)
        model._n_updates += gradient_steps

    def _sample_actions(self, observations: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
        """The actions, their log-probabilities, their offsets from the mean, and where log_std was not clipped."""
        hidden = self._trunk.forward(observations)
        unclipped = self._log_std.forward(hidden)
        log_std = unclipped.clip(LOG_STD_MIN, LOG_STD_MAX)
        offsets = np.exp(log_std) * noise
        actions = np.tanh(self._mean.forward(hidden) + offsets)
        densities = -0.5 * (noise**2 + math.log(math.tau)) - log_std - np.log(1 - actions**2 + 1e-6)
        return actions, densities.sum(1, keepdims=True), offsets, log_std == unclipped

    def _update(self, batch: Any, learning_rate: float) -> None:
        model, size = self._model, len(batch.actions)
        observations, next_observations = (
            tensor.float().numpy().reshape(size, -1) for tensor in (batch.observations, batch.next_observations)
        )
        noise, next_noise = (torch.randn(batch.actions.shape).numpy() for _ in range(2))
        entropy_weight, targets = math.exp(self._log_entropy_weight.values[0]), batch.rewards.numpy()
        discounts = ((1 - batch.dones) * (model.gamma if batch.discounts is None else batch.discounts)).numpy()
        if discounts.any():
            next_actions, log_probabilities, _, _ = self._sample_actions(next_observations, next_noise)
            values = [target.forward(np.hstack([next_observations, next_actions])) for target in self._targets]
            targets = targets + discounts * (np.min(values, axis=0) - entropy_weight * log_probabilities)
        inputs = np.hstack([observations, batch.actions.numpy()])
        for critic in self._critics:
            critic.backward((critic.forward(inputs) - targets) / size)
        self._critic_weights.step(learning_rate)

        actions, log_probabilities, offsets, is_unclipped = self._sample_actions(observations, noise)
        self._log_entropy_weight.gradients[model.log_ent_coef][:] = -(log_probabilities.mean() + model.target_entropy)
        self._log_entropy_weight.step(learning_rate)
        lowest = np.argmin([critic.forward(np.hstack([observations, actions])) for critic in self._critics], axis=0)
        slopes: Any = sum(
            critic.backward((lowest == index).astype(np.float32), trains=False)[:, observations.shape[1] :]
            for index, critic in enumerate(self._critics)
        )
        squash = 1 - actions**2
        gradient = (entropy_weight * 2 * actions / (squash + 1e-6) - slopes) * squash / size
        log_std_gradient = (gradient * offsets - entropy_weight / size) * is_unclipped
        self._trunk.backward(self._mean.backward(gradient) + self._log_std.backward(log_std_gradient))
        self._actor_weights.step(learning_rate)


def accelerate(model: Any) -> None:
    """Replace the gradient step of a SAC model with the fast one. Other learners are left as they are."""
    if type(model) is SAC:
        model.train = FastSACUpdate(model)  # type: ignore[method-assign, assignment]
