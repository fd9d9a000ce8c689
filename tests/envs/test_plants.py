"""The suite's plants leave room to improve on their sources."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest

from lispr_wrappers import Source
from lispr_wrappers.envs import operations, process, robots
from lispr_wrappers.evaluation.rollouts import compute_mean_info, play_seeds

TUNED_TANK_PI = process.PIController([0, 1], [4, 5], gain=2, integral_steps=20, action_range=(0, 3.0, 10))


def follow_forecast(observation):
    return [3.3 * observation[3] + 150 - observation[:3].sum()]


@pytest.mark.parametrize(
    ("name", "worse", "better"),
    [
        ("QuadrupleTank", process.mistuned_tank_pi, TUNED_TANK_PI),
        ("StirredReactor", process.sluggish_reactor_pi, process.tuned_reactor_pi),
        ("Inventory", operations.base_stock, follow_forecast),
        ("Battery", lambda _: [0], operations.price_threshold),
    ],
)
def test_better_controller_wins_every_paired_episode(name, worse, better):
    play = partial(play_seeds, gym.make(f"lispr/{name}-v0"), range(3))
    returns = [[outcome.total for outcome in play([Source(controller)], 0)] for controller in (worse, better)]
    assert np.less(*returns).all()


def test_pick_and_place_script_fails_only_through_its_sensor(monkeypatch):
    play = partial(
        play_seeds, gym.make("lispr/PickAndPlace-v0"), range(10), [Source(robots.miscalibrated_pick_and_place)]
    )
    assert 0.4 < compute_mean_info(play(0), "is_success") < 1
    monkeypatch.setattr(robots, "SENSOR_BIAS", np.zeros(3))
    assert compute_mean_info(play(0), "is_success") == 1
