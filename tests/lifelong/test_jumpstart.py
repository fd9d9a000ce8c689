import dataclasses
import json
from functools import cache
from itertools import product

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from random_mdps import make_random_mdp, rngs
from typer.testing import CliRunner

from lispr_wrappers import (
    DrawTask,
    FiniteMDP,
    Source,
    TaskDistribution,
    jumpstart_policy,
    jumpstart_returns,
    world_tasks,
)
from lispr_wrappers.cli import main
from lispr_wrappers.evaluation.rollouts import play_seeds
from lispr_wrappers.tabular.exact import policy_values

GAMMA = 0.9


@cache
def compute_returns(world):
    return jumpstart_returns(world_tasks(world))


def test_the_exact_reference_values():
    rooms, octogrid = compute_returns("four-rooms"), compute_returns("octogrid")
    assert (rooms["belief"], rooms["average_mdp"], octogrid["average_mdp"]) == pytest.approx((1, 1 / 6, 1 / 12))
    assert (round(rooms["uniform"], 3), round(octogrid["uniform"], 3)) == (0.041, 0.081)


@pytest.mark.parametrize("world", ["four-rooms", "lava", "spread", "tight"])
def test_the_belief_policy_is_at_least_as_good_as_every_other(world):
    assert compute_returns(world)["belief"] == max(compute_returns(world).values())


def test_in_lava_the_order_is_the_papers():
    lava = compute_returns("lava")
    assert lava["belief"] > lava["average_mdp"] > lava["action_prior"] > lava["uniform"]


def make_reward_family(rng, shift=0.0):
    mdp = make_random_mdp(rng, 4, 2)
    rewards = rng.integers(2, size=(3, *mdp.rewards.shape)) + shift
    return TaskDistribution(
        [dataclasses.replace(mdp, rewards=task_rewards) for task_rewards in rewards], rng.dirichlet(np.ones(3))
    )


def compute_mean_values(tasks, policy):
    return tasks.mean([policy_values(task, policy, GAMMA) for task in tasks.tasks])


def find_best_fixed_values(tasks):
    return np.max(
        [compute_mean_values(tasks, policy) for policy in product([0, 1], repeat=tasks.tasks[0].states)], axis=0
    )


def compute_average_values(tasks):
    return compute_mean_values(tasks, jumpstart_policy(tasks, "average_mdp", GAMMA).probabilities)


def compute_lower_bound(tasks):
    return (tasks.probabilities[:, None] * tasks.optimal_values(GAMMA).max(axis=2)).max(axis=0)


@given(rngs)
def test_theorem_1_the_average_mdp_is_the_best_fixed_policy_if_only_rewards_differ(rng):
    tasks = make_reward_family(rng)
    np.testing.assert_allclose(compute_average_values(tasks), find_best_fixed_values(tasks), atol=1e-7)


def test_theorem_1_fails_if_termination_differs():
    # Trying again looks worthwhile in the average, but a task that did not pay never will.
    tasks = TaskDistribution([FiniteMDP.deterministic([[0, 0]], [[payoff, 0.7]], [[payoff, 1]]) for payoff in (0, 1)])
    assert (compute_average_values(tasks), find_best_fixed_values(tasks)) == pytest.approx((0.5, 0.7))


@given(rngs)
def test_theorem_2_the_average_mdp_has_its_lower_bound_if_no_reward_is_negative(rng):
    tasks = make_reward_family(rng)
    assert (compute_average_values(tasks) >= compute_lower_bound(tasks) - 1e-7).all()


def test_theorem_2_fails_with_negative_rewards():
    tasks = make_reward_family(np.random.default_rng(0), shift=-2.0)
    assert (compute_average_values(tasks) < compute_lower_bound(tasks)).all()


