import runpy
from pathlib import Path

import numpy as np
import pytest

from lispr_wrappers.safety.evidence_log import EvidenceLog
from lispr_wrappers.safety.risks import measure_outlier_depths, measure_source_loss
from lispr_wrappers.safety.trial import Evidence, is_behind
from lispr_wrappers.safety.verdict import Outcome

SIMULATION = runpy.run_path(Path(__file__).parents[2] / "benchmarks" / "error_rate.py")
EVIDENCE = Evidence()


def run_trial(log, steps, gain):
    log.start_trial(EVIDENCE, steps, 1)
    events = []
    while log.candidate is not None:
        events += log.record_round(EVIDENCE, log.candidate, Outcome(gain), {0: Outcome(0.0)})
    return events


def get_promoted_steps(log):
    return [trial.steps for trial in log.promoted]


@pytest.mark.parametrize(
    ("case", "expected"), [("crashes in 10%", 0), ("both crash, in 30% and 35%", 0), ("sure gain of 3%", 1)]
)
def test_simulated_runs_promote_only_a_gain(case, expected):
    assert np.mean([SIMULATION["simulate_run"](*SIMULATION["CASES"][case], seed)[0] for seed in range(10)]) == expected


def test_without_revocation_rare_crashes_stay_promoted(monkeypatch):
    monkeypatch.setattr(EvidenceLog, "review_promotions", lambda *_: [])
    assert any(SIMULATION["simulate_run"](*SIMULATION["CASES"]["crashes in 2%"], seed)[0] for seed in range(10))


def test_later_candidate_must_pass_and_not_be_behind():
    log = EvidenceLog(first_seed=0)
    for steps, gain in enumerate([-0.1, 3, 2, 3, 4]):
        run_trial(log, steps, gain)
    assert get_promoted_steps(log) == [1, 3, 4]


def test_lost_trials_raise_the_threshold_and_passed_ones_do_not():
    log = EvidenceLog(first_seed=0)
    run_trial(log, 0, 1.0)
    assert log.wealth_share == 1
    for steps in range(1, 31):
        run_trial(log, steps, -1.0)
    assert 1e-4 < log.wealth_share < 1e-2


def test_revocation_falls_back_to_the_last_policy_that_holds():
    log = EvidenceLog(first_seed=0)
    run_trial(log, 1, 1.0)
    for _ in range(30):
        log.record_round(EVIDENCE, log.promoted[-1], Outcome(1.0), {0: Outcome(0.0)})
    run_trial(log, 2, 1.0)
    (event,) = log.record_round(EVIDENCE, log.promoted[-1], Outcome(-4.0), {0: Outcome(0.0)})
    assert (get_promoted_steps(log), log.revoked) == ([1], [2])
    assert "falls back to the learner of step 1" in str(event)


@pytest.mark.parametrize(("later_episode_count", "is_promoted"), [(0, False), (200, True)])
def test_crash_in_training_counts_against_candidates_until_the_gain_would_repay_it(later_episode_count, is_promoted):
    log = EvidenceLog(first_seed=0)
    for total, is_source in [(0.0, True), (-40.0, False), *[(1.0, False)] * later_episode_count]:
        log.record_episode(Outcome(total), is_source, is_test=False)
    log.start_trial(EVIDENCE, 1, 1)
    for _ in range(6):
        if log.candidate:
            log.record_round(EVIDENCE, log.candidate, Outcome(1.0), {0: Outcome(0.0)})
    assert bool(log.promoted) == is_promoted


def test_later_crash_of_the_source_does_not_revoke_the_policy():
    log = EvidenceLog(first_seed=0)
    run_trial(log, 1, 1.0)
    for total in [0.0] * 9 + [-1000.0]:
        log.record_episode(Outcome(total), is_source=True, is_test=False)
    assert log.review_promotions(EVIDENCE) == []


@pytest.mark.parametrize(("failures", "expected"), [([], 0), ([-100], 100), ([-100, -100, -100, -900], 100)])
def test_source_loss_is_the_depth_of_its_usual_failure(failures, expected):
    assert measure_source_loss([*np.linspace(0, 1, 6), *failures]) == pytest.approx(expected, abs=1)


