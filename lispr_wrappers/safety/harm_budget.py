"""Bounded harm in training: what the learner may do follows its measured returns against the source's."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

MIN_ALLOWANCE = 1.5  # In return scales: about one failed episode, so that learning can start.
# A return this many return scales above the source's mean shows headroom, and this multiple of it may be risked.
HEADROOM_FLOOR, HEADROOM_STAKE = 0.15, 15.0
EPISODES_WITHOUT_HEADROOM = 8  # Early corrections to a source that leaves no headroom can only do harm.
REFERENCE_SPACING = 3  # The source runs alone after 0, 3², 6², 9²... other episodes, to keep its mean accurate.
RECENT_EPISODES = 5  # The memory of the running mean of returns.
# Each episode moves the logarithm of the trust by TRUST_GAIN times its lead, in deviations of the source's returns,
# plus TRUST_SLACK. So where corrections only do harm, they shrink until they cost about that slack.
TRUST_GAIN, TRUST_SLACK = 0.3, 0.5
WORST_LEAD, BEST_LEAD, LOWEST_LOG_TRUST, TRUST_HISTORY = -8.0, 2.0, -2.3, 50
# Corrections shrink only once the noise's logarithm has fallen this far, since noise or chance explains most losses.
# And of each single loss, this times the episode's noise level is attributed to the noise alone.
CORRECTION_LAG = 1.0
SCALE_DEVIATIONS = 4  # The return scale is at least this many deviations of the source's returns.
MIN_DEVIATION = 0.05  # In return scales, for a source whose returns hardly vary.
PRIOR_EPISODES = 3  # A deviation from n episodes of the source is widened by 1 + PRIOR_EPISODES / n.
DEBT_ERRORS = 2.0  # Once a debt has stopped the noise, the learner stops after this many more of its standard errors.
RESAMPLING_NOISE_LEVEL = 0.7  # Below this the source runs alone more often.
DOMINANCE_DEVIATIONS, DOMINANCE_EPISODES = 2.0, 4  # Both are of the source's returns.


def measure_variation(rewards: Sequence[float] | np.ndarray) -> float:
    """The sum of an episode's rewards above their mean. It has the size of a return, but ignores a constant reward."""
    excesses = np.subtract(rewards, rewards[0])  # Exactly 0 if all are equal.
    return float(np.maximum(excesses - excesses.mean(), 0).sum())


def _compute_remaining_share(debt: float, credit: float) -> float:
    """From 1 with no debt to 0 at `credit`, which is 0 only while every return has been the same."""
    return min(max(1.0 - debt / credit, 0.0), 1.0) if credit else 1.0


class RunningStatistics(NamedTuple):
    """The count, mean and summed squared offsets of some returns."""

    episodes: int = 0
    mean: float = 0.0
    squares: float = 0.0

    def add(self, value: float) -> "RunningStatistics":
        """The statistics with one more return."""
        mean = self.mean + (value - self.mean) / (self.episodes + 1)
        return RunningStatistics(self.episodes + 1, mean, self.squares + (value - self.mean) * (value - mean))

    @property
    def deviation(self) -> float:
        """The standard deviation."""
        return math.sqrt(self.squares / max(self.episodes - 1, 1))


class MixedEpisode(NamedTuple):
    """The return of an episode in which the learner took part, and the factor on its exploration noise."""

    total: float
    noise_level: float


