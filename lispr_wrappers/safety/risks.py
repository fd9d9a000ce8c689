"""What episodes outside a test have shown can go wrong, which the test must allow for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

OUTLIER_DISTANCE = 3.0  # In interquartile ranges below the first quartile: Tukey's fence for extreme outliers.
# With n returns that distance is multiplied by 1 + this / n, since a few quartiles can be close by chance.
OUTLIER_PRIOR_EPISODES = 4
MODE_GAP_SHARE = 0.5  # A gap between two returns of the source that is this share of their range marks a failure mode.
TRIMMED_SHARE = 0.1  # Of the source's returns, the lowest.
SAME_MODE_SHARE = 0.1  # A depth below this share of the deepest is noise among the successes, not a failure.
SOURCE_HISTORY = 200
REPAYMENT_FACTOR = 4


class Risks(NamedTuple):
    """The input of a test, beside its pairs.

    Attributes:
        loss: The largest loss of return.
        can_fail: Whether the source has succeeded and a learner has failed.
    """

    loss: float = 0.0
    can_fail: bool = False


def measure_outlier_depths(
    source_returns: Sequence[float] | np.ndarray, returns: Sequence[float] | np.ndarray
) -> np.ndarray:
    """How far each of `returns` is below the source's median, or 0 if it is no extreme outlier among the source's."""
    ordered = np.sort(source_returns)
    first_quartile, median, third_quartile = np.interp([0.25, 0.5, 0.75], np.linspace(0, 1, len(ordered)), ordered)
    distance = OUTLIER_DISTANCE * (1 + OUTLIER_PRIOR_EPISODES / len(ordered))
    fence = first_quartile - distance * (third_quartile - first_quartile)
    return np.subtract(median, returns) * np.less(returns, fence)


def measure_source_loss(source_returns: Sequence[float]) -> float:
    """The depth of the source's failures, which show as outliers or as a gap in its returns.

    Their ordinary spread is no loss, since the episodes of a pair share it. Of several failures the deepest are left
    out: those are where a better policy gains the most, and would make its test several times longer.
    """
    ordered, depths = np.sort(source_returns), []
    for returns in (ordered, ordered[min(math.ceil(TRIMMED_SHARE * len(ordered)), len(ordered) - 1) :]):
        gap = np.diff(returns).max(initial=0.0)
        depths.append(
            max(measure_outlier_depths(returns, returns[:1])[0], gap * (gap > MODE_GAP_SHARE * np.ptp(returns)))
        )
    full_depth, trimmed_depth = depths
    is_same_mode = trimmed_depth > SAME_MODE_SHARE * full_depth
    return float(trimmed_depth if is_same_mode else full_depth)


def _append_maximum(maxima: list[tuple[int, float]], episode: int, value: float) -> None:
    """Keep only the values that no later one reaches, so that each has the latest episode of its severity."""
    while maxima and maxima[-1][1] <= value:
        maxima.pop()
    maxima.append((episode, value))


class RiskLog(BaseModel):
    """The source's latest returns, and the worst results of learners with the episode of each.

    Attributes:
        episode_count: The episodes in which a learner took part.
        negated_returns: Of those, as `_append_maximum` keeps them.
        paired_losses: Of pairs, likewise.
        failed_at: The latest of those episodes that did not succeed.
    """

    source_returns: list[float] = []
    episode_count: int = 0
    negated_returns: list[tuple[int, float]] = []
    paired_losses: list[tuple[int, float]] = []
    has_source_success: bool = False
    failed_at: int | None = None

    def record_source(self, total: float, is_success: bool | None) -> None:
        """Add an episode that the source played alone."""
        self.source_returns = [*self.source_returns[1 - SOURCE_HISTORY :], total]
        self.has_source_success |= bool(is_success)

    def record_learner(self, total: float, is_success: bool | None) -> None:
        """Add any other episode."""
        self.episode_count += 1
        _append_maximum(self.negated_returns, self.episode_count, -total)
        self.failed_at = self.failed_at if is_success else self.episode_count

    def record_pair(self, loss: float) -> None:
        """Add the source's return less a learner's, on one seed."""
        _append_maximum(self.paired_losses, self.episode_count, loss)

    @property
    def source_loss(self) -> float:
        """`measure_source_loss` of the latest returns."""
        return measure_source_loss(self.source_returns) if self.source_returns else 0.0

    def is_outlier(self, total: float) -> bool:
        """Whether a return is far below the source's."""
        return bool(self.source_returns and measure_outlier_depths(self.source_returns, [total])[0] > 0)

    def get_risks(self, gain: float, success_tolerance: float, source_loss: float | None = None) -> Risks:
        """For a policy that gains `gain` in an episode. By default `source_loss` is the present one.

        A learner's loss counts until so many episodes have passed without one as deep that the gain would repay it
        `REPAYMENT_FACTOR` times. A loss that recurs often enough to cancel the gain has a 2% chance of such a pause.
        """
        losses = list(self.paired_losses)
        if self.source_returns:
            depths = measure_outlier_depths(self.source_returns, [-value for _, value in self.negated_returns])
            losses += zip((episode for episode, _ in self.negated_returns), depths.tolist(), strict=True)
        outstanding = [
            loss for episode, loss in losses if (self.episode_count - episode) * gain < REPAYMENT_FACTOR * loss
        ]
        return Risks(
            max([self.source_loss if source_loss is None else source_loss, *outstanding]),
            self.can_fail(success_tolerance),
        )

    def can_fail(self, success_tolerance: float) -> bool:
        """Whether the source has succeeded, and a learner has failed too recently to rule out that failure rate."""
        is_recent = (
            self.failed_at is not None and (self.episode_count - self.failed_at) * success_tolerance < REPAYMENT_FACTOR
        )
        return self.has_source_success and is_recent
