"""Grid worlds as Gymnasium envs with a known MDP. Cells are (x, y) from 1, with y upwards."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from lispr_wrappers.tabular.mdp import FiniteMDP

Cell = tuple[int, int]
Colour = tuple[int, int, int]

MOVES = (0, 1), (1, 0), (0, -1), (-1, 0)  # Up, right, down, left.
WALL, FLOOR, GOAL, AGENT, LAVA = (60, 60, 70), (240, 240, 235), (60, 170, 90), (40, 100, 220), (230, 90, 40)
CELL_PIXELS = 24


class Grid:
    """A floor plan.

    Attributes:
        cells: The free ones. A cell's index here is its state.
    """

    def __init__(self, width: int, height: int, is_free: Callable[[int, int], bool] = lambda x, y: True) -> None:
        self.width, self.height = width, height
        self.cells = [(x, y) for y in range(1, height + 1) for x in range(1, width + 1) if is_free(x, y)]
        self.state = {cell: state for state, cell in enumerate(self.cells)}

    @cached_property
    def neighbours(self) -> np.ndarray:
        """Where each move leads from each state. A move into a wall leaves the state unchanged."""
        rows = [[self.state.get((x + dx, y + dy), state) for dx, dy in MOVES] for (x, y), state in self.state.items()]
        return np.array(rows)

    def make_task(
        self, goal: Cell, start: Cell | None, slip: float = 0.0, costs: Mapping[Cell, float] | None = None
    ) -> FiniteMDP:
        """Reaching the goal gives a reward of 1 and ends the episode.

        Args:
            goal: Its cell.
            start: With `None`, uniform over the other cells.
            slip: The probability of moving at a right angle to the chosen direction.
            costs: Of ending a step in these cells.
        """
        turns, turn_probabilities = ((0, 1, -1), (1 - slip, slip / 2, slip / 2)) if slip else ((0,), (1.0,))
        next_states = np.stack([np.roll(self.neighbours, turn, axis=1) for turn in turns], axis=2)
        arrives = next_states == self.state[goal]
        cost = np.array([(costs or {}).get(cell, 0.0) for cell in self.cells])
        starts = np.array([cell != goal if start is None else cell == start for cell in self.cells])
        probabilities = np.broadcast_to(turn_probabilities, next_states.shape)
        return FiniteMDP(probabilities, next_states, arrives - cost[next_states], arrives, starts / starts.sum())

    def to_image(self, values: Collection[Any], outside: Any) -> np.ndarray:
        """One value or colour for each state, as rows from the top, with a border."""
        image = np.full((self.height + 2, self.width + 2, *np.shape(outside)), outside)
        xs, ys = np.transpose(self.cells)
        image[self.height + 1 - ys, xs] = values
        return image


def make_four_rooms() -> Grid:
    """11×11, with walls on row 6 and column 6 and a door in each of their halves."""
    return Grid(11, 11, lambda x, y: 6 not in (x, y) or (x, y) in {(4, 6), (8, 6), (6, 4), (6, 8)})


class GridEnv(gym.Env):
    """Observes the state's number and takes one of `MOVES`. `info["is_success"]` says whether the goal was reached.

    Attributes:
        mdp: The exact task.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 8}  # type: ignore[misc]

    def __init__(self, grid: Grid, mdp: FiniteMDP, marks: Mapping[Cell, Colour], render_mode: str | None) -> None:
        self.grid, self.mdp, self._marks, self.render_mode = grid, mdp, marks, render_mode
        self.observation_space = gym.spaces.Discrete(mdp.states)
        self.action_space = gym.spaces.Discrete(mdp.actions)
        self.state = 0

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.mdp.first_state(self.np_random.random())
        return self.state, {}

    def step(self, action: Any) -> tuple[int, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < self.mdp.actions:
            raise ValueError(f"Expected an action in {self.action_space}, got {action}.")
        self.state, reward, terminated = self.mdp.step(self.state, int(action), self.np_random.random())
        return self.state, reward, terminated, False, {"is_success": terminated}

    def get_moving_objects(self) -> dict[Cell, Colour]:
        """The colour of each moving object, by its current cell."""
        return {self.grid.cells[self.state]: AGENT}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        cell_colours = {**self._marks, **self.get_moving_objects()}
        image = self.grid.to_image([cell_colours.get(cell, FLOOR) for cell in self.grid.cells], WALL)
        return image.astype(np.uint8).repeat(CELL_PIXELS, axis=0).repeat(CELL_PIXELS, axis=1)
