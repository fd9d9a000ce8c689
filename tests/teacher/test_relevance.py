import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toy import train_model

from lispr_wrappers import StudentWrapper
from lispr_wrappers.teacher.relevance import PROBED_INPUTS, PROBES_PER_INPUT, draw_probe_shifts


class Storage(gym.Env):
    """The action moves a level, and a price is drawn anew at each step."""

    observation_space, action_space = spaces.Box(-np.inf, np.inf, (2,)), spaces.Box(-1, 1, (1,))

    def observe(self):
        return np.float32([self.level, self.np_random.normal()])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.level, self.time = self.level + 0.25 * float(action[0]), self.time + 1
        return self.observe(), -abs(self.level), False, self.time == 15, {}


def measure_action_effects():
    """The root mean square effects of one unit of action on the predicted level and price."""
    env = StudentWrapper(Storage(), lambda observation: -observation[:1], harm_limit=None)
    teacher = train_model("SAC", env, 600, train_freq=100).progress.teacher
    model, batch = teacher.model, teacher.reader.read(np.arange(600))
    states = model.standardize(batch.states)
    with torch.no_grad():
        low, high = (model.predict(states, np.float32(batch.actions + shift)).means for shift in (-0.25, 0.25))
    units = model.scales["change_deviation"] * model.scales["state_deviation"]
    return np.sqrt(np.square(2 * (high - low)[..., :2] * units[:2]).mean((0, 1)))


def test_prior_shrinks_a_spurious_effect_and_keeps_a_true_one(monkeypatch):
    level_effect, price_effect = measure_action_effects()
    monkeypatch.setattr("lispr_wrappers.teacher.relevance.PARAMETERS_PER_DEPENDENCE", 0.0)
    assert level_effect == pytest.approx(0.25, rel=0.1)
    assert price_effect < measure_action_effects()[1] / 2


@pytest.mark.parametrize("input_size", [2, 100])
def test_each_group_of_probes_shifts_one_distinct_input(input_size):
    groups = draw_probe_shifts(input_size, np.random.default_rng(0)).reshape(-1, PROBES_PER_INPUT, input_size) != 0
    assert (groups.sum(2) == 1).all()
    assert groups.all(1).sum() == groups.any((0, 1)).sum() == min(input_size, PROBED_INPUTS)
