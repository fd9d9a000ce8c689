"""The paper's social navigation: cross a square on which pedestrians avoid each other but ignore the robot.

The robot crosses 5 m among two or three ORCA pedestrians. Unlike in the paper, the observation of `summary=True`
includes the robot's own movement.
"""

import math
from collections import deque
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np

from lispr_wrappers.envs.grids import AGENT, FLOOR, GOAL, LAVA, WALL, Colour

try:
    import pyrvo
except ImportError as error:
    raise gym.error.DependencyNotInstalled(
        "Social navigation needs the extra: pip install 'lispr-wrappers[orca]'"
    ) from error

# In metres and seconds.
STEP = 0.05
HALF_SIDE = 4.0  # Of the square, which the robot cannot leave.
START_LINE, START_WIDTH = 2.5, 1.0  # The robot starts on y = −line and its goal is on y = line, both this near x = 0.
CROWD_HALF_SIDE = 3.75  # Pedestrians walk between random points in this smaller square.
ROBOT_RADIUS, PEDESTRIAN_RADIUS, GOAL_RADIUS = 0.2, 0.3, 0.3
ROBOT_SPEED, PEDESTRIAN_SPEEDS = 1.0, (0.4, 0.8)
CLEARANCE = 1.5  # The minimum distance between any two agents at the start.
ORCA = {"neighbour distance": 3.0, "neighbours": 2, "time horizon": 2.0, "obstacle horizon": 2.0}
BEAMS, LIDAR_RANGE, HISTORY = 32, 3.0, 20
PROGRESS_REWARD = 0.2  # For each metre gained, if the reward is shaped.
COMFORT_DISTANCE, DISCOMFORT_REWARD = 0.3, -0.02  # At most this for a step so close to a pedestrian, if shaped.
PIXELS = 320
HARMONICS = 4  # Of a scan, in its summary.
LATEST, EARLIER = slice(-2, None), slice(-11, -8)  # The scans that a summary averages: now, and 0.4 s before.
PATH = 10  # Positions of the robot, back to the middle one of the earlier scans.

_ANGLES = np.arange(BEAMS) * 2 * np.pi / BEAMS
_DIRECTIONS = np.array([np.cos(_ANGLES), np.sin(_ANGLES)])


def scan_lidar(offsets: np.ndarray) -> np.ndarray:
    """Each beam's reading, from 0 for nothing in range to 1 for touching, of pedestrians at these offsets."""
    along = offsets @ _DIRECTIONS
    depths = PEDESTRIAN_RADIUS**2 - (offsets * offsets).sum(axis=1, keepdims=True) + along * along
    distances = np.where((depths > 0) & (along > 0), along - np.sqrt(abs(depths)), LIDAR_RANGE)
    return 1 - np.maximum(distances.min(axis=0, initial=LIDAR_RANGE), 0) / LIDAR_RANGE


def summarise_scans(scans: np.ndarray, moved: np.ndarray) -> np.ndarray:
    """Roughly where the nearest pedestrians are, how that has changed, and how far the robot itself moved meanwhile."""
    spectrum = np.fft.rfft(scans.reshape(HISTORY, BEAMS) ** 2)[:, :HARMONICS]  # Squaring emphasizes near readings.
    shapes = np.concatenate([spectrum.real, spectrum.imag[:, 1:]], axis=1)
    now, before = shapes[LATEST].mean(axis=0), shapes[EARLIER].mean(axis=0)
    return np.concatenate([now / 2, now - before, 2 * moved])  # About 1 in size, with a pedestrian close by.


