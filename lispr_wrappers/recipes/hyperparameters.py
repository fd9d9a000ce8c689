"""Converts a recipe's hyperparameters to the arguments of an SB3 algorithm."""

import inspect
from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule

from lispr_wrappers.recipes.parameters import check_names, check_value, convert_value, get_parameter_types, parse_scalar
from lispr_wrappers.storage.serialization import KNOWN_CLASSES

RESERVED_PARAMETERS = ("policy", "env", "mdp", "seed", "_init_setup_model")  # Set from other keys of the recipe.
SCHEDULE_PARAMETERS = "learning_rate", "clip_range", "clip_range_vf"
LINEAR_SCHEDULE_PREFIX = "lin_"
OPTIMIZERS = torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD, RMSpropTFLike
# The classes that each parameter can name.
CLASSES_BY_PARAMETER: dict[str, Mapping[str, Any]] = {
    "activation_fn": {name: item for name, item in KNOWN_CLASSES.items() if item.__module__.startswith("torch")},
    "features_extractor_class": {
        name: item for name, item in KNOWN_CLASSES.items() if issubclass(item, BaseFeaturesExtractor)
    },
    "optimizer_class": {optimizer.__name__: optimizer for optimizer in OPTIMIZERS},
    "replay_buffer_class": {"HerReplayBuffer": HerReplayBuffer},
}


def get_hyperparameter_names(algorithm: type) -> list[str]:
    """The parameters of `algorithm` that a recipe's `hyperparameters` can set."""
    return [name for name in inspect.signature(algorithm).parameters if name not in RESERVED_PARAMETERS]


def parse_strings(value: Any) -> Any:
    """Applies `parse_scalar` recursively. Only `tensorboard_log` takes a string that could spell another scalar."""
    if isinstance(value, dict):
        return {key: item if key == "tensorboard_log" else parse_strings(item) for key, item in value.items()}
    return list(map(parse_strings, value)) if isinstance(value, list) else parse_scalar(value)


def _convert_argument(name: str, value: Any, types: set[Any]) -> Any:
    if name in CLASSES_BY_PARAMETER and value is not None and not callable(value):
        class_name = str(value).rpartition(".")[2]
        check_names([class_name], CLASSES_BY_PARAMETER[name], name)
        return CLASSES_BY_PARAMETER[name][class_name]
    if name in SCHEDULE_PARAMETERS and isinstance(value, str) and value.startswith(LINEAR_SCHEDULE_PREFIX):
        initial_value = parse_scalar(value.removeprefix(LINEAR_SCHEDULE_PREFIX))
        check_value(f"the initial value of {name}", initial_value, {float})
        return LinearSchedule(initial_value, 0.0, 1.0)
    if name == "clip_range_vf" and isinstance(value, int | float) and value < 0:
        return None  # rl_zoo3's spelling for no clipping.
    if name == "train_freq" and isinstance(value, list):
        return tuple(convert_value(item, {int}) for item in value)
    value = convert_value(value, types)
    check_value(name, value, types)
    return value


def convert_hyperparameters(algorithm: Any, hyperparameters: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `algorithm`, with checked names and types. `action_noise` is left unconverted."""

    def convert_all(values: Mapping[str, Any], receiver: type) -> dict[str, Any]:
        types = get_parameter_types(receiver)
        return {name: _convert_argument(name, value, types.get(name, set())) for name, value in values.items()}

    check_names(hyperparameters, get_hyperparameter_names(algorithm), f"hyperparameter of {algorithm.__name__}")
    arguments = convert_all(hyperparameters, algorithm)
    if (policy_arguments := arguments.get("policy_kwargs")) is not None:
        if not isinstance(policy_arguments, dict):
            raise ValueError(f"Expected policy_kwargs to be a mapping, got {policy_arguments!r:.200}.")
        arguments["policy_kwargs"] = convert_all(policy_arguments, next(iter(algorithm.policy_aliases.values())))
    return arguments


def make_action_noise(value: Any, action_space: gym.Space) -> Any:
    """Gaussian noise for a standard deviation, or Ornstein-Uhlenbeck noise for `{sigma, theta}`."""
    zeros = np.zeros(action_space.shape or ())
    if isinstance(value, int | float | list):
        return NormalActionNoise(zeros, zeros + value)
    if not isinstance(value, dict) or set(value) != {"sigma", "theta"}:
        raise ValueError(f"Expected action_noise to be a standard deviation or {{sigma, theta}}, got {value!r:.200}.")
    return OrnsteinUhlenbeckActionNoise(zeros, zeros + value["sigma"], value["theta"], dt=1.0)
