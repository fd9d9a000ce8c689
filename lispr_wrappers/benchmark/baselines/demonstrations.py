"""Baselines that start from the source's demonstrations."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from lispr_wrappers.benchmark.baselines.base import Baseline

CLONING_BATCH = 256


class Prefill(Baseline):
    """The source fills the replay buffer first."""

    steps: int = Field(default=1000, ge=1)
    off_policy_only = True

    @property
    def demonstration_steps(self) -> int:
        return self.steps


class Cloning(Prefill):
    """Behaviour cloning of the source's steps, then fine-tuning. An off-policy learner keeps them in its buffer too."""

    updates: int = Field(default=1000, ge=1)
    off_policy_only = False

    def supports_algorithm(self, algorithm: type) -> bool:
        return super().supports_algorithm(algorithm) and algorithm.__name__ != "RecurrentPPO"

    def prepare_model(self, model: Any, observations: Any, actions: np.ndarray, rng: np.random.Generator) -> None:
        policy = model.policy
        inputs, _ = policy.obs_to_tensor(observations)
        targets = torch.as_tensor(_to_network_actions(model, actions), device=model.device)
        optimizer = torch.optim.Adam(policy.parameters(), 1e-3)
        for _ in range(self.updates):
            rows = rng.integers(len(targets), size=CLONING_BATCH)
            batch = {key: part[rows] for key, part in inputs.items()} if isinstance(inputs, dict) else inputs[rows]
            optimizer.zero_grad()
            _compute_cloning_loss(model, batch, targets[rows]).backward()
            optimizer.step()
        for name in ("actor", "q_net", "quantile_net"):
            if hasattr(policy, f"{name}_target"):
                getattr(policy, f"{name}_target").load_state_dict(getattr(policy, name).state_dict())


def _to_network_actions(model: Any, actions: np.ndarray) -> np.ndarray:
    """Actions as the learner's networks read and write them."""
    if not isinstance(model.action_space, spaces.Box):
        return actions
    return (model.policy.scale_action(actions) if model.policy.squash_output else actions).astype(np.float32)


def _compute_q_values(policy: Any, observations: Any) -> torch.Tensor:
    return policy.q_net(observations) if hasattr(policy, "q_net") else policy.quantile_net(observations).mean(dim=1)


def _compute_cloning_loss(model: Any, observations: Any, actions: torch.Tensor) -> torch.Tensor:
    policy = model.policy
    if isinstance(model.action_space, spaces.Box):  # Only the mean is fitted, so the learner goes on exploring.
        return torch.nn.functional.mse_loss(policy._predict(observations, deterministic=True), actions)
    if isinstance(model, OffPolicyAlgorithm):
        return torch.nn.functional.cross_entropy(_compute_q_values(policy, observations), actions)
    return -policy.evaluate_actions(observations, actions.float())[1].mean()


class CriticSwitch(Prefill):
    """At each step, the action that the learner's own critic values more. The source runs alone for `steps` first."""

    steps: int = Field(default=1000, ge=0)

    def prefers_source(self, model: Any, observations: Any, proposals: np.ndarray, source: np.ndarray) -> np.ndarray:
        policy, count = model.policy, len(proposals)
        policy.set_training_mode(False)
        inputs, _ = policy.obs_to_tensor(observations)

        def compute_value(actions: np.ndarray) -> torch.Tensor:
            tensor = torch.as_tensor(_to_network_actions(model, actions), device=model.device)
            if isinstance(model.action_space, spaces.Discrete):
                return _compute_q_values(policy, inputs)[torch.arange(count), tensor.long()]
            values = policy.critic(inputs, tensor)  # One column for each critic, or TQC's quantiles.
            return torch.cat(values, dim=1).amin(dim=1) if isinstance(values, tuple) else values.mean(dim=(1, 2))

        with torch.no_grad():
            return (compute_value(source) > compute_value(proposals)).cpu().numpy()
