"""Evaluates the layers of a stock multilayer perceptron policy in numpy, at a quarter of torch's cost for one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from sb3_contrib import TQC
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import nn

from lispr_wrappers.predictor.arrays import add_product, relu

Layer = Callable[[np.ndarray], np.ndarray]
ACTIVATIONS: dict[type, Layer] = {nn.ReLU: relu, nn.Tanh: np.tanh}


def _list_modules(policy: Any) -> list[nn.Module] | None:
    """From the features to the deterministic action, or for categories to their scores."""
    kind = type(policy)
    if kind in (SAC.policy_aliases["MlpPolicy"], TQC.policy_aliases["MlpPolicy"]):
        return [*policy.actor.latent_pi, policy.actor.mu, nn.Tanh()]
    if kind is TD3.policy_aliases["MlpPolicy"]:
        return list(policy.actor.mu)
    if kind is DQN.policy_aliases["MlpPolicy"]:
        return list(policy.q_net.q_net)
    if kind is PPO.policy_aliases["MlpPolicy"] and isinstance(policy.action_space, Box | Discrete):
        return None if policy.squash_output else [*policy.mlp_extractor.policy_net, policy.action_net]
    return None


def _apply_linear(weight: np.ndarray, bias: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    return add_product(bias, inputs, weight)


def convert_actor(policy: Any) -> list[Layer]:
    """Functions on views of the policy's weights, or none if it has any other layer or observation space."""
    space, modules = policy.observation_space, _list_modules(policy) or []
    is_vector = isinstance(space, Box) and len(space.shape) == 1 and policy.features_extractor_class is FlattenExtractor
    if not (is_vector and all(type(module) in (nn.Linear, *ACTIVATIONS) for module in modules)):
        return []
    return [
        partial(_apply_linear, module.weight.numpy().T, module.bias.numpy())
        if isinstance(module, nn.Linear)
        else ACTIVATIONS[type(module)]
        for module in modules
    ]
