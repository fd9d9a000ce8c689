"""What an earlier release saved still opens. The directories in tests/format1 are never written again."""

import json
import pickle
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from toy import Corridor, stuck_at_two

from lispr_wrappers import MainPolicy, StudentWrapper, evaluate, load_checkpoint, save_checkpoint
from lispr_wrappers.envs.classic import overeager_swing_up

FORMAT_1 = Path(__file__).parents[1] / "format1"


def test_an_agent_of_format_1_acts_as_it_did():
    policy = MainPolicy.load(FORMAT_1 / "agent", stuck_at_two)
    assert [policy.success(cell, 1) for cell in range(5)] == pytest.approx([0.001, 0.001, 0.81, 0.9, 1], abs=1e-3)
    assert evaluate(policy, Corridor, 20).policy.success_rate == 1
    assert policy.info.evidence.answer == "better"


def test_format_1_checkpoint_resumes():
    env = StudentWrapper(gym.make("Corridor-v0"), stuck_at_two, members=2)
    model, lispr = load_checkpoint(FORMAT_1 / "checkpoint", DQN, env)
    assert (lispr.true_steps, lispr.progress.trainer.updates, model.replay_buffer.size()) == (1351, 600, 1200)
    model.learn(20, lispr, reset_num_timesteps=False)
    assert (lispr.progress.steps, lispr.main_policy.info.steps, len(lispr.progress.evidence.verdicts)) == (
        1220,
        1163,
        2,
    )


def test_margin_and_learned_caution_of_format_1_still_decide():
    recorded = json.loads((FORMAT_1 / "pendulum-actions.json").read_bytes())
    policy = MainPolicy.load(FORMAT_1 / "pendulum-agent", overeager_swing_up)
    actions, state = policy.predict(np.float32(recorded["observations"]))
    np.testing.assert_allclose(actions.ravel(), recorded["actions"], atol=1e-4)
    assert 0 < state.source_acted.mean() < 1


@pytest.mark.parametrize("vec_env_class", [DummyVecEnv, partial(SubprocVecEnv, start_method="fork")])
def test_format_1_checkpoint_resumes_in_a_default_wrapper_with_other_spaces(vec_env_class, tmp_path):
    def make_env():
        wrap = partial(StudentWrapper, source=overeager_swing_up, members=2)
        return VecNormalize(vec_env_class([lambda: wrap(gym.make("Pendulum-v1", max_episode_steps=20))]))

    model, lispr = load_checkpoint(FORMAT_1 / "pendulum-checkpoint", SAC, make_env())
    assert model.env.obs_rms.count > 600
    evaluator = EvalCallback(make_env(), eval_freq=20, n_eval_episodes=1, verbose=0)
    model.learn(20, [lispr, evaluator], reset_num_timesteps=False)
    assert evaluator.last_mean_reward > -400
    evaluator.eval_env.close()
    save_checkpoint(tmp_path, lispr)
    resumed, lispr = load_checkpoint(tmp_path, SAC, make_env())
    assert (lispr.true_steps, lispr.progress.teacher, resumed.observation_space.shape) == (620, None, (3,))
    model.env.close()
    resumed.env.close()


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_versions_and_a_stray_pickle_change_nothing(tmp_path):
    directory = shutil.copytree(FORMAT_1 / "agent", tmp_path / "agent")
    manifest = json.loads((directory / "manifest.json").read_bytes())
    manifest["versions"] = dict.fromkeys(manifest["versions"], "0.0.1")
    (directory / "manifest.json").write_text(json.dumps(manifest))
    (directory / "model.pkl").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    assert evaluate(MainPolicy.load(directory, stuck_at_two), Corridor, 20).policy.success_rate == 1
    assert not (tmp_path / "ran").exists()
