"""The learner option with its gate: all of a main policy but the source."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lispr_wrappers.gating.gate import Gate, Selection
from lispr_wrappers.sb3.learner import FrozenLearner, LearnerState
from lispr_wrappers.spaces.limits import SafetyCheck
from lispr_wrappers.spaces.observations import Leaves


class OptionState(NamedTuple):
    """What is remembered within a batch of episodes. The source acted last where `dwell_counts` is positive."""

    learner: LearnerState
    dwell_counts: np.ndarray
    between_segments: np.ndarray
    selection: Selection | None = None


@dataclass(frozen=True)
class GatedLearner:
    """A frozen learner behind a frozen gate.

    Attributes:
        segments: Whether the learner was trained on segments, and so is reset on leaving the initiation set.
        is_safe: The user's check, if the learner was trained with one.
    """

    learner: FrozenLearner
    gate: Gate
    segments: bool
    is_safe: SafetyCheck | None = None

    def choose(
        self,
        leaves: Leaves,
        pool_actions: np.ndarray,
        state: OptionState | None,
        starts: np.ndarray,
        deterministic: bool = True,
        masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, OptionState]:
        """The main policy's actions for a batch (Equation 2), given those of its sources, and the next state."""
        gate, count = self.gate, len(starts)
        dwell_counts = np.zeros(count, int) if state is None else state.dwell_counts * ~starts
        restarts = starts if state is None else starts | state.between_segments
        inputs = gate.read_input(leaves, pool_actions)
        outputs, memory = self.learner.propose(
            gate.encode(inputs), state.learner if state else None, restarts, deterministic, masks
        )
        selection = gate.select_option(inputs, outputs, dwell_counts, is_safe=self.is_safe)
        is_inside = gate.picks_source(gate.estimate(leaves, inputs.primal)) if self.segments else np.zeros(count, bool)
        return selection.actions, OptionState(memory, selection.dwell_counts, is_inside, selection)
