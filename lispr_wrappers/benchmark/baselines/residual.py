"""Residual RL, and recent variants of it and of critic selection, on stock SB3 learners.

Subclasses of `TunedLearner` see the source's action, and get standardised observations and rewards.
"""

from typing import Any, Literal

import numpy as np
import torch
from gymnasium import spaces
from pydantic import Field
from stable_baselines3 import SAC
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import ContinuousCritic
from stable_baselines3.common.vec_env import VecEnv, VecNormalize, unwrap_vec_normalize
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from lispr_wrappers.benchmark.baselines.base import Baseline, BaselineState
from lispr_wrappers.benchmark.baselines.demonstrations import CriticSwitch
from lispr_wrappers.recipes.recipe import Recipe
from lispr_wrappers.sb3.relabel import BufferView
from lispr_wrappers.spaces.actions import Actions, Corrections

DEFERRAL_LOGIT = 1.0  # An untrained on-policy learner defers to the source e times as often as it takes another action.


class ScaledResidualActions(Corrections):
    """The learner's output, times `scale` halves of the action range, is added to the source's action."""

    def __init__(self, space: spaces.Box, scale: float) -> None:
        super().__init__(space)
        self._scale = scale

    def from_learner(self, proposal: np.ndarray, source_action: np.ndarray) -> np.ndarray:
        return self.shift(source_action, self._scale * proposal)


class DeferringActions(Actions):
    """The learner has one more action than the env, which runs the source's."""

    def __init__(self, space: spaces.Discrete) -> None:
        super().__init__(space)
        self.learner_space = spaces.Discrete(space.n + 1)

    def from_learner(self, proposal: np.ndarray, source_action: np.ndarray) -> np.ndarray:
        return np.where(proposal == self.space.n, source_action, super().from_learner(proposal, source_action))


class Residual(Baseline):
    """Residual RL. `scale="bounds"` stretches the residual from the source's action to each bound."""

    scale: float | Literal["bounds"] = 2.0

    def make_actions(self, space: spaces.Space) -> Actions:
        if isinstance(space, spaces.Discrete):
            return DeferringActions(space)
        if not isinstance(space, spaces.Box):
            raise ValueError(f"Residual RL needs Box or Discrete actions, got {space}. Remove it from the methods.")
        return Corrections(space) if self.scale == "bounds" else ScaledResidualActions(space, self.scale)

    def prepare_model(self, model: Any, observations: Any, actions: np.ndarray, rng: np.random.Generator) -> None:
        if isinstance(model.action_space, spaces.Discrete) and not isinstance(model, OffPolicyAlgorithm):
            model.policy.action_net.bias.data[-1] = DEFERRAL_LOGIT


class LayerNormSACPolicy(SACPolicy):
    """SAC's policy with layer normalisation before each activation of the critics."""

    def make_critic(self, features_extractor: Any = None) -> ContinuousCritic:
        critic = super().make_critic(features_extractor)
        network: Any
        for network in critic.q_networks:
            for index in range(len(network) - 2, 0, -2):
                network.insert(index, nn.LayerNorm(network[index - 1].out_features, elementwise_affine=False))
        return critic


class TunedLearner(Baseline):
    """The learner settings that these baselines may change.

    Attributes:
        updates: A multiple of the recipe's gradient steps, for an off-policy learner.
        entropy: SAC's initial entropy weight.
        layer_norm: Whether SAC's critics have layer normalisation.
        scale_rewards: Whether rewards are divided by their deviation, which does not suit a constant reward.
    """

    updates: int = Field(default=2, ge=1)
    entropy: float = Field(default=0.1, gt=0)
    layer_norm: bool = True
    scale_rewards: bool = True
    sees_source_action = True

    def make_model(self, recipe: Recipe, env: VecEnv) -> Any:
        changes: dict[str, Any] = {}
        if issubclass(recipe.algorithm, OffPolicyAlgorithm):
            changes["gradient_steps"] = self.updates * recipe.hyperparameters.get("gradient_steps", 1)
        if recipe.algorithm is SAC:
            changes["ent_coef"] = f"auto_{self.entropy}"
        if unwrap_vec_normalize(env) is None:
            # With gamma=0, the deviation is that of single rewards.
            env = VecNormalize(env, norm_reward=self.scale_rewards, gamma=0, clip_reward=np.inf)
        has_layer_norm = self.layer_norm and recipe.algorithm is SAC and isinstance(env.observation_space, spaces.Box)
        policy = LayerNormSACPolicy if has_layer_norm else None
        return recipe.changed({"hyperparameters": changes}).make_model(env, policy)


class ResFiT(TunedLearner, Residual):
    """Off-policy residual RL after ResFiT (arXiv 2509.19301): a scaled residual whose output layer starts at zero.

    Unlike the original, it has two critics and no demonstrations.
    """

    scale: float = Field(default=0.3, gt=0)

    def make_model(self, recipe: Recipe, env: VecEnv) -> Any:
        model = super().make_model(recipe, env)
        if isinstance(model, SAC):
            for parameter in model.actor.mu.parameters():
                nn.init.zeros_(parameter)
        return model


class PolicyDecorator(ResFiT):
    """After Policy Decorator: the residual's share of training steps rises from 0 to 1 over `ramp` of the budget."""

    ramp: float = Field(default=0.3, gt=0)
    layer_norm: bool = False
    off_policy_only = True

    def skips_learner(self, state: BaselineState) -> bool:
        return state.rng.random() * self.ramp * state.budget > state.steps


class SourceBootstrapView(BufferView):
    """A replay buffer whose samples bootstrap from the better of the learner's and the source's action."""

    def __init__(self, model: Any) -> None:
        super().__init__(model.replay_buffer)
        self._model = model

    def sample(self, batch_size: int, env: VecNormalize) -> Any:
        """A minibatch whose rewards include the discounted advantage of the source's next action, where it has one."""
        model = self._model
        batch = self.buffer.sample(batch_size, env)
        observations = batch.next_observations
        source_actions = env.unnormalize_obs(observations.cpu().numpy())[:, -batch.actions.shape[1] :]  # type: ignore[index]
        with torch.no_grad():
            actions = torch.cat([torch.as_tensor(source_actions).to(observations), model.actor(observations, True)])
            values = torch.cat(model.critic_target(observations.repeat(2, 1), actions), 1).amin(1, keepdim=True)
        advantage = (values[:batch_size] - values[batch_size:]).clamp(min=0)
        discounts = model.gamma if batch.discounts is None else batch.discounts
        return batch._replace(rewards=batch.rewards + (1 - batch.dones) * discounts * advantage)


class IBRL(TunedLearner, CriticSwitch):
    """After IBRL: the critic selects between the source's action and the learner's, when acting and in SAC's backup.

    A Q-learner's backup is a maximum over all actions already.
    """

    steps: int = Field(default=500, ge=0)

    def make_model(self, recipe: Recipe, env: VecEnv) -> Any:
        model = super().make_model(recipe, env)
        if isinstance(model, SAC) and isinstance(env.observation_space, spaces.Box):
            model.replay_buffer = SourceBootstrapView(model)  # type: ignore[assignment]
        return model
