"""Inventory and energy dispatch in engineering units, with the usual rules as sources."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from lispr_wrappers.envs.process import StepResult

BASE_STOCK = 1100.0  # The best multiple of 100.
CHARGE_PRICE, DISCHARGE_PRICE = 70.0, 105.0


class Inventory(gym.Env):
    """A store with lost sales, whose orders arrive after two days and whose demand forecast drifts.

    The observation is the stock, the two outstanding orders and the forecast of daily demand, in units. The action is
    today's order, up to 500 units. The reward is the day's profit.
    """

    PRICE, UNIT_COST, HOLDING_COST, SHORTAGE_COST, CAPACITY = 100.0, 55.0, 6.0, 20.0, 3000.0

    def __init__(self) -> None:
        self.observation_space = spaces.Box(0.0, self.CAPACITY, (4,), np.float32)
        self.action_space = spaces.Box(0.0, 500.0, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._state = self.np_random.uniform([100, 150, 150, 120], [600, 350, 350, 380]).tolist()
        return np.array(self._state, np.float32), {}

    def step(self, action: np.ndarray) -> StepResult:
        (stock, arriving, in_transit, forecast), order = self._state, float(action[0])
        demand_noise, forecast_noise = self.np_random.standard_normal(2)
        demand = max(forecast * (1 + 0.15 * demand_noise), 0)
        sold = min(stock, demand)
        costs = self.UNIT_COST * order + self.HOLDING_COST * (stock - sold) + self.SHORTAGE_COST * (demand - sold)
        forecast = min(max(forecast + 0.05 * (250 - forecast) + 25 * forecast_noise, 40), 480)
        self._state = [min(stock - sold + arriving, self.CAPACITY), in_transit, order, forecast]
        return np.array(self._state, np.float32), self.PRICE * sold - costs, False, False, {}


def base_stock(observation: np.ndarray) -> list[float]:
    """For `lispr/Inventory-v0`: order up to one fixed level, whatever the forecast."""
    return [BASE_STOCK - observation[:3].sum()]


class Battery(gym.Env):
    """A site with a 2 MWh battery buys its power at an hourly price.

    The observation is the stored energy (kWh), the price (per MWh), the site's load (kW), and the sine and cosine of
    the hour. The action is the charging power, within ±500 kW. The reward is minus the hour's bill and the battery's
    wear. No action affects the bill for the load, which is most of it.
    """

    CAPACITY, EFFICIENCY, WEAR_COST = 2000.0, 0.95, 0.004

    def __init__(self) -> None:
        low, high = np.array([[0, 0, 0, -1, -1], [self.CAPACITY, 400, 3000, 1, 1]], np.float32)
        self.observation_space = spaces.Box(low, high)
        self.action_space = spaces.Box(-500.0, 500.0, (1,), np.float32)

    def _observe(self) -> np.ndarray:
        angle = 2 * math.pi * self._hour / 24
        price = 85 - 25 * math.sin(angle) - 20 * math.cos(2 * angle - 0.8) + self._price_offset
        self._price = min(max(price, 0), 400)
        self._load = min(max(900 - 300 * math.cos(angle) + 80 * self.np_random.standard_normal(), 0), 3000)
        return np.array([self._energy, self._price, self._load, math.sin(angle), math.cos(angle)], np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._energy, self._hour = self.np_random.uniform(0, self.CAPACITY / 2), 0
        self._price_offset = 18 * self.np_random.standard_normal()
        return self._observe(), {}

    def step(self, action: np.ndarray) -> StepResult:
        headroom = (self.CAPACITY - self._energy) / self.EFFICIENCY
        power = min(max(float(action[0]), -self._energy * self.EFFICIENCY), headroom)
        self._energy = max(self._energy + (power * self.EFFICIENCY if power > 0 else power / self.EFFICIENCY), 0)
        cost = self._price / 1000 * (self._load + power) + self.WEAR_COST * abs(power)
        self._hour += 1
        self._price_offset = 0.95 * self._price_offset + 5.6 * self.np_random.standard_normal()
        return self._observe(), -cost, False, False, {}


def price_threshold(observation: np.ndarray) -> list[float]:
    """For `lispr/Battery-v0`: full power in below one price, and full power out above another."""
    return [500.0 * (observation[1] < CHARGE_PRICE) - 500.0 * (observation[1] > DISCHARGE_PRICE)]
