"""Flawed sources for MuJoCo robots. The envs need the `mujoco` extra."""

import math
from typing import Any

import gymnasium as gym
import numpy as np

UPPER_ARM, FOREARM, ENCODER_OFFSET = 0.1, 0.11, 0.25
# The LQR gains for cart position, both joint angles and their three velocities, from a model with half the cart mass.
DOUBLE_PENDULUM_GAINS = np.array([0.096, 0.745, 2.747, 0.144, 0.423, 0.414])
SENSOR_BIAS = np.array([0.025, 0.025, 0.0])  # Metres.


def offset_encoder_pd(observation: np.ndarray) -> np.ndarray:
    """For `Reacher-v5`: joint PD to the inverse kinematics of the target, with an offset on both encoders."""
    angles = np.arctan2(observation[2:4], observation[:2]) + ENCODER_OFFSET
    distance, bearing = math.hypot(*observation[4:6]), math.atan2(observation[5], observation[4])
    cosine = (distance**2 - UPPER_ARM**2 - FOREARM**2) / (2 * UPPER_ARM * FOREARM)
    elbow = math.copysign(math.acos(min(max(cosine, -1), 1)), angles[1])
    shoulder = bearing - math.atan2(FOREARM * math.sin(elbow), UPPER_ARM + FOREARM * math.cos(elbow))
    errors = np.array([math.remainder(shoulder - angles[0], math.tau), elbow - angles[1]])
    return 0.15 * errors - 0.02 * observation[6:8]


def wrong_model_lqr(observation: np.ndarray) -> list[float]:
    """For `InvertedDoublePendulum-v5`: state feedback designed for a lighter cart."""
    state = np.concatenate([observation[:1], np.arctan2(observation[1:3], observation[3:5]), observation[5:8]])
    return [-DOUBLE_PENDULUM_GAINS @ state]


def make_pick_and_place(**arguments: Any) -> gym.Env:
    """Gymnasium-Robotics' `FetchPickAndPlace`, with its sparse reward and one vector as the observation.

    The vector is the block's position (the achieved goal), the goal, and the env's 25 other numbers.
    """
    from gymnasium_robotics.envs.fetch.pick_and_place import MujocoFetchPickAndPlaceEnv

    return gym.wrappers.FlattenObservation(MujocoFetchPickAndPlaceEnv(**arguments))


def miscalibrated_pick_and_place(observation: np.ndarray) -> list[float]:
    """For `lispr/PickAndPlace-v0`: move above the block, descend, grasp and carry, with a biased block sensor."""
    block, goal, gripper = observation[:3] + SENSOR_BIAS, observation[3:6], observation[6:9]
    to_block, opening = block - gripper, observation[15:17].sum()
    is_near = np.linalg.norm(to_block) < 0.015 or (opening < 0.09 and np.linalg.norm(to_block) < 0.045)
    if is_near and opening < 0.055:
        return [*10 * (goal - block), -1.0]
    if is_near:
        return [*5 * to_block, -1.0]
    clearance = 0.05 * (np.linalg.norm(to_block[:2]) > 0.015)
    return [*10 * (to_block + np.array([0, 0, clearance])), 1.0]
