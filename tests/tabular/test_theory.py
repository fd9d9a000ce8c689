"""The paper's claims, with exact values. `docs/theory.md` lists them."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given
from random_mdps import make_random_mdp, make_random_policy, rngs

from lispr_wrappers import FiniteMDP
from lispr_wrappers.gating.gate import in_initiation_set
from lispr_wrappers.tabular.exact import (
    build_recovery_task,
    compute_action_values,
    compute_optimal_action_values,
    main_policy,
    policy_values,
    select_greedy_actions,
)

GAMMA, ROUNDING = 0.9, 1e-8


def compute_values(mdp, policy):
    return policy_values(mdp, policy, GAMMA)


def make_problem(rng):
    mdp = make_random_mdp(rng)
    source = make_random_policy(rng, mdp)
    return mdp, source, compute_values(mdp, source), make_random_policy(rng, mdp)


def find_recovery_fixed_point(mdp, success, solve):
    """The recovery policy and its value, for the initiation set that this very value gives as τ."""
    inside = np.ones(mdp.states, bool)
    while True:
        task = build_recovery_task(mdp, inside, success, GAMMA)
        policy = solve(task)
        threshold = compute_values(task, policy)
        inside, before = in_initiation_set(success, threshold, ROUNDING), inside
        if (inside == before).all():
            return policy, threshold


def compute_optimal_policy(mdp):
    return select_greedy_actions(compute_optimal_action_values(mdp, GAMMA))


@given(rngs)
def test_lemma_3_5_the_main_policy_is_no_worse_than_source_or_student(rng):
    mdp, source, success, student = make_problem(rng)
    main = main_policy(source, student, success, compute_values(mdp, student))
    assert (compute_values(mdp, main) >= np.maximum(success, compute_values(mdp, student)) - ROUNDING).all()


@given(rngs)
def test_lemma_3_2_the_main_policy_is_no_worse_than_source_or_recovery(rng):
    mdp, source, success, learner = make_problem(rng)
    _, threshold = find_recovery_fixed_point(mdp, success, lambda _: learner)
    main = main_policy(source, learner, success, threshold)
    assert (compute_values(mdp, main) >= np.maximum(success, threshold) - 100 * ROUNDING).all()


@given(rngs)
def test_theorem_3_4_an_optimal_student_gives_an_optimal_main_policy(rng):
    mdp, source, success, _ = make_problem(rng)
    best = compute_values(mdp, compute_optimal_policy(mdp))
    np.testing.assert_allclose(
        compute_values(mdp, main_policy(source, compute_optimal_policy(mdp), success, best)), best, atol=1e-6
    )


@given(rngs)
def test_theorem_3_1_optimal_recovery_at_its_fixed_point_gives_an_optimal_main_policy(rng):
    mdp, source, success, _ = make_problem(rng)
    learner, threshold = find_recovery_fixed_point(mdp, success, compute_optimal_policy)
    main = main_policy(source, learner, success, threshold)
    np.testing.assert_allclose(compute_values(mdp, main), compute_values(mdp, compute_optimal_policy(mdp)), atol=1e-6)


@given(rngs)
def test_lemma_a_8_a_better_student_shrinks_the_initiation_set_and_raises_the_floor(rng):
    mdp, _, success, student = make_problem(rng)
    before = compute_values(mdp, student)
    after = compute_values(mdp, select_greedy_actions(compute_action_values(mdp, before, GAMMA)))
    assert (in_initiation_set(success, after, 0) <= in_initiation_set(success, before, ROUNDING)).all()
    assert (np.maximum(success, after) >= np.maximum(success, before) - ROUNDING).all()


@given(rngs)
def test_the_advantage_gate_never_falls_below_the_source(rng):
    mdp, source, success, learner = make_problem(rng)
    threshold = compute_action_values(mdp, success, GAMMA)[np.arange(mdp.states), learner]
    assert (compute_values(mdp, main_policy(source, learner, success, threshold)) >= success - ROUNDING).all()


@given(rngs)
def test_the_default_gate_is_the_best_of_all_ways_to_switch(rng):
    mdp, source, success, learner = make_problem(rng)
    states, option_actions = np.arange(mdp.states)[:, None], np.stack([source, learner], axis=1)
    arrays = (
        array[states, option_actions] for array in (mdp.probabilities, mdp.next_states, mdp.rewards, mdp.terminated)
    )
    q = compute_optimal_action_values(FiniteMDP(*arrays, mdp.start), GAMMA)
    main = main_policy(source, learner, success, np.minimum(q[:, 1], success + q[:, 1] - q[:, 0]))
    switches = [compute_values(mdp, np.where(inside, source, learner)) for inside in product([0, 1], repeat=mdp.states)]
    np.testing.assert_allclose(compute_values(mdp, main), np.max(switches, axis=0), atol=1e-6)


COUNTEREXAMPLE = FiniteMDP.deterministic([[0, 0, 1], [0, 1, 1]], [[1, 3, 3], [3, 2, 0]])


def test_theorem_3_6_fails_a_better_student_can_give_a_worse_main_policy():
    source, found = [1, 2], []
    success = compute_values(COUNTEREXAMPLE, source)
    for student in ([0, 0], [0, 1]):
        own = compute_values(COUNTEREXAMPLE, student)
        found += [own, compute_values(COUNTEREXAMPLE, main_policy(source, student, success, own))]
    np.testing.assert_allclose([success, *found], [[30, 0], [10, 12], [30, 30], [10, 20], [30, 20]], atol=1e-9)


def test_lemma_a_7_fails_the_main_policy_and_its_opposite_do_not_add_up():
    main, opposite, source, student = (
        compute_values(COUNTEREXAMPLE, policy) for policy in ([1, 0], [0, 2], [1, 2], [0, 0])
    )
    assert (main + opposite)[1] == pytest.approx(30)
    assert (source + student)[1] == pytest.approx(12)


def test_theorem_3_3_and_lemma_a_3_fail_for_recovery_too():
    mdp, source = FiniteMDP.deterministic([[1, 0, 1], [0, 0, 1]], [[0, 0, 1], [0, 3, 1]]), [0, 0]
    success, found = compute_values(mdp, source), []
    for learner in ([1, 1], [1, 2]):
        _, own = find_recovery_fixed_point(mdp, success, lambda _, learner=learner: learner)
        main, opposite = (
            compute_values(mdp, main_policy(*pair, success, own)) for pair in ((source, learner), (learner, source))
        )
        assert (main + opposite)[0] > (success + own)[0] + 1
        found += [own, main]
    np.testing.assert_allclose(found, [[0, 3], [14.21, 15.79], [0, 10], [9, 10]], atol=0.01)


def test_with_a_constant_threshold_optimal_recovery_can_be_worse_than_optimal():
    source = [0, 1]
    success = compute_values(COUNTEREXAMPLE, source)
    learner = compute_optimal_policy(build_recovery_task(COUNTEREXAMPLE, success >= 15, success, GAMMA))
    main = main_policy(source, learner, success, 15)
    np.testing.assert_allclose(
        [compute_values(COUNTEREXAMPLE, policy) for policy in (main, compute_optimal_policy(COUNTEREXAMPLE))],
        [[30, 20], [30, 30]],
    )


def test_with_a_wrong_g_there_is_no_bound():
    main = main_policy([1, 0], [0, 2], np.array([5.0, -1.0]), compute_values(COUNTEREXAMPLE, [0, 2]))
    assert (compute_values(COUNTEREXAMPLE, main) < compute_values(COUNTEREXAMPLE, [1, 0])).all()
