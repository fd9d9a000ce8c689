import numpy as np
import pytest
import torch
from stable_baselines3 import SAC
from toy import Probe

from lispr_wrappers.benchmark.baselines.residual import LayerNormSACPolicy
from lispr_wrappers.benchmark.fast_sac import accelerate


def make_model(policy="MlpPolicy", **arguments):
    arguments = {"policy_kwargs": {"net_arch": [16, 16]}} | arguments
    return SAC(
        policy, Probe(), learning_starts=20, batch_size=32, learning_rate=1e-3, seed=0, device="cpu", **arguments
    )


@pytest.mark.parametrize(("policy", "n_steps"), [("MlpPolicy", 1), (LayerNormSACPolicy, 3)])
def test_weights_match_stock_sac(policy, n_steps):
    stock = make_model(policy, n_steps=n_steps).learn(60)
    fast = make_model(policy, n_steps=n_steps)
    initial_weights = fast.policy.parameters_to_vector()
    accelerate(fast)
    fast.learn(60)
    expected = stock.policy.parameters_to_vector()
    assert np.abs(expected - initial_weights).mean() > 5e-3
    np.testing.assert_allclose(fast.policy.parameters_to_vector(), expected, atol=2e-5)
    assert fast.log_ent_coef.item() == pytest.approx(stock.log_ent_coef.item(), abs=1e-6)


@pytest.mark.parametrize("arguments", [{"ent_coef": 0.1}, {"policy_kwargs": {"activation_fn": torch.nn.Tanh}}])
def test_unsupported_model_is_refused(arguments):
    with pytest.raises(ValueError, match="The fast SAC"):
        accelerate(make_model(**arguments))
