"""Plays whole episodes of a main policy, or of the source alone."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.utils.env_checker import data_equivalence

from lispr_wrappers.sources.env_layers import get_action_masks
from lispr_wrappers.sources.env_runner import EnvRunner, get_time_limit
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Leaves, Observations

MAX_EPISODE_STEPS = 100_000  # In an env with no time limit. Cutting an episode could hide its decisive reward.

EnvOrFactory = gym.Env | Callable[[], gym.Env]


class Chooser(Protocol):
    """All of a policy but its source, such as a `GatedLearner`."""

    def choose(
        self, leaves: Leaves, pool_actions: np.ndarray, state: Any, starts: np.ndarray, *, masks: np.ndarray | None
    ) -> tuple[np.ndarray, Any]:
        """Return a batch of actions, and a state whose `dwell_counts` is positive where a source acts."""


class Outcome(NamedTuple):
    """One episode, with its last `info`."""

    total: float
    length: int
    source_steps: int
    info: dict[str, Any]


class Step(NamedTuple):
    """One step of the episode with that seed, from the state `leaves`.

    `source_action` is the action of the source that runs alone, or else of the first source. `info` is the step's.
    """

    seed: int
    leaves: Leaves
    action: np.ndarray
    source_acted: bool
    reward: float
    terminated: bool
    ended: bool
    source_action: np.ndarray
    info: dict[str, Any]


StepCallback = Callable[[Step], None] | None


def compute_source_share(outcomes: Sequence[Outcome]) -> float:
    """The share of all steps that the source took."""
    return sum(outcome.source_steps for outcome in outcomes) / sum(outcome.length for outcome in outcomes)


def compute_mean_info(outcomes: Sequence[Outcome], key: str) -> float | None:
    """The mean of one entry of the last infos, such as `is_success`. An episode without it counts as 0."""
    values = [outcome.info[key] for outcome in outcomes if key in outcome.info]
    return float(np.sum(values) / len(outcomes)) if values else None


def _choose_actions(
    runners: Sequence[EnvRunner], chooser: Chooser | int, state: Any, masks: list[Any]
) -> tuple[np.ndarray, np.ndarray, Any]:
    """An action for each env, whether it is a source's, and the next state. A `state` of `None` starts episodes."""
    pool_actions = np.array([runner.source_actions for runner in runners])
    if isinstance(chooser, int):
        return pool_actions[:, chooser], np.ones(len(runners), bool), None
    leaves = tuple(map(np.concatenate, zip(*(runner.leaves for runner in runners), strict=True)))
    starts, mask_array = np.full(len(runners), state is None), None if masks[0] is None else np.array(masks)
    actions, state = chooser.choose(leaves, pool_actions, state, starts, masks=mask_array)
    return actions, state.dwell_counts > 0, state


def play_episodes(
    runners: Sequence[EnvRunner],
    seeds: Sequence[int],
    chooser: Chooser | int,
    max_steps: int | None = None,
    watch: StepCallback = None,
) -> list[Outcome]:
    """One episode in each env, cut at any `max_steps`. They run side by side, so that the networks see batches.

    An index for `chooser` runs that source alone.
    """
    for runner, seed in zip(runners, seeds, strict=True):
        runner.reset(seed)
    outcomes: dict[int, Outcome] = {}
    source_steps, state = np.zeros(len(runners), int), None
    masks, step_limit = [get_action_masks(runner.env) for runner in runners], get_time_limit(runners[0].env)
    while len(outcomes) < len(runners):
        actions, source_acted, state = _choose_actions(runners, chooser, state, masks)
        source_steps += source_acted
        for index, runner in enumerate(runners):
            if index in outcomes:
                continue
            leaves, action = runner.leaves, actions[index, ...]
            source_action = runner.source_actions[chooser if isinstance(chooser, int) else 0, ...]
            reward, terminated, truncated, info = runner.step(action)
            ended = terminated or truncated or runner.length == max_steps
            if watch is not None:
                acted = bool(source_acted[index])
                watch(Step(seeds[index], leaves, action, acted, reward, terminated, ended, source_action, info))
            if ended:
                outcomes[index] = Outcome(runner.total, runner.length, int(source_steps[index]), info)
            elif runner.length == MAX_EPISODE_STEPS and step_limit is max_steps is None:
                raise ValueError(
                    f"An episode of {runner.name} has not ended in {MAX_EPISODE_STEPS:,} steps. Give the env a "
                    "TimeLimit, or compare in blocks with Comparison(block_steps=...)."
                )
            elif masks[index] is not None:
                masks[index] = get_action_masks(runner.env)
    return [outcomes[index] for index in range(len(runners))]


