"""A frozen copy of an SB3 learner's policy, which takes the env's own observations."""

import copy
import dataclasses
import inspect
from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium.spaces import Box
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from sb3_contrib.common.recurrent.policies import RecurrentActorCriticPolicy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from lispr_wrappers.predictor.seeding import fork_torch_seed
from lispr_wrappers.predictor.weights import Weights, add_prefix, read_weights, select_prefix, write_weights
from lispr_wrappers.sb3.numpy_actor import convert_actor
from lispr_wrappers.sb3.preprocessing import Stage, read_stages
from lispr_wrappers.spaces.observations import Leaves, Observations, is_finite
from lispr_wrappers.storage.serialization import arguments_from_json, arguments_to_json, space_from_json, space_to_json

STAGE_ARRAYS = ("mean", "deviation")
STOCK_PREDICTS = BasePolicy.predict, MaskableActorCriticPolicy.predict, RecurrentActorCriticPolicy.predict


class LearnerState(NamedTuple):
    """What a learner remembers within an episode."""

    stacks: dict[int, np.ndarray]
    recurrent: Any


def count_updates(model: BaseAlgorithm) -> int:
    """How many times the learner has been trained."""
    return model._n_updates


def get_policy(model: BaseAlgorithm) -> BasePolicy:
    """The model's policy, without any wrapper from `torch.compile`."""
    return getattr(model.policy, "_orig_mod", model.policy)


