"""Refuses envs that cannot be wrapped."""

from typing import Any

import gymnasium as gym

from lispr_wrappers.sources.env_layers import list_layers


def check_env(env: Any) -> None:
    """Raise `TypeError` or `ValueError` with the cause and the remedy."""
    if hasattr(env, "num_envs"):
        raise TypeError(
            f"Expected one env, got the vectorised {type(env).__name__}. Wrap each env inside it: "
            "make_vec_env(env_id, n_envs, wrapper_class=StudentWrapper, wrapper_kwargs={'source': source})."
        )
    if not isinstance(env, gym.Env):
        raise TypeError(
            f"Expected a gymnasium.Env, got {type(env).__module__}.{type(env).__name__}. "
            "Build it with gymnasium.make; shimmy converts an env of the old gym package."
        )
    for layer in list_layers(env):
        if hasattr(layer, "lispr_sources"):
            raise ValueError(f"{env} is already wrapped for LISPR. Wrap the plain env once.")
        if isinstance(layer, gym.wrappers.NormalizeReward) and layer.update_running_mean:
            raise ValueError(
                "NormalizeReward changes the reward's scale during the run, so returns of different episodes could not "
                "be compared. Remove it, or put VecNormalize outside the LISPR wrapper."
            )
