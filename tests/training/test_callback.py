import csv
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from sb3_contrib import ARS
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.callbacks import CheckpointCallback, EvalCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import (
    RANDOM_OPTION,
    UNIT,
    Clock,
    Corridor,
    Probe,
    get_stored_rows,
    idle,
    make_corridor_learner,
    make_model,
    stuck_at_two,
    train_model,
)

from lispr_wrappers import RecoveryWrapper, StudentWrapper, SuccessPredictorCallback, evaluate
from lispr_wrappers.gating.settings import PRESETS


@pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
def test_the_main_policy_repairs_a_flawed_source(wrapper):
    lispr = SuccessPredictorCallback()
    make_corridor_learner(wrapper=wrapper).learn(1500, callback=lispr)
    result = evaluate(lispr.main_policy, Corridor, 50)
    assert result.verdict.answer == "better"
    assert result.policy.success_rate == 1 > 0.6 > result.source.success_rate


@pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
def test_on_policy_learner_repairs_a_flawed_source(wrapper):
    lispr = train_model("PPO", wrapper(Corridor(), stuck_at_two), 3000, gamma=0.9, learning_rate=5e-3)
    assert evaluate(lispr.latest_policy, Corridor, 30).policy.success_rate == 1


@pytest.mark.parametrize(
    "settings",
    [
        {"preset": "paper", "priming": 200},
        {"threshold": 0.5},
        {"threshold": {"kind": "schedule", "start": 0, "end": 0.5, "steps": 600}},
        {"threshold": "learner_value"},
        {"exploration": "ornstein_uhlenbeck"},
    ],
    ids=str,
)
def test_other_thresholds_and_explorations_repair_a_flawed_source(settings):
    lispr = SuccessPredictorCallback(None)
    make_corridor_learner(**settings).learn(900, callback=lispr)
    assert evaluate(lispr.latest_policy, Corridor, 30).policy.success_rate == 1


def test_the_advantage_gate_makes_the_one_step_repair():
    lispr = SuccessPredictorCallback(None)
    make_corridor_learner(threshold="advantage").learn(900, callback=lispr)
    assert lispr.latest_policy.predict(2)[0] == 1


def test_logged_values_match_the_stored_steps(tmp_path):
    lispr, model = SuccessPredictorCallback(), make_corridor_learner()
    model.set_logger(configure(str(tmp_path), ["csv"]))
    model.learn(1500, callback=lispr)
    model.dump_logs()
    with (tmp_path / "progress.csv").open() as file:
        last = {key: float(value) for key, value in list(csv.DictReader(file))[-1].items() if value}
    rows, corridor = get_stored_rows(lispr), model.env.envs[0].unwrapped
    episodes = np.diff(np.cumsum(rows["reward"])[rows["ended"]])
    assert last["lispr/true_steps"] == corridor.steps == 1500 > last["lispr/evidence_steps"] > 0
    assert last["lispr/source_action_share"] == pytest.approx(rows["source_acted"][-1000:].mean())
    assert last["lispr/ep_rew_mean"] == last["rollout/ep_rew_mean"] == pytest.approx(episodes[-100:].mean())
    assert 0 < last["lispr/success_error"] < 0.05


