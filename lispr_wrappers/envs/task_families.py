"""The five worlds of Abel et al. (2018). Each is a family of tasks on one grid, which differ in goal or in lava.

They are `four-rooms` (6 goals), `octogrid` (12 corridors), `lava` (5 slippery layouts), `spread` (7 distant goals) and
`tight` (7 goals in one corner). The goal gives a reward of 1, and an episode lasts at most 100 steps.
`gym.make("lispr/FourRooms-v0", task=2)` makes one task.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lispr_wrappers.envs.grids import GOAL, LAVA, Cell, Grid, GridEnv, make_four_rooms
from lispr_wrappers.lifelong.tasks import TaskDistribution

LAVA_COST = 0.1
ROOM_GOALS = (11, 11), (11, 1), (1, 11), (1, 9), (9, 9), (9, 1)
CORRIDORS = 5, 7, 9
OPEN_GRID = Grid(11, 11)
# Where there is lava: two bands with a gap, a block on the diagonal, and a field to each side of it.
LAVA_LAYOUTS: tuple[Callable[[int, int], bool], ...] = (
    lambda x, y: y in (4, 5) and x <= 8,
    lambda x, y: x in (4, 5) and y <= 6,
    lambda x, y: 3 <= x <= 7 and 3 <= y <= 7,
    lambda x, y: x <= 6 and y >= x + 2,
    lambda x, y: x >= 6 and y <= 3,
)


@dataclass(frozen=True)
class Family:
    """Equally likely tasks, each a goal and its lava."""

    grid: Grid
    tasks: Sequence[tuple[Cell, Sequence[Cell]]]
    start: Cell = 1, 1
    slip: float = 0.0


def _make_goal_tasks(*goals: Cell) -> list[tuple[Cell, Sequence[Cell]]]:
    return [(goal, ()) for goal in goals]


WORLDS = {
    "four-rooms": Family(make_four_rooms(), _make_goal_tasks(*ROOM_GOALS)),
    "octogrid": Family(
        Grid(13, 13, lambda x, y: x in CORRIDORS or y in CORRIDORS or (5 <= x <= 9 and 5 <= y <= 9)),
        _make_goal_tasks(*(end for along in CORRIDORS for edge in (1, 13) for end in ((along, edge), (edge, along)))),
        start=(7, 7),
    ),
    "lava": Family(
        OPEN_GRID,
        [((8, 8), [cell for cell in OPEN_GRID.cells if is_lava(*cell)]) for is_lava in LAVA_LAYOUTS],
        slip=0.1,
    ),
    "spread": Family(OPEN_GRID, _make_goal_tasks(*ROOM_GOALS, (2, 2))),
    "tight": Family(OPEN_GRID, _make_goal_tasks((11, 11), (10, 11), (11, 10), (11, 9), (9, 11), (10, 10), (9, 9))),
}


def _get_family(world: str) -> Family:
    if world not in WORLDS:
        raise ValueError(f"Expected a world among {', '.join(WORLDS)}, got {world!r}.")
    return WORLDS[world]


class FamilyTask(GridEnv):
    """One task of a world, by its number from 0."""

    def __init__(self, world: str, task: int = 0, render_mode: str | None = None) -> None:
        family = _get_family(world)
        if task not in range(len(family.tasks)):
            raise ValueError(f"Expected a task from 0 to {len(family.tasks) - 1} in {world}, got {task}.")
        goal, lava = family.tasks[task]
        mdp = family.grid.make_task(goal, family.start, family.slip, dict.fromkeys(lava, LAVA_COST))
        super().__init__(family.grid, mdp, dict.fromkeys(lava, LAVA) | {goal: GOAL}, render_mode)


def world_tasks(world: str) -> TaskDistribution:
    """All tasks of one of `WORLDS`."""
    return TaskDistribution([FamilyTask(world, task) for task in range(len(_get_family(world).tasks))])
