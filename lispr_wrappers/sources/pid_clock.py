"""Simulated time for every `simple_pid.PID` inside a controller, which would otherwise read the wall clock.

The time step is `Source.time_step`, or else the env's `dt`. With neither, integral and derivative terms are refused.
`sample_time` and `starting_output` apply in each episode.
"""

import time
from numbers import Real
from types import ModuleType
from typing import Any, NamedTuple

import gymnasium as gym

from lispr_wrappers.sources.isolation.references import find_references, has_base

WALL_CLOCKS = time.monotonic, time.time, time.perf_counter


def is_pid(value: Any) -> bool:
    """Whether `value` is a `simple_pid.PID`."""
    return has_base(value, "simple_pid", "PID")


def uses_pid(root: Any) -> bool:
    """Whether `root` references a PID, or its class or module, with which it may construct one later."""
    return any(
        is_pid(item)
        or (isinstance(item, type) and str(item.__module__).startswith("simple_pid"))
        or (isinstance(item, ModuleType) and item.__name__ == "simple_pid")
        for item in find_references(root)
    )


def get_time_step(env: gym.Env | None) -> float | None:
    """The duration of one step of `env`, if it declares one."""
    if env is None:
        return None
    name = "tau" if has_base(env.unwrapped, "gymnasium", "CartPoleEnv") else "dt"
    value = env.get_wrapper_attr(name) if env.has_wrapper_attr(name) else None
    return float(value) if isinstance(value, Real) and float(value) > 0 else None


class Timestamp(NamedTuple):
    """A time in whole steps, so that differences are exact multiples of `time_step`."""

    step_count: int
    time_step: float | None

    def __sub__(self, other: "Timestamp") -> float:
        if self.time_step is None:  # Only a PID that is called without its `dt` argument gets here.
            raise ValueError(
                "a PID needs the duration of a step, but there is no env with an attribute `dt`. "
                "Pass Source(controller, time_step=...)."
            )
        return (self.step_count - other.step_count) * self.time_step


class SimulatedClock:
    """The `time_fn` of one env's PIDs."""

    def __init__(self, time_step: float | None) -> None:
        self.time_step, self.step_count = time_step, 0

    def get_time(self) -> Timestamp:
        """The current time."""
        return Timestamp(self.step_count, self.time_step)

    def get_nominal_time(self) -> Timestamp:
        """The current time for a proportional controller, whose output does not depend on `time_step`."""
        return Timestamp(self.step_count, self.time_step or 1.0)

    def attach(self, root: Any) -> list[Any]:
        """Replaces the wall clock of each PID that `root` references, and returns all its PIDs."""
        pids = [item for item in find_references(root) if is_pid(item)]
        for pid in pids:
            if pid.time_fn in WALL_CLOCKS:
                pid.time_fn = self.get_time if pid.Ki or pid.Kd else self.get_nominal_time
                pid._last_time = pid.time_fn()
        return pids
