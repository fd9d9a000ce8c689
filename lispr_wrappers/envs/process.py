"""Process plants in engineering units, with PI loops as sources."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

StepResult = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class QuadrupleTank(gym.Env):
    """Two pumps fill four coupled tanks (Johansson, 2000), and the two lower levels follow setpoints.

    The observation is the four levels and the two setpoints in cm, and the action is the two pump voltages. A step
    lasts 5 s. The reward is minus the absolute level errors in units of 5 cm, less a small cost of pump power.
    """

    TANK_AREAS = np.array([28.0, 32.0, 28.0, 32.0])  # cm²
    OUTLET_AREAS = np.array([0.071, 0.057, 0.071, 0.057])  # cm²
    # cm³/s into each tank for each volt of each pump. A valve sends 40% of a pump's flow over the other lower tank.
    INFLOWS = np.array([[0.6, 0], [0, 0.6], [0, 0.4], [0.4, 0]]) * 3.33
    STEP_SECONDS, SETPOINT_CHANGE_PROBABILITY, INFLOW_NOISE = 5.0, 0.02, 0.02

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0.0, 40.0, (6,), np.float32)
        self.action_space = spaces.Box(0.0, 10.0, (2,), np.float32)

    def _draw_setpoints(self) -> np.ndarray:
        return self.np_random.uniform(9, 15) + self.np_random.uniform(-1.5, 1.5, 2)

    def _observe(self) -> np.ndarray:
        return np.concatenate([self._levels, self._setpoints], dtype=np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._levels = self.np_random.uniform([9, 9, 1, 1], [15, 15, 3, 3])
        self._setpoints = self._draw_setpoints()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> StepResult:
        outflows = self.OUTLET_AREAS * np.sqrt(2 * 981 * self._levels)
        flows = self.INFLOWS @ (action * self.np_random.normal(1, self.INFLOW_NOISE, 2)) - outflows
        flows[:2] += outflows[2:]
        self._levels = np.clip(self._levels + self.STEP_SECONDS * flows / self.TANK_AREAS, 0, 40)
        cost = np.abs(self._levels[:2] - self._setpoints).sum() / 5 + 0.001 * np.square(action).sum()
        if self.np_random.random() < self.SETPOINT_CHANGE_PROBABILITY:
            self._setpoints = self._draw_setpoints()
        return self._observe(), -float(cost), False, False, {}


class StirredReactor(gym.Env):
    """An exothermic reaction in a cooled tank, whose outlet concentration follows a setpoint.

    The observation is the concentration (mol/m³), the reactor, jacket and feed temperatures (K) and the setpoint. The
    action is the coolant temperature (K), which the jacket follows with a lag. The feed temperature drifts. A step
    lasts 15 s, and the reward is minus the absolute error in mol/m³, less a cost of heating or cooling the jacket.
    """

    STEP_MINUTES, SUBSTEP_COUNT, JACKET_MINUTES, SETPOINT_CHANGE_PROBABILITY = 0.25, 5, 0.5, 0.025

    def __init__(self) -> None:
        low, high = np.array([[0, 280, 280, 335, 0], [1000, 500, 305, 365, 1000]], np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Box(285.0, 302.0, (1,), np.float32)

    def _observe(self) -> np.ndarray:
        return np.array([*self._state, self._feed_temperature, self._setpoint], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.np_random.uniform([890, 314, 292], [940, 321, 298]).tolist()
        self._feed_temperature, self._setpoint = self.np_random.uniform([348, 890], [352, 945]).tolist()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> StepResult:
        (concentration, temperature, jacket), coolant = self._state, float(action[0])
        effort, minutes = (coolant - jacket) ** 2, self.STEP_MINUTES / self.SUBSTEP_COUNT
        for _ in range(self.SUBSTEP_COUNT):
            reacted = concentration * -math.expm1(-minutes * 7.2e10 * math.exp(-8750 / temperature))
            concentration += minutes * (1000 - concentration) - reacted
            heat_exchange = self._feed_temperature - temperature + 2.09 * (jacket - temperature)
            temperature = min(temperature + minutes * heat_exchange + 0.209 * reacted, 500)
            jacket += minutes * (coolant - jacket) / self.JACKET_MINUTES
        self._state = [concentration, temperature, jacket]
        cost = abs(concentration - self._setpoint) + 0.02 * effort
        self._feed_temperature += 0.05 * (350 - self._feed_temperature) + 0.3 * self.np_random.standard_normal()
        if self.np_random.random() < self.SETPOINT_CHANGE_PROBABILITY:
            self._setpoint = self.np_random.uniform(890, 945)
        return self._observe(), -cost, False, False, {}


class PIController:
    """Independent PI loops, whose integrators stop at the actuator limits.

    Args:
        measured: The indices of the controlled variables in the observation.
        setpoints: The indices of their setpoints.
        gain: Action units for each unit of error.
        integral_steps: The integral time, in steps.
        action_range: The lowest action, the action at zero error, and the highest action.
    """

    def __init__(
        self,
        measured: list[int],
        setpoints: list[int],
        gain: Any,
        integral_steps: Any,
        action_range: tuple[float, float, float],
    ) -> None:
        self._measured, self._setpoints = measured, setpoints
        self._gain, self._integral_steps = np.asarray(gain), np.asarray(integral_steps)
        self._low, self._bias, self._high = action_range
        self.reset()

    def reset(self) -> None:
        """Clear the integrators."""
        self._integral = np.full(len(self._measured), self._bias)

    def __call__(self, observation: np.ndarray) -> np.ndarray:
        proportional = self._gain * (observation[self._setpoints] - observation[self._measured])
        self._integral = np.clip(self._integral + proportional / self._integral_steps, self._low, self._high)
        return proportional + self._integral


# The first loop has too much integral action and oscillates; the second has too little gain.
mistuned_tank_pi = PIController([0, 1], [4, 5], gain=[0.5, 0.15], integral_steps=[2, 20], action_range=(0, 3.0, 10))
sluggish_reactor_pi = PIController([0], [4], gain=-0.03, integral_steps=4, action_range=(285, 295.0, 302))
tuned_reactor_pi = PIController([0], [4], gain=-0.15, integral_steps=10, action_range=(285, 295.0, 302))
