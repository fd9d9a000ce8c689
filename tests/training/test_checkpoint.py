import hashlib
import json
import pickle
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy import (
    RANDOM_OPTION,
    UNIT,
    Clock,
    Corridor,
    Probe,
    get_stored_rows,
    idle,
    make_constant_source,
    make_corridor_learner,
    make_model,
    stuck_at_two,
    train_model,
)

from lispr_wrappers import (
    Checkpoints,
    MainValue,
    RecoveryWrapper,
    SourceError,
    StudentWrapper,
    SuccessPredictorCallback,
    load_checkpoint,
    save_checkpoint,
)
from lispr_wrappers.storage.signatures import get_key_path


@pytest.fixture(autouse=True)
def _use_temporary_key(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))


RESUME = """
import sys
import gymnasium as gym
from stable_baselines3 import DQN
from toy import stuck_at_two
from lispr_wrappers import StudentWrapper, load_checkpoint, save_checkpoint
model, lispr = load_checkpoint(sys.argv[1], DQN, StudentWrapper(gym.make("Corridor-v0"), stuck_at_two))
assert not lispr.main_policy.is_source
model.learn(150, callback=lispr, reset_num_timesteps=False)
save_checkpoint(sys.argv[1], lispr)
"""


def test_a_run_resumes_in_a_new_process(tmp_path):
    first = SuccessPredictorCallback()
    make_corridor_learner().learn(1200, callback=[first, Checkpoints(first, tmp_path)])
    subprocess.run([sys.executable, "-c", RESUME, tmp_path], check=True, cwd=Path(__file__).parents[1])
    model, lispr = load_checkpoint(tmp_path, DQN, StudentWrapper(gym.make("Corridor-v0"), stuck_at_two))
    assert model.num_timesteps == model.replay_buffer.size() == len(get_stored_rows(lispr)) == 1350
    assert (get_stored_rows(lispr)[:1200] == get_stored_rows(first)).all()
    assert not get_stored_rows(lispr)[1200:]["source_acted"].all()  # No second priming.
    assert lispr.progress.episodes > first.progress.episodes
    assert lispr.progress.evidence.verdicts.keys() >= first.progress.evidence.verdicts.keys()


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize(("wrapper", "algorithm"), [(StudentWrapper, SAC), (RecoveryWrapper, PPO)])
def test_state_is_restored_exactly(wrapper, algorithm, tmp_path):
    def make_env():
        return VecNormalize(make_vec_env(Probe, 2, wrapper_class=wrapper, wrapper_kwargs={"source": lambda _: [1, 1]}))

    saved = train_model(algorithm.__name__, make_env(), 300)
    save_checkpoint(tmp_path, saved)
    model, loaded = load_checkpoint(tmp_path, algorithm, make_env())
    saved.progress.evidence.request_monitoring()  # As every resume does.
    for lispr in (saved, loaded):
        lispr.progress.trainer.update(lispr.progress.buffer)  # Equal only with the same optimiser state and generator.
    np.testing.assert_equal(loaded.progress.get_state(), saved.progress.get_state())
    np.testing.assert_equal(model.env.obs_rms.mean, saved.model.env.obs_rms.mean)
    model.learn(32, callback=loaded, reset_num_timesteps=False)
    assert loaded.true_steps > saved.true_steps


@pytest.mark.usefixtures("quick_fit")
def test_an_n_step_return_does_not_cross_the_resume(tmp_path):
    save_checkpoint(tmp_path, train_model("SAC", StudentWrapper(Clock(length=None), idle), 8, n_steps=3))
    model, lispr = load_checkpoint(tmp_path, SAC, StudentWrapper(Clock(length=None, reward=-100), idle))
    model.learn(8, callback=lispr, reset_num_timesteps=False)
    assert model.replay_buffer._get_samples(np.array([7])).rewards.item() == 1


