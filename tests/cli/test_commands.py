import json
import shutil
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from toy import Corridor, go_right, train_model
from typer.testing import CliRunner

from lispr_wrappers import StudentWrapper
from lispr_wrappers.cli import main

CONTROLLER = """
import ctypes, toy
print("loading my controller")
ctypes.CDLL(None).printf(b"and my simulator")
def act(cell):
    return int(cell != 2)
"""
RECIPE = """
env: Corridor-v0
source: my_controller:act
algo: DQN
steps: 1200
hyperparameters: {gamma: 0.9, learning_rate: 5e-3, target_update_interval: 50, buffer_size: 1e4}
"""


def run_command(*arguments):
    return CliRunner().invoke(main, [str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, pytestconfig):
    """A user's directory, after `lispr train` in a subprocess."""
    directory = tmp_path_factory.mktemp("user")
    shutil.copy(pytestconfig.rootpath / "tests" / "toy.py", directory)
    (directory / "my_controller.py").write_text(CONTROLLER)
    (directory / "recipe.yaml").write_text(RECIPE)
    command = [sys.executable, "-P", "-m", "lispr_wrappers", "train", "recipe.yaml", "--out", "agent", "--json"]
    return directory, subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)


@pytest.fixture
def user(trained, tmp_path, monkeypatch):
    shutil.copytree(trained[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_controller", raising=False)
    return tmp_path


def test_train_then_evaluate(trained, user):
    summary = json.loads(trained[1].stdout)
    assert (summary["steps"], summary["verdict"], summary["policy"]["success_rate"]) == (1200, "better", 1)
    assert "1200/1200" in trained[1].stderr
    result = run_command("evaluate", "agent", "--source", "my_controller:act", "--json")
    assert result.exit_code == 0
    assert json.loads(result.stdout).items() <= summary.items()
    assert "Verdict: better" in run_command("evaluate", "agent", "--source", "my_controller:act", "--seed", 5).stdout
    assert run_command("evaluate", "agent", "--source", "my_controller:act", "--episodes", 2).exit_code == 3


def test_a_run_is_resumed_but_never_overwritten(user):
    before = (user / "agent" / "manifest.json").read_bytes()
    for arguments, message in (((), "--resume"), (("--resume", "--seed", 1), "another seed")):
        result = run_command("train", "recipe.yaml", "--out", "agent", *arguments)
        assert (result.exit_code, message in result.stderr) == (2, True)
    assert (user / "agent" / "manifest.json").read_bytes() == before
    assert (
        "Trained with 1,300 steps"
        in run_command("train", "recipe.yaml", "--out", "agent", "--resume", "--steps", 1300).stdout
    )
    assert len(list(user.glob("agent/logs/*/progress.csv"))) == 2


def test_code_named_in_an_agent_is_not_imported(user):
    result = run_command("evaluate", "agent")
    assert (result.exit_code, "--source" in result.stderr) == (2, True)
    manifest = user / "agent" / "manifest.json"
    manifest.write_text(manifest.read_text().replace("Corridor-v0", "my_controller:Corridor-v0"))
    assert "--env" in run_command("evaluate", "agent", "--source", "toy:go_right").stderr
    assert "my_controller" not in sys.modules


def test_a_worse_agent_fails_the_command(tmp_path):
    lispr = train_model("PPO", StudentWrapper(Corridor(), go_right, threshold=float("inf")), learning_rate=0)
    lispr.model.policy.action_net.bias.data[0] = 9
    lispr.latest_policy.save(tmp_path)
    result = run_command("evaluate", tmp_path, "--source", "toy:go_right", "--env", "Corridor-v0", "--json")
    assert (result.exit_code, json.loads(result.stdout)["verdict"]) == (4, "worse")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--source", "nowhere:act"], "Cannot import the source"),
        (["--source", "toy:idle"], "expected shape (2,)"),
        (["--env", "Pendulm-v1"], "Pendulum"),
        (["--algo", "DQN"], "only supports"),
        (["--steps", "0"], "steps: Input should be greater than 0"),
        (["--preset", "papr"], "paper"),
    ],
)
def test_bad_input_is_one_error_and_writes_no_manifest(arguments, message, tmp_path):
    result = run_command("train", "crippled-lander", "--out", tmp_path, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not list(tmp_path.rglob("manifest.json"))


def test_a_short_zoo_run_saves_the_source_and_reports_it(tmp_path):
    result = run_command("train", "crippled-lander", "--out", tmp_path, "--steps", 10, "--episodes", 2)
    assert "the agent is the source" in result.stdout
    result = run_command("evaluate", tmp_path, "--episodes", 2, "--json")
    scores = json.loads(result.stdout)
    assert (result.exit_code, scores["verdict"]) == (0, "identical")
    assert scores["policy"] == scores["source"]
    assert "success_rate" not in scores["policy"]


def test_help_does_not_import_torch():
    code = "import sys, lispr_wrappers.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize(
    ("make_env", "expected_return"),
    [
        (lambda: gym.make("Corridor-v0", reward=7), 7),
        (lambda: gym.make("Corridor-v0", reward=np.float32(7)), None),
        (lambda: gym.wrappers.TransformReward(gym.make("Corridor-v0"), lambda reward: -reward), None),
    ],
)
def test_the_env_is_rebuilt_exactly_or_not_at_all(make_env, expected_return, tmp_path):
    train_model("PPO", StudentWrapper(make_env(), go_right), 32).main_policy.save(tmp_path)
    result = run_command("evaluate", tmp_path, "--source", "toy:go_right", "--episodes", 2, "--json")
    if expected_return is None:
        assert "cannot be rebuilt" in result.stderr
    else:
        assert json.loads(result.stdout)["source"]["mean_return"] == expected_return
