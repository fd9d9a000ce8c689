import cloudpickle
import numpy as np
import onnxruntime
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toy import RANDOM_OPTION, MaskedProbe, Probe, make_constant_source, randomize_plan, train_model

from lispr_wrappers import MainValue, RecoveryWrapper, StudentWrapper, export_onnx
from lispr_wrappers.sources.pool import SourcePool

pytestmark = pytest.mark.usefixtures("quick_fit")
EVEN = {"threshold": MainValue(margin=0, caution=0.1)}
TYPES = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}


def make_other_source(space):
    def act(observation, rng):
        space.seed(int(rng.integers(2**31)))
        return space.sample()

    return act


def run_in_both_runtimes(policy, env, path, steps=60):
    with pytest.MonkeyPatch.context() as monkeypatch:
        return compare_runtimes(policy, env, path, steps, monkeypatch)


def compare_runtimes(policy, env, path, steps, monkeypatch):
    """Steps Python and onnxruntime side by side, and returns who acted."""
    export_onnx(policy, path)
    assert cloudpickle.dumps(policy.learner)  # The policy can still be sent to another process.
    session = onnxruntime.InferenceSession(path)
    zeros = {node.name: np.zeros(node.shape, TYPES[node.type]) for node in session.get_inputs()}
    acted, start, pool_actions, act = [], True, [], SourcePool.act
    monkeypatch.setattr(SourcePool, "act", lambda *arguments: pool_actions.append(act(*arguments)) or pool_actions[-1])
    for _ in range(steps):
        if start:
            (observation, _), inputs = env.reset(seed=len(acted)), dict(zeros)
        masks = None
        if "action_masks" in inputs:
            width = inputs["action_masks"].shape[1]
            masks = inputs["action_masks"] = np.arange(width)[None] != len(acted) % width
        action, state = policy.predict(observation, episode_start=[start], action_masks=masks)
        parts = observation.items() if isinstance(observation, dict) else [("", observation)]
        values = {f"observation.{key}".rstrip("."): part for key, part in parts}
        values["source_actions"] = pool_actions.pop()
        inputs |= {name: np.array([value], zeros[name].dtype) for name, value in values.items()}
        outputs = dict(zip([node.name for node in session.get_outputs()], session.run(None, inputs), strict=True))
        assert outputs["source_acted"] == state.source_acted
        np.testing.assert_allclose(outputs["action"][0], action, atol=1e-4)
        success = max(policy.success(observation, row, index) for index, row in enumerate(inputs["source_actions"][0]))
        assert outputs["success"][0] == pytest.approx(success, abs=1e-3)
        inputs |= {name.removeprefix("next_"): value for name, value in outputs.items() if name.startswith("next_")}
        acted.append(bool(state.source_acted[0]))
        observation, _, start, _, _ = env.step(action)
    return acted


def train_policy(
    name, observations, actions, sources=1, outer=lambda env: env, wrapper=StudentWrapper, arguments=None, **settings
):
    kind = MaskedProbe if name == "MaskablePPO" else Probe
    space = kind(observations, actions).action_space
    source_pool = [make_other_source(space), make_constant_source(space)][:sources]
    env = make_vec_env(lambda: wrapper(kind(observations, actions), source_pool, **(RANDOM_OPTION | EVEN | settings)))
    return train_model(name, outer(env), **arguments or {}), kind(observations, actions)


CASES = {
    "SAC": ("vector", "Box", {"corrections": True, "dwell": 3, "arguments": {"use_sde": True}}),
    "TD3": ("Dict", "Box", {"sources": 2}),
    "QRDQN": ("image", "Discrete", {}),
    "PPO": ("vector", "MultiDiscrete", {"outer": lambda env: VecNormalize(VecFrameStack(env, 3))}),
    "RecurrentPPO": ("vector", "Box", {"wrapper": RecoveryWrapper}),
    "MaskablePPO": ("Discrete", "MultiBinary", {"threshold": "advantage"}),
}


@pytest.mark.parametrize("name", CASES)
def test_onnxruntime_decides_as_python_does(name, tmp_path):
    observations, actions, options = CASES[name]
    lispr, env = train_policy(name, observations, actions, **options)
    assert set(run_in_both_runtimes(lispr.latest_policy, env, tmp_path / "agent.onnx")) == {False, True}
    assert b"lispr_wrappers/" not in (tmp_path / "agent.onnx").read_bytes()


def test_the_source_acts_while_it_is_the_main_policy_and_when_the_learner_is_broken(tmp_path):
    lispr, env = train_policy("DQN", "vector", "Discrete", threshold=np.inf)
    assert all(run_in_both_runtimes(lispr.main_policy, env, tmp_path / "source.onnx", 10))
    policy = lispr.latest_policy
    assert not policy.predict(env.reset()[0])[1].source_acted
    policy.learner.learner.policy.q_net.q_net[-1].bias[1] = np.nan
    assert all(run_in_both_runtimes(policy, env, tmp_path / "broken.onnx", 10))


@pytest.mark.parametrize(("name", "observations", "actions"), [("SAC", "Dict", "Box"), ("DQN", "vector", "Discrete")])
def test_onnxruntime_decides_as_python_does_with_a_teacher(name, observations, actions, tmp_path):
    lispr, env = train_policy(name, observations, actions, threshold="predicted_gain")
    randomize_plan(lispr)
    lispr.progress.teacher.model.set_scales({"can_terminate": np.array([name == "DQN"])})  # One case for each margin.
    assert set(run_in_both_runtimes(lispr.latest_policy, env, tmp_path / "agent.onnx")) == {False, True}


def test_onnxruntime_decides_as_python_does_when_the_source_is_ignored(tmp_path):
    lispr, env = train_policy("SAC", "Dict", "Box", threshold="predicted_gain")
    randomize_plan(lispr)
    # With this margin the source would otherwise act in every state.
    scales = {"can_terminate": np.ones(1), "typical_gain": np.array([1e6]), "ignores_source": np.ones(1)}
    lispr.progress.teacher.model.set_scales(scales)
    assert not all(run_in_both_runtimes(lispr.latest_policy, env, tmp_path / "agent.onnx"))


def test_onnxruntime_decides_as_python_does_for_a_learner_that_cannot_be_taught(tmp_path):
    lispr, env = train_policy(
        "SAC", "vector", "Box", outer=lambda env: VecFrameStack(env, 2), threshold="predicted_gain"
    )
    assert set(run_in_both_runtimes(lispr.latest_policy, env, tmp_path / "agent.onnx")) == {False, True}
