"""SB3's own zip files hold the gate and G."""

import gc

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env as check_gymnasium_env
from stable_baselines3 import SAC
from stable_baselines3.common.env_checker import check_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from toy import UNIT, Probe, idle, randomize_plan, train_model

from lispr_wrappers import StudentWrapper, SuccessPredictorCallback

pytestmark = pytest.mark.usefixtures("quick_fit")


def make_env(source=idle):
    return StudentWrapper(Probe(actions=UNIT), source, priming=0, harm_limit=None)


@pytest.fixture
def saved(tmp_path):
    lispr = train_model("SAC", make_env(), 96)
    randomize_plan(lispr)
    lispr.model.save(tmp_path / "model.zip")
    return lispr, tmp_path / "model.zip"


@pytest.fixture(autouse=True)
def _release_loaded_models():
    yield
    gc.collect()


def play_episode(model, env):
    observation, _ = env.reset(seed=0)
    for _ in range(7):
        observation = env.step(model.predict(observation, deterministic=True)[0])[0]
    return np.array(env.unwrapped.emitted_observations[:7]), np.array(env.unwrapped.executed_actions)


def assert_acts_as_latest_policy(lispr, observations, actions):
    expected, state = lispr.latest_policy.predict(np.array(observations[: len(actions)]))
    np.testing.assert_allclose(actions, expected, atol=1e-5)
    assert not state.source_acted.all()


def test_each_model_acts_with_its_own_gate(saved):
    lispr, path = saved
    other = train_model("SAC", make_env(), 128)
    randomize_plan(other)
    models = [(lispr, SAC.load(path)), (lispr, SAC.load(path)), (other, other.model), (lispr, lispr.model)]
    for env in (make_env(), other.model.get_env().envs[0]):
        for callback, model in models:
            env.unwrapped.emitted_observations, env.unwrapped.executed_actions = [], []
            assert_acts_as_latest_policy(callback, *play_episode(model, env))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_model_acts_with_its_gate_in_worker_processes(saved, is_loaded):
    lispr, path = saved
    env = SubprocVecEnv([make_env] * 2, start_method="fork")
    model = SAC.load(path) if is_loaded else lispr.model
    env.seed(0)
    observations = env.reset()
    for _ in range(6):
        observations = env.step(model.predict(observations, deterministic=True)[0])[0]
    histories = list(zip(env.get_attr("emitted_observations"), env.get_attr("executed_actions"), strict=True))
    env.close()
    for history in histories:
        assert_acts_as_latest_policy(lispr, *history)


def test_model_is_refused_in_a_worker_that_its_gate_cannot_reach(saved):
    env = gym.vector.AsyncVectorEnv([make_env], context="fork")
    with pytest.raises(RuntimeError, match="has no gate"):
        saved[0].model.predict(env.reset()[0])
    env.close()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_checkers_and_random_steps_ignore_other_models(saved):
    models = [SAC.load(saved[1]) for _ in range(2)]
    for check in (check_env, check_gymnasium_env):
        check(StudentWrapper(gym.make("Pendulum-v1"), idle), skip_render_check=True)
    env, actions = DummyVecEnv([make_env]), np.linspace(-1, 1, 120).reshape(-1, 1, 1)
    models[0].predict(make_env().reset()[0])
    env.reset()
    for action in actions:
        env.step(action)
    assert (np.diff(np.ravel(env.get_attr("executed_actions"))) > 0).all()


def test_loaded_model_is_refused_without_its_limits(tmp_path):
    train_model("SAC", StudentWrapper(Probe(actions=UNIT), idle, is_safe=lambda *_: True), 8).model.save(
        tmp_path / "model"
    )
    model = SAC.load(tmp_path / "model", make_env())
    with pytest.raises(RuntimeError, match="is_safe"):
        play_episode(model, make_env())
    with pytest.raises(ValueError, match="is_safe"):
        model.learn(8, callback=SuccessPredictorCallback())


def test_loaded_model_is_refused_in_a_wrapper_with_other_settings(saved):
    with pytest.raises(RuntimeError, match="other wrapper settings"):
        play_episode(SAC.load(saved[1]), StudentWrapper(Probe(actions=UNIT), idle))


def test_step_after_two_models_have_predicted_is_refused(saved):
    models, env = [SAC.load(saved[1]) for _ in range(2)], make_env()
    observation, _ = env.reset()
    actions = [model.predict(observation)[0] for model in models]
    with pytest.raises(RuntimeError, match="whose gate"):
        env.step(actions[0])


@pytest.mark.parametrize(("source", "expected_steps"), [(idle, 104), (lambda _: [0.5], 8)])
def test_loaded_model_resumes_its_run_only_with_the_same_source(saved, source, expected_steps, monkeypatch):
    monkeypatch.setattr("lispr_wrappers.training.model_state.MAX_SAVED_BYTES", 2000)
    lispr, path = saved
    lispr.model.save(path)
    resumed = SuccessPredictorCallback()
    SAC.load(path, make_env(source)).learn(8, callback=resumed, reset_num_timesteps=False)
    assert resumed.true_steps == expected_steps
    assert len(resumed.progress.buffer) < 96
