import re

import numpy as np
import pytest

from lispr_wrappers.envs.process import PIController, StirredReactor
from lispr_wrappers.evaluation.rollouts import Outcome
from lispr_wrappers.reporting import correction_plots, report, success_plots
from lispr_wrappers.reporting.corrections import explain_corrections, list_regressors
from lispr_wrappers.reporting.loops import fit_loops
from lispr_wrappers.reporting.traces import Trace
from lispr_wrappers.reporting.variables import get_action_variables, get_observation_variables
from lispr_wrappers.spaces.observations import Observations

ENV, SOURCE_GAIN = StirredReactor(), 0.03
NAMES = ["outlet (mol/m³)", "reactor (K)", "jacket (K)", "feed (K)", "setpoint (mol/m³)"]
OBSERVATIONS = get_observation_variables(Observations(ENV.observation_space), NAMES)
ACTIONS = get_action_variables(ENV.action_space, ["coolant (K)"])


def run_episode(seed, gain_ratio=1, offset=0, source_period=7):
    """A reverse-acting PI loop, whose gain and offset an agent changes except at every `source_period`-th step."""
    source = PIController([0], [4], gain=-SOURCE_GAIN, integral_steps=20, action_range=(285, 295.0, 302))
    (observation, _), rows = ENV.reset(seed=seed), []
    for step in range(60):
        source_action = source(observation)
        correction = (gain_ratio - 1) * SOURCE_GAIN * (observation[0] - observation[4]) + offset
        action = source_action + correction * (step % source_period > 0)
        next_observation, reward, *_ = ENV.step(action)
        rows.append((observation, action, source_action, action[0] == source_action[0], reward, reward, reward))
        observation = next_observation
    return Trace(seed, Outcome(0.0, 60, 0, {}), *map(np.array, zip(*rows, strict=True)), {})


def run_episodes(**agent):
    return [run_episode(seed, **agent) for seed in range(4)]


def fit_agent_loops(**agent):
    traces = run_episodes(**agent)
    return fit_loops(explain_corrections(traces, OBSERVATIONS, ACTIONS), traces, run_episodes())


@pytest.mark.parametrize("gain_ratio", [4, 0.5, -0.5])
def test_gain_and_offset_are_recovered_in_closed_loop_despite_switching(gain_ratio):
    (loop,) = fit_agent_loops(gain_ratio=gain_ratio, offset=-1)
    assert loop.error.label == "outlet − setpoint (mol/m³)"
    expected = SOURCE_GAIN, gain_ratio * SOURCE_GAIN, -1
    assert (loop.source_gain, loop.policy_gain, loop.offset) == pytest.approx(expected, rel=1e-3)


def test_offset_alone_is_not_a_change_of_gain():
    (loop,) = fit_agent_loops(offset=2)
    assert (loop.policy_gain, loop.offset) == (None, pytest.approx(2))


def test_gain_needs_consecutive_changed_steps():
    assert fit_agent_loops(gain_ratio=4, source_period=2) == []


def test_higher_gain_reduces_the_rms_error():
    source_error, policy_error = fit_agent_loops(gain_ratio=4)[0].rms_errors
    assert policy_error < source_error


@pytest.mark.parametrize(
    ("gain_ratio", "expected"),
    [(4, "was too low.</b> The agent acts like the source with gain × 4 on"), (1, "no consistent change of gain")],
)
def test_page_states_the_gain_and_agrees_with_its_plots(gain_ratio, expected, tmp_path, monkeypatch):
    figures = []
    for module in (correction_plots, success_plots):
        monkeypatch.setattr(module, "encode_figure", figures.append)
    traces = run_episodes(gain_ratio=gain_ratio, offset=1), run_episodes()
    changes = report._describe_changes(*traces, OBSERVATIONS, ACTIONS)
    variables = {"is_log": False, "gamma": 0.9, "verdict": {"passed": True}, **changes}
    report._write_page(tmp_path / "page.html", *traces, list_regressors(OBSERVATIONS), ACTIONS, **variables)
    page = " ".join((tmp_path / "page.html").read_text(encoding="utf-8").split())
    assert expected in page
    cells = re.findall(r"<td>(\d+%)</td> <td>(\S+) K per", page)
    titles = [axes.get_title() for axes in figures[1].axes[:2]]
    assert titles == [f"slope {slope}, explains {share}" for share, slope in cells]
