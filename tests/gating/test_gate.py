import numpy as np
import pytest
from pydantic import ValidationError
from toy import Probe, idle

from lispr_wrappers import (
    Advantage,
    BehaviourValue,
    Constant,
    EpsilonGreedy,
    LearnerValue,
    MainValue,
    OrnsteinUhlenbeck,
    PredictedGain,
    Schedule,
    Settings,
    StudentWrapper,
)
from lispr_wrappers.gating.exploration import NO_PERTURBATION
from lispr_wrappers.gating.gate import apply_dwell, in_initiation_set
from lispr_wrappers.gating.thresholds import ActionValues, Estimates, GateContext


def make_estimates(success, value, *actions):
    arrays = np.reshape([success, value, *actions], (-1, 1, 1))
    return Estimates(*arrays[:2], ActionValues(*arrays[2:]) if actions else None)


def test_the_initiation_set_includes_ties_the_tolerance_and_broken_estimates():
    success = np.array([1.0, 0.9, 0.5, np.nan])
    assert in_initiation_set(success, 1.0, 0.0).tolist() == [True, False, False, True]
    assert in_initiation_set(success, 1.0, 0.2).tolist() == [True, True, False, True]
    assert in_initiation_set(success, np.inf, 0.0).tolist() == [False, False, False, True]


def test_the_initiation_set_takes_plain_numbers():
    assert (in_initiation_set(1.0, 0.5, 0.0), in_initiation_set(0.0, 0.5, 0.0)) == (True, False)


@pytest.mark.parametrize(
    ("threshold", "level"),
    [
        (Constant(value=5), 5),
        (Schedule(start=0, end=8, steps=400), 2),
        (Schedule(start=0, end=8, steps=50), 8),
        (LearnerValue(), 2),
        (BehaviourValue(), 2),
        (Advantage(), 3),
    ],
)
def test_threshold_values(threshold, level):
    assert threshold.compute_level(make_estimates(1, 2, 3, 4, 7), GateContext(steps=100)) == level


def test_a_member_bootstraps_from_the_option_that_the_others_prefer():
    source, learner = np.zeros((3, 1)), np.array([[9.0], [-1.0], [-1.0]])
    assert MainValue().compute_state_value(ActionValues(source, source, learner)).ravel().tolist() == [0, -1, -1]


@pytest.mark.parametrize(
    ("given", "margin", "learner_acts"),
    [
        (make_estimates(0, 9, 0, 8, 9), 0.5, True),
        (
            make_estimates(0, 9, 0, 9, 8),
            0.5,
            False,
        ),  # There is much to gain, but the source's action is the better one.
        (make_estimates(0, 3, 0, 2, 3), 0.5, False),  # The gain is within the margin of 5.
        (make_estimates(0, 3, 0, 2, 3), 0.25, True),
        (make_estimates(0, 9), 0.5, True),
        (make_estimates(0, 3), 0.5, False),
    ],
)
def test_main_value_needs_a_clear_gain_and_the_better_action(given, margin, learner_acts):
    level = MainValue(margin=margin).compute_level(given, GateContext(spread=10.0))
    assert in_initiation_set(given.success[0], level, 0.0) != learner_acts


def make_gain_estimates(*gains):
    """One state in which the source is worth 0 and there is much to gain, with each member's gain from the proposal."""
    gains = np.reshape(gains, (-1, 1)).astype(float)
    return Estimates(0 * gains, 0 * gains + 9, ActionValues(gains, 0 * gains, gains))


@pytest.mark.parametrize(
    ("gains", "caution", "learner_acts"),
    [((1, 1, 1), 0.7, True), ((5, -1, -1), 0.7, False), ((5, -1, -1), 0.0, True), ((-5, 1, 1), -1.0, True)],
)
def test_caution_discounts_the_gain_by_the_members_deviation(gains, caution, learner_acts):
    assert (
        in_initiation_set(
            0.0, MainValue(caution=caution).compute_level(make_gain_estimates(*gains), GateContext()), 0.0
        )
        != learner_acts
    )


@pytest.mark.parametrize(
    ("gains", "context", "learner_acts"),
    [
        ((-1, -1), GateContext(), True),
        ((-2, -2), GateContext(), False),
        ((-2, -2), GateContext(spread=10.0), True),
        ((0.3, 0.3), GateContext(trust=0.0), False),
        ((0.3, 0.3), GateContext(can_terminate=True), True),
        ((-0.1, -0.1), GateContext(can_terminate=True), False),
        ((1.3, -0.7), GateContext(can_terminate=True), False),
        ((-9, -9), GateContext(can_terminate=True, ignores_source=True), True),
        ((np.nan, 1), GateContext(can_terminate=True, ignores_source=True), False),
    ],
)
def test_predicted_gain_is_stricter_with_termination_and_low_trust(gains, context, learner_acts):
    values = np.reshape(gains, (2, 1)).astype(float)
    assert (
        in_initiation_set(0.0, PredictedGain().compute_level(Estimates(0 * values, values), context), 0.0)
        != learner_acts
    )


@pytest.mark.parametrize(("minimum", "expected"), [(1, "SLSLLSLS"), (3, "SSSLLLLS")])
def test_dwell_delays_each_switch(minimum, expected):
    dwell_counts, acted = np.zeros(1, int), ""
    for choice in "SLSLLSLS":
        dwell_counts = apply_dwell(np.array([choice == "S"]), dwell_counts, minimum)
        acted += "S" if dwell_counts[0] > 0 else "L"
    assert acted == expected


def draw_perturbations(exploration, count=20_000):
    rng, perturbation = np.random.default_rng(0), NO_PERTURBATION
    return np.array([perturbation := exploration.draw_perturbation(perturbation, rng) for _ in range(count)])


def test_epsilon_greedy_forces_each_option_half_of_epsilon():
    drawn = draw_perturbations(EpsilonGreedy(epsilon=0.2))
    assert [np.mean(drawn == value) for value in (-np.inf, 0, np.inf)] == pytest.approx([0.1, 0.8, 0.1], abs=0.01)


def test_ornstein_uhlenbeck_noise_has_its_spread_and_memory():
    drawn = draw_perturbations(OrnsteinUhlenbeck(sigma=2, theta=0.1))
    assert drawn.std() == pytest.approx(2, rel=0.05)
    assert np.corrcoef(drawn[1:], drawn[:-1])[0, 1] == pytest.approx(0.9, abs=0.01)


def test_settings_take_shorthand_and_survive_json():
    settings = Settings(threshold=np.inf, exploration="ornstein_uhlenbeck")
    assert (settings.threshold, settings.exploration) == (Constant(value=np.inf), OrnsteinUhlenbeck())
    assert Settings.model_validate_json(settings.model_dump_json()) == settings


@pytest.mark.parametrize("bad", [{"treshold": 1}, {"threshold": np.nan}, {"threshold": "best"}, {"priming": -1}])
def test_bad_settings_are_refused_by_name(bad):
    with pytest.raises(ValidationError, match=next(iter(bad))):
        StudentWrapper(Probe(), idle, **bad)


def test_the_papers_preset_can_be_adjusted():
    settings = StudentWrapper(Probe(), idle, preset="paper", priming=7).settings
    assert (settings.threshold, settings.corrections, settings.priming) == (BehaviourValue(), False, 7)
