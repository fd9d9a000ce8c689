"""Exact values in a finite MDP. A policy is an action for each state, or their probabilities (states, actions)."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import spsolve

from lispr_wrappers.gating.gate import in_initiation_set
from lispr_wrappers.tabular.mdp import FiniteMDP

PRECISION = 1e-13  # Value iteration stops when no value moves by more than this fraction of the largest.
TIE = 1e-9  # Values closer than this fraction of the largest differ only by rounding.


def _check_discount(gamma: float) -> None:
    if not 0 <= gamma < 1:
        raise ValueError(f"Expected a discount gamma from 0 up to but not including 1, got {gamma}.")


def _build_markov_chain(mdp: FiniteMDP, policy: Any) -> tuple[np.ndarray, sparse.csr_array]:
    """The rewards and transitions of the states while a policy acts."""
    policy = np.asarray(policy)
    probabilities = policy[:, None] == np.arange(mdp.actions) if policy.ndim == 1 else policy
    if probabilities.shape != (mdp.states, mdp.actions) or not np.allclose(probabilities.sum(axis=1), 1):
        raise ValueError(f"Expected one of {mdp.actions} actions, or their probabilities, for {mdp.states} states.")
    states, actions = probabilities.nonzero()
    weights = probabilities[states, actions].astype(float)
    selection = sparse.csr_array((weights, (states, states * mdp.actions + actions)), (mdp.states, probabilities.size))
    return selection @ mdp.mean_rewards.ravel(), selection @ mdp.continuation


def compute_action_values(mdp: FiniteMDP, values: np.ndarray, gamma: float) -> np.ndarray:
    """Q(s, a), given the next states' `values`."""
    return mdp.mean_rewards + gamma * (mdp.continuation @ values).reshape(mdp.states, mdp.actions)


def policy_values(mdp: FiniteMDP, policy: Any, gamma: float) -> np.ndarray:
    """V(s) of a policy. That of the source is G(s)."""
    _check_discount(gamma)
    rewards, transitions = _build_markov_chain(mdp, policy)
    return spsolve((sparse.eye_array(mdp.states) - gamma * transitions).tocsc(), rewards)


def compute_optimal_action_values(mdp: FiniteMDP, gamma: float) -> np.ndarray:
    """Q*(s, a), by value iteration."""
    _check_discount(gamma)
    values = np.zeros(mdp.states)
    while True:
        q = compute_action_values(mdp, values, gamma)
        previous, values = values, np.maximum.reduce(list(q.T))  # Far faster than a maximum along the short axis.
        if abs(values - previous).max() <= PRECISION * abs(values).max():
            return q


def expected_return(mdp: FiniteMDP, policy: Any, steps: int) -> float:
    """The undiscounted return of an episode that is truncated after `steps`."""
    rewards, transitions = _build_markov_chain(mdp, policy)
    occupancy, total = mdp.start, 0.0
    for _ in range(steps):
        total += occupancy @ rewards
        occupancy = occupancy @ transitions
    return float(total)


def find_best_actions(q: np.ndarray) -> np.ndarray:
    """Which actions are best in each state, ties included."""
    return q >= q.max(axis=1, keepdims=True) - TIE * abs(q).max(axis=1, keepdims=True)


def select_greedy_actions(q: np.ndarray) -> np.ndarray:
    """The first of each state's best actions."""
    return find_best_actions(q).argmax(axis=1)


def main_policy(source: Any, learner: Any, success: np.ndarray, threshold: Any, tolerance: float = 0.0) -> np.ndarray:
    """The source's action in the initiation set and the learner's outside it (Equation 2)."""
    return np.where(in_initiation_set(success, threshold, tolerance), source, learner)


def build_recovery_task(mdp: FiniteMDP, inside: np.ndarray, success: np.ndarray, gamma: float) -> FiniteMDP:
    """The MDP that ends on entering the initiation set `inside`, with the reward r + γ·G(s′) (Equations 4 and 5)."""
    enters = inside[mdp.next_states] & ~mdp.terminated
    rewards = mdp.rewards + gamma * success[mdp.next_states] * enters
    return dataclasses.replace(mdp, rewards=rewards, terminated=mdp.terminated | enters)
