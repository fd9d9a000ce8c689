"""The gate: the one rule by which training and the main policy choose between the options."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from lispr_wrappers.gating.exploration import NO_PERTURBATION
from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.gating.thresholds import VALUE, ActionValues, Estimates, GateContext, average_members
from lispr_wrappers.spaces.limits import ObservationBounds, SafetyCheck, find_unsafe
from lispr_wrappers.spaces.observations import Leaves, Observations, is_finite

if TYPE_CHECKING:  # Tables need no torch.
    from lispr_wrappers.predictor.network import SuccessPredictor
    from lispr_wrappers.predictor.weights import Weights


def in_initiation_set(success: Any, threshold: Any, tolerance: float) -> Any:
    """G(s) ≥ τ(s) − tolerance (Definition 3.2), for numbers or arrays. A broken estimate leaves the source on."""
    return (threshold - success > tolerance) ^ True


def picks_source(
    settings: Settings, estimates: Estimates, context: GateContext, perturbation: float = NO_PERTURBATION
) -> Any:
    """Whether the source acts, by the settings' threshold as exploration perturbs it."""
    if math.isinf(perturbation):
        return perturbation < 0
    level = settings.threshold.compute_level(estimates, context) + perturbation * context.spread
    return in_initiation_set(average_members(estimates.success), level, settings.tolerance)


def apply_dwell(prefers_source: np.ndarray, dwell_counts: np.ndarray, minimum: int) -> np.ndarray:
    """Keeps each option in control for at least `minimum` steps.

    Args:
        prefers_source: What the gate would choose now.
        dwell_counts: Consecutive steps of the source (positive) or of the learner (negative); 0 at the start.
        minimum: The dwell time.

    Returns:
        `dwell_counts` with this step added, so the source acts where it is positive.
    """
    source = (
        prefers_source
        if minimum == 1
        else np.where((dwell_counts == 0) | (abs(dwell_counts) >= minimum), prefers_source, dwell_counts > 0)
    )
    return np.where(source, np.maximum(dwell_counts, 0) + 1, np.minimum(dwell_counts, 0) - 1)


def take_primal(by_source: np.ndarray, primal: np.ndarray) -> np.ndarray:
    """From an array of shape (sources, members, states), each state's entries for the source that is primal there."""
    return by_source[0] if len(by_source) == 1 else np.take_along_axis(by_source, primal[None, None], axis=0)[0]


def take_own_success(values: np.ndarray) -> np.ndarray:
    """Each source's G of its own action, from the predictor's estimates for the sources' actions, asked for first."""
    sources = np.arange(len(values) - 1)
    return values[sources, sources]


def select_best_source(success: np.ndarray, head_starts: np.ndarray) -> np.ndarray:
    """The primal option's source in each state: that of the highest G with its head start."""
    if len(success) == 1:
        return np.zeros(success.shape[2], int)
    return np.nan_to_num(average_members(success.swapaxes(0, 1)) + head_starts[:, None], nan=-np.inf).argmax(axis=0)


class GateInput(NamedTuple):
    """A batch of states as the gate reads them.

    Attributes:
        primal: The index of the source that acts in each, if one does.
        source_actions: That source's action.
        states: With a teacher, the standardised state vectors.
    """

    leaves: Leaves
    primal: np.ndarray
    source_actions: np.ndarray
    states: Any = None


class Selection(NamedTuple):
    """The gate's choice for a batch.

    Attributes:
        actions: The actions to execute.
        outputs: The learner's raw outputs.
        primal: As in `GateInput`.
        proposals: The learner's actions, in the env's units and within `max_deviation`.
        dwell_counts: As `dwell` gives it, so the source acts where it is positive.
        prefers_learner: Where the gate chose the learner, before the dwell time and the limits.
        is_outside: Where the observation is outside the declared space.
        is_unsafe: Where `is_safe` vetoed the learner's action.
    """

    actions: np.ndarray
    outputs: np.ndarray
    primal: np.ndarray
    proposals: np.ndarray
    dwell_counts: np.ndarray
    prefers_learner: Any
    is_outside: Any
    is_unsafe: Any


def _is_all_true(mask: Any) -> bool:
    """Whether every entry is true. False for a traced mask, whose values are unknown."""
    return isinstance(mask, np.ndarray) and np.count_nonzero(mask) == mask.size


