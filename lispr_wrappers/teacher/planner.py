"""The planner: a network that is trained, inside the world model, to give the best output in each state."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from gymnasium import spaces

from lispr_wrappers.predictor.arrays import Array, relu
from lispr_wrappers.predictor.ensemble import EPSILON, Ensemble
from lispr_wrappers.teacher.model import WIDTH, WorldModel

# The cost of a whole correction, or of leaving the source's category, in typical gains. It keeps the plan at the
# source's action wherever the model predicts little gain.
DEVIATION_COST = 0.05
SATURATION_COST = 1e-3  # On the input of tanh, whose gradient would otherwise vanish permanently.
CATEGORY_NOISE = 0.6  # On the gains of the first action of a rollout.
# The range of the deviations of samples around a plan, so that the learner's critic sees both the peak and its sides.
NEAREST_SAMPLE, FARTHEST_SAMPLE = 0.1, 1.5
PEAK_WIDTH = 0.1
CATEGORY_SCORE_SCALE = 3.0
GAIN_UNIT = 0.2  # Of the network's outputs for categories.


class Planner(ABC):
    """A plan has the shape of `Actions.to_features`. Outputs are the learner's, for `Box` actions in [-1, 1]."""

    def __init__(self, model: WorldModel) -> None:
        self.model, sizes = model, [model.encoder.size, WIDTH, WIDTH, model.encoder.action_size]
        self.network = Ensemble(1, sizes, relu, output_scale=0.01).to(model.device)

    def plan(self, states: Array) -> Array:
        """The network's outputs for standardised states with any batch axes."""
        return self.network.evaluate(states.reshape(1, -1, states.shape[-1])).reshape(*states.shape[:-1], -1)

    @abstractmethod
    def act(self, states: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        """The planned actions, perturbed by any standard normal `noise`."""

    @abstractmethod
    def compute_losses(self, states: torch.Tensor, slopes: torch.Tensor, typical_slope: float) -> torch.Tensor:
        """One loss for each state, given the gradient of the return with respect to its action."""

    @abstractmethod
    def sample_outputs(self, states: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        """Outputs for the learner to be shown."""

    @abstractmethod
    def score_outputs(self, states: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        """How well each output follows the plan: 0 or just below at best, and about -1 far from it."""

    @abstractmethod
    def compute_leads(self, states: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        """Positive where an output follows the plan better than the source's action does."""


def _normalize_slopes(slopes: torch.Tensor, typical_slope: float) -> torch.Tensor:
    """Without units, and at most 1 long: the few rollouts that diverge would otherwise outweigh all others."""
    return slopes / (typical_slope + slopes.norm(dim=-1, keepdim=True))


class CorrectionPlanner(Planner):
    """For `Box` actions."""

    def act(self, states: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        source_actions = self.model.get_source_actions(states)
        actions = source_actions + self.model.compute_corrections(source_actions, self.plan(states).tanh())
        return actions if noise is None else (actions + noise * self.model.tensors.action_deviation).clamp(-1, 1)

    def compute_losses(self, states: torch.Tensor, slopes: torch.Tensor, typical_slope: float) -> torch.Tensor:
        plans = self.plan(states)
        outputs, reach = plans.tanh(), self.model.tensors.reach
        corrections = self.model.compute_corrections(self.model.get_source_actions(states), outputs)
        gains = _normalize_slopes(slopes * reach, typical_slope) * corrections / reach.clamp(min=EPSILON)
        deviation_cost = 0.0 if self.model.scales["ignores_source"][0] else DEVIATION_COST
        return (deviation_cost * outputs.square() + SATURATION_COST * plans.square() - gains).sum(-1)

    def sample_outputs(self, states: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        plans = self.plan(states).tanh()
        distances = np.exp(rng.uniform(np.log(NEAREST_SAMPLE), np.log(FARTHEST_SAMPLE), (len(plans), 1)))
        return (plans + self.model.to_tensor(distances * rng.standard_normal(plans.shape))).clamp(-1, 1)

    def score_outputs(self, states: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        return -((outputs - self.plan(states).tanh()).square().sum(-1) + PEAK_WIDTH**2).sqrt()

    def compute_leads(self, states: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        return np.add.reduce(outputs * (2 * np.tanh(self.plan(states)) - outputs), -1)  # |plan|² − |output − plan|²


class CategoryPlanner(Planner):
    """For `Discrete` and `MultiDiscrete` actions. The network estimates each category's gain: its one-hot slope."""

    def __init__(self, model: WorldModel) -> None:
        super().__init__(model)
        space = model.encoder.actions.space
        self._counts: list[int] = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()

    def _estimate_gains(self, states: Array) -> Array:
        return GAIN_UNIT * (self.plan(states) + self.model.get_source_actions(states))

    def _encode_highest(self, scores: torch.Tensor) -> torch.Tensor:
        parts = scores.split(self._counts, -1)
        return torch.cat([torch.zeros_like(part).scatter(-1, part.argmax(-1, keepdim=True), 1) for part in parts], -1)

    def act(self, states: torch.Tensor, noise: torch.Tensor | None = None) -> torch.Tensor:
        with torch.no_grad():
            gains = self._estimate_gains(states)
            return self._encode_highest(gains if noise is None else gains + CATEGORY_NOISE * noise)

    def compute_losses(self, states: torch.Tensor, slopes: torch.Tensor, typical_slope: float) -> torch.Tensor:
        # A regression, since a softmax that has saturated on an early model would never move again.
        source_actions = self._encode_highest(self.model.get_source_actions(states))
        parts = zip(slopes.split(self._counts, -1), source_actions.split(self._counts, -1), strict=True)
        leads = torch.cat([part - (part * source).sum(-1, keepdim=True) for part, source in parts], -1)
        targets = _normalize_slopes(leads, typical_slope) + DEVIATION_COST * source_actions
        return (self._estimate_gains(states) - targets).square().sum(-1)

    def sample_outputs(self, states: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
        return torch.as_tensor(rng.integers(self._counts, size=(len(states), len(self._counts))), device=states.device)

    def score_outputs(self, states: torch.Tensor, outputs: torch.Tensor) -> torch.Tensor:
        parts = zip(self._estimate_gains(states).split(self._counts, -1), outputs.long().split(1, -1), strict=True)
        shortfalls = torch.cat([part.gather(-1, chosen) - part.amax(-1, keepdim=True) for part, chosen in parts], -1)
        return (CATEGORY_SCORE_SCALE * shortfalls).tanh().sum(-1)

    def compute_leads(self, states: np.ndarray, outputs: np.ndarray) -> np.ndarray:
        actions = self.model.encoder.actions
        changes = actions.to_features(actions.from_learner(outputs, outputs)) - np.rint(
            self.model.get_source_actions(states)
        )
        return np.add.reduce(self._estimate_gains(states) * changes, -1)


def make_planner(model: WorldModel) -> Planner:
    """The planner for the model's action space."""
    return (CorrectionPlanner if isinstance(model.encoder.actions.space, spaces.Box) else CategoryPlanner)(model)
