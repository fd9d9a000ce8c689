import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from toy import ACTIONS, UNIT, Probe, idle, train_model

from lispr_wrappers import Evidence, MainPolicy, RecoveryWrapper, StudentWrapper, evaluate, export_onnx

pytestmark = pytest.mark.usefixtures("quick_fit")
LEARNER_ONLY = {"threshold": np.inf, "exploration": None}
UNBUDGETED = {"priming": 0, "harm_limit": None}
SOURCES = {
    "Box": lambda observation: np.float32([5 + observation[0], observation[1] / 2]),
    "Discrete": lambda observation: int(np.sign(observation[0])),
    "MultiDiscrete": lambda observation: np.array([1, int(np.sign(observation[1]))]),
}
CASES = [("SAC", "Box"), ("TD3", "Box"), ("PPO", "Box"), ("DQN", "Discrete"), ("A2C", "MultiDiscrete")]


def is_safe(observation, action):
    return bool(observation[2] < 2 or np.sum(action) < 0)


class Audited(Probe):
    """Fails on any action outside the limits, and counts the others that differ from the source's."""

    def __init__(self, actions, max_deviation):
        super().__init__(actions=actions, length=3)
        self.source, self.max_deviation, self.change_count = SOURCES[actions], max_deviation, 0

    def step(self, action):
        deviation = np.abs(np.float64(action) - self.source(self.emitted_observations[-1]))
        assert np.all(deviation <= self.max_deviation)
        assert is_safe(self.emitted_observations[-1], action) or not deviation.any()
        self.change_count += deviation.any()
        return super().step(action)


@pytest.mark.filterwarnings("error:is_safe vetoes")
@settings(max_examples=14, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    case=st.sampled_from(CASES),
    wrapper=st.sampled_from([StudentWrapper, RecoveryWrapper]),
    method=st.sampled_from([{}, LEARNER_ONLY, {"dwell": 3}]),
    deviations=st.tuples(st.sampled_from([0, 0.3]), st.floats(1, 1.9)),
    env_count=st.integers(1, 2),
)
def test_no_action_is_outside_the_limits(case, wrapper, method, deviations, env_count, tmp_path):
    learner, actions = case
    max_deviation = deviations if ACTIONS[actions].shape else deviations[1]
    arguments = {"source": SOURCES[actions], "max_deviation": max_deviation, "is_safe": is_safe} | method | UNBUDGETED
    env = make_vec_env(
        lambda: Audited(actions, max_deviation), env_count, wrapper_class=wrapper, wrapper_kwargs=arguments
    )
    lispr = train_model(learner, env, 128, Evidence())
    assert sum(env.get_attr("change_count")) > 0 < lispr.progress.metrics.veto_count
    lispr.latest_policy.save(tmp_path, overwrite=True)
    for policy in (lispr.main_policy, MainPolicy.load(tmp_path, SOURCES[actions], is_safe=is_safe)):
        evaluate(policy, Audited(actions, max_deviation), 4)


def test_the_audit_fails_without_limits():
    with pytest.raises(AssertionError):
        train_model("SAC", StudentWrapper(Audited("Box", 1), SOURCES["Box"], **LEARNER_ONLY, **UNBUDGETED))


def test_whole_output_range_maps_into_the_bound():
    probe = Probe(actions=UNIT)
    env = StudentWrapper(probe, idle, max_deviation=0.2, **LEARNER_ONLY)
    env.reset(seed=0)
    for output in (-1, 0.5, 1):
        env.step(np.float32([output]))
    np.testing.assert_allclose(np.ravel(probe.executed_actions), [-0.2, 0.1, 0.2], atol=1e-6)


@pytest.mark.parametrize(("check", "error"), [(lambda *_: 1 / 0, ZeroDivisionError), (lambda *_: np.nan, TypeError)])
def test_failing_check_stops_the_run(check, error):
    probe = Probe(actions=UNIT)
    with pytest.raises(error):
        train_model("SAC", StudentWrapper(probe, idle, is_safe=check, **LEARNER_ONLY, **UNBUDGETED))
    assert probe.executed_actions == []


@pytest.mark.parametrize("max_deviation", [-1, np.nan, [1, 2, 3], "far"])
def test_bad_max_deviation_is_refused(max_deviation):
    with pytest.raises(ValueError, match="max_deviation"):
        StudentWrapper(Probe(), idle, max_deviation=max_deviation)


@pytest.mark.parametrize("checks_observations", [True, False])
def test_source_acts_outside_the_observation_space(checks_observations):
    probe = Probe(UNIT, UNIT)
    env = gym.wrappers.TransformObservation(probe, lambda observation: observation + 3, spaces.Box(-1, 1, (1,)))
    wrapped = StudentWrapper(env, idle, checks_observations=checks_observations, **LEARNER_ONLY, **UNBUDGETED)
    lispr = train_model("SAC", wrapped, 32)
    assert np.any(probe.executed_actions) != checks_observations
    assert lispr.latest_policy.predict(np.float32([[3], [0]]))[1].source_acted.tolist() == [checks_observations, False]
    assert ("observation_space" in lispr.diagnosis) == checks_observations


def test_saved_and_exported_agents_keep_or_name_their_limits(tmp_path):
    env = StudentWrapper(Probe(), SOURCES["Box"], max_deviation=[0, 0.3], is_safe=is_safe, **LEARNER_ONLY)
    lispr = train_model("SAC", env)
    lispr.latest_policy.save(tmp_path)
    with pytest.raises(ValueError, match="is_safe"):
        MainPolicy.load(tmp_path, SOURCES["Box"])
    with pytest.warns(UserWarning, match="cannot hold is_safe"):
        assert export_onnx(lispr.latest_policy, tmp_path / "agent.onnx")["omitted"] == ["is_safe"]
    session = onnxruntime.InferenceSession(tmp_path / "agent.onnx")
    assert session.get_modelmeta().custom_metadata_map["max_deviation"] == "[0.0, 0.3]"

    def run(observation, source_action):
        return session.run(["action", "source_valid"], {"observation": observation, "source_actions": source_action})

    observations = np.random.default_rng(0).uniform(-3, 5, (40, 1, 3)).astype(np.float32)
    changes = np.abs([run(observation, np.float32([[[5, 1]]]))[0][0] - [5, 1] for observation in observations])
    assert changes[:, 0].max() == 0 < changes[:, 1].max() <= 0.3
    action, is_valid = run(observations[0], np.float32([[[np.nan, 1]]]))
    assert np.isfinite(action).all()
    assert not is_valid