@pytest.mark.usefixtures("quick_fit")
class TestSb3Compatibility:
    @pytest.mark.parametrize(("wrapper", "learner"), [(StudentWrapper, "SAC"), (RecoveryWrapper, "PPO")])
    @pytest.mark.parametrize("wrapped", [False, True])
    def test_other_callbacks_change_nothing(self, wrapper, learner, wrapped, tmp_path):
        def make():
            return wrapper(Probe(), lambda _: [1, 1], threshold=-np.inf, **RANDOM_OPTION)

        without_evaluation, lispr = train_model(learner, make(), 128), SuccessPredictorCallback(None)
        evaluation_env = Monitor(make() if wrapped else Probe())
        evaluator = EvalCallback(evaluation_env, eval_freq=20, n_eval_episodes=2, best_model_save_path=tmp_path)
        callbacks = [evaluator, lispr, CheckpointCallback(30, tmp_path, save_replay_buffer=True)]
        make_model(learner, make(), tensorboard_log=tmp_path / "board").learn(
            128, callback=callbacks, progress_bar=True
        )
        assert (get_stored_rows(lispr) == get_stored_rows(without_evaluation)).all()
        assert lispr.progress.metrics.learner_share == 0
        # In training the option is random, but the gate itself always picks the source.
        np.testing.assert_array_equal(np.unique(evaluation_env.unwrapped.executed_actions, axis=0), [[1, 1]])
        assert evaluator.eval_env.envs == [evaluation_env]
        assert (tmp_path / "rl_model_30_steps.zip").exists() or wrapper is RecoveryWrapper
        board = EventAccumulator(str(next((tmp_path / "board").iterdir()))).Reload()
        assert {"lispr/source_share", "lispr/true_steps", "eval/mean_reward"} <= set(board.Tags()["scalars"])

    @pytest.mark.parametrize("reset", [True, False])
    @pytest.mark.parametrize(("wrapper", "learner"), [(StudentWrapper, "SAC"), (RecoveryWrapper, "PPO")])
    def test_second_learn_continues_the_run(self, wrapper, learner, reset):
        lispr = train_model(learner, wrapper(Probe(actions=UNIT), idle, **(RANDOM_OPTION | {"priming": 40})))
        before, updates = get_stored_rows(lispr).copy(), lispr.progress.trainer.updates
        lispr.model.learn(32, callback=lispr, reset_num_timesteps=reset)
        after = get_stored_rows(lispr)
        assert (after[: len(before)] == before).all()
        assert not after[len(before) :][:30]["source_acted"].all()
        assert lispr.progress.trainer.updates > updates
        assert not (reset and after[len(before)]["continues"])

    def test_second_on_training_end_changes_nothing(self):
        lispr = train_model("SAC", StudentWrapper(Clock(), idle), 8)
        lispr.on_training_end()
        assert lispr.true_steps == lispr.model.num_timesteps == 8

    def test_global_generators_are_unchanged(self):
        lispr = train_model("SAC", StudentWrapper(Probe("image"), lambda _: [1, 1]))

        def get_generator_states():
            return random.getstate(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()  # noqa: NPY002

        before = get_generator_states()
        lispr.progress.trainer.update(lispr.progress.buffer)
        evaluate(lispr.latest_policy, lambda: Probe("image"), 1)
        assert get_generator_states() == before


@pytest.mark.usefixtures("quick_fit")
class TestRefusals:
    def test_unwrapped_env_is_refused(self):
        with pytest.raises(ValueError, match="StudentWrapper"):
            train_model("SAC", Clock())

    def test_main_policy_before_training_raises(self):
        with pytest.raises(RuntimeError, match="learn"):
            _ = SuccessPredictorCallback().main_policy

    def test_envs_with_different_settings_are_refused(self):
        with pytest.raises(ValueError, match=r"Env 1 has settings=.*recovers=True"):
            train_model(
                "SAC", DummyVecEnv([lambda: StudentWrapper(Clock(), idle), lambda: RecoveryWrapper(Clock(), idle)])
            )

    def test_ars_is_refused(self):
        with pytest.raises(ValueError, match=r"ARS.*PPO or SAC"):
            ARS("LinearPolicy", StudentWrapper(Clock(), idle)).learn(10, callback=SuccessPredictorCallback())

    @pytest.mark.parametrize(
        ("wrapper", "settings", "message"),
        [(RecoveryWrapper, {}, "Use StudentWrapper"), (StudentWrapper, {"corrections": True}, "corrections=False")],
    )
    def test_her_with_recovery_or_corrections_is_refused(self, wrapper, settings, message):
        with pytest.raises(ValueError, match=message):
            train_model("SAC", wrapper(Probe("goal", UNIT), idle, **settings), replay_buffer_class=HerReplayBuffer)

    def test_second_model_is_refused(self):
        lispr = train_model("SAC", StudentWrapper(Clock(), idle), 8)
        with pytest.raises(ValueError, match="another model"):
            make_model("SAC", StudentWrapper(Clock(), idle)).learn(8, callback=lispr)

    def test_second_callback_is_refused(self):
        with pytest.raises(ValueError, match="one SuccessPredictorCallback"):
            make_model("SAC", StudentWrapper(Clock(), idle)).learn(8, [SuccessPredictorCallback() for _ in range(2)])

    def test_mismatched_discount_is_refused(self):
        lispr = train_model("SAC", StudentWrapper(Clock(), idle), 8)
        lispr.model.gamma = 0.5
        with pytest.raises(ValueError, match=r"discount is 0\.5.*0\.99"):
            lispr.model.learn(8, callback=lispr)
        with pytest.raises(ValueError, match=r"discount is 0\.9,.*replay buffer"):
            train_model("SAC", StudentWrapper(Clock(), idle), gamma=0.9, replay_buffer_class=NStepReplayBuffer)

    def test_oversized_store_is_refused_before_any_step(self):
        probe = Probe("image")
        with pytest.raises(MemoryError, match="store_size"):
            make_model("PPO", StudentWrapper(probe, lambda _: [1, 1])).learn(
                8, SuccessPredictorCallback(store_size=10**10)
            )
        assert probe.executed_actions == []

    @pytest.mark.parametrize(
        "outer",
        [
            lambda env: gym.wrappers.TimeLimit(env, 3),
            lambda env: gym.wrappers.RescaleAction(env, np.float32([0]), np.float32([1])),
            lambda env: gym.wrappers.TransformAction(env, lambda action: -action, None),
            lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 1),
            lambda env: gym.wrappers.FrameStackObservation(env, 2),
            lambda env: gym.wrappers.MaxAndSkipObservation(env, 2),
            lambda env: ActionMasker(env, lambda _: [True]),
            gym.wrappers.NormalizeObservation,
        ],
    )
    def test_outer_wrapper_that_changes_the_task_is_refused(self, outer):
        with pytest.raises(ValueError, match="Put that wrapper inside"):
            train_model("SAC", outer(RecoveryWrapper(Probe(actions=UNIT), idle)))

    def test_outer_wrapper_that_changes_only_late_actions_is_refused(self):
        probe = Probe(actions=UNIT)

        def negate_late_action(action):
            return action if len(probe.executed_actions) < 100 else -action

        env = gym.wrappers.TransformAction(RecoveryWrapper(probe, idle), negate_late_action, None)
        with pytest.raises(ValueError, match="changed the learner's action"):
            train_model("SAC", env, 200, learning_starts=200)
        assert len(probe.executed_actions) == 101

    def test_inner_normalize_reward_is_refused_unless_it_is_frozen(self):
        env = gym.wrappers.NormalizeReward(Clock())
        with pytest.raises(ValueError, match=r"NormalizeReward.*VecNormalize outside"):
            StudentWrapper(env, idle)
        env.update_running_mean = False
        assert StudentWrapper(env, idle).env is env

    def test_eval_callback_on_the_inner_env_is_refused(self):
        inner_env = Clock()
        model = make_model("SAC", StudentWrapper(inner_env, idle))
        with pytest.raises(ValueError, match="its own env"):
            model.learn(8, [SuccessPredictorCallback(), EvalCallback(inner_env)])

    def test_outer_observation_wrapper_around_segments_is_refused(self):
        env = gym.wrappers.TransformObservation(RecoveryWrapper(Probe(actions=UNIT), idle), np.negative, None)
        with pytest.raises(ValueError, match="changes the observations"):
            train_model("PPO", env)

    @pytest.mark.filterwarnings("ignore:Training and eval env")
    def test_invalid_evaluation_envs_are_refused(self):
        env, remote = StudentWrapper(Clock(), idle, threshold=0), SubprocVecEnv([Clock], "fork")
        others = StudentWrapper(Clock(), idle, **PRESETS["paper"])
        for evaluation_env, message in ((env, "its own env"), (others, "other settings"), (remote, "Wrap each")):
            with pytest.raises(ValueError, match=message):
                make_model("SAC", env).learn(8, [SuccessPredictorCallback(), EvalCallback(evaluation_env)])
        remote.close()
