import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from random_mdps import make_random_mdp, make_random_policy, rngs

from lispr_wrappers import FiniteMDP, QLambda, Recipe, Settings, TabularLispr, bench, train, train_table
from lispr_wrappers.envs import multiroom
from lispr_wrappers.gating.settings import PRESETS
from lispr_wrappers.tabular.exact import (
    compute_action_values,
    compute_optimal_action_values,
    expected_return,
    policy_values,
)

ROOMS = FiniteMDP.from_env(gym.make("lispr/MultiRoom-v0"))
SOURCE = [multiroom.two_room_policy(state) for state in range(ROOMS.states)]
CHAIN = FiniteMDP.deterministic([[0, 1], [1, 2], [2, 2]], [[0, 0], [0, 0], [0, 1]], [[0, 0], [0, 0], [0, 1]])


@given(rngs)
def test_exact_values_solve_their_bellman_equations(rng):
    mdp = make_random_mdp(rng)
    policy, q = make_random_policy(rng, mdp), compute_optimal_action_values(mdp, 0.9)
    values = policy_values(mdp, policy, 0.9)
    targets = mdp.rewards + 0.9 * values[mdp.next_states] * ~mdp.terminated
    np.testing.assert_allclose((mdp.probabilities * targets).sum(axis=2)[np.arange(5), policy], values, atol=1e-9)
    np.testing.assert_allclose(compute_action_values(mdp, q.max(axis=1), 0.9), q, atol=1e-9)


def test_a_table_read_from_gymnasium_gives_the_known_values():
    cliff = FiniteMDP.from_env(gym.make("CliffWalking-v1"))
    assert expected_return(cliff, compute_optimal_action_values(cliff, 0.99).argmax(axis=1), 100) == -13
    lake = FiniteMDP.from_env(gym.make("FrozenLake-v1"))
    assert compute_optimal_action_values(lake, 0.99)[0].max() == pytest.approx(0.542, abs=1e-3)


def test_steps_are_drawn_with_their_probabilities():
    mdp = make_random_mdp(np.random.default_rng(0))
    rewards = [mdp.step(1, 2, draw)[1] for draw in np.linspace(0, 1, 2000, endpoint=False)]
    assert np.mean(rewards) == pytest.approx(mdp.mean_rewards[1, 2], abs=0.005)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: FiniteMDP.deterministic([[0, 2], [0, 1]], 0), "next states from 0 to 1"),
        (lambda: FiniteMDP.deterministic([[0]], np.nan), "finite rewards"),
        (lambda: FiniteMDP.deterministic([[0]], 0, start=[0.5]), "sum to 1"),
        (lambda: FiniteMDP.from_env(gym.make("CartPole-v1")), "transition table"),
        (lambda: FiniteMDP.from_env(gym.wrappers.ClipReward(gym.make("CliffWalking-v1"), -1, 0)), "ClipReward"),
        (lambda: policy_values(CHAIN, [0, 1, 2], 0.9), "one of 2 actions"),
        (lambda: compute_optimal_action_values(CHAIN, 1.0), "discount"),
        (lambda: QLambda(CHAIN, trace_decay=2), "trace_decay"),
        (lambda: TabularLispr(QLambda(CHAIN), [0, 1], Settings()), "3 states"),
    ],
)
def test_bad_input_is_refused(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


@pytest.mark.parametrize(("trace_decay", "expected"), [(0, [0, 0, 0.5]), (0.5, [0.10125, 0.225, 0.5])])
def test_traces_carry_a_reward_back(trace_decay, expected):
    learner = QLambda(CHAIN, 0.9, 0.5, trace_decay)
    for state in range(3):
        learner.update(state, 1, *np.array(CHAIN.step(state, 1, 0.0), object)[[1, 0, 2]])
    np.testing.assert_allclose(np.array(learner.q.values)[:, 1], expected)


def test_exploratory_action_clears_the_traces():
    learner = QLambda(CHAIN, 0.9, 0.5, 1.0)
    learner.q.values[2][0] = 0.1
    learner.update(0, 1, 0.0, 1, False)
    learner.update(2, 1, 1.0, 2, True)
    assert learner.q.values[0][1] == 0


def train_agent(agent, steps=40_000):
    assert list(train_table(agent, steps, 100, 2)) == [steps // 2, steps]
    return agent


def test_q_lambda_finds_the_optimal_values():
    learner = train_agent(QLambda(CHAIN, 0.9), 5000)
    np.testing.assert_allclose(learner.q.values, compute_optimal_action_values(CHAIN, 0.9), atol=1e-3)


@pytest.mark.parametrize("recovers", [False, True])
@pytest.mark.parametrize("settings", [{}, PRESETS["paper"] | {"tolerance": 0}, {"threshold": 0.5}])
def test_lispr_learns_g_and_repairs_the_source(settings, recovers):
    agent = train_agent(
        TabularLispr(QLambda(ROOMS, learning_rate=0.5), SOURCE, Settings(**settings, recovers=recovers))
    )
    assert expected_return(ROOMS, SOURCE, 100) < 0.55
    assert expected_return(ROOMS, agent.policy(), 100) > 0.95
    errors = np.array(agent.success.values)[np.arange(ROOMS.states), SOURCE] - policy_values(ROOMS, SOURCE, 0.99)
    assert np.median(abs(errors)) < 0.01


def test_only_recovery_gets_g_as_reward_on_entering_the_initiation_set():
    def train_learner(recovers):
        agent = TabularLispr(QLambda(CHAIN, 0.9, 1.0), [0, 1, 1], Settings(threshold=0.5, recovers=recovers))
        agent.success.values[1][1] = 0.9
        agent.update(0, 1, 0.0, 1, False)
        return agent.learner.q.values[0][1]

    assert (train_learner(True), train_learner(False)) == (pytest.approx(0.81), 0)


def test_a_tabular_recipe_is_a_benchmark_but_no_agent(tmp_path):
    recipe = Recipe.load("paper/multiroom", steps=15_000)
    rows = bench({"rooms": recipe}, tmp_path, seeds=[0], evaluations=4)
    assert [row.method for row in rows] == list(recipe.methods)
    assert rows[0].final_return.mean > rows[0].source == expected_return(ROOMS, SOURCE, 100)
    with pytest.raises(ValueError, match="lispr bench"):
        train(recipe, tmp_path / "agent")


def test_tabular_run_stops_at_the_target_return(tmp_path):
    tasks = {"rooms": Recipe.load("paper/multiroom")}
    (cut,) = bench(tasks, tmp_path, ["scratch"], [0], until_mark=True)
    points = len((tmp_path / "results.csv").read_text().splitlines())
    assert (points < 20, cut.reached) == (True, 1)
    assert bench(tasks, tmp_path, ["scratch"], [0])[0].steps_to_mark == cut.steps_to_mark
