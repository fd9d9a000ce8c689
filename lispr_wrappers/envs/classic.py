"""Flawed sources for Gymnasium's classic control tasks."""

import math

import numpy as np

PENDULUM_GRAVITY = 15.0  # The angular acceleration of Pendulum-v1 when it is level.
EXCESS_ENERGY = 10.0  # Above that of resting upright.
BRAKING_SPEED = 2.0
COASTING_SPEED = 0.03


def overeager_swing_up(observation: np.ndarray) -> list[float]:
    """For `Pendulum-v1`: pumps in too much energy, so that it usually flies past the top too fast to be caught."""
    cos, sin, speed = observation.tolist()
    if cos > 0.95:
        return [-10 * math.atan2(sin, cos) - 2 * speed]
    energy = speed**2 / 2 + PENDULUM_GRAVITY * (cos - 1)
    return [math.copysign(0.5, speed) * (EXCESS_ENERGY - energy)]


def timid_swing_up(observation: np.ndarray) -> int:
    """For `Acrobot-v1`: pushes the way that the elbow turns, but brakes whenever the swing gets fast."""
    shoulder_speed, elbow_speed = observation[4:].tolist()
    pushes_forward = (elbow_speed > 0) != (abs(shoulder_speed) > BRAKING_SPEED)
    return 2 if pushes_forward else 0


def cautious_climb(observation: np.ndarray) -> int:
    """For `MountainCar-v0`: pushes the way that the car moves, but coasts whenever it is fast."""
    velocity = float(observation[1])
    return 1 if abs(velocity) > COASTING_SPEED else 2 * (velocity > 0)
