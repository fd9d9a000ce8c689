import json
import re

import gymnasium as gym
import numpy as np
import pytest
from imageio.v2 import mimread
from toy import Corridor
from typer.testing import CliRunner

from lispr_wrappers import evaluate_agent
from lispr_wrappers.cli import main
from lispr_wrappers.reporting import success_plots
from lispr_wrappers.reporting.video import LEARNER_COLOUR, SOURCE_COLOUR
from lispr_wrappers.training import survey

CONTROLLER = "--env", "Corridor-v0", "--source", "toy:stuck_at_two"
RECIPE = """
env: Corridor-v0
source: toy:stuck_at_two
algo: DQN
steps: 100
observation_names: [position (m)]
logs: {path: missing.csv, observations: cell, actions: move, reward: profit, terminated: done}
"""


@pytest.fixture
def quick_report(monkeypatch, tmp_path):
    monkeypatch.setattr(survey, "MAX_UPDATES", 2)
    monkeypatch.setattr(success_plots, "encode_figure", lambda figure: "")
    monkeypatch.chdir(tmp_path)


def run_command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.mark.usefixtures("quick_report")
def test_report_on_a_controller(tmp_path):
    result = run_command("report", *CONTROLLER, "--steps", 200, "--episodes", 5, "--json", "--out", "page.html")
    assert json.loads(result.stdout)["out"] == "page.html"
    assert "no learner here" in (tmp_path / "page.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("quick_report")
def test_report_from_logs_does_not_run_the_env(tmp_path, monkeypatch):
    for method in ("reset", "step"):
        monkeypatch.setattr(Corridor, method, None)
    (tmp_path / "recipe.yaml").write_text(RECIPE, encoding="utf-8")
    (tmp_path / "log.csv").write_text("cell,move,profit,done\n3,1,0,0\n4,1,1,1\n2,0,0,0\n2,0,0,0\n", encoding="utf-8")
    assert run_command("report", "--recipe", "recipe.yaml", "--logs", "log.csv").stdout == "Wrote report.html\n"
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "from 3 logged steps" in page
    assert "Maps over position (m)" in page
    arrays = {"observations": [4], "actions": [1], "rewards": [1], "next_observations": [4]}
    np.savez("log.npz", **arrays, terminations=[True], truncations=[False])
    assert json.loads(run_command("report", *CONTROLLER, "--logs", "log.npz", "--json").stdout)["verdict"] is None
    assert "missing.csv" in run_command("report", "--recipe", "recipe.yaml").stderr


@pytest.mark.usefixtures("quick_report")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "--env and one --source"),
        (("crippled-lander", "--dimensions", 0, 8), "from 0 to 7"),
        (("crippled-lander", "--logs", "log.npz"), "either an agent or --logs"),
        ((*CONTROLLER, "--logs", "log.csv"), "needs the names of its columns"),
    ],
)
def test_report_rejects_invalid_arguments(arguments, message):
    assert message in run_command("report", *arguments).stderr


def test_a_video_shows_who_acts_in_each_step(tmp_path):
    result = run_command("enjoy", "crippled-lander", "--episodes", 1, "--seed", 3, "--video", tmp_path / "lander.mp4")
    steps, by_source = map(int, re.search(r"in (\d+) steps, (\d+) by", result.stdout).groups())
    bars = np.array([frame[4, 4] for frame in mimread(tmp_path / "lander.mp4", memtest=False)], int)
    blue = abs(bars - SOURCE_COLOUR).sum(axis=1) < abs(bars - LEARNER_COLOUR).sum(axis=1)
    assert (len(blue), blue.sum()) == (steps, by_source)
    assert 0 < by_source < steps


def test_a_window_plays_the_episodes_of_an_evaluation(monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    monkeypatch.setitem(gym.make("LunarLander-v3").unwrapped.metadata, "render_fps", 10_000)
    shown = json.loads(run_command("enjoy", "crippled-lander", "--episodes", 1, "--json").stdout)["returns"]
    assert shown == pytest.approx(evaluate_agent("crippled-lander", episodes=1).policy.returns, abs=10)
