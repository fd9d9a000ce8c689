"""G against exact values."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from toy import RANDOM_OPTION, UNIT, Clock, Corridor, go_right, idle, stuck_at_two, train_model

from lispr_wrappers import RecoveryWrapper, StudentWrapper
from lispr_wrappers.sources.env_runner import EnvRunner

GAMMA = 0.9
START = np.zeros(1, np.float32)


def fit(env, source, steps=2000, wrapper=StudentWrapper, **settings):
    """The learner never trains, so its proposals stay random."""
    name = "DQN" if isinstance(env.action_space, spaces.Discrete) else "SAC"
    return train_model(
        name,
        wrapper(env, source, **(RANDOM_OPTION | settings)),
        steps,
        gamma=GAMMA,
        learning_starts=10**6,
    )


@pytest.mark.parametrize("reward", [1000.0, 0.001])
def test_truncation_bootstraps(reward):
    assert fit(Clock(reward=reward), idle).main_policy.success(START, [0]) == pytest.approx(10 * reward, rel=0.02)


def test_termination_disables_bootstrap():
    assert fit(Clock(terminates=True), idle).main_policy.success(START, [0]) == pytest.approx(4.0951, rel=0.02)


def test_truncation_taken_for_termination_gives_the_wrong_value(monkeypatch):
    step = EnvRunner.step

    def step_with_false_termination(self, action):
        reward, terminated, truncated, info = step(self, action)
        return reward, terminated or truncated, False, info

    monkeypatch.setattr(EnvRunner, "step", step_with_false_termination)
    assert fit(Clock(), idle, 600).main_policy.success(START, [0]) < 6


def test_an_on_policy_learner_with_a_teacher_gives_the_same_values():
    lispr = train_model(
        "PPO", StudentWrapper(Clock(terminates=True), idle), 3000, gamma=GAMMA, n_steps=500, batch_size=500
    )
    assert lispr.main_policy.success(START, [0]) == pytest.approx(4.0951, rel=0.02)


class Shown(gym.ObservationWrapper):
    """The corridor's cell as a picture or a Dict."""

    def __init__(self, env, kind):
        super().__init__(env)
        picture = spaces.Box(0, 255, (10, 10, 1), np.uint8)
        parts = spaces.Dict({"pair": spaces.Discrete(3, start=-1), "odd": spaces.Box(0, 100, (1,))})
        self.kind, self.observation_space = (
            kind,
            {"image": picture, "Dict": parts}[kind],
        )

    def observation(self, cell):
        picture = np.zeros((10, 10, 1), np.uint8)
        picture[2 * cell : 2 * cell + 2] = 255
        parts = {"pair": cell // 2 - 1, "odd": np.float32([cell % 2 * 100])}
        return {"image": picture, "Dict": parts}[self.kind]


@pytest.mark.parametrize("kind", ["Dict", "image"])
def test_every_state_and_action_from_off_policy_data(kind):
    env = Shown(Corridor(), kind)
    policy = fit(env, go_right).main_policy
    predicted = [[policy.success(env.observation(cell), action) for action in (0, 1)] for cell in range(5)]
    np.testing.assert_allclose(predicted, [[GAMMA ** (5 - cell), GAMMA ** (4 - cell)] for cell in range(5)], rtol=0.02)


def test_the_value_of_a_state_is_that_of_the_sources_action():
    gate = fit(Corridor(), stuck_at_two, wrapper=RecoveryWrapper).latest_policy.learner.gate
    np.testing.assert_allclose(gate.estimate((np.arange(5),)).success.mean(axis=0), [0, 0, 0, GAMMA, 1], atol=0.02)


class PaysTheAction(Clock):
    action_space = UNIT

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, 2 + float(action[0]), terminated, truncated, info


def test_a_random_source_is_worth_its_expected_value():
    lispr = fit(PaysTheAction(), lambda observation, rng: rng.choice([0.0, 0.5]), 3000)
    assert lispr.main_policy.success(START, [0.5]) == pytest.approx(2.5 + GAMMA * 2.25 / (1 - GAMMA), rel=0.02)


@pytest.mark.parametrize(
    ("threshold", "probability"),
    [
        ("learner_value", 1 / 2),
        ("behaviour_value", 3 / 4),
    ],  # The probability of going right, under the followed policy.
)
def test_thresholds_learn_the_value_that_they_name(threshold, probability):
    lispr = fit(Corridor(), go_right, 2500, threshold=threshold, return_steps=1)
    per_cell = probability / (1 - (1 - probability) * GAMMA)
    exact = [per_cell ** (5 - cell) * GAMMA ** (4 - cell) for cell in range(5)]
    learned = lispr.latest_policy.learner.gate.estimate((np.arange(5),)).value.mean(axis=0)
    np.testing.assert_allclose(learned, exact, atol=0.05)


@pytest.mark.parametrize("scale", [1024.0, 1 / 1024])
def test_the_gate_is_the_same_in_any_reward_units(scale):
    def collect_choices(reward):
        lispr = train_model(
            "DQN", StudentWrapper(Corridor(reward), stuck_at_two), 600, gamma=GAMMA, learning_starts=10**6
        )
        return lispr.progress.buffer.rows["source_acted"][:600]

    usual = collect_choices(1.0)
    assert 0.1 < usual[300:].mean() < 0.9
    np.testing.assert_array_equal(collect_choices(scale), usual)
