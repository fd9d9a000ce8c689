import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from toy import UNIT, Corridor, Probe, make_model, stuck_at_two

from lispr_wrappers import Recipe, Source
from lispr_wrappers.benchmark.baselines.base import Baseline, BaselineState
from lispr_wrappers.benchmark.baselines.demonstrations import Cloning, CriticSwitch, Prefill
from lispr_wrappers.benchmark.baselines.jump_start import JumpStart
from lispr_wrappers.benchmark.baselines.residual import IBRL, PolicyDecorator, ResFiT, Residual
from lispr_wrappers.benchmark.baselines.training import BaselineCallback, GuidedEnv
from lispr_wrappers.benchmark.jobs import _set_up_baseline
from lispr_wrappers.envs.operations import base_stock
from lispr_wrappers.evaluation.rollouts import play_seeds


def train(baseline, learner, env, source, steps, **arguments):
    state = BaselineState(steps, np.random.default_rng(0))
    state.model = make_model(
        learner, make_vec_env(lambda: GuidedEnv(env, [Source(source)], baseline, state)), **arguments
    )
    callback = BaselineCallback(baseline, state)
    state.model.learn(steps, callback=callback)
    return callback


def scale_observation(observation):
    return observation[:1] / 8


def test_scratch_is_plain_sb3():
    actual, plain = train(Baseline(), "SAC", Probe(), lambda _: [0, 0], 65).model, make_model("SAC", Probe()).learn(64)
    np.testing.assert_array_equal(actual.policy.parameters_to_vector(), plain.policy.parameters_to_vector())


def test_prefill_stores_the_sources_actions():
    probe = Probe(actions=UNIT)
    buffer = train(Prefill(steps=20), "SAC", probe, scale_observation, 41).model.replay_buffer
    np.testing.assert_allclose(buffer.actions[:40, 0], probe.executed_actions[:40], atol=1e-6)
    assert (
        np.isclose(buffer.actions[:40, 0, 0], buffer.observations[:40, 0, 0] / 8, atol=1e-6).tolist()
        == [1] * 20 + [0] * 20
    )


@pytest.mark.parametrize("learner", ["DQN", "QRDQN", "PPO", "MaskablePPO"])
def test_cloning_copies_a_discrete_source_and_counts_its_steps(learner):
    corridor = Corridor()
    corridor.action_masks = lambda: np.ones(2, bool)
    model = train(Cloning(steps=200, updates=500), learner, corridor, stuck_at_two, 210, learning_rate=0).model
    assert model.predict(np.arange(5), deterministic=True)[0].tolist() == [1, 1, 0, 1, 1]
    assert corridor.steps == model.num_timesteps == 210


@pytest.mark.parametrize("learner", ["SAC", "TD3", "PPO"])
def test_cloning_copies_a_continuous_source(learner):
    probe = Probe(actions=UNIT)
    model = train(Cloning(steps=200, updates=500), learner, probe, scale_observation, 210, learning_rate=0).model
    shown = np.array(probe.emitted_observations)
    assert np.abs(model.predict(shown, deterministic=True)[0] - shown[:, :1] / 8).mean() < 0.05


def test_a_residual_is_added_to_the_sources_action():
    probe = Probe(actions=UNIT)
    buffer = train(Residual(scale=0.25), "SAC", probe, scale_observation, 41).model.replay_buffer
    expected = buffer.observations[:40, 0, :1] / 8 + 0.25 * buffer.actions[:40, 0]
    np.testing.assert_allclose(probe.executed_actions[:40], expected, atol=1e-6)


def test_an_untrained_discrete_residual_defers_to_the_source():
    policy = train(Residual(), "PPO", Corridor(), stuck_at_two, 8).policy
    actual, expected = (play_seeds(Corridor, range(10), [Source(stuck_at_two)], chooser) for chooser in (policy, 0))
    assert [outcome[:2] for outcome in actual] == [outcome[:2] for outcome in expected]


@pytest.mark.parametrize("learner", ["SAC", "PPO"])
def test_jump_start_leads_each_episode_for_a_shrinking_time(learner):
    probe = Probe(actions=UNIT, length=10)
    train(JumpStart(anneal=1, random=False), learner, probe, lambda _: 0.125, 100)
    is_guided = np.reshape(probe.executed_actions[:100], (10, 10)) == 0.125
    assert is_guided.tolist() == [[time < 10 - episode for time in range(10)] for episode in range(10)]


@pytest.mark.parametrize("learner", ["SAC", "TD3", "TQC"])
def test_critic_selects_the_action_with_the_higher_reward(learner):
    arguments = {"gamma": 0, "train_freq": 1, "learning_rate": 1e-2}
    model = train(CriticSwitch(steps=0), learner, Probe(actions=UNIT), lambda _: -1, 150, **arguments).model
    proposals = np.array([[0.9], [-0.9]])
    assert CriticSwitch().prefers_source(model, np.ones((2, 3)), proposals, -proposals).tolist() == [False, True]


def train_from_recipe(baseline, steps=60):
    hyperparameters = {"learning_starts": 20, "batch_size": 16, "policy_kwargs": {"net_arch": [16]}}
    recipe = Recipe.load("suite/inventory", steps=steps, hyperparameters=hyperparameters)
    model, callback, _ = _set_up_baseline(recipe, baseline, None)
    return model.learn(steps, callback=callback)


def test_resfit_starts_at_the_source_and_sees_its_action():
    model = train_from_recipe(ResFiT(updates=3), 15)
    observations = model.replay_buffer.observations[:14, 0]
    expected = np.clip([base_stock(observation)[0] for observation in observations], 0, 500) / 250 - 1
    np.testing.assert_allclose(observations[:, -1], expected, atol=1e-5)
    assert not model.predict(observations, deterministic=True)[0].any()
    assert model.gradient_steps == 3
    assert any(isinstance(layer, torch.nn.LayerNorm) for layer in model.critic.modules())


def test_policy_decorator_applies_its_residual_ever_more_often():
    applied = train_from_recipe(PolicyDecorator(ramp=1, updates=1), 81).replay_buffer.actions[:80].ravel() != 0
    assert applied[:40].mean() < 0.45 < 0.55 < applied[40:].mean()


@pytest.mark.parametrize("slope", [-1.0, 1.0])
def test_ibrl_bootstraps_from_the_better_next_action(slope):
    model = train_from_recipe(IBRL(steps=10), 15)
    view, env = model.replay_buffer, model.get_vec_normalize_env()
    batch = view.buffer.sample(8, env)
    view.buffer.sample = lambda *_: batch
    model.critic_target.forward = lambda observations, actions: (slope * actions, slope * actions + 1)
    source_actions = env.unnormalize_obs(batch.next_observations.cpu().numpy())[:, -1:]
    advantage = slope * (source_actions - model.actor(batch.next_observations, True).detach().cpu().numpy())
    bonus = (view.sample(8, env).rewards - batch.rewards).cpu().numpy()
    np.testing.assert_allclose(bonus, 0.99 * np.maximum(advantage, 0), atol=1e-5)
