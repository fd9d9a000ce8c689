"""The paper's box world: push a box onto the goal, with a policy for a small room carried into a large one.

The large room is 15×15 and the small one 9×9. The source solves 29% of the large room's start states.
"""

from functools import cache

import numpy as np

from lispr_wrappers.envs.grids import AGENT, GOAL, Cell, Colour, Grid, GridEnv
from lispr_wrappers.tabular.exact import compute_optimal_action_values, select_greedy_actions
from lispr_wrappers.tabular.mdp import FiniteMDP

GAMMA = 0.99
SMALL_ROOM, LARGE_ROOM = 9, 15
BOX = 170, 120, 50


@cache
def make_box_task(size: int) -> FiniteMDP:
    """A state is `agent * size**2 + box`, for the states of their cells. The goal is in the middle."""
    neighbours, cells = Grid(size, size).neighbours, size**2
    agent, box = (part[:, None] for part in np.divmod(np.arange(cells**2), cells))
    ahead, beyond = neighbours[agent[:, 0]], neighbours[box[:, 0]]
    pushes = (ahead == box) & (agent != box)
    next_agent, next_box = np.where(pushes & (beyond == box), agent, ahead), np.where(pushes, beyond, box)
    arrives = pushes & (next_box == cells // 2)
    # A box by a wall can never be pushed away from it.
    starts = (beyond != box).all(axis=1) & ((agent != box) & (box != cells // 2))[:, 0]
    return FiniteMDP.deterministic(next_agent * cells + next_box, arrives, arrives, starts / starts.sum())


class BoxWorld(GridEnv):
    """A square room with a random start, and a box away from the walls. Pushing it to the middle gives reward 1."""

    def __init__(self, size: int = LARGE_ROOM, render_mode: str | None = None) -> None:
        if size not in range(5, 26, 2):
            raise ValueError(f"Expected an odd size from 5 to 25, got {size}.")
        super().__init__(Grid(size, size), make_box_task(size), {(size // 2 + 1, size // 2 + 1): GOAL}, render_mode)

    def get_moving_objects(self) -> dict[Cell, Colour]:
        agent, box = divmod(self.state, len(self.grid.cells))
        return {self.grid.cells[agent]: AGENT, self.grid.cells[box]: BOX}


def to_small_room(state: int) -> int:
    """The state map: the goals coincide, and whatever lies outside the small room is put on its edge."""
    margin, small = (LARGE_ROOM - SMALL_ROOM) // 2, 0
    for cell in divmod(int(state), LARGE_ROOM**2):
        for coordinate in divmod(cell, LARGE_ROOM):
            small = small * SMALL_ROOM + min(max(coordinate - margin, 0), SMALL_ROOM - 1)
    return small


@cache
def _solve_source_policy() -> list[int]:
    return select_greedy_actions(compute_optimal_action_values(make_box_task(SMALL_ROOM), GAMMA)).tolist()


def small_room_policy(state: int) -> int:
    """The source: optimal in the small room. In the large one it cannot fetch a box from far away."""
    return _solve_source_policy()[to_small_room(state)]
