import pickle

import numpy as np
import pytest
import torch
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecNormalize
from toy import RANDOM_OPTION, Clock, Probe, idle, make_constant_source, train_model

from lispr_wrappers import RecoveryWrapper
from lispr_wrappers.gating.thresholds import Estimates
from lispr_wrappers.sb3.preprocessing import read_stages
from lispr_wrappers.sb3.relabel import RecoveryView
from lispr_wrappers.spaces.observations import Observations

GAMMA = 0.9
EXACT = np.array([sum(GAMMA**k for k in range(5 - time)) for time in range(6)])  # G in the terminating clock.


class ExactGate:
    """Two members, one optimistic. L holds the states from `first` on."""

    def __init__(self, first, space=Clock.observation_space):
        self.first, self.observations, self.predictor = first, Observations(space), self

    def estimate(self, leaves):
        self.emitted_observations = leaves
        self.times = leaves[0].reshape(len(leaves[0]), -1)[:, 0].astype(int).clip(0, 5)
        return Estimates(*[np.stack([EXACT[self.times], EXACT[self.times] + 1])] * 2)

    def picks_source(self, estimate):
        return self.times >= self.first


def make_recovery_view(buffer, gate, stages=()):
    return RecoveryView(buffer, gate, list(stages), GAMMA)


def make_clock_buffer(kind=ReplayBuffer, **arguments):
    buffer = kind(10, Clock.observation_space, Clock.action_space, "cpu", **arguments)
    for time in range(5):
        buffer.add(np.array([time]), np.array([time + 1]), np.zeros(1), np.ones(1), np.array([time == 4]), [{}])
    return buffer


def tabulate_batch(batch):
    """For each start time, the reward and whether the sample ends."""
    columns = (tensor.ravel().tolist() for tensor in (batch.observations, batch.rewards, batch.dones))
    return np.array(sorted(set(zip(*columns, strict=True))))[:, 1:]


def test_each_minibatch_uses_the_current_gate():
    buffer, gate = make_clock_buffer(), ExactGate(3)
    view = make_recovery_view(buffer, gate)
    np.testing.assert_allclose(
        tabulate_batch(view.sample(200)), [[1, 0], [1, 0], [EXACT[2], 1], [EXACT[3], 1], [1, 1]], 1e-6
    )
    gate.first = 2
    np.testing.assert_allclose(tabulate_batch(view.sample(200))[1], [EXACT[1], 1], 1e-6)
    assert (buffer.rewards[:5] == 1).all()
    assert buffer.dones.sum() == 1


def test_an_n_step_window_that_enters_midway_has_the_one_step_target():
    view = make_recovery_view(make_clock_buffer(NStepReplayBuffer, n_steps=3, gamma=GAMMA), ExactGate(1))
    np.testing.assert_allclose(tabulate_batch(view.sample(200)), [[1 + GAMMA * value, 1] for value in EXACT[1:]], 1e-6)


def test_under_vec_normalize_g_sees_raw_states_and_its_term_is_scaled_but_not_clipped():
    normalize = VecNormalize(DummyVecEnv([Clock]), clip_obs=2.0, clip_reward=1.5, epsilon=0)
    normalize.ret_rms.var = 0.25
    batch = make_recovery_view(make_clock_buffer(), ExactGate(1)).sample(200, env=normalize)
    np.testing.assert_allclose(np.unique(batch.rewards), np.sort(1.5 + GAMMA * EXACT[1:] / 0.5), 1e-6)
    assert batch.next_observations.max() == 2
    assert batch.observations.dtype == torch.float32


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize("observations", ["vector", "image"])
def test_g_sees_the_envs_own_observation_under_a_frame_stack(observations):
    probe = Probe(observations)
    env = VecFrameStack(
        DummyVecEnv([lambda: RecoveryWrapper(probe, make_constant_source(probe.action_space), **RANDOM_OPTION)]), 3
    )
    model, gate = train_model("SAC", env, 32).model, ExactGate(1, probe.observation_space)
    make_recovery_view(model.replay_buffer, gate, read_stages(model.env, gate.observations)).sample(50)
    assert {row.tobytes() for row in gate.emitted_observations[0]} <= {
        shown.tobytes() for shown in probe.emitted_observations
    }


@pytest.mark.usefixtures("quick_fit")
def test_learner_trains_on_the_view_and_its_buffer_is_restored(monkeypatch):
    batches, sample = [], RecoveryView.sample
    monkeypatch.setattr(RecoveryView, "sample", lambda *a, **k: batches.append(sample(*a, **k)) or batches[-1])
    model = train_model("SAC", RecoveryWrapper(Clock(), idle, threshold=-np.inf, **RANDOM_OPTION)).model
    assert len(batches) == model._n_updates > 0
    assert all(batch.dones.all() and (batch.rewards > 1).all() for batch in batches)
    assert type(model.replay_buffer) is ReplayBuffer


def test_a_pickled_view_is_the_buffer():
    assert type(pickle.loads(pickle.dumps(make_recovery_view(make_clock_buffer(), ExactGate(1))))) is ReplayBuffer
