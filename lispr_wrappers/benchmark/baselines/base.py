"""The interface of a baseline: another way to reuse a source with a stock SB3 learner."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv

from lispr_wrappers.recipes.recipe import Recipe
from lispr_wrappers.spaces.actions import Actions


@dataclass
class BaselineState:
    """Counters and data that a baseline shares with its env and callback.

    Attributes:
        budget: The environment steps that it will get.
        steps: Those used so far.
        horizon: The length of the source's first episode, once it has been played.
        demonstrations: Observations as the env gave them, with the source's actions as the learner would give them.
    """

    budget: int
    rng: np.random.Generator
    model: Any = None
    steps: int = 0
    horizon: int | None = None
    demonstrations: list[tuple[Any, np.ndarray]] = field(default_factory=list)


class Baseline(BaseModel):
    """Learning from scratch, and the base of the other baselines."""

    model_config = ConfigDict(frozen=True, extra="forbid")
    off_policy_only: ClassVar[bool] = False
    sees_source_action: ClassVar[bool] = False

    def supports_algorithm(self, algorithm: type) -> bool:
        """Whether the baseline can train a learner of class `algorithm`."""
        if not issubclass(algorithm, BaseAlgorithm):
            return type(self) is Baseline
        return issubclass(algorithm, OffPolicyAlgorithm) or not self.off_policy_only

    def make_model(self, recipe: Recipe, env: VecEnv) -> Any:
        """The learner, before any training."""
        return recipe.make_model(env)

    def make_actions(self, space: spaces.Space) -> Actions:
        """The mapping from the learner's output to env actions."""
        return Actions(space)

    @property
    def demonstration_steps(self) -> int:
        """The number of steps that the source takes at the start of training."""
        return 0

    def get_guide_steps(self, state: BaselineState, training: bool) -> float:
        """The number of initial steps that the source takes in the next episode."""
        return 0

    def skips_learner(self, state: BaselineState) -> bool:
        """Whether the source takes this training step, whatever the learner proposes."""
        return False

    def prefers_source(self, model: Any, observations: Any, proposals: np.ndarray, source: np.ndarray) -> np.ndarray:
        """For a batch in the learner's terms, where the source's action should run instead of the proposal."""
        return np.zeros(len(proposals), bool)

    def prepare_model(self, model: Any, observations: Any, actions: np.ndarray, rng: np.random.Generator) -> None:
        """Changes the learner once the demonstrations, given in its terms, are complete."""
