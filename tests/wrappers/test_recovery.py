import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from toy import RANDOM_OPTION, UNGUARDED, Clock, Corridor, get_stored_rows, idle, make_model, stuck_at_two, train_model

from lispr_wrappers import RecoveryWrapper, StudentWrapper, SuccessPredictorCallback


class StepCallback(BaseCallback):
    """What the learner is shown at each step."""

    def __init__(self):
        super().__init__()
        self.steps = []

    def _on_step(self):
        (info,), (reward,), (done,) = (self.locals[name] for name in ("infos", "rewards", "dones"))
        arrival = info["terminal_observation"] if done else self.locals["new_obs"][0]
        self.steps.append((self.model._last_obs[0], arrival, reward, done, info["TimeLimit.truncated"]))
        return True


def record_steps(env, steps, **arguments):
    lispr, watcher = SuccessPredictorCallback(None), StepCallback()
    make_model("PPO", env, gamma=0.9, **arguments).learn(steps, callback=[lispr, watcher])
    return lispr, watcher.steps


def test_a_segment_ends_on_entering_the_initiation_set_with_g_as_its_reward():
    corridor = Corridor()
    # The source alone, at first, shows G that it succeeds only from cells 3 and 4.
    lispr, steps = record_steps(RecoveryWrapper(corridor, stuck_at_two, threshold=0.5, **UNGUARDED), 2500)
    late = steps[-300:-40]
    assert {before for before, *_ in late} == {0, 1, 2}
    for _, arrival, reward, done, truncated in late:
        if arrival == 3:
            assert (reward, done, truncated) == (pytest.approx(0.9 * 0.9, abs=0.03), True, False)
        else:
            assert (reward, done) == (0, truncated)
    assert lispr.true_steps == lispr.model.num_timesteps == corridor.steps > len(steps)


def test_entering_on_a_truncated_step_bootstraps_once():
    # Every step is truncated, and every state is in the initiation set.
    _, steps = record_steps(RecoveryWrapper(Clock(length=1), idle, threshold=-np.inf, **RANDOM_OPTION), 6000)
    assert steps[-1][2:] == (pytest.approx(10, rel=0.05), True, False)


@pytest.mark.usefixtures("quick_fit")
def test_reset_returns_and_the_budget_holds_when_the_source_never_hands_over():
    lispr = train_model("PPO", RecoveryWrapper(Clock(length=None), idle, threshold=-np.inf, **UNGUARDED), 1500)
    assert 1500 <= len(get_stored_rows(lispr)) <= 1500 + 32


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize(
    ("wrapper", "learner"), [(RecoveryWrapper, "PPO"), (RecoveryWrapper, "SAC"), (StudentWrapper, "PPO")]
)
@pytest.mark.parametrize("monitor", ["inside", "outside", "added", "vec"])
def test_sb3_logs_true_episodes_wherever_monitor_is(wrapper, learner, monitor):
    env = wrapper(Monitor(Clock()) if monitor == "inside" else Clock(), idle, **RANDOM_OPTION)
    outer = {"outside": Monitor, "vec": lambda env: VecMonitor(DummyVecEnv([lambda: env]))}.get(
        monitor, lambda env: env
    )
    lispr = train_model(learner, outer(env), 100)
    episodes = lispr.model.ep_info_buffer
    assert len(episodes) >= 19
    assert {(episode["r"], episode["l"]) for episode in episodes} == {(5, 5)}


@pytest.mark.usefixtures("quick_fit")
def test_an_inner_monitors_own_returns_are_kept():
    env = RecoveryWrapper(
        gym.wrappers.TransformReward(Monitor(Clock()), lambda reward: reward / 10), idle, **RANDOM_OPTION
    )
    assert {episode["r"] for episode in train_model("PPO", env).model.ep_info_buffer} == {5}


def test_a_threshold_that_needs_a_proposal_is_refused():
    with pytest.raises(ValueError, match="state alone"):
        RecoveryWrapper(Clock(), idle, threshold="advantage")
