import json
import random

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from random_mdps import rngs
from toy import Corridor, Probe, make_model
from typer.testing import CliRunner

from lispr_wrappers import FiniteMDP, Lifetime, TaskDistribution, live, max_q_init, tasks_needed, world_tasks
from lispr_wrappers.cli import main
from lispr_wrappers.lifelong.learners import LEARNERS, play_episode
from lispr_wrappers.lifelong.max_q_init import compute_value_bound, estimate_optimism_loss
from lispr_wrappers.tabular.exact import compute_optimal_action_values

TIGHT = world_tasks("tight")


def test_theorem_3_needs_the_union_bound():
    assert tasks_needed(TIGHT, 0.05) == 33
    assert estimate_optimism_loss(TIGHT, 33, 0.95) <= 0.05
    assert estimate_optimism_loss(TIGHT, 20, 0.95) == pytest.approx(0.3, abs=0.03)  # The paper's n.


@given(rngs)
def test_theorem_3_for_any_probabilities(rng):
    tasks = [FiniteMDP.deterministic([[0] * 4], [row], True) for row in np.eye(4)]
    tasks = TaskDistribution(tasks, rng.dirichlet(np.full(4, 5)))
    assert estimate_optimism_loss(tasks, tasks_needed(tasks, 0.1), 0.9, 2000) <= 0.1 + 0.02  # Three standard errors.


def test_the_bound_on_values_is_tight():
    assert compute_value_bound(TIGHT, 0.95) == 1
    assert compute_value_bound(TaskDistribution([FiniteMDP.deterministic([[0]], 2)]), 0.9) == pytest.approx(20)


def train_learner(name, task, initial, episodes=300):
    learner = LEARNERS[name](np.full(task.mean_rewards.shape, initial), 0.95, random.Random(0))
    rewards = [play_episode(task, learner, 100)[0] for _ in range(episodes)]
    return np.array(learner.q) - compute_optimal_action_values(task, 0.95), np.mean(rewards[-20:])


@pytest.mark.parametrize("name", ["delayed-q", "r-max"])
def test_these_learners_solve_a_task_and_stay_optimistic(name):
    excess, reward = train_learner(name, TIGHT.tasks[0], 1.0)
    assert (reward, excess.min() > -1e-4) == (1, True)


def test_q_learning_does_not_stay_optimistic():
    assert train_learner("q-learning", FiniteMDP.from_env(gym.make("FrozenLake-v1")), 1.0, 5000)[0].min() < -0.01


def measure_late_reward(world, initialisation):
    lifetime = live(world_tasks(world), "delayed-q", initialisation, Lifetime(tasks=40))
    assert (lifetime.extra_steps > 0) == (initialisation == "maxqinit-solved")
    return lifetime.rewards[33:].sum(axis=1).mean(), lifetime.rewards[:33].sum()


def test_max_q_init_starts_from_vmax_and_then_gains():
    (vmax, early), (max_q_init_reward, same) = (
        measure_late_reward("tight", "vmax"),
        measure_late_reward("tight", "maxqinit"),
    )
    assert early == same
    assert max_q_init_reward > vmax + 20


def test_where_goals_are_spread_it_gains_only_from_tasks_that_were_solved_fully():
    vmax, plain, solved, qmax = (
        measure_late_reward("spread", start)[0] for start in ("vmax", "maxqinit", "maxqinit-solved", "qmax")
    )
    assert (plain - vmax) / (qmax - vmax) < 0.2 < 0.7 < (solved - vmax) / (qmax - vmax)


def test_maxqinit_command(tmp_path):
    arguments = "lifelong maxqinit --world tight --tasks 18 --delta 0.5 --episodes 2 --seeds 2 --workers 1 --json --out"
    rows = json.loads(CliRunner().invoke(main, [*arguments.split(), str(tmp_path), "--learner", "q-learning"]).stdout)
    rewards = {row["initialisation"]: row["reward"]["mean"] for row in rows}
    assert len(rewards) == 6
    assert rewards["qmax"] > rewards["zero"]
    assert len((tmp_path / "results.csv").read_text().splitlines()) == 1 + 6 * 2 * 18
    assert (tmp_path / "rewards.png").exists()


def test_a_dqn_starts_from_the_maximum_of_earlier_ones():
    earlier = [make_model("DQN", Corridor(), seed=seed).learn(60) for seed in (1, 2)]
    model = make_model("DQN", Corridor())
    cells = torch.arange(5, device=model.device)
    highest = torch.maximum(*(dqn.q_net(cells) for dqn in earlier))
    assert (model.q_net(cells) - highest).abs().max() > 0.1
    assert max_q_init(model, earlier, updates=400) < 0.01
    assert (model.q_net_target(cells) - highest).abs().max() < 0.02


def test_a_dqn_with_dict_observations_is_fitted_too():
    earlier, model = (make_model("DQN", Probe("Dict", gym.spaces.Discrete(2)), seed=seed).learn(20) for seed in (1, 2))
    assert max_q_init(model, [earlier], updates=1) > 2 * max_q_init(model, [earlier], updates=200)


@pytest.mark.parametrize(("arguments", "steps", "message"), [({"gamma": 0.5}, 10, "gamma"), ({}, 0, "are empty")])
def test_earlier_models_that_cannot_serve_are_refused(arguments, steps, message):
    with pytest.raises(ValueError, match=message):
        max_q_init(make_model("DQN", Corridor()), [make_model("DQN", Corridor(), **arguments).learn(steps)])
