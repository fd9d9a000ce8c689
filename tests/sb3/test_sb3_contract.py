"""What the code assumes of Stable-Baselines3, so that an upgrade which changes it fails by name."""

import sys

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv
from toy import Clock, MaskedProbe, make_model

from lispr_wrappers.recipes.recipe import ALGORITHMS


class Hook(BaseCallback):
    def __init__(self, on_step=lambda callback: None):
        super().__init__()
        self.hook, self.events = on_step, []

    def _on_training_start(self):
        self.events.append(
            ("start", self.model._last_obs is not None, self.locals["callback"], self.locals["total_timesteps"])
        )

    def _on_rollout_start(self):
        self.events.append(("rollout", self.model._n_updates))

    def _on_rollout_end(self):
        self.events.append(("end", self.model._n_updates))

    def _on_step(self):
        self.hook(self)
        return True


@pytest.mark.parametrize("name", ALGORITHMS)
def test_infos_reach_the_callback_and_then_the_episode_buffer(name):
    order = []

    class Info(dict):
        def get(self, key, default=None):
            if key == "episode":
                order.append(sys._getframe(1).f_code.co_name)
            return super().get(key, default)

    class Tells(gym.Wrapper):
        def step(self, action):
            return *super().step(action)[:4], Info()

    env = Tells(MaskedProbe(actions=gym.spaces.Discrete(2))) if "DQN" in name or "Mask" in name else Tells(Clock())
    make_model(name, env).learn(8, Hook(lambda _: order.append("callback")))
    assert order[:4] == ["callback", "_update_info_buffer"] * 2


def test_the_buffer_stores_buffer_actions_after_the_callback():
    model = make_model("SAC", Clock()).learn(8, Hook(lambda callback: callback.locals["buffer_actions"].fill(0.25)))
    assert (model.replay_buffer.actions[:8] == 0.25).all()


@pytest.mark.parametrize("name", ["SAC", "PPO"])
def test_reset_comes_first_and_updates_fall_between_rollouts(name):
    hook = Hook()
    make_model(name, Clock()).learn(64, hook)
    assert hook.events[0] == ("start", True, hook, 64)
    starts, ends = (
        [updates for kind, updates in hook.events[1:] if kind == expected] for expected in ("rollout", "end")
    )
    assert starts == ends
    assert ends[-1] > 0


def test_learn_stops_by_num_timesteps():
    def skip(callback):
        callback.model.num_timesteps += 9

    hook = Hook(skip)
    make_model("PPO", Clock()).learn(640, hook)
    assert hook.n_calls == 64


@pytest.mark.parametrize("terminates", [False, True])
def test_on_policy_learners_bootstrap_only_a_truncation(terminates):
    model = make_model("PPO", Clock(terminates, length=1), learning_rate=0)
    model.policy.value_net.bias.data += 100
    assert (model.learn(32).rollout_buffer.rewards > 50).all() != terminates


def test_env_method_reaches_an_inner_wrapper():
    env = DummyVecEnv([lambda: gym.Wrapper(MaskedProbe(actions="Discrete"))])
    assert env.has_attr("action_masks")
    assert np.shape(env.env_method("action_masks")) == (1, 3)
