"""Sums a wrapper's rewards over episodes or blocks, and tracks who is meant to play each.

An env with no `TimeLimit` is measured in blocks until an episode ends. The run then switches to episodes and drops the
verdicts on blocks. It switches back if at most three episodes have ended when one exceeds both 1,000 steps and three
times the longest.
"""

from typing import Any

from lispr_wrappers.safety.harm_budget import measure_variation
from lispr_wrappers.safety.verdict import Outcome
from lispr_wrappers.wrappers.messages import Period, PeriodRule, Slot


class PeriodTracker:
    """One period of one env.

    Attributes:
        slot: The test that it is, if any.
        exploration_share: Fixed at its first step, when the callback has seen the period before.
        source_index: The source that was meant to run it alone, for as long as that is so.
        is_valid: False if it had a step outside training, or of a test that was then cancelled.
        policy_state: The memory of the policy under test.
    """

    def __init__(self, slot: Slot | None = None) -> None:
        self.slot, self.is_valid = slot, True
        self.exploration_share: float | None = None
        self.source_index: int | None = None
        self.policy_state: Any = None
        self._rewards: list[float] = []

    def cancel_test(self) -> None:
        """Continue as a training period, which counts only if the test had not begun."""
        self.slot, self.is_valid, self.exploration_share = None, not self._rewards, None

    def add_step(self, reward: float, source_index: int | None) -> None:
        """Add a step in which the source with `source_index` acted, or with `None` no source."""
        self._rewards.append(reward)
        if source_index != self.source_index:
            self.source_index = None

    def is_over(self, rule: PeriodRule, episode_ended: bool) -> bool:
        """Whether the latest step was the last."""
        if episode_ended and (rule.block_steps is None or rule.is_provisional):
            return True
        max_steps = rule.block_steps or rule.max_steps
        return max_steps is not None and len(self._rewards) >= max_steps

    def summarize(self, rule: PeriodRule, episode_length: int | None, is_success: Any) -> Period | None:
        """The finished period, or `None` if it cannot be compared with others. `episode_length` is given at its end."""
        is_block = rule.block_steps is not None and not (rule.is_provisional and episode_length)
        if not self.is_valid or not (is_block or episode_length in (None, len(self._rewards))):
            return None
        rewards = self._rewards[rule.washout_steps :] if is_block else self._rewards
        outcome = Outcome(sum(rewards), None if is_block or is_success is None else bool(is_success))
        is_finished = is_block or episode_length is not None
        return Period(outcome, measure_variation(rewards), self.source_index, self.slot, is_block, is_finished)
