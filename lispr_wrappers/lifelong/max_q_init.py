"""MaxQInit: start each task from the highest action values of the tasks before it.

With 7 tasks and δ = 0.05, `tasks_needed` is 33, which loses optimism in 4% of 10,000 simulated sequences. The paper's
formula gives 20, which loses it in 30%. The values of Q-learning are not optimistic in either case.
"""

import math
import random
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from lispr_wrappers.lifelong.learners import (
    LEARNERS,
    PLANNING_PRECISION,
    EpisodeResult,
    Learner,
    RMax,
    Samples,
    play_episode,
)
from lispr_wrappers.lifelong.tasks import TaskDistribution
from lispr_wrappers.tabular.exact import TIE
from lispr_wrappers.tabular.mdp import FiniteMDP, Outcome

INITIALISATIONS = "vmax", "qmax", "maxqinit", "maxqinit-solved", "mean", "zero"


def tasks_needed(tasks: TaskDistribution, delta: float) -> int:
    """How many draws show every task, but with probability δ.

    The paper's ln δ / ln(1 − p_min) covers one given task. This is the union bound over all of them.
    """
    if not 0 < delta < 1:
        raise ValueError(f"Expected a delta between 0 and 1, got {delta}.")
    count = len(tasks.tasks)
    return 1 if count == 1 else math.ceil(math.log(delta / count) / math.log1p(-tasks.probabilities.min()))


def estimate_optimism_loss(
    tasks: TaskDistribution, draws: int, gamma: float, sequences: int = 10_000, seed: int = 0
) -> float:
    """The fraction of random sequences of tasks, solved exactly, whose maximum falls short of some task's Q*."""
    values = tasks.optimal_values(gamma)
    seen = np.zeros((sequences, len(values)), bool)
    np.put_along_axis(seen, tasks.draw(np.random.default_rng(seed), (sequences, draws)), True, axis=1)
    subsets, counts = np.unique(seen, axis=0, return_counts=True)
    required = values.max(axis=0) - TIE * abs(values).max()
    return float(counts @ [(values[subset].max(axis=0) < required).any() for subset in subsets] / sequences)


def compute_value_bound(tasks: TaskDistribution, gamma: float) -> float:
    """Vmax, from the rewards alone. It is tight: 1 where a goal gives a reward of 1 once."""
    bounds = (np.where(task.terminated, 1, 1 / (1 - gamma)) * task.rewards for task in tasks.tasks)
    return float(max(bound[task.probabilities > 0].max() for bound, task in zip(bounds, tasks.tasks, strict=True)))


class Lifetime(BaseModel):
    """A sequence of tasks for one learner. The defaults are those of Abel et al.

    Attributes:
        tasks: The number of tasks drawn.
        episodes: The number of episodes in each task.
        steps: The maximum episode length.
        gamma: The learner's discount.
        delta: The probability that MaxQInit may lose its optimism.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    tasks: int = Field(default=100, ge=1)
    episodes: int = Field(default=100, ge=1)
    steps: int = Field(default=100, ge=1)
    gamma: float = Field(default=0.95, ge=0, lt=1)
    delta: float = Field(default=0.05, gt=0, lt=1)


class LifetimeResult(NamedTuple):
    """The reward of each episode of each task, the steps that they took, and those spent on solving tasks fully."""

    rewards: np.ndarray
    steps: int
    extra_steps: int


class _Explorer(RMax):
    """Ignores rewards, and moves to the nearest pair that is not known."""

    def __init__(self, samples: Samples, gamma: float, rng: random.Random) -> None:
        super().__init__(1.0 * ~samples.known, gamma, rng)
        self.samples, self.has_discovered = samples, True
        self.replan(0.0)

    def update(self, state: int, action: int, outcome: Outcome) -> None:
        self.has_discovered |= not self.samples.known[state, action]
        if self.samples.add(state, action, outcome):
            self.replan(0.0)


def _solve_task(
    task: FiniteMDP, samples: Samples, bound: float, lifetime: Lifetime, rng: random.Random
) -> tuple[np.ndarray, int]:
    """Explores until an episode finds nothing new. Returns the model's values, and the steps that it took."""
    explorer, steps = _Explorer(samples, lifetime.gamma, rng), 0
    while explorer.has_discovered:
        explorer.has_discovered = False
        steps += play_episode(task, explorer, lifetime.steps).length
    precision = PLANNING_PRECISION * max(abs(bound), abs(samples.rewards).max())
    values = samples.plan(np.full(samples.known.shape, bound), samples.rewards, lifetime.gamma, precision)
    # No learner is ever in a state that this task cannot reach, such as its goal, so its values bound nothing.
    values[~np.any(samples.counts, axis=1)] = -np.inf
    return values, steps