def compute_bayes_value(tasks, weights, state, depth):
    """By trying every history."""
    best = -np.inf
    for action in range(2):
        branches = {}
        for index, task in enumerate(tasks.tasks):
            arrays = task.next_states, task.rewards, task.terminated, task.probabilities
            for *outcome, probability in zip(*(array[state, action] for array in arrays), strict=True):
                branches.setdefault(tuple(outcome), np.zeros(len(weights)))[index] += weights[index] * probability
        total = 0.0
        for (next_state, reward, ends), after in branches.items():
            goes_on = depth > 1 and after.any() and not ends
            total += after.sum() * reward + (
                0.1 * compute_bayes_value(tasks, after, next_state, depth - 1) if goes_on else 0
            )
        best = max(best, total)
    return best


@pytest.mark.parametrize("seed", range(4))
def test_the_belief_policy_matches_a_search_over_all_histories(seed):
    rng = np.random.default_rng(seed)
    arrays = (rng.integers(high, size=(3, 3, 2)) for high in (3, 2))
    tasks = TaskDistribution(
        [FiniteMDP.deterministic(*pair, start=[1, 0, 0]) for pair in zip(*arrays, strict=True)], [0.5, 0.3, 0.2]
    )
    policy = jumpstart_policy(tasks, "belief", 0.1)
    value = policy.mdp.start @ policy_values(policy.mdp, policy.actions.ravel(), 0.1)
    assert value == pytest.approx(compute_bayes_value(tasks, tasks.probabilities, 0, 8), abs=1e-7)


def test_unbounded_belief_count_is_refused():
    lakes = TaskDistribution([gym.make("FrozenLake-v1", success_rate=rate) for rate in (0.4, 0.8)])
    with pytest.raises(ValueError, match="20,000 beliefs"):
        jumpstart_policy(lakes, "belief")


def test_gymnasiums_envs_make_a_distribution():
    maps = ["SFFG", "FFFF"], ["SFFF", "FFFG"], ["SFFF", "GFFF"]
    found = jumpstart_returns(
        TaskDistribution([gym.make("FrozenLake-v1", desc=desc, is_slippery=False) for desc in maps])
    )
    assert found["belief"] == pytest.approx(1)
    with pytest.raises(ValueError, match="same numbers of states"):
        TaskDistribution([gym.make("FrozenLake-v1"), gym.make("CliffWalking-v1")])


@pytest.mark.parametrize(("kind", "repeats", "error"), [("belief", 1, 1e-9), ("action_prior", 30, 0.08)])
def test_a_jumpstart_policy_earns_its_exact_return_as_a_source(kind, repeats, error):
    sources = [Source(jumpstart_policy(world_tasks("four-rooms"), kind))]
    envs = [gym.make("lispr/FourRooms-v0", task=task) for task in range(6)]
    totals = [outcome.total for env in envs for outcome in play_seeds(env, range(repeats), sources, 0)]
    assert np.mean(totals) == pytest.approx(compute_returns("four-rooms")[kind], abs=error)


def test_a_task_is_kept_until_a_new_one_is_drawn():
    env = DrawTask([gym.make("lispr/Lava-v0", task=task) for task in range(5)], [0.6, 0.1, 0.1, 0.1, 0.1], episodes=3)
    tasks = np.reshape([env.reset(seed=0 if episode == 0 else None)[1]["task"] for episode in range(600)], (-1, 3))
    assert (tasks == tasks[:, :1]).all()
    assert np.mean(tasks == 0) == pytest.approx(0.6, abs=0.1)
    assert len({env.reset(options={"new_task": True})[1]["task"] for _ in range(2 * 20)}) > 1
    assert env.unwrapped is env.envs[env.task].unwrapped
    check_env(env, skip_render_check=True)


@pytest.mark.usefixtures("quick_fit")
def test_jumpstart_command(tmp_path):
    result = CliRunner().invoke(
        main, ["lifelong", "jumpstart", "--world", "four-rooms", "--json", "--out", str(tmp_path)]
    )
    assert json.loads(result.stdout) == compute_returns("four-rooms")
    assert {path.name for path in tmp_path.iterdir()} == {"table.md", "returns.png"}
    result = CliRunner().invoke(main, ["lifelong", "jumpstart", "--world", "five-rooms"])
    assert (result.exit_code, "four-rooms" in result.stderr) == (2, True)
