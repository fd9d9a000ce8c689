"""Jump-start RL."""

import numpy as np
from pydantic import Field

from lispr_wrappers.benchmark.baselines.base import Baseline, BaselineState


class JumpStart(Baseline):
    """Jump-start RL: the source leads each episode for a time that shrinks to nothing over `anneal` of the budget.

    With `random`, training draws that time uniformly up to its present value.
    """

    anneal: float = Field(default=0.5, gt=0)
    random: bool = True

    def get_guide_steps(self, state: BaselineState, training: bool) -> float:
        if state.horizon is None:
            return np.inf
        steps = round(state.horizon * max(1 - state.steps / (self.anneal * state.budget), 0))
        return steps * state.rng.random() if self.random and training else steps
