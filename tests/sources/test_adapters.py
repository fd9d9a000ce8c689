import random
from collections import OrderedDict

import cloudpickle
import gymnasium as gym
import numpy as np
import onnx
import pytest
import torch
import yaml
from simple_pid import PID
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.callbacks import CheckpointCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnvWrapper, VecFrameStack, VecNormalize
from tank_plant import Tank, make_runner, run_episodes, run_source
from toy import Probe

from lispr_wrappers import Source, SourceError
from lispr_wrappers.recipes.recipe import ALGORITHMS
from lispr_wrappers.sources.pool import SourcePool, resolve_sources

HALVING_ACTIONS = [-1, -0.5, -0.25, -0.125]  # Of the controller `-level` in the default tank.


def make_ppo(env):
    return PPO("MlpPolicy", env, n_steps=8, batch_size=8, n_epochs=1, policy_kwargs={"net_arch": [4]}, seed=3)


def run_natively(model):
    """The model's actions in its own vector env, with the statistics fixed."""
    if normalizer := model.get_vec_normalize_env():
        normalizer.training = False
    observation, actions = model.env.reset(), []
    for _ in range(4):
        action = model.predict(observation, deterministic=True)[0]
        observation = model.env.step(action)[0]
        actions.append(action.item())
    return pytest.approx(actions, rel=1e-4)


class InfoController:
    def __call__(self, observation, info):
        return -info["level"]


@pytest.mark.parametrize(
    "source",
    [
        InfoController,
        lambda observation, extras: -extras["level"],
        lambda observation, rng, info=None: -info["level"],
        lambda env, observation, *, info: -info.pop("level"),
        lambda observation, gain=-1: gain * observation,
    ],
)
def test_controller_signatures(source):
    assert run_source(source) == HALVING_ACTIONS


def test_missing_info_is_an_error():
    pool = make_runner(InfoController()).pool
    with pytest.raises(SourceError, match=r"predict\(observation, info=info\)"):
        pool.act(lambda: np.float32([1]))


def test_reset_receives_each_first_observation():
    class Hold:
        def reset(self, initial_observation, info):
            self.action = initial_observation + info["level"]

        def __call__(self, observation):
            return self.action

    runner = make_runner(Source(Hold(), observation_map=lambda observation: 2 * observation))
    assert run_episodes([runner]) == [[3] * 4]
    runner.env.initial_level = 2.0
    assert run_episodes([runner]) == [[6] * 4]


@pytest.mark.parametrize(
    "wrap",
    [VecNormalize, lambda env: VecFrameStack(VecNormalize(env), 3), lambda env: VecNormalize(VecFrameStack(env, 2))],
)
def test_live_model_keeps_its_preprocessing(wrap):
    model = make_ppo(wrap(DummyVecEnv([Tank]))).learn(8)
    runner = make_runner(model)
    transferred = cloudpickle.loads(cloudpickle.dumps(cloudpickle.loads(cloudpickle.dumps(resolve_sources(model)))))
    assert run_episodes([runner])[0] == run_episodes([runner])[0] == run_source(transferred) == run_natively(model)


def test_live_model_stacks_images():
    model = PPO("CnnPolicy", VecFrameStack(DummyVecEnv([lambda: Probe("image")]), 2), n_steps=2, batch_size=2, seed=0)
    runner = make_runner(model, Probe("image"))
    runner.reset(0)
    expected = model.predict(model.env.reset(), deterministic=True)[0]
    np.testing.assert_array_equal(runner.source_actions, expected)


def test_unknown_preprocessing_is_refused():
    class Doubler(VecEnvWrapper):
        reset = step_wait = None

    with pytest.raises(ValueError, match="trained under Doubler"):
        resolve_sources(make_ppo(Doubler(DummyVecEnv([Tank]))))
    with pytest.raises(ValueError, match="vec_normalize="):
        resolve_sources(Source(make_ppo(VecNormalize(DummyVecEnv([Tank]))), observation_map=abs))


