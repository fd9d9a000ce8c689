import json

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toy import (
    RANDOM_OPTION,
    UNGUARDED,
    UNIT,
    Clock,
    MaskedProbe,
    Probe,
    idle,
    make_constant_source,
    make_model,
    train_model,
)

from lispr_wrappers import (
    Comparison,
    MainPolicy,
    RecoveryWrapper,
    SourceError,
    StudentWrapper,
    SuccessPredictorCallback,
    evaluate,
)

pytestmark = pytest.mark.usefixtures("quick_fit")
LEARNER_ONLY = UNGUARDED | {"threshold": np.inf}


def save_and_load(policy, directory, **arguments):
    policy.save(directory)
    return MainPolicy.load(directory, policy.source, **arguments)


@pytest.mark.parametrize(
    ("learner", "observations", "outer", "arguments"),
    [
        ("SAC", "vector", lambda env: VecNormalize(VecFrameStack(env, 3)), {}),
        ("PPO", "vector", lambda env: VecFrameStack(VecNormalize(env, clip_obs=1), 2), {"use_sde": True}),
        ("PPO", "image", lambda env: VecFrameStack(env, 4), {}),
        ("A2C", "Dict", lambda env: VecNormalize(env, norm_obs_keys=["position"]), {}),
        ("TQC", "goal", lambda env: VecFrameStack(env, 2), {"policy_kwargs": {"activation_fn": torch.nn.Mish}}),
        ("RecurrentPPO", "vector", lambda env: env, {}),
    ],
)
def test_a_saved_policy_applies_the_learners_preprocessing_itself(learner, observations, outer, arguments, tmp_path):
    settings = {"source": lambda _: [1, 1], **LEARNER_ONLY}
    inner = make_vec_env(lambda: Probe(observations), 2, wrapper_class=StudentWrapper, wrapper_kwargs=settings)
    lispr = train_model(learner, outer(inner), **arguments)
    model, policy = lispr.model, save_and_load(lispr.latest_policy, tmp_path)
    if model.get_vec_normalize_env():
        model.get_vec_normalize_env().training = False
    seen, starts, model_state, policy_state = model.env.reset(), np.ones(2, bool), None, None
    for _ in range(16):
        expected, model_state = model.predict(seen, model_state, starts, deterministic=True)
        action, policy_state = policy.predict(inner._obs_from_buf(), policy_state, starts)
        np.testing.assert_allclose(action, expected, atol=1e-5)
        seen, _, starts, _ = model.env.step(action)


@pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
def test_policy_selects_the_same_option_as_the_wrapper(wrapper):
    probe = Probe(length=200)
    env = wrapper(
        probe,
        make_constant_source(probe.action_space),
        dwell=2,
        threshold={"kind": "main_value", "margin": 0},
        **RANDOM_OPTION,
    )
    lispr = train_model("SAC", env, 200)
    observation, _ = env.reset(seed=1)
    state, acted = None, []
    for _ in range(200):
        action, state = lispr.latest_policy.predict(observation, state)
        observation, *_, info = env.step(lispr.model.predict(observation, deterministic=True)[0])
        np.testing.assert_allclose(action, probe.executed_actions[-1], atol=1e-6)
        assert state.source_acted == [info["source_acted"]]
        acted.append(info["source_acted"])
    assert np.diff(np.flatnonzero(np.diff(acted))).min() == 2


def test_learner_trained_on_segments_is_reset_on_leaving_the_initiation_set():
    env = VecFrameStack(DummyVecEnv([lambda: RecoveryWrapper(Probe(actions=UNIT), idle, **LEARNER_ONLY)]), 2)
    policy, first, second = train_model("PPO", env).latest_policy, np.ones(3), np.full(3, -2)
    fresh, _ = policy.predict(second, episode_start=[True])
    _, state = policy.predict(first, episode_start=[True])
    assert policy.predict(second, state)[0] != fresh
    state.option.between_segments[:] = True
    assert policy.predict(second, state)[0] == fresh


class Integrator:
    def reset(self):
        self.total = 0.0

    def __call__(self, observation):
        self.total += 0.125
        return self.total


@pytest.mark.filterwarnings("ignore:Evaluation environment")
def test_evaluate_policy_gives_each_episode_its_own_source():
    policy = train_model("SAC", StudentWrapper(Probe(actions=UNIT), Integrator()), 8).main_policy
    envs = DummyVecEnv([lambda n=n: Probe(actions=UNIT, length=n) for n in (2, 3)])
    returns, lengths = evaluate_policy(policy, envs, 6, return_episode_rewards=True)
    assert set(zip(lengths, returns, strict=True)) == {(2, 0.375), (3, 0.75)}