@pytest.mark.usefixtures("quick_fit")
def test_periods_count_environment_steps_and_a_failing_source_leaves_the_checkpoint_intact(tmp_path):
    def source(env, observation):
        return np.nan if env.unwrapped.time == 35 else 0

    def make_env():
        return make_vec_env(lambda: StudentWrapper(Clock(length=None), source, **RANDOM_OPTION), 4)

    lispr = SuccessPredictorCallback()
    model = make_model("SAC", make_env(), train_freq=1)
    with pytest.raises(SourceError):
        model.learn(1000, callback=[lispr, Checkpoints(lispr, tmp_path, every=40)])
    assert load_checkpoint(tmp_path, SAC, make_env())[1].true_steps == 120


@pytest.mark.parametrize(
    ("algorithm", "make_env", "message"),
    [
        (PPO, lambda: StudentWrapper(Clock(), idle), "of SAC, not PPO"),
        (SAC, lambda: RecoveryWrapper(Clock(), idle), "Wrap it as before"),
        (SAC, lambda: StudentWrapper(Clock(), lambda _: [0.5]), "does not behave as the controller"),
        (SAC, lambda: VecNormalize(make_vec_env(lambda: StudentWrapper(Clock(), idle))), "without VecNormalize"),
        (SAC, lambda: make_vec_env(lambda: StudentWrapper(Clock(), idle), 2), "n_envs=1, but the env has n_envs=2"),
    ],
)
def test_another_configuration_is_refused(algorithm, make_env, message, tmp_path):
    save_checkpoint(tmp_path, train_model("SAC", StudentWrapper(Clock(), idle), 8))
    with pytest.raises(ValueError, match=message):
        load_checkpoint(tmp_path, algorithm, make_env())


def test_explicit_margin_that_differs_is_refused(tmp_path):
    save_checkpoint(tmp_path, train_model("SAC", StudentWrapper(Clock(), idle, threshold="main_value"), 8))
    with pytest.raises(ValueError, match="margin=3"):
        load_checkpoint(tmp_path, SAC, StudentWrapper(Clock(), idle, threshold=MainValue(margin=3)))


@pytest.mark.usefixtures("quick_fit")
def test_first_observation_after_a_resume_is_standardized(tmp_path):
    def make_env():
        return StudentWrapper(Probe(spaces.Box(300, 400, (1,)), UNIT), idle)

    save_checkpoint(tmp_path, train_model("SAC", make_env()))
    assert np.abs(load_checkpoint(tmp_path, SAC, make_env())[0].env.reset()).max() < 3


def make_clock_env():
    return StudentWrapper(Clock(), idle)


@pytest.mark.parametrize(
    ("observations", "arguments"),
    [
        ("vector", {"n_steps": 3}),
        ("vector", {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}}),
        ("vector", {"buffer_size": 8}),
        ("Dict", {}),
        ("goal", {"replay_buffer_class": HerReplayBuffer, "buffer_size": 20_000}),
    ],
)
def test_buffer_file_follows_the_steps_and_restores_every_row(observations, arguments, tmp_path):
    def make_env():
        env = Probe(observations)
        return StudentWrapper(env, make_constant_source(env.action_space))

    def get_arrays(buffer):
        return {name: value for name, value in vars(buffer).items() if isinstance(value, np.ndarray | dict)}

    saved = train_model("SAC", make_env(), 14, **{"buffer_size": 100_000, "train_freq": 1} | arguments)
    save_checkpoint(tmp_path, saved)
    assert next(tmp_path.glob("*replay_buffer.pkl")).stat().st_size < 20_000
    with warnings.catch_warnings(action="error"):
        model, _ = load_checkpoint(tmp_path, SAC, make_env())
    expected = get_arrays(saved.model.replay_buffer)
    if arguments.get("n_steps") or observations == "goal":  # A resume marks the last episode as truncated.
        del expected["timeouts"]
    np.testing.assert_equal({name: get_arrays(model.replay_buffer)[name] for name in expected}, expected)
    assert len(model.replay_buffer.sample(4).rewards) == 4


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize("env_counts", [(2, 1), (1, 2)])
def test_on_policy_run_resumes_with_another_env_count(env_counts, tmp_path):
    save_checkpoint(tmp_path, train_model("PPO", make_vec_env(make_clock_env, env_counts[0])))
    model, lispr = load_checkpoint(tmp_path, PPO, make_vec_env(make_clock_env, env_counts[1]))
    model.learn(64, lispr, reset_num_timesteps=False)
    assert lispr.progress.steps == 128


