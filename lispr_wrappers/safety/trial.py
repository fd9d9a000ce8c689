"""One candidate's trial: its settings, its pairs, and the rules that stop it."""

import math

import numpy as np
from pydantic import BaseModel, Field

from lispr_wrappers.safety.betting import compute_log_wealth, compute_loss_bound, estimate_pair_count
from lispr_wrappers.safety.risks import Risks
from lispr_wrappers.safety.verdict import Comparison, Pairs

MIN_FUTILITY_PAIRS = 3
FUTILITY_ERRORS = 1.5  # The standard errors behind the main policy at which a trial stops.
OPTIMISM = 1.0  # In standard errors, for the gain that more pairs could still show.
DRIFT_ERRORS = 3.0  # The source's means in two trials differ by more standard errors only if the plant has changed.
CHANGE_WINDOWS = 6, 12, 24  # The latest pairs that are tested by themselves, in case the plant has changed.


class Evidence(Comparison):
    """How a candidate must prove itself to become `main_policy`, and what that may cost.

    `alpha` is the error rate of the whole run.

    Attributes:
        min_pairs: No candidate passes in fewer pairs. More find a rare failure sooner.
        max_pairs: The most pairs in one trial, unless `min_pairs` is more.
        share: A trial starts only if the test steps are expected to stay within this multiple of the other steps,
            or if training beats the main policy and the run is 1 + 2 / `share` times as long as at the last trial.
    """

    min_pairs: int = Field(default=6, ge=1)
    max_pairs: int = Field(default=100, ge=1)
    share: float = Field(default=1.0, gt=0)

    def get_comparison(self) -> Comparison:
        """The fields that `evaluate` takes."""
        return Comparison(**{name: getattr(self, name) for name in Comparison.model_fields})


class Trial(BaseModel):
    """The test of one candidate, which goes on after its promotion.

    Attributes:
        steps: The environment steps that shaped the candidate, which identify it.
        pairs: Against each source.
        log_threshold: The log wealth at which it passes.
        pair_limit: It is abandoned once it cannot be expected to pass within so many pairs.
        source_loss: Once it has passed, the depth of the source's failures then. A later one is not its own.
        can_fail: Once it has passed, whether its success rate has been tested. A later failure in exploration does
            not revoke it, but has it monitored more often.
    """

    steps: int
    pairs: list[Pairs]
    log_threshold: float
    pair_limit: int
    source_loss: float | None = None
    can_fail: bool | None = None

    @property
    def hardest_source(self) -> int:
        """The index of the source over which it gains the least."""
        return int(np.argmin([pairs.gains.mean() if len(pairs) else np.inf for pairs in self.pairs]))

    @property
    def gains(self) -> np.ndarray:
        """Over the hardest source."""
        return self.pairs[self.hardest_source].gains


def _compute_standard_error(values: np.ndarray) -> float:
    return float(values.std()) / math.sqrt(max(len(values) - 1, 1))


def _fit_source_slope(gains: list[np.ndarray], source_returns: list[np.ndarray]) -> float:
    """The slope of the gains of two trials on the source's returns, in [-1, 0]. It is 0 if the plant has drifted."""
    first, second = source_returns
    offsets = np.concatenate([first - first.mean(), second - second.mean()])
    squares = float(offsets @ offsets)
    # Pooled, since a source that sometimes fails may show no variance in a few pairs.
    error = math.sqrt(squares / max(len(offsets) - 2, 1) * (1 / len(first) + 1 / len(second)))
    if abs(first.mean() - second.mean()) >= DRIFT_ERRORS * error:
        return 0.0
    return min(max(float(offsets @ np.concatenate(gains)) / squares, -1.0), 0.0)


def is_behind(trial: Trial, main: Trial, error_count: float) -> bool:
    """Whether the policy of `trial` is more than `error_count` standard errors behind that of `main`.

    The two played other seeds. Their gains can be compared where the start state determines the return, but against a
    source that sometimes fails, gains mostly count its failures. So the source's return is a control variate.
    """
    both = trial.pairs[main.hardest_source], main.pairs[main.hardest_source]
    gains, sources = [pairs.gains for pairs in both], [np.array([one.total for one in pairs.source]) for pairs in both]
    slope, center = _fit_source_slope(gains, sources), sources[1].mean()
    values, main_values = (gain - slope * (returns - center) for gain, returns in zip(gains, sources, strict=True))
    error = math.hypot(_compute_standard_error(values), _compute_standard_error(main_values))
    return bool(values.mean() < main_values.mean() - max(error_count * error, 1e-9 * abs(main_values.mean())))


def is_futile(evidence: Evidence, trial: Trial, main: Trial | None, risks: Risks, log_wealth: float) -> bool:
    """Whether the candidate does harm, trails any `main` policy or is unlikely to pass.

    Stopping a trial never raises the error rate.
    """
    gains = trial.gains + (evidence.tolerance or 0.0)
    pair_count, loss_bound = len(gains), compute_loss_bound(gains, evidence.get_known_loss(risks))
    is_harmful = gains.sum() < -compute_loss_bound(gains, risks.loss)
    is_inferior = main is not None and pair_count >= MIN_FUTILITY_PAIRS and is_behind(trial, main, FUTILITY_ERRORS)
    if is_harmful or is_inferior or pair_count >= max(evidence.max_pairs, evidence.min_pairs):
        return True
    if pair_count < MIN_FUTILITY_PAIRS or log_wealth >= trial.log_threshold:
        return False
    # A source that seldom fails may not have failed yet in this trial, and that is where a candidate would gain.
    optimistic_gain = gains.mean() + max(OPTIMISM * _compute_standard_error(gains), risks.loss / (pair_count + 1))
    needed = estimate_pair_count(optimistic_gain, loss_bound, trial.log_threshold - log_wealth)
    successes = trial.pairs[trial.hardest_source].successes
    loses_successes = successes is not None and successes[0].sum() < successes[1].sum() - 1
    return loses_successes or needed > max(trial.pair_limit - pair_count, pair_count / 2)


def has_recent_losses(evidence: Evidence, trial: Trial) -> bool:
    """Whether the latest pairs by themselves show a loss.

    A policy may trail slightly wherever the source succeeds, so those pairs must outweigh one of the source's failures.
    """
    losses, threshold = -trial.gains, -math.log(evidence.alpha)
    return losses[-1] > 0 and any(
        compute_log_wealth(losses[-window:], trial.source_loss or 0.0, evidence.tolerance or 0.0) >= threshold
        for window in CHANGE_WINDOWS
    )
