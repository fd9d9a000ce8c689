import functools

import numpy as np
import pytest
from gymnasium import spaces
from toy import Clock

from lispr_wrappers.logs.reader import read_logs
from lispr_wrappers.logs.replay import to_transitions
from lispr_wrappers.sources.pool import resolve_sources
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations

SPACE = spaces.Box(0.0, 100.0, (1,))
ARRAYS = {
    "observations": [1, 2, 3, 10, 20],
    "actions": [1.01, 50, 53, 10, 30],
    "rewards": [0, 1, 2, 3, 4],
    "next_observations": [2, 3, 4, 20, 30],
    "terminations": [0, 0, 0, 0, 1],
    "truncations": [0, 0, 0, 0, 0],
}
ENV = Clock()


class Integrator:
    def reset(self):
        self.previous_action = 0

    def executed(self, action):
        self.previous_action = action

    def __call__(self, observation):
        return self.previous_action + observation


class EnvHolder:
    def __init__(self, simulator):
        self.simulator = simulator

    def act(self, observation):
        return self.simulator.time


def replay(source, limit=None, env=None, arrays=ARRAYS):
    logged = read_logs(arrays, SPACE, SPACE)
    return to_transitions(logged, resolve_sources(source), Observations(SPACE), Actions(SPACE), env, limit)


def test_stateful_source_is_reset_and_told_the_logged_action():
    transitions = replay([Integrator(), lambda observation: 50])
    np.testing.assert_allclose(transitions["source_actions"][:, 0, 0], [1, 3.01, 53, 10, 30])
    np.testing.assert_allclose(transitions["next_source_actions"][:4, 0, 0], [3.01, 53, 57, 30])
    assert transitions["as_source"].T.tolist() == [[1, 0, 1, 1, 1], [0, 1, 0, 0, 0]]
    assert transitions["source_acted"].all()
    assert transitions["continues"].tolist() == [0, 1, 1, 0, 1]
    assert transitions["ended"].tolist() == [0, 0, 1, 0, 1]
    assert transitions["terminated"].tolist() == [0, 0, 0, 0, 1]


def test_limit_keeps_the_latest_steps_and_the_source_state():
    expected = replay(Integrator())[2:]
    expected["continues"][0] = False
    np.testing.assert_array_equal(replay(Integrator(), limit=3), expected)
    assert len(replay(Integrator(), limit=9)) == 5


@pytest.mark.parametrize(
    "source",
    [
        lambda observation, env: env.time,
        lambda observation, info: info["demand"],
        lambda observation, details: details["demand"],
        lambda observation: ENV.time,
        functools.partial(lambda simulator, observation: simulator.time, ENV),
        EnvHolder(ENV).act,
    ],
)
@pytest.mark.parametrize("env", [None, ENV])
def test_source_that_reads_the_env_takes_the_logged_actions(source, env):
    transitions = replay(source, env=env)
    assert transitions["as_source"].all()
    assert transitions["next_source_actions"].ravel().tolist() == [50, 53, 53, 30, 30]
    with pytest.raises(ValueError, match="cannot be replayed"):
        replay([Integrator(), source], env=env)


def test_source_that_reads_only_the_spaces_is_replayed():
    transitions = replay(lambda observation: ENV.action_space.high, env=ENV)
    assert transitions["source_actions"].ravel().tolist() == [1] * 5


def test_gradual_drift_matches_and_a_jump_does_not():
    offsets = np.array([0.2, 0.4, 0.6, 1.5, 1.5, 0.7, 0.7, 0.7, 0])
    states, zeros = np.ones(9), np.zeros(9)
    arrays = {"observations": states, "actions": 50 + offsets, "rewards": zeros, "next_observations": states}
    arrays |= {"terminations": zeros, "truncations": np.arange(9) == 5}
    assert replay(lambda observation: 50, arrays=arrays)["source_acted"].tolist() == [1, 1, 1, 0, 0, 1, 0, 0, 1]


def test_reset_gets_the_first_observation_of_each_episode():
    class Hold:
        def reset(self, observation):
            self.first_observation = observation

        def __call__(self, observation):
            return self.first_observation

    assert replay(Hold)["source_actions"].ravel().tolist() == [1, 1, 1, 10, 10]
