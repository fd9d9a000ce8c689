import errno
import json
import signal

import gymnasium as gym
import numpy as np
import pytest
from toy import Clock
from typer.testing import CliRunner

from lispr_wrappers import Recipe, train
from lispr_wrappers.cli import main
from lispr_wrappers.training import checkpoint

pytestmark = pytest.mark.usefixtures("quick_fit")
RECIPE = """
env: Plant-v0
source: toy:idle
algo: SAC
steps: 40
checkpoint_every: 16
evidence: {tolerance: 0.25, alpha: 0.01}
env_kwargs: {rewards: {1: 3.0, 2: .inf}}
hyperparameters: {learning_starts: 100, buffer_size: 100, policy_kwargs: {net_arch: [4]}}
"""


class Plant(Clock):
    """Records its instances and actions, and calls `hooks[n]` in its step with index n."""

    def __init__(self, rewards):
        super().__init__(reward=min(rewards[1], rewards[2]))
        Plant.instance_count += 1
        self.step_count = 0

    def step(self, action):
        Plant.actions.append(float(action[0]))
        Plant.hooks.pop(self.step_count, lambda: None)()
        self.step_count += 1
        return super().step(action)


gym.register("Plant-v0", Plant)


@pytest.fixture(autouse=True)
def _write_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    Plant.instance_count, Plant.hooks, Plant.actions = 0, {}, []


def run_train(*flags):
    return CliRunner().invoke(main, ["train", "recipe.yaml", "--out", "run", "--episodes", "2", "--json", *flags])


def run_evaluate(*flags):
    result = CliRunner().invoke(main, ["evaluate", "run", "--source", "toy:idle", "--episodes", "2", "--json", *flags])
    return json.loads(result.stdout)


def raise_disk_full(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


def raise_broken_pipe():
    raise BrokenPipeError("The simulator process died.")


def test_training_and_evaluation_each_open_one_env():
    assert train(Recipe.load("recipe.yaml"), "run", episodes=3).evaluation.source.returns == [15] * 3
    assert Plant.instance_count == 1
    assert run_evaluate()["source"]["returns"] == [15] * 2
    assert Plant.instance_count == 2


def test_evaluate_uses_the_recipe_unless_a_flag_overrides_it():
    run_train()
    assert run_evaluate()["test"].items() >= {"tolerance": 0.25, "alpha": 0.01}.items()
    assert run_evaluate("--tolerance", "0")["test"].items() >= {"tolerance": 0, "alpha": 0.01}.items()


def test_concurrent_run_in_the_same_directory_is_refused():
    def start_second_run():
        with pytest.raises(FileExistsError, match="Another run is training"):
            train(Recipe.load("recipe.yaml"), "run", resume=True)

    Plant.hooks[20] = start_second_run
    assert train(Recipe.load("recipe.yaml"), "run", episodes=1).steps == 40
    assert not Plant.hooks


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, None])
def test_signal_or_env_failure_loses_no_steps(signal_number, tmp_path):
    Plant.hooks[23] = raise_broken_pipe if signal_number is None else lambda: signal.raise_signal(signal_number)
    result = run_train()
    assert result.exit_code == (128 + signal_number if signal_number else 2)
    assert "Saved the checkpoint of step 23" in result.stderr
    assert (tmp_path / "run" / "manifest.json").exists()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert json.loads(run_train("--resume").stdout)["steps"] == 40
    assert (tmp_path / "run" / "logs" / "from-step-23").exists()


def test_signal_during_a_save_is_deferred(monkeypatch):
    def write_after_signal(*arguments, write_model=checkpoint._write_model):
        signal.raise_signal(signal.SIGTERM)
        write_model(*arguments)

    monkeypatch.setattr(checkpoint, "_write_model", write_after_signal)
    assert "Saved the checkpoint of step 16" in run_train().stderr


def test_agent_is_saved_when_no_checkpoint_can_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "save_replay_buffer", raise_disk_full)
    result = run_train()
    assert (result.exit_code, "No space left" in result.stderr, "Saved the agent" in result.stderr) == (2, True, True)
    assert json.loads((tmp_path / "run" / "manifest.json").read_bytes())["info"]["steps"] == 40
    assert not list((tmp_path / "run" / "checkpoint").iterdir())
    assert "no checkpoint to resume" in run_train("--resume").stderr


def test_resume_does_not_restart_a_run_that_was_killed_before_its_first_checkpoint(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "recipe.json").write_text(Recipe.load("recipe.yaml").model_dump_json())
    assert "Omit --resume" in run_train("--resume").stderr
    assert run_train().exit_code == 0


def test_resume_accepts_a_format_1_recipe_but_no_changed_value(tmp_path):
    run_train()
    path = tmp_path / "run" / "recipe.json"
    stored = json.loads(path.read_bytes()) | {"env_kwargs": {"rewards": {"1": 3.0, "2": "Infinity"}}}
    path.write_text(json.dumps({key: value for key, value in stored.items() if key not in ("policy", "logs")}))
    assert run_train("--resume").exit_code == 0
    (tmp_path / "recipe.yaml").write_text(RECIPE.replace("3.0", "4.0").replace("0.25", "0.5"))
    assert "another evidence, env_kwargs" in run_train("--resume").stderr


def test_shared_run_is_resumed_only_with_trust(tmp_path, monkeypatch):
    run_train()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "other user"))
    assert "--trust" in run_train("--resume", "--steps", "48").stderr
    assert json.loads(run_train("--resume", "--steps", "48", "--trust").stdout)["steps"] == 48


def is_nonnegative(observation, action):
    return action[0] >= 0


def test_safety_flags_limit_the_actions_and_evaluate_needs_the_check(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE + "settings: {priming: 0, harm_limit: null}")
    flags = "--is-safe", f"{__name__}:is_nonnegative"
    assert run_train(*flags, "--max-deviation", "0.01").exit_code == 0
    assert 0 == min(Plant.actions) < max(Plant.actions) <= 0.0100001
    assert "--is-safe" in CliRunner().invoke(main, ["evaluate", "run", "--source", "toy:idle"]).stderr
    assert run_evaluate(*flags)["source"]["mean_return"] == 15


def test_logs_reach_the_callback(tmp_path):
    zeros, ends = np.zeros((10, 1), np.float32), np.arange(10) % 5 == 4
    arrays = {"observations": zeros, "next_observations": zeros, "actions": zeros, "rewards": np.full(10, 3.0)}
    np.savez("logs.npz", **arrays, terminations=np.zeros(10, bool), truncations=ends)
    assert "missing.npz" in run_train("--logs", "missing.npz").stderr
    assert run_train("--logs", "logs.npz", "--resume").exit_code == 0
    assert json.loads((tmp_path / "run/checkpoint/manifest.json").read_bytes())["progress"]["logged_steps"] == 10
