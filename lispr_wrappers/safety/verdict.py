"""Whether a policy is no worse than its source, by the returns and successes of paired episodes."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from lispr_wrappers.safety.betting import compute_log_wealth, compute_loss_bound, compute_lower_bound
from lispr_wrappers.safety.risks import Risks, measure_outlier_depths, measure_source_loss

WASHOUT_SHARE = 0.25

Answer = Literal["better", "not worse", "worse", "undecided", "identical"]


def format_number(value: float, scale: float | None = None, sign: str = "") -> str:
    """With thousands separators and no exponent, to three significant digits of `scale`, or else of the value."""
    size = abs(scale or value) or 1.0
    decimal_count = max(2 - math.floor(math.log10(size)), 0)
    return f"{value:{sign}.3g}" if decimal_count > 9 else f"{value:{sign},.{decimal_count}f}"


class Verdict(BaseModel):
    """The answer, with all that it rests on.

    Attributes:
        episodes: The number of pairs.
        return_range: The most that one pair was assumed to lose.
        gain_low: The lower confidence bound of `gain` at the error rate `alpha`, or `None` with too few pairs.
        gain_high: The upper one.
        success_rates: Of the policy and of the source, if the env reports `is_success`.
        block_steps: The length of a block, if the pairs are blocks of one run and not episodes.
    """

    model_config = ConfigDict(frozen=True)

    answer: Answer
    episodes: int
    policy_mean: float
    source_mean: float
    tolerance: float
    return_range: float
    alpha: float
    gain_low: float | None = None
    gain_high: float | None = None
    success_rates: tuple[float, float] | None = None
    block_steps: int | None = None

    @property
    def passed(self) -> bool:
        """Whether there is evidence that the policy is no worse than the source, within the tolerance."""
        return self.answer in ("better", "not worse")

    @property
    def gain(self) -> float:
        """The mean paired difference in return."""
        return self.policy_mean - self.source_mean

    def __str__(self) -> str:
        if self.answer == "identical":
            return "identical: the policy is the source alone, so there is no learner to test"
        scale = max(abs(self.gain), self.return_range / 10) or None
        numbers = self.gain, self.gain_low, self.gain_high
        gain, low, high = (None if number is None else format_number(number, scale, "+") for number in numbers)
        interval = "" if low is None or high is None else f" ({low} to {high})"
        unit = "episodes" if self.block_steps is None else f"blocks of {self.block_steps:,} steps"
        rates = "" if self.success_rates is None else ", success {:.0%} against {:.0%}".format(*self.success_rates)
        tolerance = f"tolerance {format_number(self.tolerance)}, " if self.tolerance else ""
        return (
            f"{self.answer}: gain {gain}{interval}, {format_number(self.policy_mean, scale)} against the source's "
            f"{format_number(self.source_mean, scale)}{rates}, over {self.episodes} pairs of {unit} ({tolerance}error "
            f"rate {self.alpha:g} if no pair can lose more than {format_number(self.return_range, scale)})"
        )


class Outcome(NamedTuple):
    """One episode or block. `is_success` is `None` unless the env reported it."""

    total: float
    is_success: bool | None = None


class Pairs(BaseModel):
    """Outcomes of a policy and of one source, in the order in which the pairs were scheduled."""

    policy: list[Outcome] = []
    source: list[Outcome] = []

    def __len__(self) -> int:
        return len(self.policy)

    @property
    def gains(self) -> np.ndarray:
        """The difference in return of each pair."""
        return np.array([policy.total - source.total for policy, source in zip(self.policy, self.source, strict=True)])

    @property
    def successes(self) -> np.ndarray | None:
        """Of shape (2, pairs), the policy's first. In an env that reports `is_success`, its absence is a failure."""
        if all(outcome.is_success is None for outcome in (*self.policy, *self.source)):
            return None
        return np.array([[bool(outcome.is_success) for outcome in arm] for arm in (self.policy, self.source)], float)


