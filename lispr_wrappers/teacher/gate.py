"""The gates of a learner that observes the state, and not the observation alone."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lispr_wrappers.gating.gate import Gate, GateInput
from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.gating.thresholds import Estimates, GateContext
from lispr_wrappers.predictor.arrays import clip
from lispr_wrappers.predictor.network import SuccessPredictor
from lispr_wrappers.predictor.seeding import fork_torch_seed
from lispr_wrappers.predictor.weights import Weights, add_prefix, read_weights, select_prefix, write_weights
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Leaves, Observations
from lispr_wrappers.spaces.states import StateEncoder, has_images
from lispr_wrappers.teacher.model import WorldModel
from lispr_wrappers.teacher.planner import make_planner

LARGEST_STATE = 128  # Twice the width of the networks.
MIN_CATEGORY_TRUST = 0.3  # A category cannot be scaled towards the source's, so below this the source acts alone.


class PaddedGate(Gate):
    """For a learner that was built for the teacher's spaces, but cannot be taught.

    It sees the env's own observation, with zeros for the source's action: HER would not relabel that with its goal.
    """

    def __init__(self, settings: Settings, predictor: SuccessPredictor) -> None:
        super().__init__(settings, predictor)
        self.encoder = StateEncoder(predictor.observations, predictor.actions)

    @property
    def learner_observations(self) -> Observations:
        return self.encoder.learner_observations

    def encode(self, inputs: GateInput) -> Leaves:
        states = self.encoder.encode(inputs.leaves, inputs.source_actions)
        states[:, -self.encoder.action_size :] = 0
        return self.encoder.to_learner(states, inputs.leaves)


class TeacherGate(PaddedGate):
    """Compares the learner's action with the source's, by the plan and in the world model."""

    def __init__(self, settings: Settings, predictor: SuccessPredictor, seed: int) -> None:
        super().__init__(settings, predictor)
        self.model = WorldModel(self.encoder, seed).move_to(predictor.device)
        with fork_torch_seed(seed + 1):
            self.planner = make_planner(self.model)
        self._has_corrections = isinstance(predictor.actions.space, spaces.Box)

    @property
    def context(self) -> GateContext:
        scales = self.model.scales
        can_terminate, ignores_source = bool(scales["can_terminate"][0]), bool(scales["ignores_source"][0])
        return GateContext(self.steps, float(scales["typical_gain"][0]), self.trust, can_terminate, ignores_source)

    @property
    def networks(self) -> list[Any]:
        return [self.predictor, self.model, self.planner.network]

    def read_input(self, leaves: Leaves, pool_actions: np.ndarray, primal: np.ndarray | None = None) -> GateInput:
        _, primal, source_actions, _ = super().read_input(leaves, pool_actions, primal)
        states = self.model.standardize(self.encoder.encode(leaves, source_actions))
        return GateInput(leaves, primal, source_actions, states)

    def encode(self, inputs: GateInput) -> Leaves:
        return self.encoder.to_learner(inputs.states, inputs.leaves)

    def decode(self, inputs: GateInput, outputs: np.ndarray) -> np.ndarray:
        if not self._has_corrections:
            return super().decode(inputs, outputs)
        actions, source_actions = self.encoder.actions, inputs.source_actions
        rows = clip(outputs, -1, 1).reshape(len(outputs), -1)
        corrections = self.model.compute_corrections(actions.to_features(source_actions), rows)
        return actions.shift(source_actions, self.trust * corrections.reshape(*source_actions.shape))

    def find_rejected(self, inputs: GateInput, outputs: np.ndarray, proposals: np.ndarray) -> np.ndarray:
        """Where the source's action is at least as close to the plan as the learner's, or there is no trust at all."""
        if self.trust <= (0 if self._has_corrections else MIN_CATEGORY_TRUST):
            return np.ones(len(outputs), bool)
        rows = outputs.reshape(len(outputs), -1) if self._has_corrections else outputs
        return ~(self.planner.compute_leads(inputs.states, rows) > 0)

    def estimate_proposals(self, inputs: GateInput, proposals: np.ndarray) -> Estimates:
        """The values of the source's action and of the proposal, both with the plan followed afterwards."""
        encode = self.encoder.actions.to_features
        values = self.model.estimate_action_values(inputs.states, encode(inputs.source_actions), encode(proposals))
        values = values + 0 * values  # An infinity is as broken as a NaN, but would win a comparison.
        return Estimates(values[0], values[1])

    def _read_teacher(self) -> Weights:
        return add_prefix("model", self.model.read()) | add_prefix("planner", read_weights(self.planner.network))

    def read(self) -> Weights:
        return add_prefix("predictor", super().read()) | self._read_teacher() | {"trust": np.array([self.trust])}

    def read_for_decisions(self) -> Weights:
        return self._read_teacher() if self.predictor.sources == 1 else self.read()

    def write(self, weights: Weights) -> None:
        self.model.write(select_prefix("model", weights))
        write_weights(self.planner.network, select_prefix("planner", weights))
        if "trust" in weights:
            super().write(select_prefix("predictor", weights))
            self.trust = float(weights["trust"][0])


def supports_spaces(observations: Observations, actions: Actions) -> bool:
    """Whether the state is a short vector with continuous entries, which is what the world model can predict."""
    has_numbers = any(isinstance(leaf, spaces.Box) for leaf in observations.leaves) and not has_images(observations)
    size = spaces.flatdim(observations.space) + actions.flatten.size
    return has_numbers and size <= LARGEST_STATE and not isinstance(actions.space, spaces.MultiBinary)


def make_gate(settings: Settings, predictor: SuccessPredictor, seed: int = 0) -> Gate:
    """The gate that the settings call for, with an untrained world model if it has one."""
    if settings.teaches:
        return TeacherGate(settings, predictor, seed)
    return PaddedGate(settings, predictor) if settings.extends_spaces else Gate(settings, predictor)
