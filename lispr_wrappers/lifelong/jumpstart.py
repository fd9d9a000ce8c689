"""Jumpstart policies: how to act in a new task before learning anything of it.

`belief` is limited to 20,000 beliefs and 20 million outcomes, and as a source it observes no rewards. `average_mdp` is
the best fixed policy only if the tasks share their transitions and their terminal states.

The exact returns in the built-in worlds, planned with γ = 0.99:

| policy | four-rooms | octogrid | lava | spread | tight |
|---|---|---|---|---|---|
| `belief` | 1.000 | 0.917 | 0.947 | 1.000 | 1.000 |
| `average_mdp` | 0.167 | 0.083 | 0.829 | 0.143 | 0.286 |
| `average_v` | 0.000 | 0.000 | 0.667 | 0.286 | 0.429 |
| `action_prior` | 0.150 | 0.000 | 0.633 | 0.252 | 0.989 |
| `uniform` | 0.041 | 0.081 | −1.813 | 0.219 | 0.063 |
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lispr_wrappers.lifelong.belief import BeliefPolicy
from lispr_wrappers.lifelong.tasks import TaskDistribution
from lispr_wrappers.tabular.exact import compute_optimal_action_values, find_best_actions, select_greedy_actions


@dataclass(frozen=True, eq=False)
class FixedPolicy:
    """The probability of each action in each state. It is a valid source."""

    tasks: TaskDistribution
    probabilities: np.ndarray

    def __call__(self, state: int, rng: np.random.Generator) -> int:
        return int(rng.choice(self.probabilities.shape[1], p=self.probabilities[state]))

    def __deepcopy__(self, memo: dict) -> "FixedPolicy":
        return self  # It has no state.

    def expected_return(self, steps: int) -> float:
        """The exact undiscounted return of an episode."""
        return self.tasks.expected_return(self.probabilities, steps)


def _make_greedy_policy(tasks: TaskDistribution, q: np.ndarray) -> FixedPolicy:
    return FixedPolicy(tasks, np.eye(q.shape[1])[select_greedy_actions(q)])


def _plan_average_mdp(tasks: TaskDistribution, gamma: float) -> FixedPolicy:
    return _make_greedy_policy(tasks, compute_optimal_action_values(tasks.average_task(), gamma))


def _plan_average_v(tasks: TaskDistribution, gamma: float) -> FixedPolicy:
    return _make_greedy_policy(tasks, tasks.mean(tasks.optimal_values(gamma)))


def _plan_action_prior(tasks: TaskDistribution, gamma: float) -> FixedPolicy:
    best = np.array([find_best_actions(q) for q in tasks.optimal_values(gamma)])
    return FixedPolicy(tasks, tasks.mean(best / best.sum(axis=2, keepdims=True)))


def _plan_uniform(tasks: TaskDistribution, gamma: float) -> FixedPolicy:
    task = tasks.tasks[0]
    return FixedPolicy(tasks, np.full((task.states, task.actions), 1 / task.actions))


JUMPSTARTS: dict[str, Callable[[TaskDistribution, float], FixedPolicy | BeliefPolicy]] = {
    "belief": BeliefPolicy,
    "average_mdp": _plan_average_mdp,
    "average_v": _plan_average_v,
    "action_prior": _plan_action_prior,
    "uniform": _plan_uniform,
}


def jumpstart_policy(tasks: TaskDistribution, kind: str, gamma: float = 0.99) -> FixedPolicy | BeliefPolicy:
    """One of `JUMPSTARTS`, planned with that discount. `docs/lifelong.md` defines them."""
    if kind not in JUMPSTARTS:
        raise ValueError(f"Expected a jumpstart policy among {', '.join(JUMPSTARTS)}, got {kind!r}.")
    return JUMPSTARTS[kind](tasks, gamma)


def jumpstart_returns(tasks: TaskDistribution, gamma: float = 0.99, steps: int = 100) -> dict[str, float]:
    """Each jumpstart policy's exact undiscounted return in one episode of at most `steps`."""
    return {kind: jumpstart_policy(tasks, kind, gamma).expected_return(steps) for kind in JUMPSTARTS}
