import enum
import math

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec
from tank_plant import Tank, make_runner, run_source

from lispr_wrappers.sources.env_runner import get_make_arguments
from lispr_wrappers.spaces.observations import copy_row


def make_tank(**methods):
    return type("CustomTank", (Tank,), methods)()


def test_reset_without_options():
    assert run_source(np.negative, make_tank(reset=lambda self, seed=None: Tank.reset(self)))[0] == -1


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reset": lambda self: [0.0]}, "takes no `seed`"),
        ({"reset": lambda self, seed: np.zeros(1)}, r"did not return \(observation, info\)"),
        ({"step": lambda self, action: (np.zeros(1), 0.0, False, {})}, "4 values.*terminated, truncated"),
        ({"reset": lambda self, seed: (np.zeros((3, 1)), {})}, "batch of 3 observations"),
        ({"step": lambda self, action: (np.zeros(1), np.zeros(3), False, False, {})}, r"shape \(3,\).*batched"),
    ],
)
def test_unsupported_env_api_is_named(methods, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_source(np.negative, make_tank(**methods))


@pytest.mark.parametrize("key", [None, "level"])
def test_scalar_observation_for_shape_one(key):
    env = make_tank(reset=lambda self, seed: ({key: 2.0} if key else 2.0, {}))
    env.observation_space = spaces.Dict({key: Tank.observation_space}) if key else Tank.observation_space
    runner = make_runner(lambda observation: observation[key] if key else observation, env)
    runner.reset()
    assert runner.leaves[0].tolist() == runner.source_actions.tolist() == [[2.0]]


def test_source_gets_an_exact_copy_of_the_observation():
    observation = np.float64([2**30 + 3])

    def subtract_offset(observation):
        observation -= 2**30
        return observation

    runner = make_runner([subtract_offset, np.sign], make_tank(reset=lambda self, seed: (observation, {})))
    runner.reset()
    assert runner.source_actions.tolist() == [[3], [1]]
    assert observation == 2**30 + 3


def test_copy_row_keeps_the_dtype():
    batch = {"time": np.float64([[1], [2**30 + 3]])}
    row = copy_row(batch, 1)
    row["time"] += 1
    assert (row["time"].item(), batch["time"][1].item()) == (2**30 + 4, 2**30 + 3)


@pytest.mark.parametrize(
    ("value", "is_preserved"),
    [
        ({"a": [1, 2.5, None, "b", True]}, True),
        ({1: 2}, False),
        ([(1, 2)], False),
        (math.inf, False),
        (np.ones(1), False),
        (enum.IntEnum("Mode", "FAST").FAST, False),
    ],
)
def test_make_arguments_are_exact_or_none(value, is_preserved):
    env = gym.make(EnvSpec("Tank-v0", Tank, kwargs={"dt": value}))
    assert get_make_arguments(env) == ({"dt": value, "max_episode_steps": -1} if is_preserved else None)
