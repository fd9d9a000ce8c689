"""A distribution over tasks that share their states and actions."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.tabular.exact import compute_optimal_action_values, expected_return
from lispr_wrappers.tabular.mdp import FiniteMDP


def _validate_probabilities(probabilities: Sequence[float] | None, count: int) -> np.ndarray:
    if count == 0:
        raise ValueError("Expected at least one task, got none.")
    weights = np.full(count, 1 / count) if probabilities is None else np.asarray(probabilities, float)
    if weights.shape != (count,) or not (weights.min() > 0 and np.isclose(weights.sum(), 1)):
        raise ValueError(f"Expected {count} probabilities above 0 that sum to 1, got {probabilities}.")
    return weights / weights.sum()


class TaskDistribution:
    """Finite tasks, each with its probability.

    Args:
        tasks: `FiniteMDP`s, or Gymnasium envs that expose a transition table, such as FrozenLake.
        probabilities: By default all are equal.
    """

    def __init__(self, tasks: Sequence[FiniteMDP | gym.Env], probabilities: Sequence[float] | None = None) -> None:
        self.probabilities = _validate_probabilities(probabilities, len(tasks))
        self.tasks = [task if isinstance(task, FiniteMDP) else FiniteMDP.from_env(task) for task in tasks]
        if len(sizes := {(task.states, task.actions) for task in self.tasks}) > 1:
            raise ValueError(f"Expected tasks with the same numbers of states and actions, got {sorted(sizes)}.")

    def draw(self, rng: np.random.Generator, size: int | tuple[int, ...]) -> np.ndarray:
        """The indices of random tasks."""
        return rng.choice(len(self.tasks), size, p=self.probabilities)

    def optimal_values(self, gamma: float) -> np.ndarray:
        """Q* of each task, of shape (tasks, states, actions)."""
        return np.array([compute_optimal_action_values(task, gamma) for task in self.tasks])

    def mean(self, by_task: Any) -> Any:
        """The expectation of numbers or arrays, one for each task."""
        return np.tensordot(self.probabilities, by_task, axes=1)

    def expected_return(self, policy: Any, steps: int) -> float:
        """The exact undiscounted return of one episode, in a task that the policy is not told."""
        return float(self.mean([expected_return(task, policy, steps) for task in self.tasks]))

    def average_task(self) -> FiniteMDP:
        """The MDP with the mean rewards and the mean transitions."""
        weighted = [weight * task.probabilities for weight, task in zip(self.probabilities, self.tasks, strict=True)]
        fields = ([getattr(task, name) for task in self.tasks] for name in ("next_states", "rewards", "terminated"))
        weights, next_states, rewards, terminated = (np.concatenate(parts, axis=2) for parts in (weighted, *fields))
        return FiniteMDP(weights, next_states, rewards, terminated, self.mean([task.start for task in self.tasks]))


class DrawTask(gym.Wrapper):
    """Runs one of several envs with the same spaces, and keeps it from episode to episode until told to draw again.

    A `reset` draws a task if it is the first, if it has a seed, or with `options={"new_task": True}`. Its
    `info["task"]` is the task's index.

    Args:
        envs: The tasks.
        probabilities: By default all are equal.
        episodes: Also draws after this many episodes of one task.
    """

    def __init__(
        self, envs: Sequence[gym.Env], probabilities: Sequence[float] | None = None, episodes: int | None = None
    ) -> None:
        self._probabilities = _validate_probabilities(probabilities, len(envs))
        for env in envs:
            if (env.observation_space, env.action_space) != (envs[0].observation_space, envs[0].action_space):
                raise ValueError(f"Expected tasks with the same spaces, but {env} differs from {envs[0]}.")
        super().__init__(envs[0])
        self.envs, self.task, self._episodes = list(envs), 0, episodes
        self._rng, self._episode_count = np.random.default_rng(), 0

    @property
    def spec(self) -> None:  # type: ignore[override]
        """One task's id would make only that task."""
        return None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        options = dict(options or {})
        if seed is not None:
            self._rng, self._episode_count = np.random.default_rng([seed, 4]), 0
        if options.pop("new_task", False) or self._episode_count in (0, self._episodes):
            self.task, self._episode_count = int(self._rng.choice(len(self.envs), p=self._probabilities)), 0
            self.env = self.envs[self.task]
            seed = int(self._rng.integers(2**31)) if seed is None else seed
        self._episode_count += 1
        observation, info = self.env.reset(seed=seed, options=options or None)
        return observation, info | {"task": self.task}

    def close(self) -> None:
        for env in self.envs:
            env.close()
