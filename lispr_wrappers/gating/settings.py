"""Everything that can be set about the method, and the named presets.

`threshold=math.inf, exploration=None, priming=0, harm_limit=None, checks_observations=False`, with `evidence=None` in
the callback, is exactly plain SB3. `threshold=-math.inf, exploration=None` is exactly the source.
"""

from typing import Annotated, Any

import numpy as np
from gymnasium import spaces
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from lispr_wrappers.gating.exploration import ActionNoise, AnyExploration, EpsilonGreedy
from lispr_wrappers.gating.registry import AnyThreshold
from lispr_wrappers.gating.thresholds import BehaviourValue, MainValue, PredictedGain
from lispr_wrappers.spaces.actions import Actions, Corrections, ScaledActions

Deviation = Annotated[float, Field(ge=0, allow_inf_nan=True)]


class Settings(BaseModel):
    """The keyword arguments of both wrappers. `docs/settings.md` says when to change each.

    Attributes:
        recovers: Whether the learner is a recovery option. The wrapper sets this.
        extends_spaces: Whether the learner was built for the teacher's spaces. The wrapper sets this.
        has_safety_check: Whether the wrapper was given `is_safe`. The wrapper sets this.
        threshold: τ. A number is a `Constant`, and a name such as "advantage" is that kind of threshold.
        tolerance: The source keeps control where G(s) ≥ τ(s) − tolerance. In reward units.
        dwell: The fewest steps for which an option keeps control once it has it.
        corrections: Whether the learner's output, for `Box` actions, is a correction to the source's action. With
            the teacher it always is.
        priming: For how many environment steps the source runs alone at first.
        exploration: How training explores, if at all. Anything but `ActionNoise` makes the default threshold
            `MainValue()`, and any threshold but `PredictedGain` makes the default here `EpsilonGreedy()`.
        harm_limit: The share of the return scale that episodes may lose on average, or `None` for no bound.
        max_deviation: The largest distance of any action from the source's, in the env's units: a number, or one for
            each action dimension. 0 leaves a dimension to the source.
        checks_observations: Whether the source acts on an observation outside the env's declared space.
        members: How many networks G averages.
        return_steps: The most steps along the source's own actions that one target of G sums.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", allow_inf_nan=False)

    recovers: bool = False
    extends_spaces: bool = False
    has_safety_check: bool = False
    threshold: AnyThreshold = PredictedGain()
    tolerance: float = Field(default=0.0, ge=0)
    dwell: int = Field(default=1, ge=1)
    corrections: bool = False
    priming: int = Field(default=200, ge=0)
    exploration: AnyExploration | None = ActionNoise()
    harm_limit: float | None = Field(default=0.025, ge=0)
    max_deviation: Deviation | tuple[Deviation, ...] | None = None
    checks_observations: bool = True
    members: int = Field(default=3, ge=1, le=64)
    return_steps: int = Field(default=8, ge=1, le=1000)

    @classmethod
    def from_preset(cls, preset: str, **changes: Any) -> "Settings":
        """One of `PRESETS`, with changes."""
        if preset not in PRESETS:
            raise ValueError(f"Expected a preset among {sorted(PRESETS)}, got {preset!r}.")
        return cls.model_validate(PRESETS[preset] | changes)

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        has_action_noise = cls._get_kind(values.get("exploration", "action_noise")) == "action_noise"
        threshold = values.get(
            "threshold", PredictedGain() if has_action_noise and not values.get("recovers") else MainValue()
        )
        if cls._get_kind(threshold) == "predicted_gain":
            return values
        return {"threshold": threshold, "exploration": EpsilonGreedy()} | values

    @classmethod
    def _get_kind(cls, value: Any) -> str | None:
        value = cls._expand_shorthand(value)
        return value.get("kind") if isinstance(value, dict) else getattr(value, "kind", None)

    @model_validator(mode="after")
    def _check_combination(self) -> "Settings":
        if isinstance(self.exploration, ActionNoise) and not self.teaches:
            raise ValueError(
                f"ActionNoise is for the teacher, but the threshold {self.threshold.kind!r} has none. "
                "Leave exploration out, and give the learner its own action_noise."
            )
        if self.teaches and not isinstance(self.exploration, ActionNoise | EpsilonGreedy):
            raise ValueError(
                f"The teacher needs actions that differ from the source's, which exploration={self.exploration!r} "
                "does not ensure. Use ActionNoise or EpsilonGreedy, or another threshold."
            )
        if self.recovers and self.threshold.needs_proposal:
            raise ValueError(
                f"Recovery needs a threshold for a state alone, but {self.threshold.kind!r} needs the learner's "
                "action. Use StudentWrapper, or another threshold."
            )
        return self

    @property
    def by_state(self) -> bool:
        """Whether the gate reads values of the state alone."""
        return self.recovers or not self.threshold.reads_proposal

    @property
    def teaches(self) -> bool:
        """Whether there is a teacher."""
        return isinstance(self.threshold, PredictedGain)

    def without_teacher(self) -> "Settings":
        """These settings for a task or a learner that the teacher does not suit."""
        if not self.teaches:
            return self
        exploration = EpsilonGreedy() if isinstance(self.exploration, ActionNoise) else self.exploration
        return self.model_copy(update={"threshold": MainValue(), "exploration": exploration})

    def merge_stored(self, stored: "Settings") -> "Settings":
        """These settings with what they leave open taken from those of a stored run that has no teacher."""
        settings = self.without_teacher()
        threshold, changes = settings.threshold, dict[str, Any](extends_spaces=False)
        if self.teaches or threshold.kind == stored.threshold.kind == "main_value":
            changes["threshold"] = stored.threshold.model_copy(update=threshold.model_dump(exclude_unset=True))
        if settings.exploration == EpsilonGreedy():
            changes["exploration"] = stored.exploration
        if "checks_observations" not in self.model_fields_set:
            changes["checks_observations"] = stored.checks_observations
        return settings.model_copy(update=changes)

    def make_actions(self, space: spaces.Space) -> Actions:
        """What the learner's outputs mean."""
        if isinstance(space, spaces.Box) and (self.corrections or self.teaches):
            return Corrections(space, self.max_deviation)
        if isinstance(space, spaces.Box) and self.extends_spaces:
            return ScaledActions(space, self.max_deviation)
        if isinstance(space, spaces.Box) and self.max_deviation is not None:
            return Corrections(space, self.max_deviation)
        return Actions(space, self.max_deviation)

    @field_validator("max_deviation", mode="before")
    @classmethod
    def _flatten_deviations(cls, value: Any) -> Any:
        return np.ravel(value).tolist() if np.ndim(value) else value

    @field_validator("threshold", "exploration", mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"kind": value}
        return {"kind": "constant", "value": value} if isinstance(value, int | float) else value


PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    # Algorithms 1 and 2 of Graves et al., with the settings of their appendix A.4.
    "paper": {
        "threshold": BehaviourValue(),
        "tolerance": 0.001,
        "priming": 1000,
        "exploration": EpsilonGreedy(epsilon=0.2),
        "harm_limit": None,
        "checks_observations": False,
        "members": 1,
        "return_steps": 1,
    },
}
