import gymnasium as gym
import numpy as np
import pytest
import torch
from toy import make_model

from lispr_wrappers import Recipe, bench
from lispr_wrappers.benchmark.baselines.progressive import ProgressiveNetwork, WarmStart
from lispr_wrappers.sb3.networks import load_network, save_network

SOURCE = make_model("SAC", gym.make("Pendulum-v1"), policy_kwargs={"net_arch": [16, 8]}, seed=7, device="cpu")
OBSERVATIONS = np.random.default_rng(0).uniform(-1, 1, (20, 3)).astype(np.float32)


def make_recipe(algo, net_arch=(16, 8), source=f"{__name__}:SOURCE"):
    settings = {
        "policy_kwargs": {"net_arch": list(net_arch)},
        "learning_starts": 10,
        "batch_size": 8,
        "buffer_size": 99,
        "device": "cpu",
    }
    noise = {"action_noise": {"sigma": 0.2, "theta": 0.15}}
    return Recipe(env="Pendulum-v1", source=source, algo=algo, steps=30, hyperparameters=settings | noise)


def make_model(baseline, task):
    return baseline.make_model(task, task.make_training_env(lambda env, _: env))


def predict_actions(policy):
    return policy.predict(OBSERVATIONS, deterministic=True)[0]


@pytest.mark.parametrize("algo", ["SAC", "TD3", "DDPG"])
def test_a_warm_start_acts_and_values_as_the_source(algo):
    model, inputs = make_model(WarmStart(), make_recipe(algo)), (torch.as_tensor(OBSERVATIONS), torch.zeros(20, 1))
    np.testing.assert_allclose(predict_actions(model), predict_actions(SOURCE), atol=1e-6)
    assert torch.equal(model.critic_target(*inputs)[0], SOURCE.critic(*inputs)[0])


@pytest.mark.parametrize("algo", ["SAC", "TD3"])
def test_a_progressive_network_reads_the_source_and_leaves_it_frozen(algo):
    model = make_model(ProgressiveNetwork(), make_recipe(algo))
    before = {name: tensor.clone() for name, tensor in model.actor.state_dict().items()}
    after = model.learn(30).actor.state_dict()
    assert {name: torch.equal(before[name], after[name]) for name in after} == {
        name: "frozen" in name for name in after
    }
    frozen = next(tensor for name, tensor in after.items() if "frozen.0.weight" in name)
    assert torch.equal(frozen, SOURCE.actor.latent_pi[0].weight)
    original_actions = predict_actions(model)
    frozen.zero_()
    assert not np.allclose(predict_actions(model), original_actions)


def test_both_run_in_a_benchmark(tmp_path):
    rows = bench({"swing": make_recipe("SAC")}, tmp_path, ["warm-start", "progressive"], [0], evaluations=2, episodes=1)
    assert [row.source_share.mean for row in rows] == [0, 0]


@pytest.mark.parametrize(
    ("task", "message"), [(make_recipe("SAC", [32]), "net_arch"), (make_recipe("SAC", source="toy:idle"), "is not one")]
)
def test_a_source_whose_weights_do_not_fit_is_refused(task, message):
    with pytest.raises(ValueError, match=message):
        make_model(WarmStart(), task)


def test_a_saved_network_acts_the_same(tmp_path):
    save_network(tmp_path, SOURCE)
    np.testing.assert_array_equal(predict_actions(load_network(tmp_path)), predict_actions(SOURCE))
