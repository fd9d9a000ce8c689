import numpy as np
import pytest
from gymnasium import spaces

from lispr_wrappers.reporting import correction_plots
from lispr_wrappers.reporting.corrections import explain_corrections
from lispr_wrappers.reporting.traces import Trace
from lispr_wrappers.reporting.variables import get_action_variables, get_observation_variables
from lispr_wrappers.spaces.observations import Observations

LEVELS = Observations(spaces.Box(0.0, 40.0, (4,)))
NAMES = ["level 1 (cm)", "level 2 (cm)", "setpoint 1 [cm]", "setpoint 2 (cm)"]
STATES = np.random.default_rng(0).normal(12, 1, (600, 4))
ERRORS = STATES[:, 2:] - STATES[:, :2]


def make_trace(source_actions, actions, states=STATES):
    fields = {"states": states, "source_actions": source_actions, "actions": actions, "rewards": np.zeros(len(states))}
    return Trace(**dict.fromkeys(Trace._fields) | fields)


def get_labels(figure):
    return [(axes.get_xlabel(), axes.get_ylabel().replace("\n", " ")) for axes in figure.axes]


@pytest.fixture(autouse=True)
def return_figures(monkeypatch):
    monkeypatch.setattr(correction_plots, "encode_figure", lambda figure: figure)


@pytest.mark.parametrize(
    ("names", "expected"), [(NAMES, "setpoint 2 − level 2 (cm)"), ([], "observation[3] − observation[1]")]
)
def test_low_gain_of_the_second_loop_is_found(names, expected):
    source_actions = [0.5, 0.15] * ERRORS + 0.1 * ERRORS.cumsum(axis=0)
    trace = make_trace(source_actions, source_actions + [0, 0.6] * ERRORS)
    actions = get_action_variables(spaces.Box(-10.0, 10.0, (2,)))
    first, second = explain_corrections([trace], get_observation_variables(LEVELS, names), actions)
    best = second.explanations[0]
    assert (first.explanations, best.regressor.variable.label) == ([], expected)
    assert (best.slope, second.source_gain) == pytest.approx((0.6, 0.15), rel=1e-6)


@pytest.mark.parametrize(("slope", "expected"), [(0.6, "setpoint 2 − level 2"), (0, "level 1")])
def test_fits_omit_unchanged_steps_unless_the_correction_is_constant(slope, expected):
    values = (STATES[:, :1] > 12) * (slope * ERRORS[:, 1:] - 5)
    variables = get_observation_variables(LEVELS, NAMES), get_action_variables(spaces.Box(-9.0, 9.0, (1,)))
    (correction,) = explain_corrections([make_trace(0 * values, values)], *variables)
    assert correction.explanations[0].regressor.variable.name == expected
    assert correction.explanations[0].explained_variance > 0.9


def test_quantities_with_different_units_are_not_subtracted():
    observations = get_observation_variables(LEVELS, ["a (cm)", "b (K)", "c (V)", "d (s)"])
    trace = make_trace(0 * ERRORS[:, :1], ERRORS[:, :1])
    (correction,) = explain_corrections([trace], observations, get_action_variables(spaces.Box(-9.0, 9.0, (1,))))
    assert {item.regressor.variable.name for item in correction.explanations} == {"a", "c"}


def test_discrete_correction_is_a_nonlinear_indicator():
    trace = make_trace(np.zeros((600, 1)), 2.0 * (abs(STATES[:, 1:2] - 12) > 1))
    actions = get_action_variables(spaces.Discrete(3), ["mode"])
    (correction,) = explain_corrections([trace], get_observation_variables(LEVELS, NAMES), actions)
    assert set(correction.values) == {0, 1}
    labels = get_labels(correction_plots.plot_corrections([trace], [correction]))
    assert labels[0] == ("level 2 (cm)", "share of steps with mode changed")
    assert labels[2] == ("source's mode", "agent's mode")


def test_many_actions_with_image_observations_plot_the_largest_corrections():
    trace = make_trace(np.zeros((600, 20)), ERRORS[:, :1] * np.arange(20), STATES[:, :0])
    corrections = explain_corrections([trace], [], get_action_variables(spaces.Box(-99.0, 99.0, (20,))))
    assert corrections[1].explanations[0].regressor.variable.name == "step of the episode"
    labels = [label for _, label in get_labels(correction_plots.plot_episode(trace, trace, corrections))]
    assert labels == [*(f"action[{index}]" for index in range(16, 20)), "cumulative reward"]


def test_name_count_must_match_the_space():
    with pytest.raises(ValueError, match="Expected 4 observation_names"):
        get_observation_variables(LEVELS, NAMES[:3])
