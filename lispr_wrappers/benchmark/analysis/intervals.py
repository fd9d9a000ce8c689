"""Means over seeds with their confidence intervals, and the formatting of numbers."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel
from scipy import stats


def _count_decimals(magnitude: float, significant_digits: int) -> int:
    exponent = int(np.log10(magnitude)) if 0 < magnitude < np.inf else 0
    return max(significant_digits - 1 - exponent, 0)


def format_number(value: float, significant_digits: int = 3) -> str:
    """Format `value` with thousands separators and no exponent."""
    return f"{value:z,.{_count_decimals(abs(value), significant_digits)}f}"


class Interval(BaseModel):
    """A mean over seeds, with the half-width of its 95% t interval if there are several."""

    mean: float
    half_width: float | None

    @classmethod
    def from_values(cls, values: Sequence[float]) -> "Interval":
        """Summarise one value for each seed."""
        width = float(stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)) if len(values) > 1 else None
        return cls(mean=float(np.mean(values)), half_width=width)

    def __str__(self) -> str:
        digits = _count_decimals(max(abs(self.mean), self.half_width or 0), 3)
        return f"{self.mean:z,.{digits}f}" + ("" if self.half_width is None else f" ± {self.half_width:,.{digits}f}")