@pytest.mark.parametrize("name", sorted(ALGORITHMS))
def test_zip_of_each_algorithm(name, tmp_path):
    is_discrete = "DQN" in name or "Maskable" in name
    env = gym.make("CartPole-v1") if is_discrete else Tank()
    policy = "MlpLstmPolicy" if "Recurrent" in name else "MlpPolicy"
    model = ALGORITHMS[name](policy, env, seed=1, policy_kwargs={"net_arch": [4]})
    model.save(tmp_path / "model")
    assert run_source(str(tmp_path / "model"), env) == run_source(model, env)


def test_loading_a_zip_preserves_the_global_generators(tmp_path):
    make_ppo(Tank()).save(tmp_path / "model.zip")

    def draw(before_drawing):
        random.seed(7), np.random.seed(7), torch.manual_seed(7)  # noqa: NPY002
        before_drawing()
        return random.random(), np.random.rand(), torch.rand(1).item()  # noqa: NPY002

    assert draw(lambda: resolve_sources(tmp_path / "model.zip")) == draw(lambda: None)


def test_zip_finds_the_statistics_of_its_checkpoint(tmp_path):
    model = SAC("MlpPolicy", VecNormalize(DummyVecEnv([Tank])), buffer_size=16, policy_kwargs={"net_arch": [4]})
    model.learn(8, CheckpointCallback(4, tmp_path, save_vecnormalize=True))
    assert run_source(tmp_path / "rl_model_8_steps.zip") == run_natively(model)
    assert run_source(tmp_path / "rl_model_4_steps.zip") != run_natively(model)


def test_zip_in_the_layout_of_rl_zoo3(tmp_path):
    model = make_ppo(VecFrameStack(VecNormalize(DummyVecEnv([Tank])), 2)).learn(8)
    directory = tmp_path / "Tank-v0_1" / "Tank-v0"
    directory.mkdir(parents=True)
    (directory / "config.yml").write_text(yaml.dump(OrderedDict(frame_stack=2, normalize=True)))
    model.save(path := directory.parent / "best_model.zip")
    with pytest.raises(ValueError, match=r"vecnormalize\.pkl is missing"):
        resolve_sources(path)
    model.get_vec_normalize_env().save(directory / "vecnormalize.pkl")
    assert run_source(path) == run_natively(model)


def test_zip_with_named_statistics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = make_ppo(VecNormalize(DummyVecEnv([Tank]))).learn(8)
    model.save("model.zip")
    model.get_vec_normalize_env().save("statistics.pkl")
    for source in ("model.zip", PPO.load("model.zip")):
        with pytest.raises(ValueError, match="statistics were not found"):
            resolve_sources(source)
    expected = run_natively(model)
    assert run_source("model.zip+statistics.pkl") == expected
    assert run_source(Source("model.zip", vec_normalize=tmp_path / "statistics.pkl")) == expected
    assert run_source(Source("model.zip", vec_normalize=False)) != expected


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("missing.zip", "does not exist"),
        ("text.zip", "zip-file"),
        ("text.onnx", "Cannot load the ONNX model"),
        ("text.py", "module:attr"),
    ],
)
def test_unusable_file_is_refused(name, message, tmp_path):
    for suffix in ("zip", "onnx", "py"):
        (tmp_path / f"text.{suffix}").write_text("text")
    with pytest.raises(ValueError, match=message):
        resolve_sources(str(tmp_path / name))


@pytest.mark.parametrize("tensor_type", ["float[N, 1]", "double[1]"])
def test_onnx_file(tensor_type, tmp_path):
    graph = f"g ({tensor_type} x) => ({tensor_type} value, {tensor_type} action) {{ value = Abs(x) action = Neg(x) }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {graph}'), tmp_path / "policy.onnx")
    sources = cloudpickle.loads(cloudpickle.dumps(resolve_sources(str(tmp_path / "policy.onnx"))))
    assert run_episodes([make_runner(sources), make_runner(sources)]) == [HALVING_ACTIONS] * 2


class PidHolder:
    def reset(self):
        self.pid = PID(0.5, 0.2, 0.1)

    def __call__(self, observation):
        return self.pid(observation[0])


