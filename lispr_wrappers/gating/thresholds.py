"""Thresholds τ: what the source must be predicted to earn in a state to keep control there."""

from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator

VALUE = -1  # A success predictor's outputs are each source's G, then whatever value the threshold learns.
# For `PredictedGain`. The margins are in typical gains, and the caution in deviations of the members.
CONTINUING_MARGIN, TERMINATING_MARGIN, DISTRUSTED_MARGIN, TERMINATING_CAUTION = -1.5, 0.1, 0.5, 0.7

Members = Any  # An array of shape (members, states), or for one state of a table a plain number.


def average_members(members: Members) -> Any:
    """The mean over the members. On a few numbers, `np.mean` takes three times as long."""
    return members if isinstance(members, float) else np.add.reduce(members) / len(members)


def compute_member_deviation(members: Members) -> Any:
    """The standard deviation over the members."""
    offsets = members - average_members(members)
    return average_members(offsets * offsets) ** 0.5


class ActionValues(NamedTuple):
    """Predictions for the two candidate actions: G(s, a) of the proposal, and the threshold's value of each."""

    proposal_success: Members
    source_value: Members
    proposal_value: Members


class Estimates(NamedTuple):
    """What a gate decides on.

    Attributes:
        success: G(s).
        value: The value of the state that the threshold learns beside G, if it learns one.
        actions: `None` where the state alone is asked about.
    """

    success: Members
    value: Members
    actions: ActionValues | None = None


class GateContext(NamedTuple):
    """The state of the run, which is the same for every state of a batch.

    Attributes:
        steps: The environment steps of training so far.
        spread: The standard deviation of the values, which is the unit of a margin.
        trust: The factor on a taught learner's corrections.
        can_terminate: Whether the teacher has seen an episode terminate.
        ignores_source: Whether the teacher has stopped preferring the source, whose returns are far lower.
    """

    steps: int = 0
    spread: float = 1.0
    trust: float = 1.0
    can_terminate: bool = False
    ignores_source: bool = False


class Threshold(BaseModel):
    """A rule for τ.

    Attributes:
        needs_proposal: Whether it has no answer for a state alone, which recovery needs.
        reads_proposal: Whether it looks at the learner's action when there is one.
        follows: For a threshold that learns a value beside G, the stored action that the value is of.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings")
    needs_proposal: ClassVar[bool] = False
    reads_proposal: ClassVar[bool] = False
    follows: ClassVar[Literal["proposal", "action"] | None] = None

    def compute_level(self, estimates: Estimates, context: GateContext) -> np.ndarray | float:
        """τ, for each state."""
        return average_members(estimates.value)

    def compute_state_value(self, actions: ActionValues) -> Members:
        """The learned value of a state, from the values of the source's action and the followed one."""
        return actions.proposal_value


class Constant(Threshold):
    """A fixed return, in reward units. `inf` always picks the learner and `-inf` the source."""

    kind: Literal["constant"] = "constant"
    value: float

    @field_validator("value")
    @classmethod
    def _reject_nan(cls, value: float) -> float:
        if np.isnan(value):
            raise ValueError("expected a number or an infinity, got NaN")
        return value

    def compute_level(self, estimates: Estimates, context: GateContext) -> float:
        return self.value


class Schedule(Threshold):
    """A curriculum: moves linearly from `start` to `end`, in reward units, over `steps` environment steps."""

    kind: Literal["schedule"] = "schedule"
    start: float = Field(allow_inf_nan=False)
    end: float = Field(allow_inf_nan=False)
    steps: int = Field(gt=0)

    def compute_level(self, estimates: Estimates, context: GateContext) -> float:
        return self.start + (self.end - self.start) * min(context.steps / self.steps, 1.0)


class LearnerValue(Threshold):
    """The value of the learner acting alone (the paper's V^S).

    It is learned beside G from the learner's proposals. The learner's own critic would not do: it may hold an entropy
    bonus, normalised rewards or the overestimate of a maximum.
    """

    kind: Literal["learner_value"] = "learner_value"
    follows = "proposal"


class BehaviourValue(Threshold):
    """The value of what really ran in training, exploration included. The paper's experiments use this."""

    kind: Literal["behaviour_value"] = "behaviour_value"
    follows = "action"


class Advantage(Threshold):
    """G(s, a) of the learner's proposal: the learner acts if that gains even with the source in control afterwards."""

    kind: Literal["advantage"] = "advantage"
    needs_proposal = reads_proposal = True

    def compute_level(self, estimates: Estimates, context: GateContext) -> np.ndarray:
        assert estimates.actions is not None
        return average_members(estimates.actions.proposal_success)


class MainValue(Threshold):
    """The value of taking the better option at every step from here on. It is the default wherever there is no teacher.

    Where that is not above G, the source is left alone. Elsewhere the learner's proposal runs if it beats the source's
    action, both judged by that same value. So the gate sees gains that take the learner several steps.

    Attributes:
        margin: The least gain to leave the source for, as a share of the values' spread.
        caution: By how many of the members' standard deviations the proposal must be ahead.
    """

    kind: Literal["main_value"] = "main_value"
    margin: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    caution: float = Field(default=0.0, allow_inf_nan=False)
    reads_proposal, follows = True, "proposal"

    def compute_level(self, estimates: Estimates, context: GateContext) -> np.ndarray:
        level = average_members(estimates.value) - self.margin * context.spread
        if estimates.actions is None:
            return level
        gains = estimates.actions.proposal_value - estimates.actions.source_value
        return np.minimum(
            level,
            average_members(estimates.success)
            + (average_members(gains) - self.caution * compute_member_deviation(gains)),
        )

    def compute_state_value(self, actions: ActionValues) -> Members:
        # A maximum over noisy estimates would add up their errors along the episode, so each member values the action
        # that the others prefer.
        gains = actions.proposal_value - actions.source_value
        votes = gains if isinstance(gains, float) or len(gains) == 1 else gains.sum(axis=0) - gains
        return actions.source_value + gains * (votes > 0)


class PredictedGain(Threshold):
    """The default of `StudentWrapper`, which turns the teacher on.

    The teacher's world model values the proposal and the source's action. The planner has looked many steps ahead, so
    the source overrules it only where its own action is clearly ahead. But where episodes can terminate, a mistake is
    final and the proposal must be ahead. The lower the trust, the further ahead it must be. A source that
    the teacher ignores never overrules it.
    """

    kind: Literal["predicted_gain"] = "predicted_gain"
    needs_proposal = reads_proposal = True

    def compute_level(self, estimates: Estimates, context: GateContext) -> np.ndarray:
        if context.ignores_source:
            return average_members(estimates.value) + np.inf  # A NaN estimate still selects the source.
        margin = TERMINATING_MARGIN if context.can_terminate else CONTINUING_MARGIN
        margin = context.trust * margin + (1 - context.trust) * DISTRUSTED_MARGIN
        uncertainty = (
            TERMINATING_CAUTION * compute_member_deviation(estimates.value - estimates.success)
            if context.can_terminate
            else 0.0
        )
        return average_members(estimates.value) - margin * context.spread - uncertainty
