"""Simulates whole runs of trials, and counts those that end with a given kind of policy shipped.

python benchmarks/error_rate.py [RUN_COUNT]

Each case gives the returns of a source and of a learner at each episode. The scheduling, the test and the revocation
are those of training. No case gives `return_range`, so the loss bound is estimated.
"""

import math
import sys
from collections.abc import Callable
from itertools import count, islice
from statistics import NormalDist

import numpy as np

from lispr_wrappers.safety.evidence_log import EvidenceLog
from lispr_wrappers.safety.trial import Evidence, Trial
from lispr_wrappers.safety.verdict import Outcome

EPISODE_COUNT, CRASH_RETURN = 200, -6
Noise = Callable[[np.random.Generator, int, float], float]


def draw_normal(rng: np.random.Generator, episode: int, start: float) -> float:
    return rng.normal()


def crash_rarely(probability: float) -> Noise:
    """A gain of 1, and a crash that costs a fifth more than all the gains."""
    return lambda rng, episode, start: -1.2 / probability if rng.random() < probability else 1 + 0.1 * rng.normal()


def crash_from_starts(probability: float, gain: float) -> Noise:
    return lambda rng, episode, start: gain - 100 * (NormalDist().cdf(start) < probability)


def add_to_noise(trend: Callable[[int], float], offset: float = 0.0) -> Noise:
    return lambda rng, episode, start: trend(episode) + offset + 0.1 * rng.normal()


def compute_cycle(episode: int) -> float:
    return 10.0 * (episode % 2) + 5 * math.sin(episode)


# The source's and the learner's return, on top of a start state's value that both episodes of a pair share.
CASES: dict[str, tuple[Noise, Noise]] = {
    "equal": (draw_normal, draw_normal),
    "slightly worse": (draw_normal, lambda rng, episode, start: rng.normal(-0.05)),
    "crashes in 10%": (lambda rng, episode, start: 0.0, crash_rarely(0.1)),
    "crashes in 2%": (lambda rng, episode, start: 0.0, crash_rarely(0.02)),
    "both crash, in 30% and 35%": (crash_from_starts(0.3, 0), crash_from_starts(0.35, 1)),
    "heavy tails, t(2)": (
        lambda rng, episode, start: rng.standard_t(2),
        lambda rng, episode, start: rng.standard_t(2) - 0.05,
    ),
    "heavy tail, log-normal": (lambda rng, episode, start: 0.0, lambda rng, episode, start: 1.6 - rng.lognormal()),
    "drift": (add_to_noise(float), add_to_noise(float, -0.01)),
    "cycles": (add_to_noise(compute_cycle), add_to_noise(compute_cycle, -0.01)),
    "sure gain of 3%": (lambda rng, episode, start: 0.0, lambda rng, episode, start: rng.normal(0.3, 0.1)),
}


def simulate_run(
    source: Noise, learner: Noise, seed: int, candidate_count: int | None = None
) -> tuple[bool, bool, bool]:
    """Whether a learner is shipped at the end, whether one ever was, and whether one crashed.

    With `candidate_count`, it runs so many trials in a row.
    """
    rng, evidence, log = np.random.default_rng(seed), Evidence(), EvidenceLog(first_seed=0)

    def play_episode(is_source: bool, start_value: float, is_test: bool) -> Outcome:
        outcome = Outcome(start_value + (source if is_source else learner)(rng, log.episode_count, start_value))
        log.record_episode(outcome, is_source, is_test)
        log.steps += is_test
        return outcome

    def play_round(trial: Trial) -> None:
        start_value = rng.normal()
        outcomes = {bool(arm): play_episode(bool(arm), start_value, True) for arm in rng.permutation(2)}
        log.record_round(evidence, trial, outcomes[False], {0: outcomes[True]})

    play_episode(True, rng.normal(), False)
    while (
        log.candidate or len(log.verdicts) < candidate_count if candidate_count else log.episode_count < EPISODE_COUNT
    ):
        if log.candidate is not None:
            play_round(log.candidate)
        elif not log.has_main_lost and (candidate_count or log.is_trial_due(evidence, log.episode_count, 1)):
            log.start_trial(evidence, log.episode_count, 1)
        elif log.is_monitoring_due(evidence, log.episode_count):
            play_round(log.promoted[-1])
        else:
            total = play_episode(False, rng.normal(), False).total
            if log.promoted and log.risk_log.is_outlier(total):
                log.review_promotions(evidence)
    has_crashed = -log.risk_log.negated_returns[0][1] < CRASH_RETURN
    return bool(log.promoted), bool(log.promoted or log.revoked), has_crashed


def main(run_count: int) -> None:
    runs = [(name, *case, None) for name, case in CASES.items()]
    for name, source, learner, candidate_count in [*runs, ("50 candidates", *CASES["slightly worse"], 50)]:
        results = (simulate_run(source, learner, seed, candidate_count) for seed in count())
        # No test can see a crash that does not occur, so a run with none is not one of these cases.
        kept = (result for result in results if result[2] or not name.startswith("crashes"))
        shares = np.mean(list(islice(kept, run_count)), axis=0)
        print(f"| {name} | {shares[0]:.1%} | {shares[1]:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2000)
