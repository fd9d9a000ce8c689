import numpy as np
import pytest
from gymnasium import spaces
from toy import Probe, make_model

from lispr_wrappers.sb3.learner import FrozenLearner
from lispr_wrappers.spaces.observations import Observations


@pytest.mark.parametrize(
    ("name", "observations", "actions", "arguments"),
    [
        ("SAC", "vector", "Box", {}),
        ("SAC", "Dict", "Box", {"use_sde": True}),
        ("PPO", "vector", "Box", {}),
        ("PPO", "vector", "Box", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("PPO", "Dict", spaces.Discrete(4), {"policy_kwargs": {"share_features_extractor": False}}),
        ("PPO", "Discrete", "MultiBinary", {}),
        ("TD3", "vector", "Box", {}),
    ],
)
def test_a_frozen_learner_proposes_what_sb3_predicts(name, observations, actions, arguments):
    probe = Probe(observations, actions)
    model, space = make_model(name, probe, device="cpu", **arguments), Observations(probe.observation_space)
    probe.reset(seed=0)
    leaves = tuple(map(np.concatenate, zip(*(space.split(probe.observe()) for _ in range(30)), strict=True)))
    proposals, _ = FrozenLearner.from_model(model, space).propose(leaves, None, np.ones(30, bool), True, None)
    np.testing.assert_allclose(proposals, model.predict(space.join(leaves), deterministic=True)[0], atol=1e-5)
