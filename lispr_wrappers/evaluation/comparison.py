"""Compares a main policy with its source on new episodes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import gymnasium as gym
import numpy as np
from pydantic import BaseModel

from lispr_wrappers.evaluation.rollouts import (
    BlockPlayer,
    Chooser,
    EnvOrFactory,
    Outcome,
    compute_mean_info,
    compute_source_share,
    make_env_runners,
    open_independent_envs,
    play_seeds,
)
from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.safety.verdict import Comparison, Verdict
from lispr_wrappers.sources.pool import are_copyable

MIN_EPISODES, MAX_EPISODES, EPISODE_INCREMENT = 100, 500, 25  # When no number is given.
FIRST_SEED = 10_000  # Far from the small seeds that people train with.


class Score(BaseModel):
    """A summary of one policy's episodes. `success_rate` is `None` unless the env reports `is_success`."""

    mean_return: float
    std_return: float
    mean_length: float
    source_share: float
    success_rate: float | None
    returns: list[float]

    @classmethod
    def from_outcomes(cls, outcomes: Sequence[Outcome]) -> "Score":
        """Summarise episodes. One that ends with no `is_success`, in an env that has it, did not succeed."""
        returns = [outcome.total for outcome in outcomes]
        return cls(
            mean_return=float(np.mean(returns)),
            std_return=float(np.std(returns)),
            mean_length=float(np.mean([outcome.length for outcome in outcomes])),
            source_share=compute_source_share(outcomes),
            success_rate=compute_mean_info(outcomes, "is_success"),
            returns=returns,
        )


class Evaluation(BaseModel):
    """Both scores on the episodes with seeds `seed`, `seed + 1`..., and the verdict."""

    policy: Score
    source: Score
    verdict: Verdict
    seed: int


def _get_successes(outcomes: Sequence[Outcome]) -> list[bool | None]:
    return [bool(outcome.info["is_success"]) if "is_success" in outcome.info else None for outcome in outcomes]


def resolve_comparison(policy: MainPolicy, comparison: Comparison | None) -> Comparison:
    """By default that of the policy's training. A policy that was tested in blocks is always compared in blocks."""
    stored = policy.info.comparison or Comparison()
    if comparison is None or comparison.block_steps is not None:
        return comparison or stored
    return comparison.model_copy(update={"block_steps": stored.block_steps, "washout_steps": stored.washout_steps})


def compare(
    policy_outcomes: Sequence[Outcome] | int,
    source_outcomes: Sequence[Sequence[Outcome]],
    seed: int,
    comparison: Comparison,
) -> Evaluation:
    """A policy's episodes beside those of the best source that it does not beat, or else of the best.

    An index means that the policy is that source.
    """
    candidate_outcomes = source_outcomes[policy_outcomes] if isinstance(policy_outcomes, int) else policy_outcomes
    policy, comparisons = Score.from_outcomes(candidate_outcomes), []
    for outcomes in sorted(
        source_outcomes,
        key=lambda outcomes: (-sum(outcome.total for outcome in outcomes), outcomes is not candidate_outcomes),
    ):
        source, successes = (
            Score.from_outcomes(outcomes),
            (_get_successes(candidate_outcomes), _get_successes(outcomes)),
        )
        verdict = comparison.judge(policy.returns, source.returns, (), successes)
        comparisons.append(
            (source, verdict.model_copy(update={"answer": "identical"}) if outcomes is candidate_outcomes else verdict)
        )
    source, verdict = next((item for item in comparisons if not item[1].passed), comparisons[0])
    return Evaluation(policy=policy, source=source, verdict=verdict, seed=seed)


def _make_player(
    policy: MainPolicy, env: EnvOrFactory, comparison: Comparison, seed: int, env_count: int, stack: ExitStack
) -> tuple[Callable[[Sequence[int], Chooser | int], list[Outcome]], int]:
    """A function that plays an episode or a block for each seed, and how many seeds it takes at once."""
    if comparison.block_steps is None:
        env = stack.enter_context(open_independent_envs(env))
        batch_size = env_count if not isinstance(env, gym.Env) and are_copyable(policy.sources) else 1
        play = partial(play_seeds, env, width=batch_size, check=policy.check_env)
        return lambda seeds, chooser: play(seeds, policy.sources, chooser), batch_size
    plant = env if isinstance(env, gym.Env) else stack.enter_context(env())
    policy.check_env(plant)
    washout_steps = comparison.get_washout_steps(comparison.block_steps)
    player = BlockPlayer(make_env_runners([plant], policy.sources)[0], seed, comparison.block_steps, washout_steps)
    return lambda seeds, chooser: [player.play_block(chooser) for _ in seeds], 1


def evaluate(
    policy: MainPolicy,
    env: EnvOrFactory,
    episodes: int | None = None,
    seed: int = FIRST_SEED,
    comparison: Comparison | None = None,
    envs: int = 1,
) -> Evaluation:
    """Play a policy and its source on the same seeds, in random order. Of several sources, the best is reported.

    Args:
        policy: The policy, which brings its source.
        env: The plain env, or a function that makes one.
        episodes: How many pairs. By default 100, then more until the verdict is decided, up to 500.
        seed: The first episode's seed.
        comparison: The tolerance, range of returns and error rate. By default those of the policy's training.
        envs: How many envs the function is asked for at once. More are faster, if the env allows several.
    """
    if (episodes is not None and episodes < 1) or envs < 1 or seed < 0:
        raise ValueError(f"Expected episodes >= 1, envs >= 1 and seed >= 0, got {episodes}, {envs} and {seed}.")
    comparison, rng, source_count = (
        resolve_comparison(policy, comparison),
        np.random.default_rng(seed),
        len(policy.sources),
    )
    choosers: list[Chooser | int] = [*range(source_count), *([policy.learner] if policy.learner else [])]
    outcomes: list[list[Outcome]] = [[] for _ in choosers]
    with ExitStack() as stack:
        play, batch_size = _make_player(policy, env, comparison, seed, envs, stack)
        for count in [episodes] if episodes else range(MIN_EPISODES, MAX_EPISODES + 1, EPISODE_INCREMENT):
            for first in range(seed + len(outcomes[0]), seed + count, batch_size):
                for index in rng.permutation(len(choosers)):
                    outcomes[index] += play(range(first, min(first + batch_size, seed + count)), choosers[index])
            policy_outcomes = policy.info.fallback_source if policy.is_source else outcomes[-1]
            evaluation = compare(policy_outcomes, outcomes[:source_count], seed, comparison)
            if evaluation.verdict.answer != "undecided":
                break
    return evaluation