def test_checkpoint_with_another_key_needs_trust(tmp_path):
    save_checkpoint(tmp_path, train_model("SAC", make_clock_env(), 8))
    assert get_key_path().stat().st_mode & 0o077 == 0
    get_key_path().write_text("the key of another user")
    with pytest.raises(PermissionError, match="not signed with your key"):
        load_checkpoint(tmp_path, SAC, make_clock_env())
    assert load_checkpoint(tmp_path, SAC, make_clock_env(), trust=True)[0].num_timesteps == 8


class CreatesFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("keeps_signature", [True, False])
@pytest.mark.parametrize("role", ["replay_buffer.pkl", "model.zip"])
def test_replaced_pickle_never_runs(role, keeps_signature, tmp_path):
    lispr, marker = train_model("SAC", make_clock_env(), 8), CreatesFile(tmp_path / "marker")
    save_checkpoint(tmp_path, lispr)
    lispr.model.marker = marker
    lispr.model.save(tmp_path / "model.zip")
    content = (tmp_path / role).read_bytes() if role == "model.zip" else pickle.dumps(marker)
    manifest = json.loads((tmp_path / "manifest.json").read_bytes()) | ({} if keeps_signature else {"signature": None})
    digest = manifest["files"][role] = hashlib.sha256(content).hexdigest()
    (tmp_path / f"{digest[:16]}-{role}").write_bytes(content)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(PermissionError, match="--trust"):
        load_checkpoint(tmp_path, SAC, make_clock_env())
    assert not marker.path.exists()


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize("name", ["PPO", "A2C", "TQC", "RecurrentPPO"])
def test_checkpoint_is_saved_and_resumed_without_a_writable_key(name, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "file"))
    lispr = train_model(name, make_clock_env(), 32)
    save_checkpoint(tmp_path, lispr)
    assert load_checkpoint(tmp_path, type(lispr.model), make_clock_env())[0].num_timesteps == 32


def test_checkpoint_of_another_run_is_replaced_only_with_overwrite(tmp_path):
    save_checkpoint(tmp_path, train_model("SAC", make_clock_env(), 8))
    save_checkpoint(tmp_path, load_checkpoint(tmp_path, SAC, make_clock_env())[1])
    other, model = SuccessPredictorCallback(), make_model("SAC", make_clock_env())
    with pytest.raises(FileExistsError, match="another run"):
        model.learn(16, [other, Checkpoints(other, tmp_path)])
    assert model.num_timesteps == 0
    with pytest.raises(FileExistsError, match="another run"):
        save_checkpoint(tmp_path, other)
    save_checkpoint(tmp_path, train_model("SAC", make_clock_env(), 16), overwrite=True)
    assert load_checkpoint(tmp_path, SAC, make_clock_env())[0].num_timesteps == 16


def test_format_1_run_replaces_its_own_checkpoint_and_agent(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "format1", tmp_path / "run")
    env = StudentWrapper(Corridor(), stuck_at_two, members=2)
    model, lispr = load_checkpoint(directory / "checkpoint", DQN, env, save_path=directory / "agent")
    model.learn(2, [lispr, Checkpoints(lispr, directory / "checkpoint")], reset_num_timesteps=False)
    for kind in ("agent", "checkpoint"):
        assert json.loads((directory / kind / "manifest.json").read_bytes())["format_version"] == 2
