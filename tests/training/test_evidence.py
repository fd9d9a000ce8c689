from itertools import groupby

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor
from toy import UNGUARDED, Corridor, get_stored_rows, go_right, make_model, stand_still, stuck_at_two, train_model

from lispr_wrappers import (
    Evidence,
    MainPolicy,
    RecoveryWrapper,
    StudentWrapper,
    SuccessPredictorCallback,
    evaluate,
    load_checkpoint,
    save_checkpoint,
)

pytestmark = pytest.mark.usefixtures("quick_fit")


class GainEnv(gym.Env):
    """Episodes of 3 steps. Action 1 pays `gain` at each, on top of a random level and `offset`."""

    action_space = observation_space = gym.spaces.Discrete(2)

    def __init__(self, gain=1.0, offset=0.0, scale=1.0, crash_probability=0.0, failure_probability=None, length=3):
        vars(self).update(locals())
        self.seeds, self.actions = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.level, self.random_draw, self.time = self.np_random.uniform(0, 2), self.np_random.random(), 0
        self.seeds.append(seed)
        return 0, {}

    def step(self, action):
        self.time += 1
        self.actions.append(int(action))
        gain = -100 if self.random_draw < self.crash_probability else self.gain
        info = (
            {}
            if self.failure_probability is None
            else {"is_success": not action or self.random_draw > self.failure_probability}
        )
        return 0, self.scale * (self.level + self.offset + gain * int(action)), False, self.time == self.length, info


def make_fixed_learner(env, source=stand_still, action=1, wrapper=StudentWrapper, **settings):
    """The learner always acts, and its best action never changes."""
    model = make_model("PPO", wrapper(env, source, **{"threshold": np.inf} | UNGUARDED | settings), learning_rate=0)
    model.policy.action_net.bias.data[action] = 9.0
    return model


def train(model, steps=320, **evidence):
    lispr = SuccessPredictorCallback(Evidence(**evidence))
    model.learn(steps, callback=lispr)
    return lispr


def test_harmful_learner_is_dropped_within_three_pairs():
    lispr = train(make_fixed_learner(GainEnv(gain=-1)))
    assert {verdict.episodes for verdict in lispr.progress.evidence.verdicts.values()} <= {2, 3}
    assert "source stand_still alone" in repr(lispr.main_policy)
    assert evaluate(lispr.main_policy, GainEnv, 5).verdict.answer == "identical"
    assert evaluate(lispr.latest_policy, lambda: GainEnv(gain=-1), 20).verdict.answer == "worse"


def test_source_is_not_compared_with_itself():
    assert train(make_fixed_learner(Corridor(), go_right)).progress.evidence.steps == 0


@pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
def test_better_learner_is_promoted_within_the_budget(wrapper):
    monitor = Monitor(Corridor())
    lispr = train(make_fixed_learner(monitor, stuck_at_two, wrapper=wrapper), 640)
    assert lispr.main_policy.info.evidence.passed
    assert (
        lispr.true_steps
        == monitor.total_steps
        == len(get_stored_rows(lispr))
        == 640
        > lispr.progress.evidence.steps
        > 0
    )
    assert len(monitor.episode_returns) == lispr.progress.episodes == len(monitor.unwrapped.episode_returns)


def test_pairs_have_fresh_seeds_and_a_random_order():
    lever = GainEnv()
    train(make_fixed_learner(lever), 960)
    episodes = [(seed, action) for seed, action in zip(lever.seeds[1:], lever.actions[3::3], strict=False) if seed]
    rounds = [(seed, [action for _, action in group]) for seed, group in groupby(episodes, lambda item: item[0])]
    assert len({seed for seed, _ in rounds}) == len(rounds) > 12
    assert {tuple(actions) for _, actions in rounds if len(actions) == 2} == {(0, 1), (1, 0)}


def test_off_policy_learner_stores_the_actions_of_test_episodes():
    lever = GainEnv()
    lispr = train_model("DQN", StudentWrapper(lever, stand_still, threshold=np.inf, **UNGUARDED), 240, Evidence())
    assert lispr.progress.evidence.steps > 0
    assert lispr.model.replay_buffer.actions[:240].ravel().tolist() == lever.actions


def test_on_policy_learner_is_not_credited_with_test_episodes():
    model, advantages = make_fixed_learner(GainEnv()), []
    model.train = lambda: advantages.append(model.rollout_buffer.advantages.copy())
    train(model, 256)
    assert min(len(np.unique(rollout)) for rollout in advantages) < 8 < len(np.unique(advantages[0]))