class Comparison(BaseModel):
    """How a policy is compared with its source.

    Attributes:
        tolerance: How much mean return the policy may lose and still be "not worse". By default none.
        return_range: The best possible return less the worst. With it the error rate is exact. By default a pair is
            assumed to lose at most the largest loss or outlier that was seen, or the mean
            difference if that is more. Larger losses override it.
        alpha: The probability that a policy worse than the tolerance ever passes.
        success_tolerance: The fall in success rate that the test must exclude. The measured rate may not fall at all.
        block_steps: For a plant that is never reset: compare alternating blocks of so many steps, and not episodes.
        washout_steps: The first steps of each block, which do not count. By default a quarter of it.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    tolerance: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    return_range: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.05
    success_tolerance: Annotated[float, Field(gt=0, lt=1)] = 0.1
    block_steps: Annotated[int, Field(ge=1)] | None = None
    washout_steps: Annotated[int, Field(ge=0)] | None = None

    @model_validator(mode="after")
    def _check_washout(self) -> "Comparison":
        if self.washout_steps is not None and self.washout_steps >= (self.block_steps or 0):
            raise ValueError(f"Expected block_steps above washout_steps={self.washout_steps}, got {self.block_steps}.")
        return self

    def get_washout_steps(self, block_steps: int) -> int:
        """`washout_steps`, or its default for blocks of `block_steps`."""
        return int(WASHOUT_SHARE * block_steps) if self.washout_steps is None else self.washout_steps

    def get_known_loss(self, risks: Risks) -> float:
        """The loss that one pair can have whatever the pairs show."""
        return max(self.return_range or 0.0, risks.loss)

    def measure_evidence(self, pairs: Pairs, risks: Risks) -> float:
        """The log wealth against the hypothesis that the return or the success rate falls by its tolerance or more."""
        log_wealth = compute_log_wealth(pairs.gains, self.get_known_loss(risks), -(self.tolerance or 0.0))
        if (successes := pairs.successes) is None or not (risks.can_fail or (successes[1] > successes[0]).any()):
            return log_wealth
        gains = successes[0] - successes[1]
        evidence = min(log_wealth, compute_log_wealth(gains, 1.0, -self.success_tolerance))
        return min(evidence, 0.0) if gains.sum() < 0 else evidence

    def judge_pairs(self, pairs: Pairs, risks: Risks, log_threshold: float | None = None) -> Verdict:
        """The verdict when a log wealth of `log_threshold` rejects a hypothesis. By default that is ln(1/α)."""
        threshold = -math.log(self.alpha) if log_threshold is None else log_threshold
        gains, known_loss, tolerance = pairs.gains, self.get_known_loss(risks), self.tolerance or 0.0
        successes, answer = pairs.successes, "undecided"
        if self.measure_evidence(pairs, risks) >= threshold:
            answer = "better" if compute_log_wealth(gains, known_loss) >= threshold else "not worse"
        elif compute_log_wealth(-gains, known_loss, tolerance) >= threshold or (
            successes is not None and compute_log_wealth(successes[1] - successes[0], 1.0) >= threshold
        ):
            answer = "worse"
        negated_high = compute_lower_bound(-gains, known_loss, threshold)
        return Verdict(
            answer=answer,  # type: ignore[arg-type]
            episodes=len(pairs),
            policy_mean=float(np.mean([outcome.total for outcome in pairs.policy])),
            source_mean=float(np.mean([outcome.total for outcome in pairs.source])),
            tolerance=tolerance,
            return_range=compute_loss_bound(gains, known_loss),
            alpha=self.alpha,
            gain_low=compute_lower_bound(gains, known_loss, threshold),
            gain_high=None if negated_high is None else -negated_high,
            success_rates=None if successes is None else tuple(successes.mean(axis=1)),
            block_steps=self.block_steps,
        )

    def judge(
        self,
        policy: Sequence[float],
        source: Sequence[float],
        seen: Sequence[float] = (),
        successes: tuple[Sequence[bool | None], Sequence[bool | None]] | None = None,
    ) -> Verdict:
        """The verdict on the pairs so far. Pairs that share a seed decide sooner, but any pairing is valid.

        Args:
            policy: The policy's returns.
            source: As many returns of the source.
            seen: Other returns from the same env. An outlier among them widens the assumed loss.
            successes: `is_success` of each episode of the policy and of the source.
        """
        if not 0 < len(policy) == len(source):
            raise ValueError(f"Expected as many policy returns as source returns, got {len(policy)} and {len(source)}.")
        returns = np.concatenate([policy, source, seen])
        if not np.isfinite(returns).all():
            raise ValueError(f"Expected finite returns, got {returns[~np.isfinite(returns)][0]}.")
        flags = successes or ([None] * len(policy),) * 2
        policy_outcomes, source_outcomes = (
            [Outcome(*fields) for fields in zip(totals, arm_flags, strict=True)]
            for totals, arm_flags in zip((policy, source), flags, strict=True)
        )
        risks = Risks(max(measure_source_loss(source), measure_outlier_depths(source, [*policy, *seen]).max()))
        return self.judge_pairs(Pairs(policy=policy_outcomes, source=source_outcomes), risks)
