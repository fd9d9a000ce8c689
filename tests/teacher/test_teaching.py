"""The default method, through the public interface."""

from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toy import (
    UNIT,
    Corridor,
    MaskedProbe,
    Probe,
    get_stored_rows,
    go_right,
    idle,
    make_constant_source,
    make_model,
    randomize_plan,
    train_model,
)

from lispr_wrappers import (
    ActionNoise,
    EpsilonGreedy,
    MainPolicy,
    MainValue,
    RecoveryWrapper,
    StudentWrapper,
    SuccessPredictorCallback,
    evaluate,
)
from lispr_wrappers.safety.harm_budget import RunningStatistics
from lispr_wrappers.sb3.teaching import TeachingView

LEARNERS = {
    "SAC": {"learning_rate": 5e-3, "train_freq": 2, "batch_size": 64},
    "TD3": {"learning_rate": 5e-3, "train_freq": 2, "batch_size": 64},
    "DQN": {"learning_rate": 5e-3, "train_freq": 2, "batch_size": 64},
    "PPO": {"learning_rate": 5e-3, "n_epochs": 4},
}


class Integrator(gym.Env):
    """The action moves a level, which should be 0. The units and the discreteness of the action can be chosen."""

    def __init__(self, observation_unit=1.0, action_unit=1.0, reward_unit=1.0, reward_offset=0.0, discrete=False):
        self.units, self.reward_offset = (observation_unit, action_unit, reward_unit), reward_offset
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,))
        self.action_space = spaces.Discrete(3, start=-1) if discrete else spaces.Box(-action_unit, action_unit, (1,))

    def observe(self):
        return np.float32([self.level * self.units[0]])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.time = self.np_random.uniform(-1, 1), 0
        return self.observe(), {}

    def step(self, action):
        self.level, self.time = self.level + 0.25 * float(np.sum(action)) / self.units[1], self.time + 1
        return self.observe(), self.units[2] * (self.reward_offset - abs(self.level)), False, self.time == 15, {}


def regulate_with_offset(observation):
    """Holds the level at 0.5."""
    return 2 * (0.5 - observation)


def switch_with_offset(observation):
    return int(np.sign(np.round(4 * (0.5 - observation[0]))))


def measure_gain(lispr, **arguments):
    result = evaluate(lispr.latest_policy, Integrator(**arguments), 10)
    return result.policy.mean_return - result.source.mean_return


@pytest.mark.parametrize(("learner", "steps"), [("SAC", 700), ("TD3", 700), ("DQN", 700), ("PPO", 1500)])
def test_learner_removes_the_sources_offset(learner, steps):
    discrete = learner == "DQN"
    env = StudentWrapper(Integrator(discrete=discrete), switch_with_offset if discrete else regulate_with_offset)
    assert measure_gain(train_model(learner, env, steps, **LEARNERS[learner]), discrete=discrete) > 4  # Of about 6.


def test_without_the_teachers_rewards_the_offset_stays(monkeypatch):
    monkeypatch.setattr("lispr_wrappers.sb3.teaching.REWARD_SCALE", 0.0)
    lispr = train_model("SAC", StudentWrapper(Integrator(), regulate_with_offset), 700, **LEARNERS["SAC"])
    assert measure_gain(lispr) < 2


def test_constant_cost_does_not_hide_the_gain():
    lispr = train_model(
        "SAC", StudentWrapper(Integrator(reward_offset=-1e4), regulate_with_offset), 700, **LEARNERS["SAC"]
    )
    assert measure_gain(lispr) > 4