def test_short_calls_equal_one_long_call():
    def run(steps_per_call):
        lever, lispr = GainEnv(), SuccessPredictorCallback()
        model = make_model(
            "DQN",
            StudentWrapper(lever, stand_still, priming=8, threshold=np.inf),
            exploration_initial_eps=0.05,
            learning_rate=0.05,
        )
        for _ in range(400 // steps_per_call):
            model.learn(steps_per_call, callback=lispr, reset_num_timesteps=False)
        return lever.actions, lispr.progress.evidence

    actions, evidence = run(400)
    assert evidence.verdicts
    assert run(8) == (actions, evidence)


@pytest.mark.parametrize("change", [{"scale": 1024.0}, {"offset": -1.0}, {"offset": 1e4}])
def test_reward_scale_and_offset_change_no_decision(change):
    levers = GainEnv(gain=0.03), GainEnv(gain=0.03, **change)
    runs = [train(make_fixed_learner(lever, harm_limit=0.025)) for lever in levers]
    assert levers[0].actions == levers[1].actions
    assert runs[0].main_policy.info.steps == runs[1].main_policy.info.steps
    assert not runs[0].main_policy.is_source


@pytest.mark.parametrize("change", [{"crash_probability": 1.0}, {"gain": -0.2}, {"failure_probability": 0.3}])
def test_promotion_is_revoked_when_episodes_contradict_it(change, capsys, tmp_path):
    lever, lispr = GainEnv(failure_probability=0.0), SuccessPredictorCallback(save_path=tmp_path)
    model = make_fixed_learner(lever).learn(192, callback=lispr)
    assert not MainPolicy.load(tmp_path, stand_still).is_source
    vars(lever).update(change)
    model.learn(160, callback=lispr, reset_num_timesteps=False)
    assert MainPolicy.load(tmp_path, stand_still).is_source
    assert "falls back to the source" in capsys.readouterr().out


def test_verdict_does_not_outlive_a_change_of_env():
    model = make_fixed_learner(GainEnv())
    lispr = train(model, 192)
    assert not lispr.main_policy.is_source
    model.set_env(StudentWrapper(GainEnv(gain=-1), stand_still, threshold=np.inf, **UNGUARDED))
    model.learn(1, callback=lispr)
    assert lispr.main_policy.is_source


@pytest.mark.parametrize(("gain", "keeps_verdict"), [(1.0, True), (-1.0, False)])
def test_verdict_does_not_outlive_a_resume_in_another_env(gain, keeps_verdict, tmp_path):
    lispr = train(make_fixed_learner(GainEnv()), 224)
    save_checkpoint(tmp_path, lispr)
    env = make_fixed_learner(GainEnv(gain=gain)).get_env()
    assert load_checkpoint(tmp_path, type(lispr.model), env)[1].main_policy.is_source != keeps_verdict


@pytest.mark.parametrize(
    ("is_safe", "keeps_verdict"), [(lambda cell, push: bool(push >= cell), True), (lambda _, push: push == 0, False)]
)
def test_verdict_does_not_outlive_a_change_of_is_safe(is_safe, keeps_verdict, tmp_path, recwarn):
    def make_env():
        return make_fixed_learner(GainEnv(), is_safe=is_safe).get_env()

    lispr = train(make_fixed_learner(GainEnv(), is_safe=lambda *_: True), 224)
    lispr.main_policy.save(tmp_path / "agent")
    lispr.model.save(tmp_path / "model")
    save_checkpoint(tmp_path / "checkpoint", lispr)
    policy = MainPolicy.load(tmp_path / "agent", stand_still, is_safe=is_safe)
    assert (
        (policy.info.evidence is not None) == keeps_verdict != any("is_safe" in str(item.message) for item in recwarn)
    )
    algorithm, from_zip = type(lispr.model), SuccessPredictorCallback()
    from_zip.init_callback(algorithm.load(tmp_path / "model", make_env()))
    for resumed in (from_zip, load_checkpoint(tmp_path / "checkpoint", algorithm, make_env())[1]):
        assert resumed.main_policy.is_source != keeps_verdict


def test_calls_that_reset_the_env_still_finish_a_trial():
    model, lispr = make_fixed_learner(GainEnv(length=20)), SuccessPredictorCallback()
    for _ in range(90):
        model.learn(32, callback=lispr)
    assert not lispr.main_policy.is_source


def test_many_envs_share_a_trial():
    settings = {"source": stand_still, "threshold": np.inf} | UNGUARDED
    model = make_model(
        "PPO", make_vec_env(GainEnv, 3, wrapper_class=StudentWrapper, wrapper_kwargs=settings), learning_rate=0
    )
    model.policy.action_net.bias.data[1] = 9.0
    assert not train(model, 288).main_policy.is_source
    assert all(len(set(seeds)) > 2 for seeds in model.get_env().get_attr("seeds"))


def test_candidate_must_beat_the_best_source_which_is_the_fallback():
    policy = train(make_fixed_learner(GainEnv(), [stand_still, go_right], action=0, harm_limit=10)).main_policy
    assert policy.is_source
    assert policy.predict(0)[0] == 1


def test_env_that_ignores_seeds_is_judged_unpaired():
    class Robot(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            return self.env.reset(seed=len(self.unwrapped.seeds))

    assert not train(make_fixed_learner(Robot(GainEnv(gain=2)))).main_policy.is_source


def test_test_steps_stay_near_their_share():
    assert 0 < train(make_fixed_learner(GainEnv()), 1600, share=0.05).progress.evidence.steps <= 0.05 * 1600 + 30


def test_trial_resumes_after_an_interrupt_and_a_checkpoint(tmp_path):
    lispr, model = SuccessPredictorCallback(), make_fixed_learner(GainEnv())

    def interrupt(*_):
        if (trial := lispr.progress.evidence.candidate) and len(trial.gains) == 3:
            raise KeyboardInterrupt
        return True

    with pytest.raises(KeyboardInterrupt):
        model.learn(320, [lispr, ConvertCallback(interrupt)])
    save_checkpoint(tmp_path, lispr)
    steps, env = (
        lispr.progress.evidence.candidate.steps,
        StudentWrapper(GainEnv(), stand_still, threshold=np.inf, **UNGUARDED),
    )
    for run_model, callback in ((model, lispr), load_checkpoint(tmp_path, type(model), env)):
        run_model.learn(64, callback, reset_num_timesteps=False)
        assert callback.main_policy.info.steps == steps


def test_save_path_never_replaces_another_agent(tmp_path):
    train(make_fixed_learner(GainEnv()), 32).main_policy.save(tmp_path)
    with pytest.raises(FileExistsError):
        make_fixed_learner(GainEnv()).learn(32, SuccessPredictorCallback(save_path=tmp_path))


class TestWithoutResets:
    def test_blocks_promote_a_gain_with_one_reset(self):
        lever = GainEnv(length=None)
        policy = train(make_fixed_learner(lever), 640, block_steps=8).main_policy
        assert (len(lever.seeds), policy.info.evidence.block_steps, policy.info.evidence.gain) == (
            1,
            8,
            pytest.approx(6),
        )
        assert evaluate(policy, lever, 10).verdict.answer == "better"
        assert len(lever.seeds) == 2

    @pytest.mark.parametrize(("washout_steps", "is_promoted"), [(0, True), (2, False)])
    def test_washout_removes_a_cost_that_carries_over(self, washout_steps, is_promoted):
        class Delayed(GainEnv):
            def step(self, action):
                super().step(action)
                return 0, action - 1.2 * [0, 0, *self.actions][-3], False, False, {}

        lispr = train(make_fixed_learner(Delayed()), 960, block_steps=3, washout_steps=washout_steps)
        assert any(verdict.passed for verdict in lispr.progress.evidence.verdicts.values()) == is_promoted

    def test_default_blocks_bound_harm(self, monkeypatch):
        monkeypatch.setattr("lispr_wrappers.training.state.DEFAULT_BLOCK_STEPS", 4)
        lever = GainEnv(gain=-1, length=None)
        assert train(make_fixed_learner(lever, harm_limit=0.025), 640).main_policy.is_source
        assert 0 < np.mean(lever.actions) < 0.1

    def test_blocks_return_after_a_single_trip(self, monkeypatch):
        class SingleTerminationEnv(GainEnv):
            def step(self, action):
                self.length = 5 if len(self.seeds) == 1 else None
                return super().step(action)

        monkeypatch.setattr("lispr_wrappers.training.state.DEFAULT_BLOCK_STEPS", 4)
        monkeypatch.setattr("lispr_wrappers.training.state.MIN_UNFINISHED_STEPS", 20)
        assert train(make_fixed_learner(SingleTerminationEnv()), 384).main_policy.info.evidence.block_steps == 4

    def test_verdict_on_blocks_is_dropped_when_an_episode_ends(self, monkeypatch):
        monkeypatch.setattr("lispr_wrappers.training.state.DEFAULT_BLOCK_STEPS", 4)
        model = make_fixed_learner(GainEnv(length=330))
        lispr = train(model, 320)
        assert not lispr.main_policy.is_source
        model.learn(32, lispr, reset_num_timesteps=False)
        assert lispr.main_policy.is_source
