"""Runs the table in docs/learners.md."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from toy import ACTIONS, RANDOM_OPTION, MaskedProbe, Probe, get_stored_rows, make_constant_source, train_model

from lispr_wrappers import MainPolicy, StudentWrapper
from lispr_wrappers.recipes.recipe import ALGORITHMS, WRAPPERS

pytestmark = pytest.mark.usefixtures("quick_fit")

LINES = (Path(__file__).parents[2] / "docs" / "learners.md").read_text(encoding="utf-8").splitlines()
CELLS = [[cell.strip().split(", ") for cell in line.split("|")[1:-1]] for line in LINES if line.startswith("| ")]
ROWS = [row for row in CELLS if len(row) == 5][1:]


def list_cases(get_columns):
    """For each learner and wrapper, the fewest cases that use every value of both columns.

    The columns are offset differently each time, so that the learners cover different pairs of values.
    """
    cases, groups = [], [(row, wrapper) for wrapper in WRAPPERS for row in ROWS if wrapper in row[1]]
    for offset, (row, wrapper) in enumerate(groups):
        first, second = get_columns(row, wrapper)
        for index in range(max(len(first), len(second)) if first else 0):
            cases.append((row[0][0], wrapper, first[index % len(first)], second[(index + offset) % len(second)]))
    return cases


def list_buffers(row, wrapper):
    return [(row[2][0], buffer) for buffer in row[4] if buffer and (wrapper, buffer) != ("recovery", "HER")]


SPACES = list_cases(lambda row, wrapper: (row[2], row[3]))
BUFFERS = [
    (learner, wrapper, *actions_and_buffer, normalize)
    for learner, wrapper, actions_and_buffer, normalize in list_cases(
        lambda row, wrapper: (list_buffers(row, wrapper), [False, True])
    )
]
BUFFER_ARGUMENTS = {
    "plain": {},
    "n-step": {"n_steps": 3},
    "memory-optimised": {"optimize_memory_usage": True, "replay_buffer_kwargs": {"handle_timeout_termination": False}},
    "HER": {"replay_buffer_class": HerReplayBuffer},
}

# The student has a teacher wherever the task supports one.
SETTINGS = {"student": RANDOM_OPTION | {"threshold": "predicted_gain"}, "recovery": RANDOM_OPTION}


def assert_buffer_has_executed_actions(lispr, probe):
    model, rows = lispr.model, get_stored_rows(lispr)
    if lispr.progress.teacher is not None and isinstance(probe.action_space, spaces.Box):
        assert lispr.progress.teacher.update_count > 0  # Its learner trains on new actions, not on the buffer's.
        return
    stored_actions = model.replay_buffer.actions[: len(rows), 0]
    space = probe.action_space
    if not isinstance(space, spaces.Box):
        env_actions = stored_actions[:, 0] + space.start
    elif lispr.progress.settings.corrections:
        source = make_constant_source(space)(None)
        env_actions = source + np.where(
            stored_actions > 0, stored_actions * (space.high - source), stored_actions * (source - space.low)
        )
    else:
        env_actions = space.low + (stored_actions + 1) / 2 * (space.high - space.low)
    np.testing.assert_allclose(
        env_actions, probe.executed_actions, atol=0.5 if space.dtype.kind == "i" and space.shape else 1e-5
    )


def test_the_table_lists_every_algorithm():
    assert sorted(row[0][0] for row in ROWS) == sorted(ALGORITHMS)


@pytest.mark.parametrize(("learner", "wrapper", "actions", "observations"), SPACES)
def test_learner_trains_and_reloads_in_each_space(learner, wrapper, actions, observations, tmp_path):
    probe = (MaskedProbe if learner == "MaskablePPO" else Probe)(observations, actions)
    source = make_constant_source(probe.action_space)
    lispr = train_model(learner, WRAPPERS[wrapper](probe, source, **SETTINGS[wrapper]), 48)
    rows = get_stored_rows(lispr)
    assert 0 < rows["source_acted"].mean() < 1
    assert lispr.model._n_updates > 0
    np.testing.assert_array_equal(rows["action"], probe.executed_actions)
    if hasattr(lispr.model, "replay_buffer"):
        assert_buffer_has_executed_actions(lispr, probe)

    lispr.latest_policy.save(tmp_path)
    loaded = MainPolicy.load(tmp_path, source, probe)
    lispr.latest_policy.set_env(probe)
    for observation in probe.emitted_observations[:3]:
        action, _ = loaded.predict(observation)
        assert probe.action_space.contains(action)
        np.testing.assert_array_equal(action, lispr.latest_policy.predict(observation)[0])
        assert loaded.success(observation, action) == lispr.latest_policy.success(observation, action) != 0


@pytest.mark.parametrize(("learner", "wrapper", "actions", "buffer", "normalize"), BUFFERS)
def test_replay_buffer_stores_the_executed_actions(learner, wrapper, actions, buffer, normalize):
    probe = Probe("goal" if buffer == "HER" else "vector", actions)
    env = DummyVecEnv([lambda: WRAPPERS[wrapper](probe, make_constant_source(probe.action_space), **SETTINGS[wrapper])])
    arguments = {
        key: value.copy() if isinstance(value, dict) else value for key, value in BUFFER_ARGUMENTS[buffer].items()
    }
    lispr = train_model(learner, VecNormalize(env) if normalize else env, 48, **arguments)
    assert lispr.model._n_updates > 0
    assert_buffer_has_executed_actions(lispr, probe)


@pytest.mark.parametrize("corrections", [True, False])
@pytest.mark.parametrize(
    "space",
    [ACTIONS["Box"], spaces.Box(-2, 5, (2,), np.float64), spaces.Box(0, 10, (2,), np.int64), spaces.Box(0, 1, (1,))],
    ids=str,
)
def test_unusual_box_spaces_store_the_executed_actions(space, corrections):
    probe = Probe(actions=space)
    lispr = train_model(
        "SAC", StudentWrapper(probe, make_constant_source(space), corrections=corrections, **RANDOM_OPTION)
    )
    assert_buffer_has_executed_actions(lispr, probe)


def test_without_the_write_back_the_buffer_is_wrong(monkeypatch):
    monkeypatch.setattr("lispr_wrappers.sb3.adapters.write_back", lambda *_: None)
    probe = Probe()
    lispr = train_model("SAC", StudentWrapper(probe, make_constant_source(probe.action_space), **RANDOM_OPTION))
    with pytest.raises(AssertionError):
        assert_buffer_has_executed_actions(lispr, probe)


def test_an_on_policy_rollout_keeps_the_proposals():
    probe = Probe(actions="Discrete")
    lispr = train_model("PPO", StudentWrapper(probe, make_constant_source(probe.action_space), **RANDOM_OPTION), 32)
    rows, rollout = get_stored_rows(lispr), lispr.model.rollout_buffer.actions.ravel() + probe.action_space.start
    np.testing.assert_array_equal(rollout, rows["proposal"])
    assert (rollout != rows["action"]).any()
