import html
import re

import gymnasium as gym
import numpy as np
import pytest
from matplotlib.text import Text
from toy import Clock, Corridor, Probe, idle, make_constant_source, stuck_at_two

from lispr_wrappers import Source, evaluate_agent, open_agent, survey, write_report
from lispr_wrappers.recipes.saved import LoadedAgent
from lispr_wrappers.reporting import success_plots
from lispr_wrappers.reporting.metrics import compute_metrics
from lispr_wrappers.reporting.traces import record_traces
from lispr_wrappers.reporting.variables import get_action_variables


class MeteredClock(Clock):
    def __init__(self):
        super().__init__()
        self.info = {"mode": "auto", "image": np.zeros((9, 9))}

    def step(self, action):
        *result, _ = super().step(action)
        self.info |= {"energy": self.time, "alarm": {"high": np.bool_(self.time == 5)}, "flow": np.array([1, np.nan])}
        return *result, self.info


gym.register("Clock-v0", Clock)
gym.register("MeteredClock-v0", MeteredClock, disable_env_checker=True)
gym.register("Probe-v0", Probe, disable_env_checker=True)


@pytest.fixture
def quick_survey(monkeypatch):
    monkeypatch.setattr("lispr_wrappers.training.survey.MAX_UPDATES", 1)


def test_report_is_one_page_with_the_scores_of_an_evaluation(tmp_path):
    names = {"observation_names": ["$\\x$ <i> (m)", "y (m)", *"abcdef"], "action_names": ["main $_$", "side"]}
    evaluation = write_report(open_agent("crippled-lander"), tmp_path / "new/page.html", 2, dimensions=[0, 1], **names)
    assert evaluation == evaluate_agent("crippled-lander", episodes=2)
    page = (tmp_path / "new/page.html").read_text(encoding="utf-8")
    assert str(evaluation.verdict) in html.unescape(page)
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"] * 6
    assert ("What did it change?" in page, "main $_$" in page, "<i>" in page) == (True, True, False)


def test_survey_shows_where_the_controller_fails():
    policy = survey(Corridor(), stuck_at_two, 600, gamma=0.9)
    cells = np.arange(5)
    np.testing.assert_allclose(policy.success(cells, cells != 2), [0, 0, 0, 0.9, 1], atol=0.05)


def test_survey_of_logs_estimates_the_source_and_not_the_logged_policy():
    # An operator moved right at cell 2, where the source stands still.
    steps = np.array([[1, 1, 0, 2, 0], [2, 1, 0, 3, 0], [3, 1, 0, 4, 0], [4, 1, 1, 4, 1], [2, 0, 0, 2, 0]] * 120).T
    names = "observations", "actions", "rewards", "next_observations", "terminations"
    env = Corridor()
    policy = survey(env, stuck_at_two, gamma=0.5, logs=dict(zip(names, steps, strict=True), truncations=0 * steps[0]))
    np.testing.assert_allclose(policy.success(np.arange(1, 5), [1, 0, 1, 1]), [0, 0, 0.5, 1], atol=0.05)
    assert env.steps == 0


@pytest.mark.usefixtures("quick_survey")
@pytest.mark.parametrize(("observations", "label"), [("Dict", "position"), ("image", "step of the episode")])
def test_any_observations_are_reported_and_names_stay_text(observations, label, tmp_path, monkeypatch):
    texts = []
    monkeypatch.setattr(success_plots, "encode_figure", lambda figure: texts.extend(figure.findobj(Text)))
    probe = Probe(observations)
    policy = survey(probe, Source(make_constant_source(probe.action_space), name="<b>$x"), 200)
    write_report(LoadedAgent(policy, "Probe-v0", {"observations": observations}), tmp_path / "page.html", 2)
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert ("&lt;b&gt;$x" in page, "<b>" in page) == (True, False)
    assert any(text.get_text().startswith(label) and not text.get_parse_math() for text in texts)


@pytest.mark.usefixtures("quick_survey")
@pytest.mark.parametrize(("terminates", "gamma", "count"), [(True, 0.5, 5), (False, 0.5, 2), (False, 0.1, 3)])
def test_truncated_returns_bootstrap_from_the_last_estimate(terminates, gamma, count):
    agent = LoadedAgent(survey(Clock(terminates), idle, 200, gamma=gamma), "Clock-v0", {"terminates": terminates})
    (trace,), exponents = record_traces(agent, range(1), 0), np.arange(4, -1, -1)[:count]
    expected = (1 - gamma**exponents) / (1 - gamma) + gamma**exponents * (1 if terminates else trace.success[-1])
    np.testing.assert_allclose(trace.returns, [*expected, *[np.nan] * (5 - count)], rtol=1e-6)
    weight = success_plots.plot_calibration([trace], gamma)["bootstrap_weight"]
    assert weight == pytest.approx(0 if terminates else np.mean(gamma**exponents))


@pytest.mark.usefixtures("quick_survey")
def test_metrics_of_actions_and_numeric_info_entries():
    agent = LoadedAgent(survey(Clock(), idle, 200), "MeteredClock-v0", {})
    first, second = record_traces(agent, range(2), 0)
    traces = [first._replace(actions=np.array([[0.0], [1], [0], [1], [0]])), second._replace(actions=np.ones((5, 1)))]
    metrics = compute_metrics(traces, get_action_variables(Clock.action_space, ["valve"]))
    assert metrics["valve", "mean absolute change between steps"] == 0.5
    means = {quantity: value for (quantity, statistic), value in metrics.items() if statistic == "mean"}
    assert means == {"valve": 0.7, "info: energy": 3, "info: alarm.high": 0.2, "info: flow[0]": 1}
    assert metrics["info: energy", "mean of each episode's last value"] == 5
    switching = first._replace(actions=np.array([[0.0], [1], [9], [9], [9]]), source_acted=np.arange(5) < 2)
    metrics = compute_metrics([switching], get_action_variables(Clock.action_space, ["valve"]))
    assert metrics["valve", "the same, without switches of option"] == pytest.approx(1 / 3)
    assert metrics["option", "share of steps with a switch to or from the source"] == 0.25
