import json

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from toy import UNIT, Probe, make_model

from lispr_wrappers import MainPolicy, StudentWrapper, SuccessPredictorCallback
from lispr_wrappers.publishing.redaction import redact_manifest

pytestmark = pytest.mark.usefixtures("quick_fit")


def follow_level(observation):
    return observation[:1] / 10


def make_logs(offset=0.0):
    """30 episodes of 7 steps, in which the action is the source's plus `offset`."""
    observations = np.random.default_rng(0).uniform(2, 4, (30, 8, 3)).astype(np.float32)
    before, after = observations[:, :-1].reshape(-1, 3), observations[:, 1:].reshape(-1, 3)
    actions, ends = before[:, :1] / 10 + offset, np.arange(210) % 7 == 6
    arrays = {"observations": before, "actions": actions, "rewards": actions[:, 0], "next_observations": after}
    return arrays | {"terminations": ends, "truncations": np.zeros(210, bool)}


def make_env(**settings):
    return StudentWrapper(Probe(actions=UNIT), follow_level, **settings)


def test_run_starts_from_logs_but_promotes_nothing(tmp_path):
    np.savez(tmp_path / "logs.npz", **make_logs())
    lispr = SuccessPredictorCallback(logs=tmp_path / "logs.npz")
    model = make_model("SAC", make_env()).learn(8, callback=lispr)
    state = lispr.progress
    assert (lispr.true_steps, len(state.buffer), state.harm_budget.source.episodes) == (8, 218, 20)
    assert state.trainer.updates > 20
    assert 2.5 < state.teacher.model.scales["state_mean"][0] < 3.1
    assert not state.buffer.rows["source_acted"][210:218].all()  # No priming.
    assert lispr.main_policy.is_source
    model.learn(8, callback=lispr, reset_num_timesteps=False)
    assert len(state.buffer) == 226


def test_replay_buffer_gets_logs_in_the_learners_spaces():
    logs, env = make_logs(0.2), VecFrameStack(make_vec_env(lambda: make_env(threshold=0, max_deviation=0.4), 2), 2)
    buffer = make_model("SAC", env).learn(2, callback=SuccessPredictorCallback(logs=logs)).replay_buffer
    np.testing.assert_allclose(buffer.actions[:105], 0.5, atol=1e-4)
    np.testing.assert_array_equal(buffer.observations[1, 1], logs["observations"][105:107].ravel())
    np.testing.assert_array_equal(buffer.next_observations[1, 1], logs["observations"][106:108].ravel())
    assert buffer.dones[:7, 0].tolist() == [0] * 6 + [1]


def test_logged_returns_are_summed_over_blocks_if_the_run_is():
    lispr = SuccessPredictorCallback({"block_steps": 4}, logs=make_logs())
    make_model("SAC", make_env()).learn(1, callback=lispr)
    assert lispr.progress.harm_budget.source.mean == pytest.approx(3 * 0.3, abs=0.1)


def test_bad_logs_are_refused_before_any_step():
    env = make_env()
    with pytest.raises(ValueError, match="actions"):
        make_model("SAC", env).learn(8, callback=SuccessPredictorCallback(logs=make_logs(5)))
    assert env.unwrapped.executed_actions == []


def test_prefilled_replay_buffer_is_refused_if_the_learner_has_other_spaces():
    model = make_model("SAC", make_env())
    model.replay_buffer.add(np.zeros((1, 4)), np.zeros((1, 4)), np.ones((1, 1)), np.zeros(1), np.zeros(1), [{}])
    with pytest.raises(ValueError, match="logs="):
        model.learn(8, callback=SuccessPredictorCallback())


@pytest.mark.filterwarnings("error")
def test_published_manifest_has_no_logged_rows_but_detects_another_source(tmp_path):
    lispr = SuccessPredictorCallback(logs=make_logs())
    make_model("SAC", make_env()).learn(1, callback=lispr)
    lispr.main_policy.save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    published = json.dumps(redact_manifest(manifest))
    assert manifest["info"]["fingerprint"]["probes"][0]["data"] not in published
    (tmp_path / "manifest.json").write_text(published)
    MainPolicy.load(tmp_path, follow_level)
    with pytest.warns(UserWarning, match="untested"):
        MainPolicy.load(tmp_path, lambda observation: observation[:1] / 11)
