"""The recovery option (Equations 4 and 5).

G(s′) in the recovery reward is that of the lowest ensemble member. For an on-policy learner, the source's steps inside
`reset` count in `learn(n)`, and are limited to four for each rollout step.
"""

import math
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.gating.exploration import SOURCE_ONLY
from lispr_wrappers.gating.gate import apply_dwell, compute_recovery_bonus
from lispr_wrappers.spaces.limits import SafetyCheck
from lispr_wrappers.wrappers.base import OptionsWrapper, StepResult
from lispr_wrappers.wrappers.messages import Report, Snapshot


class RecoveryWrapper(OptionsWrapper):
    """Lets a learner improve on a source by bringing the env back to where the source succeeds.

    The learner's task ends on entering the initiation set, with the reward r + γ·G(s′). An off-policy learner sees
    whole episodes, and the callback relabels rewards and dones in each minibatch. An on-policy learner sees segments:
    entering the set terminates one, and the next `reset` runs the source until the learner is needed again.

    The arguments are those of `StudentWrapper`. The threshold must depend on the state alone.
    """

    recovers = True

    def __init__(
        self, env: gym.Env, source: Any, preset: str = "default", is_safe: SafetyCheck | None = None, **settings: Any
    ) -> None:
        super().__init__(env, source, preset, is_safe, **settings)
        # The source's steps inside `reset` are bounded, or it would never return if the set covered every state.
        # Past the bound the gate still runs the source in the set, but each such step is a segment of the learner's.
        self._skip_steps, self._is_mid_episode = 0, False

    def lispr_receive(self, snapshot: Snapshot) -> Report | None:
        if snapshot.skip_steps is not None:  # The callback has yet to count the steps of the latest `reset`.
            self._skip_steps = snapshot.skip_steps - len(self._report.transitions)
        return super().lispr_receive(snapshot)

    @property
    def _has_segments(self) -> bool:
        return self._snapshot.attachment is not None and self._snapshot.attachment.segments

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> dict[str, Any]:
        resumes, self._is_mid_episode = self._is_mid_episode and seed is None and self._has_segments, False
        info = {} if resumes else super()._reset(seed, options)
        while self._may_skip() and not self._needs_learner():
            self._skip_steps -= 1
            inputs, self._dwell_counts = self._get_inputs(), apply_dwell(np.array([True]), self._dwell_counts, 1)
            action = inputs.source_actions[0, ...]
            _, terminated, truncated, info = self._run_action(action, action, True, int(inputs.primal[0]))
            if terminated or truncated:
                info = super()._reset(None, options)
        return info

    def _may_skip(self) -> bool:
        """False in a test, and once a period that the harm limit gave to the source is waiting to be reported."""
        is_report_due = self._snapshot.exploration_share == 0 and bool(self._report.periods)
        return self._has_segments and self._skip_steps > 0 and self._period.slot is None and not is_report_due

    def _needs_learner(self) -> bool:
        """Whether the present state is outside the initiation set, as exploration perturbs it."""
        self._begin_step()
        perturbation = SOURCE_ONLY if self._is_source_only else self._perturbation
        if math.isinf(perturbation):
            prefers_source = np.array([perturbation < 0])
        else:
            prefers_source = self._gate.picks_source(self._gate.estimate(self._runner.leaves), perturbation)
        return bool(apply_dwell(prefers_source, self._dwell_counts, self.settings.dwell)[0] < 0)

    def _step(self, outputs: np.ndarray) -> StepResult:
        reward, terminated, truncated, info = super()._step(outputs)
        attachment = self._snapshot.attachment
        if terminated or not (attachment and attachment.segments) or self._report.is_test:
            return reward, terminated, truncated, info
        is_inside, bonus = compute_recovery_bonus(self._gate, self._runner.leaves)
        if not is_inside[0]:
            return reward, terminated, truncated, info
        self._is_mid_episode = not truncated
        # Never truncated as well, or SB3 would add its own bootstrap to G's.
        return reward + attachment.gamma * float(bonus[0]), True, False, info
