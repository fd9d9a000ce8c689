"""Finds the missing stretches of a log table from its timestamps."""

import re
from datetime import datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

DAY_SECONDS = 86_400
DATE_AND_TIME = (
    r"(?i)^(?P<date>\w+[-./ ]\w+,?[-./ ]\d+)?[ t,]*"
    r"(?:(?P<hours>\d+):(?P<minutes>\d+)(?::(?P<seconds>\d+(?:\.\d+)?))? ?(?P<half>[ap]m)?.*)?$"
)
DATE_FORMATS = "%Y-%m-%d", "%d-%m-%Y", "%m-%d-%Y", "%d-%m-%y", "%m-%d-%y"
MONTH_NAME_FORMATS = "%d-%b-%Y", "%d-%b-%y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y"
# A gap exceeds this multiple of the median interval, which one missing row does, and Tukey's fence for far outliers.
GAP_FACTOR, FENCE_FACTOR = 1.5, 3


def _parse_dates(cells: Any) -> np.ndarray:
    """Seconds, or 0 for no date. Of the formats that fit, that with the shortest median step between dates applies."""
    texts, candidates = [text or "" for text in cells.unique().to_pylist()], []
    for date_format in (*DATE_FORMATS, *MONTH_NAME_FORMATS):
        try:
            dates = [text and datetime.strptime(re.sub(r"[./, ]+", "-", text), date_format) for text in texts]
        except ValueError:
            continue
        candidates.append(np.array([date.toordinal() if date else 0 for date in dates]))
    if not candidates:
        raise ValueError(f"expected dates such as 2030-12-31, got {texts[0]!r}")
    days = min(candidates, key=lambda days: np.median(np.abs(np.diff(days, append=days[-1] + 1))))
    return DAY_SECONDS * days[pc.index_in(cells, cells.unique()).to_numpy()]


def _compute_intervals(cells: Any) -> np.ndarray:
    """The differences between consecutive timestamps, with NaN beside an empty cell."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_duration(cells.type):
        cells = cells.cast(pa.int64())
    cells = pc.utf8_trim_whitespace(pc.replace_substring_regex(cells.cast(pa.string()), r"(\d),(\d)", r"\1.\2"))
    try:
        return np.diff(cells.cast(pa.float64()).to_numpy())
    except pa.ArrowInvalid:
        parts = pc.extract_regex(cells, DATE_AND_TIME)
    if parts.null_count > cells.null_count:
        raise ValueError(f"expected timestamps, got {cells.filter(parts.is_null()).drop_null()[0].as_py()!r}")
    date, *clock, half = parts.flatten()
    hours, minutes, seconds = (pc.utf8_lpad(part, 1, "0").cast(pa.float64()).to_numpy() for part in clock)
    half = pc.utf8_lower(half.fill_null("")).to_numpy()
    hours = np.where(half == "", hours, hours % 12 + 12 * (half == "pm"))
    date_seconds = _parse_dates(date)
    intervals = np.diff(date_seconds) + np.diff(3600 * hours + 60 * minutes + seconds)
    return intervals if date_seconds.any() else intervals % DAY_SECONDS


def find_gaps(label: str, cells: Any, is_continued: np.ndarray, is_required: bool) -> np.ndarray:
    """For each row but the last, whether the next is not one sampling interval later.

    Args:
        label: Names the column in error messages.
        cells: The column, in the order of the steps.
        is_continued: For each row but the last, whether the next belongs to the same episode.
        is_required: Whether a column with no increasing timestamps is an error. Otherwise it has no gaps.
    """
    no_gaps = np.zeros(len(is_continued), bool)
    try:
        intervals = np.where(is_continued, _compute_intervals(cells), np.nan)
    except (ValueError, pa.ArrowNotImplementedError) as error:
        has_digits = pc.match_substring_regex(cells.cast(pa.string()), r"\d").fill_null(False)
        if is_required or pc.mean(has_digits.cast(pa.int8())).as_py() > 0.5:
            raise ValueError(f"{label}: {error}. Correct it, or set time to another column or to false.") from error
        return no_gaps
    forward, backward_count = intervals[intervals > 0], np.count_nonzero(intervals < 0)
    if backward_count > 9 * len(forward) or (is_required and backward_count > len(forward)):
        raise ValueError(
            f"{label}: expected rows in time order, got the latest first. Sort the table, or set time to false."
        )
    if not len(forward) or (not is_required and 3 * backward_count > len(forward)):  # A measured duration.
        return no_gaps
    lower, median, upper = np.quantile(forward, [0.25, 0.5, 0.75], method="lower")
    return (intervals < 0) | (intervals > max(GAP_FACTOR * median, upper + FENCE_FACTOR * (upper - lower)))