@dataclass(frozen=True)
class HarmBudget:
    """Totals over the episodes of a run, split by whether a source ran alone.

    Every episode earns an allowance of `harm_limit` return scales, and pays what it fell short of the source's mean.
    The learner is unrestricted while the balance is positive. Its exploration shrinks as it uses up its credit, and
    then the source runs alone until the debt is paid. Those episodes also sharpen the source's mean.

    Of several sources, "the source" is the one with the highest mean. The others run alone too, but more rarely.

    Attributes:
        sources: The returns of the episodes that each ran alone.
        recent: A running mean of the latest returns in which the learner took part.
        best: The highest return of all.
        history: The latest episodes in which the learner took part, the oldest first.
        variation: The mean `measure_variation` of the episodes that a source ran alone.
    """

    sources: tuple[RunningStatistics, ...] = (RunningStatistics(),)
    mixed_episodes: int = 0
    mixed_total: float = 0.0
    recent: float = 0.0
    best: float | None = None
    history: tuple[MixedEpisode, ...] = ()
    variation: float = 0.0

    def add(
        self, episode_return: float, source_index: int | None, variation: float = 0.0, noise_level: float = 0.0
    ) -> "HarmBudget":
        """The budget after one more episode, which the source with `source_index` ran alone, if any."""
        best = episode_return if self.best is None else max(self.best, episode_return)
        if source_index is not None:
            sources = list(self.sources)
            sources[source_index] = sources[source_index].add(episode_return)
            variation = self.variation + (variation - self.variation) / sum(source.episodes for source in sources)
            return replace(self, sources=tuple(sources), best=best, variation=variation)
        count, total = self.mixed_episodes + 1, self.mixed_total + episode_return
        recent = self.recent + (episode_return - self.recent) / min(count, RECENT_EPISODES)
        history = (*self.history[1 - TRUST_HISTORY :], MixedEpisode(episode_return, noise_level))
        return replace(self, mixed_episodes=count, mixed_total=total, recent=recent, best=best, history=history)

    @cached_property
    def best_source(self) -> int:
        """The index of the source with the highest mean, or of one that has not yet run alone."""
        means = [source.mean if source.episodes else math.inf for source in self.sources]
        return means.index(max(means))

    @cached_property
    def due_source(self) -> int | None:
        """The index of a source whose mean needs another episode."""
        for index, source in enumerate(self.sources):
            rarity = 1 if index == self.best_source else len(self.sources) - 1
            if rarity * (REFERENCE_SPACING * source.episodes) ** 2 <= self.mixed_episodes:
                return index
        return None

    @property
    def source(self) -> RunningStatistics:
        """The returns of the best source."""
        return self.sources[self.best_source]

    @cached_property
    def return_scale(self) -> float:
        """The unit of the budget. It scales with the rewards, and does not change if a constant is added to them.

        If neither the source's rewards nor its returns vary, it is the median distance of the learner's returns.
        """
        distances = [distance for total, _ in self.history if (distance := abs(total - self.source.mean))]
        spread = max(self.variation, SCALE_DEVIATIONS * self.source.deviation)
        return spread or statistics.median(distances or [0.0])

    @property
    def is_stalled(self) -> bool:
        """Whether the learner has been excluded from nearly all of a long run."""
        return self.source.episodes > 20 * (self.mixed_episodes + 5)

    @property
    def _headroom(self) -> float:
        """How far the best episode shows that the source can be beaten."""
        return max((self.best or 0.0) - self.source.mean - HEADROOM_FLOOR * self.return_scale, 0)

    def has_measured(self, first_index: int) -> bool:
        """Whether the learner's episodes from `first_index` on justify using its corrections outside training."""
        return self.mixed_episodes - first_index >= (1 if self._headroom else EPISODES_WITHOUT_HEADROOM)

    @cached_property
    def _deviation(self) -> float:
        """Of the source's returns, widened while there are few."""
        source = self.source
        least_deviation = self.return_scale * max(MIN_DEVIATION, 1 / (SCALE_DEVIATIONS * source.episodes))
        return max(source.deviation, least_deviation) * (1 + PRIOR_EPISODES / source.episodes)

    @cached_property
    def _log_factors(self) -> tuple[float, float]:
        """The logarithms of the factors on noise and on corrections: cumulative sums of the learner's leads.

        The whole history is judged by the source's present mean, so an error in an earlier mean does not last.
        """
        log_noise = log_trust = 0.0
        for total, noise_level in self.history if self.source.episodes and self.return_scale else ():
            lead = min(max((total - self.source.mean) / self._deviation + TRUST_SLACK, WORST_LEAD), BEST_LEAD)
            change = TRUST_GAIN * lead
            log_noise = min(max(log_noise + change, LOWEST_LOG_TRUST - CORRECTION_LAG), 0.0)
            unexplained_change = max(change, min(change + CORRECTION_LAG * noise_level, 0.0))
            log_trust = min(max(log_trust + unexplained_change, log_noise + CORRECTION_LAG), 0.0)
        return max(log_noise, LOWEST_LOG_TRUST), log_trust

    @property
    def trust(self) -> float:
        """A factor in (0, 1] on the learner's corrections: a trust region set by measured returns."""
        return math.exp(self._log_factors[1])

    def get_trust(self, harm_limit: float | None) -> float:
        """`trust`, or 0 if a debt has grown without noise and the learner is not repaying it. With no limit it is 1.

        A smaller factor would not help: the noise may have caused the debt, and good corrections repay it soonest.
        """
        if harm_limit is None:
            return 1.0
        episode_count, source = self.mixed_episodes, self.source
        standard_error = source.deviation * math.sqrt(episode_count + episode_count**2 / max(source.episodes, 1))
        max_debt = self._credit + max(DEBT_ERRORS * standard_error, self._credit / 2)
        return self.trust * (self._is_learner_ahead or self._get_debt(harm_limit) <= max_debt)

    @property
    def _is_learner_ahead(self) -> bool:
        return self.recent > self.source.mean

    @property
    def is_source_dominated(self) -> bool:
        """Whether the learner's recent mean return is above nearly every return of the source."""
        has_episodes = self.source.episodes >= DOMINANCE_EPISODES and self.mixed_episodes >= RECENT_EPISODES
        return has_episodes and self.recent > self.source.mean + DOMINANCE_DEVIATIONS * self._deviation

    def get_noise_level(self, harm_limit: float | None) -> float:
        """The factor on the teacher's exploration noise. It falls before `get_trust` does."""
        if harm_limit is None:
            return 1.0
        return math.exp(self._log_factors[0]) * self._get_unspent_share(harm_limit)

    def get_exploration_share(self, harm_limit: float | None, uses_trust: bool = False) -> float:
        """The share of its exploration that the learner gets in the next episode. At 0 it does not act at all."""
        if harm_limit is None:
            return float(len(self.sources) == 1 or self.source.episodes > 0)  # Each G needs its source's steps.
        if self.due_source is not None:
            return 0.0
        if not uses_trust:
            return self._get_unspent_share(harm_limit)
        return float(self.get_trust(harm_limit) > 0 and not self._needs_reference(harm_limit))

    def _needs_reference(self, harm_limit: float) -> bool:
        """Whether the learner is restricted by a mean of too few source episodes, which may be too high by chance.

        At a low trust its episodes are almost the source's, but would add to the debt instead of correcting that mean.
        """
        source_count, mixed_count = self.source.episodes, self.mixed_episodes
        if not self._is_learner_ahead and source_count < (1 - self.trust) * mixed_count:
            return True
        enough_episodes = min(mixed_count, max(math.sqrt(mixed_count), PRIOR_EPISODES))
        return self.get_noise_level(harm_limit) < RESAMPLING_NOISE_LEVEL and source_count <= enough_episodes

    @property
    def _credit(self) -> float:
        """The debt at which exploration stops. A source whose own returns swing widely could run it up by chance."""
        return self.return_scale / 2 + 2 * self.source.deviation

    def _get_debt(self, harm_limit: float) -> float:
        source, scale = self.source, self.return_scale
        allowance = max(harm_limit * (source.episodes + self.mixed_episodes), MIN_ALLOWANCE) * scale
        return self.mixed_episodes * source.mean - self.mixed_total - allowance - HEADROOM_STAKE * self._headroom

    def _get_unspent_share(self, harm_limit: float) -> float:
        return _compute_remaining_share(self._get_debt(harm_limit), self._credit)
