"""The paper's multiroom world: a policy for two rooms, carried into four."""

from functools import cache

import numpy as np

from lispr_wrappers.envs.grids import GOAL, Grid, GridEnv, make_four_rooms
from lispr_wrappers.tabular.exact import compute_optimal_action_values, select_greedy_actions

GAMMA = 0.99
GOAL_CELL = 11, 11
ROOM_PITCH = 6  # From a cell to the same cell of the room above.
# The upper half of the four rooms, with no way down.
TWO_ROOMS = Grid(11, 5, lambda x, y: x != 6 or y == 2)
FOUR_ROOMS = make_four_rooms()


class MultiRoom(GridEnv):
    """Four rooms. It starts in any cell, and the top right corner gives a reward of 1."""

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(FOUR_ROOMS, FOUR_ROOMS.make_task(GOAL_CELL, None), {GOAL_CELL: GOAL}, render_mode)


@cache
def compute_source_task_values() -> np.ndarray:
    """Q* in the two rooms."""
    x, y = GOAL_CELL
    return compute_optimal_action_values(TWO_ROOMS.make_task((x, y - ROOM_PITCH), None), GAMMA)


def to_two_rooms(state: int) -> int:
    """The state map: both halves of the four rooms look like the two, and a door that those lack like a cell by it."""
    x, y = FOUR_ROOMS.cells[state]
    y = max(y % ROOM_PITCH, 1)
    return TWO_ROOMS.state[x if (x, y) in TWO_ROOMS.state else x - 1, y]


@cache
def _solve_source_policy() -> list[int]:
    return select_greedy_actions(compute_source_task_values()).tolist()


def two_room_policy(state: int) -> int:
    """The source: optimal in the two rooms. In the lower half of the four it mostly walks into walls."""
    return _solve_source_policy()[to_two_rooms(state)]
