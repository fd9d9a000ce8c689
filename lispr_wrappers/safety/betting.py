"""A test of the mean of paired differences that stays valid however often it is looked at.

It bets against the null hypothesis that the mean is at most 0. Under the null the wealth is a non-negative
supermartingale, so by Ville's inequality it ever reaches 1/α with probability at most α.
"""

import math

import numpy as np
from scipy.optimize import brentq

# Each stake is a share of the largest bet that cannot lose more than the wealth. Their wealths grow apart, so the
# mixture refits its stake after each pair: a large one suits a steady gain, and a small one a gain among large swings.
STAKES = np.array([[0.99], [0.7], [0.4], [0.2], [0.08]])
INITIAL_WEALTHS = np.array([0.6, 0.15, 0.12, 0.08, 0.05])
GROWTH_RATE = 0.7  # About what one pair adds to the log wealth, for each unit of mean gain / loss bound.
SEARCH_WIDTH = 1e3  # In loss bounds. A confidence bound that lies farther from the mean is reported as none.


def compute_loss_bound(gains: np.ndarray, known_loss: float) -> float:
    """The most that one pair is assumed to lose: `known_loss`, the largest loss in `gains` or their mean size."""
    return max(known_loss, -float(gains.min()), float(np.abs(gains).mean()))


def compute_log_wealth(gains: np.ndarray, known_loss: float, null_mean: float = 0.0) -> float:
    """The evidence that `gains` have a mean above `null_mean`. A gain counts for at most one loss bound."""
    excesses = gains - null_mean
    if len(gains) == 0 or (bound := compute_loss_bound(excesses, known_loss + null_mean)) == 0:
        return 0.0
    log_wealths = np.log1p(STAKES * np.minimum(excesses / bound, 1)).sum(axis=1)
    highest = log_wealths.max()
    return float(highest + math.log(INITIAL_WEALTHS @ np.exp(log_wealths - highest)))


def compute_lower_bound(gains: np.ndarray, known_loss: float, log_threshold: float) -> float | None:
    """The highest null mean that the test rejects, or `None` if there are too few pairs to reject any."""
    mean, scale = float(gains.mean()), compute_loss_bound(gains, known_loss)

    def compute_margin(distance: float) -> float:
        return compute_log_wealth(gains, known_loss, mean - scale * distance) - log_threshold

    if compute_margin(SEARCH_WIDTH) <= 0:
        return None
    return mean if compute_margin(0) > 0 else mean - scale * brentq(compute_margin, 0, SEARCH_WIDTH, xtol=1e-4)


def estimate_pair_count(gain: float, loss_bound: float, log_wealth_needed: float) -> float:
    """About how many more pairs with the mean `gain` earn `log_wealth_needed`."""
    return log_wealth_needed * max(loss_bound, gain) / (GROWTH_RATE * gain) if gain > 0 else math.inf
