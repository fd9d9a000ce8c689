"""Learners for one finite task that start from given action values."""

import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lispr_wrappers.tabular.mdp import FiniteMDP, Outcome, select_best_action

LEARNING_RATE, EXPLORATION = 0.1, 0.1  # Of Q-learning.
SAMPLE_COUNT = 5  # Delayed Q-learning's m, and the visits after which R-Max knows a pair.
UPDATE_MARGIN = 0.001  # Delayed Q-learning's ε₁, as a fraction of the largest initial value.
PLANNING_PRECISION = 1e-6  # As a fraction of the largest value.


class Learner:
    """Acts greedily in `q`, with ties broken at random."""

    def __init__(self, initial: np.ndarray, gamma: float, rng: random.Random) -> None:
        self.q: list[list[float]] = initial.tolist()
        self.gamma, self.rng, self.value_scale = gamma, rng, float(abs(initial).max())

    def act(self, state: int) -> int:
        """The next action."""
        return select_best_action(self.q[state], self.rng)

    def update(self, state: int, action: int, outcome: Outcome) -> None:
        """Learns from one step."""
        raise NotImplementedError

    def compute_target(self, outcome: Outcome) -> float:
        """The one-step TD target."""
        next_state, reward, terminated = outcome
        return reward if terminated else reward + self.gamma * max(self.q[next_state])


class QLearning(Learner):
    """ε-greedy, with a constant learning rate. Its values can fall below the true ones."""

    def act(self, state: int) -> int:
        values, rng = self.q[state], self.rng
        return int(rng.random() * len(values)) if rng.random() < EXPLORATION else select_best_action(values, rng)

    def update(self, state: int, action: int, outcome: Outcome) -> None:
        self.q[state][action] += LEARNING_RATE * (self.compute_target(outcome) - self.q[state][action])


class DelayedQ(Learner):
    """Lowers a value to the mean of a batch of targets, if that is clearly lower (Strehl et al., 2006)."""

    def __init__(self, initial: np.ndarray, gamma: float, rng: random.Random) -> None:
        super().__init__(initial, gamma, rng)
        self._targets: list[list[list[float]]] = [[[] for _ in values] for values in self.q]
        # After a failed attempt, a pair is suspended until some value has been updated since its batch started.
        self._update_count = 0
        self._batch_started_at, self._suspended_at = (np.full(initial.shape, -1).tolist() for _ in range(2))

    def update(self, state: int, action: int, outcome: Outcome) -> None:
        if self._suspended_at[state][action] == self._update_count:
            return
        targets = self._targets[state][action]
        if not targets:
            self._batch_started_at[state][action] = self._update_count
        targets.append(self.compute_target(outcome))
        if len(targets) == SAMPLE_COUNT:
            mean, margin = sum(targets) / SAMPLE_COUNT, UPDATE_MARGIN * self.value_scale
            targets.clear()
            if self.q[state][action] - mean > 2 * margin:
                self.q[state][action] = mean + margin
                self._update_count += 1
            else:
                self._suspended_at[state][action] = self._batch_started_at[state][action]


class Samples:
    """The first few outcomes of each state and action: a model of the pairs that have them all."""

    def __init__(self, states: int, actions: int) -> None:
        self.counts = [[0] * actions for _ in range(states)]
        self.known = np.zeros((states, actions), bool)
        self._next_states = np.zeros(
            (SAMPLE_COUNT, states, actions), int
        )  # One past the last state, where it terminated.
        self.rewards = np.zeros((states, actions))

    def add(self, state: int, action: int, outcome: Outcome) -> bool:
        """Whether the pair has just become known."""
        count = self.counts[state][action]
        if count == SAMPLE_COUNT:
            return False
        next_state, reward, terminated = outcome
        self.counts[state][action] += 1
        self._next_states[count, state, action] = len(self.known) if terminated else next_state
        self.rewards[state, action] += reward / SAMPLE_COUNT
        self.known[state, action] = count + 1 == SAMPLE_COUNT
        return count + 1 == SAMPLE_COUNT

    def plan(self, q: np.ndarray, rewards: np.ndarray | float, gamma: float, precision: float) -> np.ndarray:
        """Value iteration from `q`, in which the pairs that are not known keep their values."""
        values = np.append(q.max(axis=1), 0.0)
        while True:
            q = np.where(self.known, rewards + gamma / SAMPLE_COUNT * values[self._next_states].sum(axis=0), q)
            new_values = q.max(axis=1)
            change, values[:-1] = abs(new_values - values[:-1]).max(), new_values
            if change <= precision:
                return q


class RMax(Learner):
    """Plans in a model of the known pairs, and credits the others with their initial values (Brafman, Tennenholtz)."""

    def __init__(self, initial: np.ndarray, gamma: float, rng: random.Random) -> None:
        super().__init__(initial, gamma, rng)
        self.samples, self._table = Samples(*initial.shape), initial

    def update(self, state: int, action: int, outcome: Outcome) -> None:
        if self.samples.add(state, action, outcome):
            self.replan(self.samples.rewards)

    def replan(self, rewards: np.ndarray | float) -> None:
        """Brings `q` up to date with the model."""
        precision = PLANNING_PRECISION * max(self.value_scale, abs(self.samples.rewards).max())
        self._table = self.samples.plan(self._table, rewards, self.gamma, precision)
        self.q = self._table.tolist()


LEARNERS: dict[str, type[Learner]] = {"q-learning": QLearning, "delayed-q": DelayedQ, "r-max": RMax}


class EpisodeResult(NamedTuple):
    """An episode's reward and length, and the state in which it terminated, if it did."""

    reward: float
    length: int
    terminal: int | None


def play_episode(
    task: FiniteMDP, learner: Learner, steps: int, on_step: Callable[[int, int, Outcome], object] | None = None
) -> EpisodeResult:
    """Learns for one episode. `on_step` is called with each transition."""
    draw = learner.rng.random
    state, total = task.first_state(draw()), 0.0
    for time in range(steps):
        action = learner.act(state)
        outcome = task.step(state, action, draw())
        learner.update(state, action, outcome)
        if on_step:
            on_step(state, action, outcome)
        state, reward, terminated = outcome
        total += reward
        if terminated:
            return EpisodeResult(total, time + 1, state)
    return EpisodeResult(total, steps, None)