@pytest.mark.parametrize(
    "wrap", [lambda pid: pid, lambda pid: lambda observation: pid(observation[0]), lambda pid: PidHolder()]
)
def test_pid_uses_the_time_step_of_the_env(wrap):
    reference, level, expected = PID(0.5, 0.2, 0.1), 1.0, []
    for _ in range(4):
        expected.append(reference(level, dt=0.25))
        level += 0.5 * expected[-1]
    source = wrap(pid := PID(0.5, 0.2, 0.1))
    runners = [make_runner(source, Tank(dt=0.25)), make_runner(Source(source, time_step=0.25), Tank(dt=None))]
    np.testing.assert_allclose(run_episodes(runners) + run_episodes(runners), [expected] * 4, rtol=1e-5)
    assert pid.components == (0, 0, 0)


def test_pid_keeps_its_sample_time_and_starting_output():
    runner = make_runner(PID(1.0, sample_time=1.0, starting_output=0.5))
    assert run_episodes([runner]) == run_episodes([runner]) == [[-0.5, -0.5, 0.0, 0.0]]


def test_pid_keeps_the_time_step_of_its_first_env():
    sources = resolve_sources(PID(0.0, 1.0))
    pool = SourcePool(sources, make_runner(sources, Tank(dt=0.25)).actions, None)
    pool.reset()
    assert pool.act(lambda: np.float32([2])) == -0.5


def test_pid_without_a_time_step_or_a_scalar_is_refused():
    assert run_source(PID(1.0), Tank(dt=None)) == HALVING_ACTIONS
    with pytest.raises(SourceError, match="time_step="):
        make_runner(PID(1.0, 0.1), Tank(dt=None)).reset()
    with pytest.raises(SourceError, match="one measurement"):
        make_runner(PID(1.0), Probe()).reset()


class NumpyNetwork(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, observation):
        return self.network(torch.from_numpy(observation)[None]).numpy()


@pytest.mark.parametrize("wrap", [lambda network: network, NumpyNetwork])
def test_torch_module_acts_in_eval_mode(wrap):
    network = torch.nn.Sequential(torch.nn.BatchNorm1d(1, eps=1e-12), torch.nn.Dropout(), torch.nn.Linear(1, 1, False))
    torch.nn.init.constant_(network[2].weight, -1)
    assert run_source(wrap(network)) == pytest.approx(HALVING_ACTIONS)
    assert network.training
    assert network[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    ("space", "env_count"),
    [
        (gym.spaces.Box(50.0, 60.0, (2,)), 1),
        (gym.spaces.Box(-np.inf, np.inf, (2,), np.float64), 1),
        (gym.spaces.Box(-np.inf, np.inf, (2,)), 3),
    ],
)
def test_off_policy_zip_with_missing_statistics_is_refused(space, env_count, tmp_path):
    for name, wrap in [("plain", lambda env: env), ("normalized", VecNormalize)]:
        env = wrap(DummyVecEnv([lambda: Probe(space)] * env_count))
        SAC("MlpPolicy", env, buffer_size=30, policy_kwargs={"net_arch": []}, seed=0).learn(9).save(tmp_path / name)
    assert resolve_sources(tmp_path / "plain.zip")[0].controller.stages == []
    with pytest.raises(ValueError, match="statistics were not found"):
        resolve_sources(tmp_path / "normalized.zip")


def test_statistics_of_another_model_are_not_applied_to_an_off_policy_zip(tmp_path):
    def make_env():
        return DummyVecEnv([lambda: Tank(50.0)])

    for name, env in [("plain", make_env()), ("normalized", VecNormalize(make_env()))]:
        SAC("MlpPolicy", env, buffer_size=9, policy_kwargs={"net_arch": []}, seed=0).learn(4).save(tmp_path / name)
    env.save(tmp_path / "vecnormalize.pkl")
    assert len(resolve_sources(tmp_path / "normalized.zip")[0].controller.stages) == 1
    with pytest.raises(ValueError, match="does not fit"):
        resolve_sources(tmp_path / "plain.zip")