def test_predict_without_a_state_continues_until_episode_start():
    policy = train_model("SAC", StudentWrapper(Clock(), Integrator()), 8).main_policy
    actions = [policy.predict(np.zeros(1), episode_start=start)[0][0] for start in (None, None, [True], [False])]
    assert actions == [0.125, 0.25, 0.125, 0.25]


@pytest.mark.parametrize(
    ("learner", "actions"), [("SAC", "Box"), ("TD3", "Box"), ("PPO", "Discrete"), ("DQN", "Discrete")]
)
@pytest.mark.parametrize("broken", ["learner", "G"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("validates", [True, False])
def test_the_source_takes_over_from_a_broken_network(learner, actions, broken, value, validates, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", validates)
    probe = Probe(actions=actions)
    policy = train_model(
        learner, StudentWrapper(probe, make_constant_source(probe.action_space), dwell=9, **LEARNER_ONLY)
    ).latest_policy
    _, state = policy.predict(probe.emitted_observations[0])
    assert not state.source_acted[0]
    for parameter in (policy.learner.learner.policy if broken == "learner" else policy.predictor).parameters():
        parameter.data.fill_(value)
    action, state = policy.predict(probe.emitted_observations[0], state)
    assert state.source_acted[0]
    np.testing.assert_array_equal(action, make_constant_source(probe.action_space)(None))


def test_action_masks_restrict_the_learner():
    class LastOnly(MaskedProbe):
        def action_masks(self):
            return np.array([False, False, True])

    def make():
        return LastOnly(actions="Discrete")

    policy = train_model("MaskablePPO", StudentWrapper(make(), lambda _: 0, **LEARNER_ONLY)).latest_policy
    assert [policy.predict(np.zeros(3), action_masks=mask)[0] for mask in np.eye(3, dtype=bool)] == [-1, 0, 1]
    assert evaluate(policy, make, 3).policy.returns == [7] * 3


def test_predict_without_action_masks_is_refused():
    probe = MaskedProbe(actions="Discrete")
    policy = train_model("MaskablePPO", StudentWrapper(probe, lambda _: 0, **LEARNER_ONLY), 32).latest_policy
    with pytest.raises(ValueError, match=r"action_masks=env\.action_masks\(\)"):
        policy.predict(np.zeros(3))
    policy.set_env(probe)
    assert probe.action_space.contains(policy.predict(np.zeros(3))[0])


def test_compiled_policy_is_saved_as_the_plain_one(tmp_path):
    lispr, model = SuccessPredictorCallback(None), make_model("PPO", StudentWrapper(Clock(), idle, **LEARNER_ONLY))
    model.policy = torch.compile(model.policy, backend="eager")
    with torch.compiler.set_stance("force_eager"):  # The wrapper module is what matters, and tracing takes seconds.
        model.learn(32, callback=lispr)
    action, _ = save_and_load(lispr.latest_policy, tmp_path).predict(np.ones(1))
    assert action != 0
    np.testing.assert_allclose(action, model.predict(np.ones(1), deterministic=True)[0], atol=1e-6)


def test_captured_policy_does_not_change_with_further_training():
    class PolicyCapture(BaseCallback):
        def _on_step(self):
            if self.n_calls == 40:
                self.policy = lispr.latest_policy
                self.answer = self.policy.predict(np.ones(3))[0], self.policy.success(np.ones(3), [1, 1])
            return True

    lispr, capture = SuccessPredictorCallback(), PolicyCapture()
    make_model("SAC", StudentWrapper(Probe(), lambda _: [1, 1], **LEARNER_ONLY)).learn(100, [lispr, capture])
    for policy, same in ((capture.policy, True), (lispr.latest_policy, False)):
        assert (policy.predict(np.ones(3))[0] == capture.answer[0]).all() == same
        assert (policy.success(np.ones(3), [1, 1]) == capture.answer[1]) == same


def test_success_takes_batches():
    policy = train_model("SAC", StudentWrapper(Probe(), lambda _: [1, 1])).main_policy
    observations, actions = np.eye(3), np.array([[0, 0], [1, 1], [9, 4]])
    np.testing.assert_allclose(
        policy.success(observations, actions), [*map(policy.success, observations, actions)], 1e-5
    )


class TestFiles:
    @pytest.fixture
    def saved(self, tmp_path):
        train_model("SAC", StudentWrapper(Clock(), idle)).latest_policy.save(tmp_path)
        return tmp_path

    def test_files_are_json_and_safetensors(self, saved):
        assert sorted(file.suffix for file in saved.iterdir()) == [".json", ".safetensors"]
        json.loads((saved / "manifest.json").read_text(), parse_constant=pytest.fail)

    def test_agent_of_another_run_is_replaced_only_with_overwrite(self, saved):
        MainPolicy.load(saved, idle).save(saved)
        manifest = (saved / "manifest.json").read_bytes()
        other = train_model("SAC", StudentWrapper(Clock(), idle), 8).main_policy
        with pytest.raises(FileExistsError, match="another run"):
            other.save(saved)
        assert (saved / "manifest.json").read_bytes() == manifest
        other.save(saved, overwrite=True)
        assert MainPolicy.load(saved, idle).info.run_id == other.info.run_id

    def test_another_controller_loses_the_verdict(self, tmp_path):
        policy = train_model("SAC", StudentWrapper(Clock(), idle), 8).latest_policy
        verdict = Comparison().judge([2.0] * 50, [1.0] * 50)
        policy.info = policy.info.model_copy(update={"evidence": verdict})
        assert save_and_load(policy, tmp_path).info.evidence == verdict
        with pytest.warns(UserWarning, match="does not behave as idle"):
            assert MainPolicy.load(tmp_path, lambda _: [0.5]).info.evidence is None

    def test_load_without_a_source_is_refused(self, saved):
        with pytest.raises(ValueError, match="needs its source, idle"):
            MainPolicy.load(saved)

    @pytest.mark.parametrize(
        ("env", "message"), [(Probe(), "trained on"), (StudentWrapper(Clock(), idle), "plain env")]
    )
    def test_load_with_an_incompatible_env_is_refused(self, saved, env, message):
        with pytest.raises(ValueError, match=message):
            MainPolicy.load(saved, idle, env)

    def test_observation_of_another_shape_is_refused(self, saved):
        with pytest.raises(ValueError, match=r"shape \(1,\).*got \(3,\)"):
            MainPolicy.load(saved, idle).predict(np.zeros(3))

    def test_a_class_named_in_the_manifest_is_not_imported(self, saved):
        manifest = saved / "manifest.json"
        manifest.write_text(manifest.read_text().replace("SAC.MlpPolicy", "subprocess.Popen"))
        with pytest.raises(ValueError, match="imports nothing"):
            MainPolicy.load(saved, idle)

    def test_custom_classes_are_passed_as_custom_objects(self, tmp_path):
        class Doubler(FlattenExtractor):
            def forward(self, observations):
                return 2 * observations

        env = StudentWrapper(Clock(), idle, **LEARNER_ONLY)
        policy = train_model("PPO", env, policy_kwargs={"features_extractor_class": Doubler}).latest_policy
        with pytest.raises(ValueError, match=r"custom_objects=\{'Doubler'"):
            save_and_load(policy, tmp_path)
        loaded = save_and_load(policy, tmp_path, custom_objects={"Doubler": Doubler})
        assert loaded.predict(np.ones(1))[0] == policy.predict(np.ones(1))[0]

    @pytest.mark.parametrize(
        "space",
        [
            spaces.Box(np.array([-np.inf, 0.1]), np.array([1 / 3, np.inf]), dtype=np.float64),
            spaces.Box(-np.finfo(np.float32).max, 0.1, (2, 2)),
            spaces.Box(-5, 2**40, (1,), np.int64),
            spaces.Box(0, 1, (2,), bool),
            spaces.MultiDiscrete([2, 3]),
            spaces.MultiBinary(3),
            spaces.Dict([("z", UNIT), ("a", spaces.Discrete(2))]),
        ],
        ids=str,
    )
    def test_spaces_round_trip(self, space, tmp_path):
        policy = train_model("PPO", StudentWrapper(Probe(space, UNIT), idle), 32, learning_rate=0).main_policy
        loaded = save_and_load(policy, tmp_path).predictor.observations.space
        assert (loaded, repr(loaded)) == (space, repr(space))


def test_batch_clips_copies_and_checks_the_source_actions():
    output = np.zeros(1)

    def reuse_output(observation):
        return np.multiply(observation[:1], 2, out=output)

    policy = train_model("SAC", StudentWrapper(Probe(actions=UNIT), reuse_output), 1).main_policy
    observations = np.float32([[0.25, 0, 0], [3, 0, 0], [-0.125, 0, 0]])
    actions = policy.predict(observations)[0]
    assert (actions.tolist(), actions.dtype) == ([[0.5], [1], [-0.25]], np.float32)
    observations[1] = np.inf
    with pytest.raises(SourceError, match=r"observation array\(\[inf.*expected a finite action"):
        policy.predict(observations)
