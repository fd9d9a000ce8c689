"""The paper's Figure 3, from exact values."""

from pathlib import Path

import numpy as np

from lispr_wrappers.envs import multiroom
from lispr_wrappers.envs.multiroom import FOUR_ROOMS, GAMMA, GOAL_CELL, TWO_ROOMS
from lispr_wrappers.gating.gate import in_initiation_set
from lispr_wrappers.tabular.exact import policy_values

THRESHOLD = 0.9


def draw_multiroom(path: str | Path) -> None:
    """Draws the source's value in its own task, G in the four rooms, and the main policy's choice at τ = 0.9."""
    from matplotlib import colormaps, colors
    from matplotlib.figure import Figure

    source = [multiroom.two_room_policy(state) for state in range(len(FOUR_ROOMS.cells))]
    success = policy_values(FOUR_ROOMS.make_task(GOAL_CELL, None), source, GAMMA)
    value_style = {"cmap": colormaps["viridis"].with_extremes(bad="0.25", under="white"), "vmin": 0.8, "vmax": 1}
    option_style = {"cmap": colors.ListedColormap(["C1", "C0"]).with_extremes(bad="0.25"), "vmin": 0, "vmax": 1}
    panels = {
        "The source's value in two rooms": (TWO_ROOMS, multiroom.compute_source_task_values().max(axis=1), value_style),
        "G in four rooms (white is 0)": (FOUR_ROOMS, success, value_style),
        "τ = 0.9: source blue, learner orange": (FOUR_ROOMS, in_initiation_set(success, THRESHOLD, 0.0), option_style),
    }
    figure = Figure(figsize=(11.5, 3.8), layout="constrained")
    row = figure.subplots(1, len(panels))
    for axes, (title, (grid, values, style)) in zip(row, panels.items(), strict=True):
        axes.imshow(grid.to_image(values, np.nan), **style)
        axes.text(GOAL_CELL[0], 1, "★", ha="center", va="center")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(row[0].images[0], ax=row[:2], shrink=0.8)
    figure.savefig(path, dpi=100)
