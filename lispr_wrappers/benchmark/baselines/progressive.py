"""Reusing a neural source's weights: as a warm start, or as the frozen column of a progressive network."""

import copy
from typing import Any

import torch
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.sac.policies import SACPolicy
from stable_baselines3.td3.policies import TD3Policy
from torch import nn

from lispr_wrappers.benchmark.baselines.base import Baseline
from lispr_wrappers.recipes.recipe import Recipe


def get_linear_layers(network: nn.Module) -> list[nn.Linear]:
    """In the order that they were made, which for SB3's MLPs is the order that they run in."""
    return [module for module in network.modules() if isinstance(module, nn.Linear)]


def copy_weights(source: Any, policy: Any) -> None:
    """Starts a policy's actor and critics, and their targets, from the source's."""
    for name in ("actor", "critic"):
        source_layers = get_linear_layers(getattr(source, name))
        for network in (getattr(policy, own) for own in (name, f"{name}_target") if hasattr(policy, own)):
            for layer, other in zip(
                get_linear_layers(network), source_layers, strict=False
            ):  # Only SAC has a last, for noise.
                if layer.weight.shape != other.weight.shape:
                    raise ValueError(
                        f"A warm start needs the source's net_arch, {source.net_arch}, and its spaces. "
                        f"The learner's {name} has {layer} where the source has {other}."
                    )
                layer.load_state_dict(other.state_dict())


class Columns(nn.Module):
    """New hidden layers beside a source's frozen ones. Each reads both columns' layers below it (Rusu et al., 2016)."""

    def __init__(self, frozen: list[nn.Linear], activation: nn.Module) -> None:
        super().__init__()
        self.frozen, self.activation = nn.ModuleList(copy.deepcopy(frozen)).requires_grad_(False), activation
        self.new = nn.ModuleList(
            nn.Linear(layer.in_features * (2 if depth else 1), layer.out_features) for depth, layer in enumerate(frozen)
        )
        self.width = 2 * frozen[-1].out_features

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        old = combined = inputs
        for frozen, new in zip(self.frozen, self.new, strict=True):
            old = self.activation(frozen(old))
            combined = torch.cat([self.activation(new(combined)), old], dim=1)
        return combined


class Progressive:
    """Gives an SB3 actor-critic policy the frozen columns of `source`, a policy of SAC, TD3 or DDPG."""

    device: torch.device

    def __init__(self, *arguments: Any, source: Any, **keywords: Any) -> None:
        vars(self)["_source"] = source  # Bypass nn.Module, which would register it as a submodule.
        super().__init__(*arguments, **keywords)

    def _make_columns(self, network: nn.Module, outputs: int) -> tuple[Columns, nn.Linear]:
        """The hidden layers of one of the source's networks with a new column, and an output layer on both."""
        source = vars(self)["_source"]
        hidden = get_linear_layers(getattr(network, "latent_pi", network))
        columns = Columns(hidden if hasattr(network, "latent_pi") else hidden[:-1], source.activation_fn())
        return columns, nn.Linear(columns.width, outputs)

    def make_critic(self, features_extractor: Any = None) -> Any:
        """SB3 calls this for the critics and for their targets."""
        critic = super().make_critic(features_extractor)  # type: ignore[misc]
        source_layers = vars(self)["_source"].critic.q_networks
        for index in range(len(critic.q_networks)):
            critic.q_networks[index] = nn.Sequential(*self._make_columns(source_layers[index % len(source_layers)], 1))
            critic.add_module(f"qf{index}", critic.q_networks[index])
        return critic.to(self.device)

    def make_actor(self, features_extractor: Any = None) -> Any:
        """Build the actor, or its target, on the frozen columns."""
        actor = super().make_actor(features_extractor)  # type: ignore[misc]
        columns, output = self._make_columns(vars(self)["_source"].actor, actor.action_space.shape[0])
        if hasattr(actor, "latent_pi"):
            actor.latent_pi, actor.mu, actor.log_std = columns, output, nn.Linear(columns.width, output.out_features)
        else:
            actor.mu = nn.Sequential(columns, output, nn.Tanh())
        return actor.to(self.device)


class ProgressiveSACPolicy(Progressive, SACPolicy):
    """`SAC(ProgressiveSACPolicy, env, policy_kwargs={"source": model.policy})`."""


class ProgressiveTD3Policy(Progressive, TD3Policy):
    """The same for TD3 and DDPG."""


class WarmStart(Baseline):
    """The learner starts from the weights of a source that is a network of the same size."""

    def supports_algorithm(self, algorithm: type) -> bool:
        return issubclass(algorithm, SAC | TD3)

    def make_model(self, recipe: Recipe, env: VecEnv) -> Any:
        model = recipe.make_model(env)
        copy_weights(_get_source_policy(recipe), model.policy)
        return model


class ProgressiveNetwork(WarmStart):
    """The learner's networks read the hidden layers of the source's, which stay frozen."""

    def make_model(self, recipe: Recipe, env: VecEnv) -> Any:
        policy = ProgressiveSACPolicy if recipe.algorithm is SAC else ProgressiveTD3Policy
        return recipe.make_model(env, policy, source=_get_source_policy(recipe))


def _get_source_policy(recipe: Recipe) -> SACPolicy | TD3Policy:
    controller = recipe.make_sources()[0].controller
    network = getattr(controller, "policy", controller)
    if not isinstance(network, SACPolicy | TD3Policy):
        raise ValueError(
            f"Only the weights of a SAC, TD3 or DDPG model can be reused, but source={recipe.source} is not one."
        )
    return network
