"""Watkins's Q(λ)."""

import random

import numpy as np

from lispr_wrappers.tabular.mdp import FiniteMDP, select_best_action

MIN_TRACE = 1e-3
FINAL_EXPLORATION = 0.1  # As in the paper's appendix A.4.
FINAL_RATE = 0.1  # As a fraction of the initial rate. The paper anneals the learning rate, but does not say how far.


class TracedTable:
    """Action values that start at zero and learn with replacing eligibility traces."""

    def __init__(self, mdp: FiniteMDP, decay: float) -> None:
        self.values = [[0.0] * mdp.actions for _ in range(mdp.states)]
        self._decay, self._time = decay, 0
        self._visits: dict[tuple[int, int], int] = {}

    def clear_traces(self) -> None:
        """Stops later TD errors from reaching earlier steps, after an episode's end or an off-policy action."""
        self._visits.clear()

    def learn(self, state: int, action: int, target: float, rate: float) -> None:
        """Moves one value towards its target, and those that led to it by their traces."""
        self._time += 1
        self._visits.pop((state, action), None)  # Keeps the visits in the order of time.
        self._visits[state, action] = self._time
        if change := rate * (target - self.values[state][action]):
            for (visited_state, visited_action), time in reversed(self._visits.items()):
                trace = self._decay ** (self._time - time)
                if trace < MIN_TRACE:
                    break
                self.values[visited_state][visited_action] += change * trace


class QLambda:
    """An ε-greedy learner, whose ε and learning rate fall linearly over a run.

    Args:
        mdp: The task.
        gamma: The discount.
        learning_rate: At the start.
        trace_decay: λ.
        exploration: ε at the start.
        seed: For all randomness.
    """

    def __init__(
        self,
        mdp: FiniteMDP,
        gamma: float = 0.99,
        learning_rate: float = 0.25,
        trace_decay: float = 0.6,
        exploration: float = 1.0,
        seed: int = 0,
    ) -> None:
        fractions = {
            "gamma": gamma,
            "learning_rate": learning_rate,
            "trace_decay": trace_decay,
            "exploration": exploration,
        }
        for name, fraction in fractions.items():
            if not 0 <= fraction <= 1:
                raise ValueError(f"Expected {name} from 0 to 1, got {fraction}.")
        self.mdp, self.gamma, self.decay = mdp, gamma, gamma * trace_decay
        self.rate, self.epsilon = self._initial = learning_rate, exploration
        self.rng = random.Random(seed)
        self.q = TracedTable(mdp, self.decay)

    def anneal(self, progress: float) -> None:
        """Sets ε and the learning rate for the completed fraction `progress` of the run."""
        rate, epsilon = self._initial
        self.rate = rate * (1 - (1 - FINAL_RATE) * progress)
        self.epsilon = epsilon + (min(FINAL_EXPLORATION, epsilon) - epsilon) * progress

    def act(self, state: int) -> int:
        """An action for training."""
        if self.rng.random() < self.epsilon:
            return int(self.rng.random() * self.mdp.actions)
        return select_best_action(self.q.values[state], self.rng)

    def update(self, state: int, action: int, reward: float, next_state: int, terminated: bool) -> None:
        """Learns from one step, whichever policy chose the action."""
        values = self.q.values
        if values[state][action] < max(values[state]):
            self.q.clear_traces()
        self.q.learn(state, action, reward if terminated else reward + self.gamma * max(values[next_state]), self.rate)
        if terminated:
            self.q.clear_traces()

    def end_episode(self) -> None:
        """Clears the eligibility traces."""
        self.q.clear_traces()

    def policy(self) -> np.ndarray:
        """The greedy action in each state."""
        return np.argmax(self.q.values, axis=1)
