"""Inspection of an env's wrapper stack."""

import hashlib
import inspect

import gymnasium as gym
import numpy as np

NEUTRAL_WRAPPERS = (
    "TimeLimit",
    "PatchedTimeLimit",
    "OrderEnforcing",
    "PassiveEnvChecker",
    "Monitor",
    "RecordEpisodeStatistics",
)


def list_layers(env: gym.Env | None) -> list[gym.Env]:
    """The env and every wrapper inside it, outermost first."""
    return [] if env is None else [env, *list_layers(env.env if isinstance(env, gym.Wrapper) else None)]


def get_task_wrappers(env: gym.Env) -> list[str]:
    """The names of the env's wrappers that may change its task."""
    return [name for layer in list_layers(env)[:-1] if (name := type(layer).__name__) not in NEUTRAL_WRAPPERS]


def get_action_masks(env: gym.Env | None) -> np.ndarray | None:
    """The env's mask of valid actions, if it has one, by the name that MaskablePPO looks for."""
    return env.get_wrapper_attr("action_masks")() if env is not None and env.has_wrapper_attr("action_masks") else None


def compute_task_digest(env: gym.Env) -> str:
    """Changes with the env's class, its task wrappers, and the numeric arguments that they keep as attributes."""
    task_layers = [layer for layer in list_layers(env) if type(layer).__name__ not in NEUTRAL_WRAPPERS]
    parts = [
        (type(layer).__name__, [(name, vars(layer).get(name)) for name in inspect.signature(type(layer)).parameters])
        for layer in task_layers
    ]
    numbers = [
        (
            class_name,
            [(name, float(value)) for name, value in values if isinstance(value, int | float) and name != "seed"],
        )
        for class_name, values in parts
    ]
    return hashlib.sha256(repr(numbers).encode()).hexdigest()[:16]