@pytest.mark.usefixtures("quick_fit")
class TestIntegration:
    def test_actions_do_not_depend_on_units(self):
        def run(observation_unit, action_unit, reward_unit):
            def source(observation):
                return action_unit * regulate_with_offset(observation / observation_unit)

            env = StudentWrapper(Integrator(observation_unit, action_unit, reward_unit), source, priming=20)
            rows = get_stored_rows(train_model("SAC", env, 240))
            assert not rows["source_acted"].all()
            return rows["action"] / action_unit

        # Powers of two, so that rounding is the same.
        np.testing.assert_allclose(run(2.0**10, 2.0**8, 2.0**13), run(1, 1, 1), atol=1e-5)
        np.testing.assert_allclose(run(2.0**-10, 2.0**-4, 2.0**-30), run(1, 1, 1), atol=1e-5)

    def test_latest_policy_is_the_source_until_the_learner_has_trained(self):
        lispr = train_model(
            "SAC", StudentWrapper(Integrator(), regulate_with_offset, priming=0), 96, learning_starts=1000
        )
        observations = np.linspace(0.1, 0.9, 9, dtype=np.float32)[:, None]
        actions, state = lispr.latest_policy.predict(observations)
        np.testing.assert_array_equal(actions, regulate_with_offset(observations))
        assert state.source_acted.all()

    @pytest.mark.parametrize("gain", [0.05, 0.5])
    def test_noise_follows_the_spread_of_the_sources_actions(self, gain):
        env = StudentWrapper(Probe(UNIT, UNIT), lambda x: gain * x, exploration=ActionNoise(share=1), harm_limit=None)
        rows = get_stored_rows(train_model("SAC", env, 400, learning_starts=1000))[200:]
        pool_actions = rows["source_actions"][:, 0]
        assert 0.2 < (rows["action"] - pool_actions).std() / pool_actions.std() < 2

    def test_output_that_is_farther_from_the_plan_than_the_source_is_vetoed(self):
        progress = train_model("SAC", StudentWrapper(Integrator(), idle, priming=0, harm_limit=None)).progress
        progress.teacher.planner.network["bias2"].data[:] = 0.3
        outputs = np.float32([[-0.1], [0], [0.1], [0.5], [0.7]])
        inputs = progress.gate.read_input((0 * outputs,), 0 * outputs[:, None])
        vetoes = progress.gate.find_rejected(inputs, outputs, outputs)
        assert vetoes.tolist() == [True, True, False, False, True]

    def test_world_model_keeps_learning_after_an_extreme_transition(self):
        teacher = train_model("SAC", StudentWrapper(Integrator(), idle, priming=0, harm_limit=None)).progress.teacher
        rewards = teacher.reader.buffer.rows["reward"]
        original_rewards = rewards.copy()
        rewards[:20] = -1e9
        teacher.update(100)
        rewards[:] = original_rewards - 1
        for _ in range(20):
            teacher.update(100)
        batch, model = teacher.reader.read(np.arange(40)), teacher.model
        predicted, _ = model.compute_rewards(model.predict(model.standardize(batch.states), np.float32(batch.actions)))
        assert np.abs(predicted + model.scales["reward"][0] - batch.rewards).mean() < 0.2

    def test_integer_actions_are_explored(self):
        probe = Probe(actions=spaces.Box(0, 5, (1,), np.int64))
        train_model("SAC", StudentWrapper(probe, lambda _: 2, priming=0, harm_limit=None), 128, learning_starts=1000)
        assert {1, 2, 3} <= set(np.ravel(probe.executed_actions))

    def test_first_termination_is_recorded_immediately_and_permanently(self):
        probe, lispr = Probe(actions=UNIT, length=178), SuccessPredictorCallback(None, store_size=100)
        model = make_model("SAC", StudentWrapper(probe, idle, priming=0, harm_limit=None), learning_starts=1000)
        for steps, expected in ((176, False), (16, True), (160, True)):
            model.learn(steps, callback=lispr, reset_num_timesteps=False)
            assert lispr.progress.gate.context.can_terminate == expected

    @pytest.mark.parametrize(
        ("learner", "env", "source", "expected"),
        [
            ("SAC", Probe(actions=UNIT), idle, True),
            ("SAC", Integrator(), idle, False),
            ("DQN", Probe(actions="Discrete"), lambda _: 1, False),
        ],
    )
    def test_dominated_source_is_ignored_with_termination_and_corrections(
        self, learner, env, source, expected, tmp_path
    ):
        lispr = train_model(learner, StudentWrapper(env, source, priming=0, harm_limit=None))
        source_returns = RunningStatistics(episodes=20, mean=-1e6, squares=1.0)
        lispr.progress.harm_budget = replace(lispr.progress.harm_budget, sources=(source_returns,))
        lispr.model.learn(64, callback=lispr, reset_num_timesteps=False)
        lispr.latest_policy.save(tmp_path)
        assert MainPolicy.load(tmp_path, source).learner.gate.context.ignores_source == expected

    def test_ignored_source_has_no_deviation_cost(self):
        planner = train_model("SAC", StudentWrapper(Integrator(), idle, priming=0)).progress.teacher.planner
        planner.network["bias2"].data[:] = 1.0
        states, slopes = torch.zeros(1, 2), torch.zeros(1, 1)
        usual_loss = planner.compute_losses(states, slopes, 1.0).item()
        planner.model.set_scales({"ignores_source": np.ones(1)})
        assert planner.compute_losses(states, slopes, 1.0).item() < usual_loss / 10

    def test_samples_reward_the_plan_and_do_not_bootstrap(self):
        lispr = train_model("SAC", StudentWrapper(Probe("Dict"), lambda _: [1, 1], priming=0))
        teacher = lispr.progress.teacher
        batch = TeachingView(lispr.model.replay_buffer, teacher).sample(200)
        assert set(batch.observations) == {"mode", "position", "source_action"}
        assert batch.dones.all()
        assert np.corrcoef(batch.actions.norm(dim=1).cpu(), batch.rewards[:, 0].cpu())[0, 1] < -0.5

    @pytest.mark.parametrize(
        ("make_env", "source"),
        [
            (Corridor, go_right),
            (lambda: Probe("image", UNIT), idle),
            (lambda: Probe(spaces.Box(0, 1, (200,)), UNIT), idle),
            (lambda: Probe(actions="MultiBinary"), lambda _: [0, 0]),
            (lambda: MaskedProbe(actions="Discrete"), lambda _: 0),
        ],
    )
    def test_unsuitable_task_keeps_its_observation_space(self, make_env, source):
        env = StudentWrapper(make_env(), source)
        assert (env.settings.threshold, env.settings.exploration) == (MainValue(), EpsilonGreedy())
        assert env.observation_space == make_env().observation_space

    @pytest.mark.parametrize("kind", ["HER", "frame stack", "LSTM"])
    def test_unteachable_learner_sees_the_envs_observations(self, kind, tmp_path):
        probe = Probe("goal" if kind == "HER" else "vector")
        source = make_constant_source(probe.action_space)
        env = make_vec_env(lambda: StudentWrapper(probe, source, priming=0, harm_limit=None))
        env = VecFrameStack(env, 2) if kind == "frame stack" else env
        arguments = {"replay_buffer_class": HerReplayBuffer} if kind == "HER" else {}
        lispr = train_model("RecurrentPPO" if kind == "LSTM" else "SAC", env, **arguments)
        assert lispr.progress.teacher is None
        seen, shown = lispr.model._last_obs, probe.emitted_observations[-1]
        if kind == "HER":
            np.testing.assert_array_equal(seen["desired_goal"][0], shown["desired_goal"])
        else:
            np.testing.assert_array_equal(seen[0, -5:], [*shown, 0, 0])
        lispr.latest_policy.save(tmp_path)
        expected = lispr.latest_policy.predict(shown)[0]
        np.testing.assert_array_equal(MainPolicy.load(tmp_path, source).predict(shown)[0], expected)

    @pytest.mark.parametrize("normalize", [False, True])
    def test_eval_callback_scores_latest_policy_on_a_plain_env(self, normalize):
        def vectorize(make_env):
            env = make_vec_env(make_env)
            return VecNormalize(env, norm_reward=False) if normalize else env

        probe, lispr = Probe(actions=UNIT), SuccessPredictorCallback(None)
        evaluator = EvalCallback(vectorize(lambda: Monitor(probe)), eval_freq=8, n_eval_episodes=1, verbose=0)
        env = vectorize(lambda: StudentWrapper(Probe(actions=UNIT), idle, priming=0, harm_limit=None))
        model = make_model("SAC", env, learning_rate=0).learn(96, callback=lispr)
        randomize_plan(lispr)
        model.learn(8, callback=[lispr, evaluator], reset_num_timesteps=False)
        assert np.any(probe.executed_actions)
        expected = lispr.latest_policy.predict(np.array(probe.emitted_observations[:7]))[0]
        np.testing.assert_allclose(probe.executed_actions, expected, atol=0.02)
        assert evaluator.eval_env.observation_space == probe.observation_space

    def test_eval_callback_normalizes_the_same_keys_as_training(self):
        def vectorize(make_env):
            return VecNormalize(make_vec_env(make_env))

        seen = []
        evaluator = EvalCallback(vectorize(lambda: Probe("goal", UNIT)), eval_freq=8, n_eval_episodes=1, verbose=0)
        evaluator._log_success_callback = lambda *_: seen.append(list(evaluator.eval_env.norm_obs_keys))
        env = vectorize(lambda: StudentWrapper(Probe("goal", UNIT), idle))
        make_model("SAC", env).learn(8, callback=[SuccessPredictorCallback(None), evaluator])
        assert seen[0] == env.norm_obs_keys
        assert "source_action" not in evaluator.eval_env.norm_obs_keys

    def test_outer_reward_wrapper_is_refused(self):
        with pytest.raises(ValueError, match="changed the reward"):
            train_model("SAC", gym.wrappers.TransformReward(StudentWrapper(Integrator(), idle), np.negative))


@pytest.mark.parametrize(
    ("wrapper", "settings", "message"),
    [
        (StudentWrapper, {"threshold": "advantage", "exploration": "action_noise"}, "ActionNoise is for the teacher"),
        (StudentWrapper, {"threshold": "predicted_gain", "exploration": None}, "The teacher needs actions"),
        (RecoveryWrapper, {"threshold": "predicted_gain"}, "Use StudentWrapper"),
    ],
)
def test_contradictory_settings_are_refused(wrapper, settings, message):
    with pytest.raises(ValueError, match=message):
        wrapper(Integrator(), idle, **settings)


@pytest.mark.parametrize("exploration", [None, "epsilon_greedy", "ornstein_uhlenbeck"])
def test_other_exploration_turns_the_default_teacher_off(exploration):
    assert StudentWrapper(Integrator(), idle, exploration=exploration).settings.threshold == MainValue()
