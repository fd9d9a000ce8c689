"""Sources for Gymnasium's lunar landers, built on the heuristic that Gymnasium provides."""

from types import SimpleNamespace

import numpy as np
from gymnasium.envs.box2d.lunar_lander import heuristic

OFF_CENTRE = 0.2
FULL_THROTTLE, ENGINES_OFF, MAIN_ENGINE = (1.0, 0.0), (-1.0, 0.0), 2

# The heuristic takes an env, but only to read which action space it has.
_CONTINUOUS, _DISCRETE = (SimpleNamespace(unwrapped=SimpleNamespace(continuous=kind)) for kind in (True, False))


def good(observation: np.ndarray) -> np.ndarray:
    """Gymnasium's heuristic, for `LunarLanderContinuous-v3`."""
    return heuristic(_CONTINUOUS, observation)


def crippled(observation: np.ndarray) -> np.ndarray:
    """The paper's source: the heuristic, but full main throttle when off centre."""
    return np.array(FULL_THROTTLE) if abs(observation[0]) > OFF_CENTRE else good(observation)


def stalls_left(observation: np.ndarray) -> np.ndarray:
    """The heuristic, but with all engines off to the left of the pad's middle half."""
    return np.array(ENGINES_OFF) if observation[0] < -OFF_CENTRE / 2 else good(observation)


def stalls_right(observation: np.ndarray) -> np.ndarray:
    """The same, to the right of it."""
    return np.array(ENGINES_OFF) if observation[0] > OFF_CENTRE / 2 else good(observation)


def crippled_discrete(observation: np.ndarray) -> int:
    """The flaw of `crippled`, for `LunarLander-v3`."""
    return MAIN_ENGINE if abs(observation[0]) > OFF_CENTRE else heuristic(_DISCRETE, observation)


def contradictory(observation: np.ndarray) -> np.ndarray:
    """The opposite of the heuristic: a source of no use at all."""
    return -good(observation)