class FrozenLearner:
    """An SB3 policy on the CPU, behind the preprocessing that it was trained with."""

    def __init__(
        self,
        observations: Observations,
        policy_class: type[BasePolicy],
        arguments: dict[str, Any],
        spaces: tuple[Any, Any],
        stages: list[Stage],
        weights: Weights,
    ) -> None:
        self.observations, self.arguments, self.stages = observations, arguments, stages
        # The first optimiser imports torch's compiler, which takes as long as all else in loading an agent.
        is_stock = policy_class.__module__.startswith(("stable_baselines3.", "sb3_contrib."))
        untrained: dict[str, Any] = {"optimizer_class": lambda *_, **__: None} if is_stock else {}
        with fork_torch_seed(0), torch.no_grad():  # With gradients, gSDE's noise could not be copied.
            self.policy = policy_class(*spaces, lambda _: 0.0, **copy.deepcopy(arguments) | untrained)
        write_weights(self.policy, weights)
        self.policy.requires_grad_(False).set_training_mode(False)
        self.takes_masks = "action_masks" in inspect.signature(self.policy.predict).parameters
        self.has_stock_predict = type(self.policy).predict in STOCK_PREDICTS
        # The greedy action of a broken network looks like any other, so its values have to be seen on the way.
        self._values: np.ndarray | None = None
        self._actor_layers = convert_actor(self.policy)
        for name in ("q_net", "quantile_net", "action_net"):
            if hasattr(self.policy, name):
                getattr(self.policy, name).register_forward_hook(self._keep_values)

    def _keep_values(self, module: torch.nn.Module, inputs: Any, values: torch.Tensor) -> None:
        self._values = values.numpy()

    @classmethod
    def from_model(cls, model: BaseAlgorithm, observations: Observations) -> "FrozenLearner":
        """Copy the model's current policy and preprocessing."""
        arguments = {key: value for key, value in model.policy_kwargs.items() if not key.startswith("optimizer_")}
        if model.use_sde:
            arguments["use_sde"] = True  # On-policy algorithms pass this beside `policy_kwargs`.
        stages = read_stages(model.env, observations) if model.env else []
        spaces = model.observation_space, model.action_space
        return cls(observations, model.policy_class, arguments, spaces, stages, read_weights(get_policy(model)))

    def propose(
        self,
        leaves: Leaves,
        state: LearnerState | None,
        starts: np.ndarray,
        deterministic: bool,
        masks: np.ndarray | None,
    ) -> tuple[np.ndarray, LearnerState]:
        """The learner's output for a batch, NaN where its network gave no finite answer, and its next state."""
        inputs, stacks = list(leaves), {}
        for index, stage in enumerate(self.stages):
            memory = state.stacks.get(index) if state else None
            inputs[stage.leaf] = stage.apply(inputs[stage.leaf], memory, starts)
            if stage.kind == "stack":
                stacks[index] = inputs[stage.leaf]
        recurrent = state.recurrent if state else None
        try:
            proposals, recurrent = self._predict(inputs, recurrent, starts, deterministic, masks)
        except ValueError as error:
            # torch's distributions raise on a NaN. The caller must see it as a value, to let the source take over.
            if "to satisfy the constraint" not in str(error):
                raise
            proposals = np.full((len(starts), *(self.policy.action_space.shape or ())), np.nan)
        if self._values is not None and not is_finite(values := self._values):
            is_valid = np.isfinite(values).reshape(len(starts), -1).all(axis=1)
            proposals = np.where(is_valid.reshape(-1, *[1] * (proposals.ndim - 1)), proposals, np.nan)
        return proposals, LearnerState(stacks, recurrent)

    def _predict(
        self, leaves: list[np.ndarray], recurrent: Any, starts: np.ndarray, deterministic: bool, masks: Any
    ) -> tuple[np.ndarray, Any]:
        """SB3's `predict`, less its checks and its walk over all modules, which take half of its time."""
        policy, space = self.policy, self.policy.action_space
        extra = {"action_masks": masks} if self.takes_masks else {}
        if not self.has_stock_predict:
            return policy.predict(self.observations.join(tuple(leaves)), recurrent, starts, deterministic, **extra)
        if deterministic and self._actor_layers:
            outputs = self._values = reduce(
                lambda hidden, layer: layer(hidden), self._actor_layers, leaves[0].astype(np.float32)
            )
            outputs = outputs if isinstance(space, Box) else outputs.argmax(1)
        else:
            outputs, recurrent = self._predict_in_torch(leaves, recurrent, starts, deterministic, extra)
        actions = outputs.reshape(-1, *(space.shape or ()))
        if isinstance(space, Box) and policy.squash_output:
            actions = space.low + 0.5 * (actions + 1.0) * (space.high - space.low)
        return np.minimum(np.maximum(actions, space.low), space.high) if isinstance(space, Box) else actions, recurrent

    @torch.inference_mode()
    def _predict_in_torch(
        self, leaves: list[np.ndarray], recurrent: Any, starts: np.ndarray, deterministic: bool, extra: dict[str, Any]
    ) -> tuple[np.ndarray, Any]:
        policy, keys, tensors = self.policy, self.observations.keys, [torch.as_tensor(leaf.copy()) for leaf in leaves]
        inputs: Any = tensors[0] if keys is None else dict(zip(keys, tensors, strict=True))
        if not isinstance(policy, RecurrentActorCriticPolicy):
            return policy._predict(inputs, deterministic, **extra).numpy(), recurrent
        layer_count, _, width = policy.lstm_hidden_state_shape
        recurrent = recurrent or (np.zeros((layer_count, len(starts), width), np.float32),) * 2
        memory: Any = tuple(map(torch.as_tensor, recurrent))
        outputs, memory = policy._predict(inputs, memory, torch.tensor(starts * 1.0).float(), deterministic)
        return outputs.numpy(), tuple(part.numpy() for part in memory)

    def describe(self) -> tuple[dict[str, Any], Weights]:
        """Plain data and arrays from which `from_description` builds the same learner."""
        stages = [dataclasses.asdict(stage) for stage in self.stages]
        weights = add_prefix("policy", read_weights(self.policy))
        for index, stage in enumerate(stages):
            arrays = {name: stage.pop(name) for name in STAGE_ARRAYS}
            weights |= add_prefix(f"stage{index}", {name: array for name, array in arrays.items() if array is not None})
        description = {
            "policy": arguments_to_json(type(self.policy)),
            "arguments": arguments_to_json(self.arguments),
            "spaces": [space_to_json(self.policy.observation_space), space_to_json(self.policy.action_space)],
            "preprocessing": stages,
        }
        return description, weights

    @classmethod
    def from_description(
        cls,
        observations: Observations,
        description: Mapping[str, Any],
        weights: Weights,
        custom_objects: Mapping[str, Any],
    ) -> "FrozenLearner":
        """The inverse of `describe`."""
        policy_class, arguments = arguments_from_json([description["policy"], description["arguments"]], custom_objects)
        observation_space, action_space = map(space_from_json, description["spaces"])
        spaces = observation_space, action_space
        stages = [
            Stage(**stage, **select_prefix(f"stage{index}", weights))  # type: ignore[arg-type]
            for index, stage in enumerate(description["preprocessing"])
        ]
        return cls(observations, policy_class, arguments, spaces, stages, select_prefix("policy", weights))