def _get_learned_values(agent: Learner, initial: np.ndarray, results: list[EpisodeResult]) -> np.ndarray:
    """A learner's values. It never acts in a terminal state, so there they are as they began, and bound nothing."""
    values = np.array(agent.q)
    terminal = [episode.terminal for episode in results if episode.terminal is not None]
    values[np.isin(np.arange(len(values)), terminal) & (values == initial).all(axis=1)] = -np.inf
    return values


def check_choices(learner: str, initialisation: str) -> None:
    """Refuses an unknown name."""
    for label, name, known in (("learner", learner, LEARNERS), ("initialisation", initialisation, INITIALISATIONS)):
        if name not in known:
            raise ValueError(f"Expected the {label} to be one of {', '.join(known)}, got {name!r}.")


def live(
    tasks: TaskDistribution,
    learner: str = "r-max",
    initialisation: str = "maxqinit",
    lifetime: Lifetime | None = None,
    seed: int = 0,
) -> LifetimeResult:
    """Draws tasks, and learns each with a new learner. One seed draws the same tasks whatever else changes.

    Args:
        tasks: What to draw from.
        learner: "q-learning", "delayed-q" or "r-max".
        initialisation: What a learner's values start from. `docs/lifelong.md` defines each.
        lifetime: How long, and with what discount.
        seed: For the tasks and the learners.
    """
    check_choices(learner, initialisation)
    lifetime, rng = lifetime or Lifetime(), random.Random(seed)
    shape, bound = tasks.tasks[0].mean_rewards.shape, compute_value_bound(tasks, lifetime.gamma)
    initial = np.full(shape, 0.0 if initialisation == "zero" else bound)
    if initialisation in ("qmax", "mean"):
        optimal = tasks.optimal_values(lifetime.gamma)
        initial = optimal.max(axis=0) if initialisation == "qmax" else tasks.mean(optimal)
    required, max_values = tasks_needed(tasks, lifetime.delta), np.full(shape, -np.inf)
    rewards, steps, extra_steps = np.zeros((lifetime.tasks, lifetime.episodes)), 0, 0
    for index, task_index in enumerate(tasks.draw(np.random.default_rng(seed), lifetime.tasks)):
        task, agent = tasks.tasks[task_index], LEARNERS[learner](initial, lifetime.gamma, rng)
        samples = Samples(*shape) if initialisation == "maxqinit-solved" and index < required else None
        results = [
            play_episode(task, agent, lifetime.steps, samples.add if samples else None)
            for _ in range(lifetime.episodes)
        ]
        rewards[index] = [episode.reward for episode in results]
        steps += sum(episode.length for episode in results)
        if samples:
            solved, solve_steps = _solve_task(task, samples, bound, lifetime, rng)
            max_values, extra_steps = np.maximum(max_values, solved), extra_steps + solve_steps
        elif initialisation == "maxqinit":
            max_values = np.maximum(max_values, _get_learned_values(agent, initial, results))
        if index + 1 >= required and initialisation.startswith("maxqinit"):
            initial = np.where(np.isinf(max_values), bound, max_values)
    return LifetimeResult(rewards, steps, extra_steps)
