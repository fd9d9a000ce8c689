"""Matplotlib figures as data URIs."""

import base64
import io
import textwrap
from typing import Any

import numpy as np

try:
    from matplotlib.figure import Figure
except ImportError as error:
    raise ValueError("A report needs the extra: pip install 'lispr-wrappers[plots]'") from error

SOURCE_COLOUR, LEARNER_COLOUR = "C0", "C1"
FIGURE_WIDTH = 9
MAX_SCATTER_POINTS = 4000


def create_figure(height: float, rows: int = 1, columns: int = 1, **options: Any) -> tuple[Figure, Any]:
    """A figure of the page's width, and a flat array of its axes."""
    figure = Figure(figsize=(FIGURE_WIDTH, height), layout="constrained")
    return figure, figure.subplots(rows, columns, squeeze=False, **options).ravel()


def set_labels(axes: Any, x: str = "", y: str = "", width: int = 32) -> None:
    """Labels the axes with literal text, wrapped at `width` characters."""
    axes.set_xlabel(textwrap.fill(x, width), parse_math=False)
    axes.set_ylabel(textwrap.fill(y, width), parse_math=False)


def plot_points(axes: Any, x: np.ndarray, y: np.ndarray, colour: str) -> None:
    """A scatter plot of a random sample of the points."""
    rows = np.random.default_rng(0).permutation(len(x))[:MAX_SCATTER_POINTS]
    axes.plot(x[rows], y[rows], ".", color=colour, alpha=0.25, markersize=3)


def encode_figure(figure: Figure) -> str:
    """A PNG data URI."""
    data = io.BytesIO()
    figure.savefig(data, format="png", dpi=110)
    return "data:image/png;base64," + base64.b64encode(data.getvalue()).decode()