def test_recent_losses_revoke_a_policy_with_a_long_record():
    log = EvidenceLog(first_seed=0)
    run_trial(log, 1, 1.0)
    for gain in [1.0] * 100 + [-0.1] * 6:
        assert log.promoted
        log.record_round(EVIDENCE, log.promoted[-1], Outcome(gain), {0: Outcome(0.0)})
    assert not log.promoted


def play_pairs(log, steps, pairs):
    """Start a trial and play the (policy, source) returns of `pairs` in a cycle until it ends."""
    log.start_trial(EVIDENCE, steps, 1)
    trial = log.candidate
    while log.candidate is not None:
        policy, source = pairs[len(trial.gains) % len(pairs)]
        log.record_round(EVIDENCE, trial, Outcome(policy), {0: Outcome(source)})
    return trial


def test_deeper_failures_of_the_source_do_not_promote_a_weaker_policy():
    log = EvidenceLog(first_seed=0)
    main = play_pairs(log, 1, [(290, -400), (280, 275), (285, 280)])
    weaker = play_pairs(log, 2, [(0, -1100), (280, 275), (-20, -900), (285, 280)])
    assert weaker.gains.mean() > main.gains.mean()
    assert get_promoted_steps(log) == [1]


def test_source_that_has_not_yet_failed_in_a_trial_is_no_sign_of_drift():
    log = EvidenceLog(first_seed=0)
    play_pairs(log, 1, [(100, 0), (100, 100), (100, 100)])
    assert not is_behind(play_pairs(EvidenceLog(first_seed=0), 2, [(105, 100)]), log.promoted[0], 0.5)


def test_policies_are_compared_by_gain_once_the_plant_has_drifted():
    log = EvidenceLog(first_seed=0)
    play_pairs(log, 1, [(110, 100), (110, 101)])
    play_pairs(log, 2, [(70, 50), (70, 51)])
    assert get_promoted_steps(log) == [1, 2]


def test_trial_stops_early_when_the_candidate_is_behind_the_main_policy():
    log = EvidenceLog(first_seed=0)
    main = play_pairs(log, 1, [(3, 0)])
    assert len(play_pairs(log, 2, [(2, 0)]).gains) == 3 < len(main.gains)
    assert log.wealth_share == 1


@pytest.mark.parametrize(
    ("steps", "training_return", "share", "expected"),
    [(30_000, 5, 1, True), (29_000, 5, 1, False), (30_000, 1, 1, False), (30_000, 5, 0.5, False)],
)
def test_long_trial_delays_a_promising_candidate_only_until_it_is_overdue(steps, training_return, share, expected):
    log = EvidenceLog(first_seed=0)
    run_trial(log, 10_000, 1.0)
    log.steps = 19_000
    for total, is_source in [(0.0, True), *[(training_return, False)] * 20]:
        log.record_episode(Outcome(total), is_source, is_test=False)
    assert log.is_trial_due(Evidence(share=share), steps, 1) == expected


@pytest.mark.parametrize(("policy_return", "is_promoted"), [(275, True), (-400, False)])
def test_small_losses_between_the_sources_failures_do_not_revoke_a_policy(policy_return, is_promoted):
    log = EvidenceLog(first_seed=0)
    for total in [280, 281, 279, 280, -400, -400]:
        log.record_episode(Outcome(total), is_source=True, is_test=False)
    main = play_pairs(log, 1, [(280, -400), (275, 280), (275, 280)])
    for _ in range(8):
        log.record_round(EVIDENCE, main, Outcome(policy_return), {0: Outcome(280)})
    assert bool(log.promoted) == is_promoted


@pytest.mark.parametrize(("repeat_count", "expected_depth"), [(1, 0), (20, 10)])
def test_outlier_must_be_further_from_a_few_source_returns(repeat_count, expected_depth):
    assert measure_outlier_depths([-1, -1, 1, 1] * repeat_count, [-10]) == [expected_depth]
