"""Updates a `VecEnv` after the spaces of the envs inside it have changed."""

from collections import OrderedDict

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from stable_baselines3.common.vec_env.util import obs_space_info


def refresh_spaces(env: VecEnv) -> None:
    """Every layer copied the spaces when it was built. A `VecNormalize` whose space changes loses its statistics."""
    if not isinstance(env, VecEnvWrapper):
        env.observation_space, env.action_space = env.get_attr("observation_space")[0], env.get_attr("action_space")[0]
        if isinstance(env, DummyVecEnv):
            env.keys, shapes, dtypes = obs_space_info(env.observation_space)
            env.buf_obs = OrderedDict((key, np.zeros((env.num_envs, *shapes[key]), dtypes[key])) for key in env.keys)
        return
    inner, previous_space = env.venv, env.venv.observation_space
    refresh_spaces(inner)
    env.action_space = inner.action_space
    if inner.observation_space == previous_space:
        return
    if isinstance(env, VecFrameStack):
        stack = env.stacked_obs
        first = next(iter(getattr(stack, "sub_stacked_observations", {"": stack}).values()))
        VecFrameStack.__init__(env, inner, stack.n_stack, "first" if first.channels_first else "last")
    elif isinstance(env, VecNormalize):
        names = "training", "norm_obs", "norm_reward", "clip_obs", "clip_reward", "gamma", "epsilon"
        arguments = {name: getattr(env, name) for name in names}
        keys = getattr(env, "norm_obs_keys", None)
        keys = keys and [key for key in keys if key in inner.observation_space.keys()]  # type: ignore[attr-defined]  # noqa: SIM118
        VecNormalize.__init__(env, inner, norm_obs_keys=keys, **arguments)
    else:
        env.observation_space = inner.observation_space