class SocialNavigation(gym.Env):
    """Gives a reward of 1 for arriving and −1 for a collision, either of which ends the episode.

    The observation is the last 20 scans of 32 beams, oldest first, then the goal's offset in half sides of the square.
    The action is the robot's velocity, limited to 1 m/s.

    Args:
        shaped: Whether progress and closeness to a pedestrian are rewarded too.
        summary: Whether 16 numbers, which a small network learns from sooner, replace the scans' 640 readings.
        render_mode: "rgb_array", or `None`.
    """

    metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": round(1 / STEP)}  # type: ignore[misc]

    def __init__(self, shaped: bool = False, summary: bool = False, render_mode: str | None = None) -> None:
        self.shaped, self.summary, self.render_mode = shaped, summary, render_mode
        size, minimum, maximum = (2 * (2 * HARMONICS - 1) + 2, -BEAMS, BEAMS) if summary else (BEAMS * HISTORY, 0, 1)
        low, high = [minimum] * size + [-2] * 2, [maximum] * size + [2] * 2
        self.observation_space = gym.spaces.Box(np.array(low, np.float32), np.array(high, np.float32))
        self.action_space = gym.spaces.Box(-1.0, 1.0, (2,))

    def _draw_point(self) -> list[float]:
        return self.np_random.uniform(-CROWD_HALF_SIDE, CROWD_HALF_SIDE, 2).tolist()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        rng = self.np_random
        self.robot, self.goal = (
            np.array([rng.uniform(-START_WIDTH, START_WIDTH), y]) for y in (-START_LINE, START_LINE)
        )
        count, occupied = rng.integers(2, 4), [self.robot.tolist()]
        while len(occupied) <= count:
            point = self._draw_point()
            if all(math.dist(point, other) > CLEARANCE for other in occupied):
                occupied.append(point)
        self.pedestrians = np.array(occupied[1:])
        self._targets = [self._draw_point() for _ in range(count)]
        self._speeds = rng.uniform(*PEDESTRIAN_SPEEDS, count).tolist()
        self._crowd = pyrvo.RVOSimulator(STEP, *ORCA.values(), PEDESTRIAN_RADIUS, PEDESTRIAN_SPEEDS[1])
        for point in occupied[1:]:
            self._crowd.add_agent(tuple(point))
        self._scans = np.tile(scan_lidar(self.pedestrians - self.robot), HISTORY)
        self._path = deque([self.robot], PATH)
        return self._get_observation(), {}

    def _get_observation(self) -> np.ndarray:
        scans = summarise_scans(self._scans, self.robot - self._path[0]) if self.summary else self._scans
        return np.concatenate([scans, (self.goal - self.robot) / HALF_SIDE], dtype=np.float32)

    def _move_crowd(self) -> None:
        for index, (x, y) in enumerate(self.pedestrians.tolist()):
            while (distance := math.dist((x, y), self._targets[index])) < GOAL_RADIUS:
                self._targets[index] = self._draw_point()
            (to_x, to_y), speed_scale = self._targets[index], self._speeds[index] / distance
            self._crowd.set_agent_pref_velocity(index, ((to_x - x) * speed_scale, (to_y - y) * speed_scale))
        self._crowd.do_step()
        self.pedestrians = np.array([self._crowd.get_agent_position(i).to_tuple() for i in range(len(self._speeds))])

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        before, velocity = math.dist(self.robot, self.goal), np.asarray(action, float)
        velocity = velocity * (ROBOT_SPEED / max(math.hypot(*velocity), 1.0))
        self.robot = np.minimum(np.maximum(self.robot + STEP * velocity, -HALF_SIDE), HALF_SIDE)
        self._path.append(self.robot)
        self._move_crowd()
        offsets = self.pedestrians - self.robot
        self._scans = np.concatenate([self._scans[BEAMS:], scan_lidar(offsets)])
        gap = min(math.hypot(*offset) for offset in offsets.tolist()) - ROBOT_RADIUS - PEDESTRIAN_RADIUS
        distance = math.dist(self.robot, self.goal)
        collided, arrived = gap < 0, gap >= 0 and distance < GOAL_RADIUS
        reward = float(arrived) - float(collided)
        if self.shaped:
            reward += PROGRESS_REWARD * (before - distance) + DISCOMFORT_REWARD * max(1 - gap / COMFORT_DISTANCE, 0)
        return self._get_observation(), reward, collided or arrived, False, {"is_success": arrived}

    def render(self) -> Any:
        if self.render_mode is None:
            return None
        axis = np.linspace(-HALF_SIDE, HALF_SIDE, PIXELS)
        image = np.full((PIXELS, PIXELS, 3), FLOOR, np.uint8)
        readings = self._scans[-BEAMS:]
        hits = (self.robot + (_DIRECTIONS * (1 - readings) * LIDAR_RANGE).T)[readings > 0]
        discs: list[tuple[Any, float, Colour]] = [
            ([self.goal], GOAL_RADIUS, GOAL),
            (self.pedestrians, PEDESTRIAN_RADIUS, LAVA),
        ]
        for centres, radius, colour in (*discs, ([self.robot], ROBOT_RADIUS, AGENT), (hits, 0.04, WALL)):
            for x, y in centres:
                image[(axis - x) ** 2 + (axis[::-1, None] - y) ** 2 < radius**2] = colour
        return image


def go_straight(observation: np.ndarray) -> np.ndarray:
    """The source: full speed towards the goal, blind to the pedestrians."""
    offset = observation[-2:]
    return offset / (math.hypot(*offset) or 1.0)