class BlockPlayer:
    """Plays consecutive blocks in one env, which is reset only at the start and where it ends an episode."""

    def __init__(self, runner: EnvRunner, seed: int, block_steps: int, washout_steps: int) -> None:
        self._runner, self._block_steps, self._washout_steps = runner, block_steps, washout_steps
        runner.reset(seed)

    def play_block(self, chooser: Chooser | int) -> Outcome:
        """The outcome of the steps after the washout."""
        runner, state, steps = self._runner, None, []
        for _ in range(self._block_steps):
            actions, source_acted, state = _choose_actions([runner], chooser, state, [get_action_masks(runner.env)])
            reward, terminated, truncated, _ = runner.step(actions[0, ...])
            steps.append((reward, source_acted[0]))
            if terminated or truncated:
                state = None
                runner.reset()
        total, source_steps = np.sum(steps[self._washout_steps :], axis=0)
        return Outcome(float(total), self._block_steps - self._washout_steps, int(source_steps), {})


def make_env_runners(envs: Sequence[gym.Env], sources: Sequence[Source]) -> list[EnvRunner]:
    """Each env with its own copies of the sources."""
    spaces = Observations(envs[0].observation_space), Actions(envs[0].action_space)
    return [EnvRunner(env, sources, *spaces) for env in envs]


def play_batches(
    runners: Sequence[EnvRunner],
    seeds: Sequence[int],
    chooser: Chooser | int,
    watch: StepCallback = None,
    max_steps: int | None = None,
) -> list[Outcome]:
    """One deterministic episode for each seed, as many at once as there are envs."""
    batches = [seeds[first : first + len(runners)] for first in range(0, len(seeds), len(runners))]
    return [
        outcome
        for batch in batches
        for outcome in play_episodes(runners[: len(batch)], batch, chooser, max_steps, watch)
    ]


@contextmanager
def open_independent_envs(env: EnvOrFactory) -> Iterator[EnvOrFactory]:
    """`env`, or one env for all episodes if new ones have equal first observations on different seeds.

    An env that seeds itself and ignores the seed of `reset` would repeat one episode in every new instance.
    """
    if isinstance(env, gym.Env):
        yield env
        return
    with env() as first_env:
        first_observation = copy.deepcopy(first_env.reset(seed=0)[0])
    with env() as second_env:
        if data_equivalence(second_env.reset(seed=1)[0], first_observation, exact=True):
            yield second_env
            return
    yield env


def play_seeds(
    env: EnvOrFactory,
    seeds: Sequence[int],
    sources: Sequence[Source],
    chooser: Chooser | int,
    width: int = 1,
    check: Callable[[gym.Env], None] | None = None,
    watch: StepCallback = None,
    max_steps: int | None = None,
) -> list[Outcome]:
    """One deterministic episode for each seed.

    A factory is asked for `width` envs at once, and for a new one for each episode: some repeat a seed only when new.
    """

    def play_in_envs(envs: list[gym.Env], batch: Sequence[int]) -> list[Outcome]:
        if check is not None:
            check(envs[0])
        return play_batches(make_env_runners(envs, sources), batch, chooser, watch, max_steps)

    if isinstance(env, gym.Env):
        return play_in_envs([env], seeds)
    outcomes = []
    for first in range(0, len(seeds), width):
        batch = seeds[first : first + width]
        with ExitStack() as stack:
            outcomes += play_in_envs([stack.enter_context(env()) for _ in batch], batch)
    return outcomes
