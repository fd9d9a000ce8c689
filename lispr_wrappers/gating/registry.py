"""The thresholds that `Settings` accepts. To add one, subclass `Threshold` in a new module and list it here."""

from typing import Annotated

from pydantic import Field

from lispr_wrappers.gating.thresholds import (
    Advantage,
    BehaviourValue,
    Constant,
    LearnerValue,
    MainValue,
    PredictedGain,
    Schedule,
)

AnyThreshold = Annotated[
    Constant | Schedule | LearnerValue | BehaviourValue | Advantage | MainValue | PredictedGain,
    Field(discriminator="kind"),
]
