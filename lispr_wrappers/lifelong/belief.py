"""The Bayes-optimal policy: optimal in the MDP whose states pair a state with a belief about the task."""

from typing import Any

import numpy as np

from lispr_wrappers.lifelong.tasks import TaskDistribution
from lispr_wrappers.tabular.exact import compute_optimal_action_values, expected_return, select_greedy_actions
from lispr_wrappers.tabular.mdp import FiniteMDP

MAX_BELIEFS, MAX_OUTCOMES = 20_000, 20_000_000  # The second counts those of every belief, state and action.
DIGITS = 9  # Beliefs whose log-odds agree to this many are the same.


def _merge_outcomes(tasks: TaskDistribution) -> tuple[np.ndarray, np.ndarray]:
    """The distinct outcomes of each state and action in any task, as (next state, reward, terminated), and each
    task's probability of each."""
    rows = []
    for index, task in enumerate(tasks.tasks):
        possible = task.probabilities.nonzero()
        columns = task.next_states, task.rewards, task.terminated
        rows.append([*possible[:2], *(column[possible] for column in columns), np.full(len(possible[0]), index)])
    table = np.hstack(rows).T
    distinct, inverse = np.unique(table[:, :5], axis=0, return_inverse=True)
    states, actions = distinct[:, :2].T.astype(int)
    pairs = states * tasks.tasks[0].actions + actions
    indices = states, actions, np.arange(len(pairs)) - np.searchsorted(pairs, pairs)
    shape = (*tasks.tasks[0].rewards.shape[:2], indices[2].max() + 1)
    outcomes, likelihoods = np.zeros((*shape, 3)), np.zeros((*shape, len(tasks.tasks)))
    outcomes[indices] = distinct[:, 2:]
    probabilities = np.concatenate([task.probabilities[task.probabilities > 0] for task in tasks.tasks])
    np.add.at(
        likelihoods, (*(axis_indices[inverse] for axis_indices in indices), table[:, 5].astype(int)), probabilities
    )
    return outcomes, likelihoods


def _compute_log_odds(weights: np.ndarray) -> np.ndarray:
    """Log-odds relative to each row's most likely task. A row that rules out every task is uninformative."""
    weights = np.where(weights.any(axis=-1, keepdims=True), weights, 1.0)
    with np.errstate(divide="ignore"):
        return np.log(weights / weights.max(axis=-1, keepdims=True))


def _enumerate_beliefs(signals: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The log-odds that signals can add up to, the first being none, and which of them each signal turns each into."""
    beliefs = [np.zeros(signals.shape[1])]
    index = {beliefs[0].tobytes(): 0}
    updates: list[list[int]] = []
    for belief in beliefs:
        sums = belief + signals
        sums[np.isinf(sums).all(axis=1)] = belief
        sums -= sums.max(axis=1, keepdims=True)
        updates.append([])
        for posterior, key in zip(sums, map(bytes, sums.round(DIGITS) + 0.0), strict=True):
            if key not in index:
                index[key] = len(beliefs)
                beliefs.append(posterior)
            updates[-1].append(index[key])
        if len(beliefs) > limit:
            raise ValueError(
                f"These tasks lead to more than {limit:,} beliefs, too many to solve exactly. Tasks that differ "
                "in how likely an outcome is lead to endlessly many. Use fewer tasks, or another jumpstart policy."
            )
    return np.array(beliefs), np.array(updates)


class BeliefPolicy:
    """Exactly Bayes-optimal for one episode.

    As a source it receives no rewards, so it updates its belief from the states alone.

    Raises:
        ValueError: If there are more than 20,000 beliefs, or 20 million outcomes over all of them.
    """

    def __init__(self, tasks: TaskDistribution, gamma: float) -> None:
        outcomes, likelihoods = _merge_outcomes(tasks)
        successors, rewards, terminations = outcomes[..., 0].astype(int), outcomes[..., 1], outcomes[..., 2] > 0
        continuing, count = likelihoods * ~terminations[..., None], len(successors)
        state_likelihoods = (successors[..., None] == successors[..., None, :]) @ continuing
        starts = np.array([task.start for task in tasks.tasks]).T
        log_likelihoods = [
            _compute_log_odds(weights).reshape(-1, len(tasks.tasks))
            for weights in (continuing, state_likelihoods, starts)
        ]
        _, first, signal_indices = np.unique(
            np.vstack(log_likelihoods).round(DIGITS), axis=0, return_index=True, return_inverse=True
        )
        signals, state_signals, self._start_signals = np.split(signal_indices, [successors.size, 2 * successors.size])
        odds, self._updates = _enumerate_beliefs(
            np.vstack(log_likelihoods)[first], min(MAX_BELIEFS, MAX_OUTCOMES // successors.size)
        )
        beliefs = np.exp(odds) * tasks.probabilities
        beliefs /= beliefs.sum(axis=1, keepdims=True)

        def broadcast_over_beliefs(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, (len(beliefs), *successors.shape)).reshape(-1, *successors.shape[1:])

        probabilities = np.moveaxis(likelihoods @ beliefs.T, -1, 0)
        pairs = self._updates[:, signals.reshape(successors.shape)] * count + successors
        start = np.zeros(len(beliefs) * count)
        start[self._updates[0, self._start_signals] * count + np.arange(count)] = starts @ tasks.probabilities
        self.mdp = FiniteMDP(*map(broadcast_over_beliefs, (probabilities, pairs, rewards, terminations)), start=start)  # type: ignore[misc]
        self.actions = select_greedy_actions(compute_optimal_action_values(self.mdp, gamma)).reshape(
            len(beliefs), count
        )
        self._successors, self._state_signals = successors, state_signals.reshape(successors.shape)
        self.reset()

    def __deepcopy__(self, memo: dict) -> "BeliefPolicy":
        copy = object.__new__(BeliefPolicy)  # Each env's copy shares the tables.
        vars(copy).update(vars(self))
        return copy

    def expected_return(self, steps: int) -> float:
        """The exact undiscounted return of an episode."""
        return expected_return(self.mdp, self.actions.ravel(), steps)

    def reset(self) -> None:
        """Starts an episode, in what may be a new task."""
        self._belief, self._state, self._action = 0, -1, 0

    def executed(self, action: Any) -> None:
        """Records the action that ran, which a wrapper's learner may have chosen."""
        self._action = int(action)

    def __call__(self, state: int) -> int:
        pair = self._state, self._action
        signals = self._state_signals[pair][self._successors[pair] == state]
        for signal in [self._start_signals[state]] if self._state < 0 else signals[:1]:
            self._belief = self._updates[self._belief, signal]
        self._state, self._action = int(state), int(self.actions[self._belief, state])
        return self._action
