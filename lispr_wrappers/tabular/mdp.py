"""A finite MDP, as a table of outcomes."""

import random
from bisect import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.sources.env_layers import get_task_wrappers

if TYPE_CHECKING:
    from scipy.sparse import csr_array

Outcome = tuple[int, float, bool]  # The next state, the reward, and whether the episode ends.
Table = Mapping[int, Mapping[int, Sequence[tuple[float, int, float, bool]]]]


@dataclass(frozen=True, eq=False)
class FiniteMDP:
    """Each array but `start` has the shape (states, actions, outcomes).

    Attributes:
        probabilities: Of each outcome. Pad with zeros.
        next_states: The next state of each outcome.
        rewards: The reward of each outcome.
        terminated: Whether it ends the episode.
        start: The probability of starting in each state.
    """

    probabilities: np.ndarray
    next_states: np.ndarray
    rewards: np.ndarray
    terminated: np.ndarray
    start: np.ndarray

    def __post_init__(self) -> None:
        shapes = [array.shape for array in (self.probabilities, self.next_states, self.rewards, self.terminated)]
        if len(set(shapes)) > 1 or len(shapes[0]) != 3 or self.start.shape != shapes[0][:1]:
            raise ValueError(
                f"Expected four arrays of one shape (states, actions, outcomes) and a start of shape (states,), got "
                f"{shapes} and {self.start.shape}."
            )
        for name, distribution in (("each action's outcomes", self.probabilities), ("the start", self.start)):
            if distribution.min() < 0 or not np.allclose(distribution.sum(axis=-1), 1):
                raise ValueError(f"Expected the probabilities of {name} to be at least 0 and to sum to 1.")
        if self.next_states.min() < 0 or self.next_states.max() >= self.states or not np.isfinite(self.rewards).all():
            raise ValueError(f"Expected finite rewards, and next states from 0 to {self.states - 1}.")

    @classmethod
    def deterministic(cls, next_states: Any, rewards: Any, terminated: Any = False, start: Any = None) -> "FiniteMDP":
        """From arrays of shape (states, actions). The default start distribution is uniform."""
        successors = np.asarray(next_states)[..., None]
        outcome_rewards, terminations = (
            np.broadcast_to(array, successors.shape[:2])[..., None] for array in (rewards, terminated)
        )
        start = np.full(len(successors), 1 / len(successors)) if start is None else np.asarray(start, float)
        return cls(
            np.ones(successors.shape), successors, outcome_rewards.astype(float), terminations.astype(bool), start
        )

    @classmethod
    def from_env(cls, env: gym.Env) -> "FiniteMDP":
        """Reads `P` and `initial_state_distrib`, as Gymnasium's FrozenLake, Taxi and CliffWalking have them."""
        core: Any = env.unwrapped
        if wrappers := get_task_wrappers(env):
            raise ValueError(
                f"The transition table does not include {', '.join(wrappers)}. If that is right, pass env.unwrapped."
            )
        if hasattr(core, "mdp"):
            return core.mdp
        if not (hasattr(core, "P") and hasattr(core, "initial_state_distrib")):
            raise TypeError(f"Expected an env with a transition table `P` and `initial_state_distrib`, got {core}.")
        table: Table = core.P
        width = max(len(outcomes) for actions in table.values() for outcomes in actions.values())
        entries = np.zeros((len(table), len(table[0]), width, 4))
        for state, actions in table.items():
            for action, outcomes in actions.items():
                entries[state, action, : len(outcomes)] = outcomes
        distribution, successors, rewards, terminations = np.moveaxis(entries, -1, 0)
        return cls(
            distribution,
            successors.astype(int),
            rewards,
            terminations.astype(bool),
            np.asarray(core.initial_state_distrib),
        )

    @property
    def states(self) -> int:
        """The number of states."""
        return self.rewards.shape[0]

    @cached_property
    def actions(self) -> int:
        """The number of actions."""
        return self.rewards.shape[1]

    @cached_property
    def mean_rewards(self) -> np.ndarray:
        """The expected reward of each state and action."""
        return (self.probabilities * self.rewards).sum(axis=2)

    @cached_property
    def continuation(self) -> "csr_array":
        """The probability that the episode continues in each state (columns), after each state and action (rows)."""
        from scipy.sparse import csr_array

        distribution, pairs = (self.probabilities * ~self.terminated).ravel(), self.states * self.actions
        offsets = np.arange(pairs + 1) * self.rewards.shape[2]
        matrix = csr_array((distribution, self.next_states.flatten(), offsets), (pairs, self.states))
        matrix.eliminate_zeros()
        return matrix

    @cached_property
    def _sampling_tables(self) -> tuple[list[float], list[tuple[list[float], list[Outcome]]]]:
        """Python's lists are ten times as fast as numpy for one step at a time."""

        def accumulate(distribution: np.ndarray) -> list[Any]:
            sums = distribution.cumsum(axis=-1)
            return (sums / sums[..., -1:]).tolist()

        columns = [array.reshape(self.states * self.actions, -1) for array in (self.probabilities, self.next_states)]
        columns += [array.reshape(columns[0].shape) for array in (self.rewards, self.terminated)]
        rows = zip(*(column.tolist() for column in columns[1:]), strict=True)
        outcomes = [list(zip(*row, strict=True)) for row in rows]
        return accumulate(self.start), list(zip(accumulate(columns[0]), outcomes, strict=True))

    def first_state(self, draw: float) -> int:
        """The start, for a uniform draw from [0, 1)."""
        return bisect(self._sampling_tables[0], draw)

    def step(self, state: int, action: int, draw: float) -> Outcome:
        """An action's outcome, for a uniform draw from [0, 1)."""
        bounds, outcomes = self._sampling_tables[1][state * self.actions + action]
        return outcomes[bisect(bounds, draw)]


def select_best_action(values: list[float], rng: random.Random) -> int:
    """The index of the highest value, with ties broken at random."""
    best = max(values)
    if values.count(best) == 1:
        return values.index(best)
    tied = [action for action, value in enumerate(values) if value == best]
    return tied[int(rng.random() * len(tied))]