class Gate:
    """A threshold applied to a success predictor, and how the learner's inputs and outputs relate to the env's.

    Attributes:
        steps: The environment steps of training so far.
        trust: The factor on a taught learner's corrections.
    """

    def __init__(self, settings: Settings, predictor: "SuccessPredictor") -> None:
        self.settings, self.predictor, self.steps, self.trust = settings, predictor, 0, 1.0
        self._bounds = ObservationBounds(predictor.observations)

    @property
    def learner_observations(self) -> Observations:
        """The learner's observation space."""
        return self.predictor.observations

    @property
    def context(self) -> GateContext:
        """The threshold's inputs other than the estimates."""
        return GateContext(self.steps, self.predictor.value_scale)

    @property
    def networks(self) -> list[Any]:
        """The torch modules that it evaluates."""
        return [self.predictor]

    def read(self) -> "Weights":
        """A copy of all that was learned."""
        return self.predictor.read()

    def read_for_decisions(self) -> "Weights":
        """The part of `read` that decisions depend on."""
        return self.read()

    def write(self, weights: "Weights") -> None:
        """The inverse of `read` and of `read_for_decisions`."""
        self.predictor.write(weights)

    def select_primal(self, leaves: Leaves, pool_actions: np.ndarray) -> np.ndarray:
        """The index of the best source in each state, given their actions, of shape (states, sources, ...)."""
        if self.predictor.sources == 1:
            return np.zeros(len(pool_actions), int)
        success = take_own_success(self.predictor.estimate(leaves, list(pool_actions.swapaxes(0, 1))))
        return select_best_source(success, self.predictor.head_starts)

    def read_input(self, leaves: Leaves, pool_actions: np.ndarray, primal: np.ndarray | None = None) -> GateInput:
        """A batch of observations with every source's action. By default `primal` is the best source."""
        primal = self.select_primal(leaves, pool_actions) if primal is None else primal
        is_single = self.predictor.sources == 1
        return GateInput(
            leaves, primal, pool_actions[:, 0] if is_single else pool_actions[np.arange(len(pool_actions)), primal]
        )

    def encode(self, inputs: GateInput) -> Leaves:
        """The learner's observations."""
        return inputs.leaves

    def decode(self, inputs: GateInput, outputs: np.ndarray) -> np.ndarray:
        """The env actions that the learner's outputs propose."""
        return self.predictor.actions.from_learner(outputs, inputs.source_actions)

    def find_rejected(self, inputs: GateInput, outputs: np.ndarray, proposals: np.ndarray) -> Any:
        """Where the source acts with no need of estimates: here, where its own action is proposed as a gain."""
        is_same = (proposals == inputs.source_actions).reshape(len(outputs), -1)
        return self.settings.threshold.reads_proposal and is_same.all(axis=1)

    def find_outside(self, leaves: Leaves) -> Any:
        """Where the source acts because the learner would be extrapolating."""
        return self.settings.checks_observations and self._bounds.find_outside(leaves)

    def estimate(self, leaves: Leaves, primal: np.ndarray | None = None, *actions: np.ndarray) -> Estimates:
        """The threshold's inputs for some states. `actions` is empty, or the primal's actions and the proposals."""
        threshold, by_state = self.settings.threshold, self.settings.by_state
        action_batches = list(actions) if threshold.reads_proposal else []
        values = self.predictor.estimate(leaves, [None, *action_batches] if by_state else action_batches)
        if not is_finite(values):
            values = np.where(np.isinf(values), np.nan, values)  # An infinity is as broken, but would win a comparison.
        primal = select_best_source(values[:VALUE, 0], self.predictor.head_starts) if primal is None else primal
        success, value = take_primal(values[:VALUE, 0], primal), values[VALUE]
        action_values = (
            ActionValues(take_primal(values[:VALUE, -1], primal), value[-2], value[-1]) if action_batches else None
        )
        return Estimates(success, value[0 if by_state else -1], action_values)

    def estimate_proposals(self, inputs: GateInput, proposals: np.ndarray) -> Estimates:
        """The estimates for comparing `proposals` with the source's actions."""
        return self.estimate(inputs.leaves, inputs.primal, inputs.source_actions, proposals)

    def picks_source(self, estimates: Estimates, perturbation: float = NO_PERTURBATION) -> np.ndarray:
        """In which states the threshold leaves the source in control."""
        return picks_source(self.settings, estimates, self.context, perturbation)

    def select_option(
        self,
        inputs: GateInput,
        outputs: np.ndarray,
        dwell_counts: np.ndarray,
        perturbation: float = NO_PERTURBATION,
        is_safe: SafetyCheck | None = None,
    ) -> Selection:
        """Choose between the source's actions and the learner's `outputs` (Equation 2).

        A limit, or a NaN in a network, hands over to the source at once, whatever the dwell time and `perturbation`.
        """
        source_actions, actions = inputs.source_actions, self.predictor.actions
        row_shape = (len(dwell_counts),) + (1,) * (outputs.ndim - 1)
        is_forced = is_outside = self.find_outside(inputs.leaves)
        if not is_finite(outputs):
            is_broken = ~np.isfinite(outputs).reshape(len(dwell_counts), -1).all(axis=1)
            outputs, is_forced = np.where(is_broken.reshape(row_shape), 0, outputs), is_forced | is_broken
        proposals = actions.limit(self.decode(inputs, outputs), source_actions)
        if math.isinf(perturbation):
            prefers_source = np.full(len(dwell_counts), perturbation < 0)
        elif not _is_all_true(prefers_source := self.find_rejected(inputs, outputs, proposals)):
            estimates = self.estimate_proposals(inputs, proposals)
            prefers_source = prefers_source | self.picks_source(estimates, perturbation)
            is_forced = is_forced | np.isnan(np.add.reduce(estimates.success + estimates.value))
        dwell_counts = apply_dwell(prefers_source, dwell_counts, self.settings.dwell)
        is_unsafe: Any = False
        if is_safe is not None:
            is_proposed = (dwell_counts < 0) & np.logical_not(is_forced)
            is_unsafe = find_unsafe(is_safe, self.predictor.observations, inputs.leaves, proposals, is_proposed)
            is_forced = is_forced | is_unsafe
        dwell_counts = np.where(is_forced, np.maximum(dwell_counts, 1), dwell_counts)
        selected = np.where((dwell_counts > 0).reshape(row_shape), source_actions, proposals)
        return Selection(
            selected, outputs, inputs.primal, proposals, dwell_counts, ~prefers_source, is_outside, is_unsafe
        )


def compute_recovery_bonus(gate: Gate, leaves: Leaves) -> tuple[np.ndarray, np.ndarray]:
    """Which states are in the initiation set, and G of each, which entering it pays (Equation 5).

    That is the members' lowest estimate, or the learner would seek out G's errors.
    """
    estimates = gate.estimate(leaves)
    return gate.picks_source(estimates), estimates.success.min(axis=0)
