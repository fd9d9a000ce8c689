"""Every test's learner goes on a GPU if there is one. These are about moving between that and the CPU."""

import numpy as np
import pytest
import torch
from toy import Probe, train_model

from lispr_wrappers import MainPolicy, StudentWrapper, load_checkpoint, save_checkpoint

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("quick_fit"),
]


def source(observation):
    return [1, 1]


def get_device(network):
    return next(network.parameters()).device.type


@pytest.mark.parametrize("algorithm", ["SAC", "PPO"])
def test_training_is_on_the_gpu_and_the_agent_is_not(algorithm, tmp_path):
    lispr = train_model(algorithm, StudentWrapper(Probe(), source), 300, device="cuda")
    assert get_device(lispr.progress.trainer.predictor) == "cuda"
    assert get_device(lispr.progress.teacher.model) == get_device(lispr.progress.teacher.planner.network) == "cuda"
    lispr.latest_policy.save(tmp_path)
    policy, (observation, _) = MainPolicy.load(tmp_path, source), Probe().reset(seed=0)
    assert get_device(policy.predictor) == get_device(policy.learner.learner.policy) == "cpu"
    leaves, actions = policy.predictor.observations.split(observation), [np.ones((1, 2), np.float32)]
    trained = lispr.progress.trainer.predictor.estimate(leaves, actions)
    np.testing.assert_allclose(policy.predictor.estimate(leaves, actions), trained, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("first", "then"), [("cuda", "cpu"), ("cpu", "cuda")])
@pytest.mark.parametrize("algorithm", ["SAC", "PPO"])
def test_a_checkpoint_resumes_on_the_other_device(algorithm, first, then, tmp_path):
    saved = train_model(algorithm, StudentWrapper(Probe(), source), 300, device=first)
    save_checkpoint(tmp_path, saved)
    model, lispr = load_checkpoint(tmp_path, type(saved.model), StudentWrapper(Probe(), source), then)
    model.learn(64, callback=lispr, reset_num_timesteps=False)
    assert get_device(model.policy) == get_device(lispr.progress.trainer.predictor) == then
    assert lispr.progress.trainer.updates > saved.progress.trainer.updates
