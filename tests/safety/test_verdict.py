import numpy as np
import pytest

from lispr_wrappers import Comparison
from lispr_wrappers.safety.betting import compute_log_wealth
from lispr_wrappers.safety.verdict import format_number


@pytest.mark.parametrize(
    ("gain", "tolerance", "answer"),
    [(3, None, "better"), (0, None, "undecided"), (-0.1, None, "worse"), (-4.9, 5, "not worse"), (-8, 5, "worse")],
)
def test_verdict_answers(gain, tolerance, answer):
    assert Comparison(tolerance=tolerance).judge([100 + gain] * 50, [100] * 50).answer == answer


def test_three_pairs_prove_nothing():
    verdict = Comparison().judge([101, 102, 103], [100] * 3)
    assert (verdict.answer, verdict.gain_low) == ("undecided", None)


def test_small_sure_gain_on_a_large_varying_bill_passes():
    rng = np.random.default_rng(0)
    source = rng.normal(-522, 80, 15)
    verdict = Comparison().judge(source + rng.normal(17.8, 6, 15), source)
    assert verdict.answer == "better"
    assert 0 < verdict.gain_low < 17.8 < verdict.gain_high


@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e3, 0), (1, 1e4), (1, -10)])
def test_scale_and_offset_change_no_answer(scale, offset):
    returns = np.random.default_rng(0).normal([[11.5], [10]], 1, (2, 30))
    answers = [
        [Comparison().judge(*values[:, :count]).answer for count in range(1, 31)]
        for values in (returns, scale * returns + offset)
    ]
    assert answers[0] == answers[1]
    assert set(answers[0]) == {"undecided", "better"}


def test_loss_bound_is_given_or_estimated_and_never_below_the_data():
    policy, source = [8, 11], [10, 10]
    assert Comparison().judge(policy, source).return_range == 2
    assert Comparison(return_range=5).judge(policy, source).return_range == 5
    assert Comparison(return_range=5).judge(policy, source, seen=[-90]).return_range == 100


@pytest.mark.parametrize(("known_loss", "holds"), [(100, True), (0, False)])
def test_error_rate_at_any_look_is_exact_only_with_a_known_range(known_loss, holds):
    runs = np.where(np.random.default_rng(0).random((100, 60)) < 0.1, -100, 10)
    passes = [any(compute_log_wealth(gains[:count], known_loss) > 3 for count in range(1, 61, 3)) for gains in runs]
    assert (np.mean(passes) <= 0.05) == holds


def test_interval_covers_the_mean():
    runs = np.random.default_rng(0).normal(1, 2, (60, 40))
    verdicts = [Comparison().judge(gains, np.zeros(40)) for gains in runs]
    assert np.mean([verdict.gain_low < 1 < verdict.gain_high for verdict in verdicts]) >= 0.95


@pytest.mark.parametrize(("failure_count", "answer"), [(0, "better"), (1, "undecided"), (20, "worse")])
def test_success_rate_must_not_fall(failure_count, answer):
    successes = [False] * failure_count + [True] * (100 - failure_count), [True] * 100
    assert Comparison().judge([2] * 100, [1] * 100, successes=successes).answer == answer


def test_text_has_readable_digits():
    text = str(Comparison().judge([23_000 + 100 * index for index in range(10)], [19_180] * 10))
    assert "gain +4,270 (+" in text
    assert "23,450 against the source's 19,180" in text
    assert format_number(0.001234) == "0.00123"


@pytest.mark.parametrize("fields", [{"washout_steps": 5}, {"block_steps": 5, "washout_steps": 5}])
def test_washout_must_be_shorter_than_a_block(fields):
    with pytest.raises(ValueError, match="washout_steps=5"):
        Comparison(**fields)
