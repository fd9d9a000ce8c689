"""Linear and binned regressions."""

from typing import NamedTuple

import numpy as np

MAX_BINS, MIN_BIN_SIZE = 20, 10


class LinearFit(NamedTuple):
    """A least-squares line."""

    slope: float
    intercept: float


def fit_line(x: np.ndarray, y: np.ndarray) -> LinearFit:
    """The line through `y` against `x`. It is horizontal if either is constant."""
    if not (np.ptp(x) and np.ptp(y)):
        return LinearFit(0.0, float(y.mean()))
    x_variance, covariance = np.cov(x, y)[0]
    slope = covariance / x_variance
    return LinearFit(slope, y.mean() - slope * x.mean())


def fit_plane(columns: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    """The least-squares slopes of `y` on several columns, with an intercept, and the R² of that fit."""
    centered = columns - columns.mean(axis=0)
    slopes = np.linalg.lstsq(centered, y - y.mean(), rcond=None)[0]
    return slopes, float((centered @ slopes).var() / y.var()) if np.ptp(y) else 0.0


def assign_bins(x: np.ndarray) -> np.ndarray:
    """A bin index for each value: one bin for each distinct value if there are few, or else quantile bins."""
    edges = np.unique(x)
    if len(edges) > MAX_BINS:
        edges = np.quantile(x, np.linspace(0, 1, np.clip(len(x) // MIN_BIN_SIZE, 2, MAX_BINS) + 1)[1:])
    return np.unique(np.searchsorted(edges, x), return_inverse=True)[1]


def compute_bin_means(bins: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The mean of `y` in each bin."""
    return np.bincount(bins, y) / np.bincount(bins)


def compute_explained_variance(bins: np.ndarray, y: np.ndarray) -> float:
    """The share of the variance of `y` that its bin means explain, whatever the shape of the dependence."""
    return float(compute_bin_means(bins, y)[bins].var() / y.var()) if np.ptp(y) else 0.0
