"""Adapter for a `simple_pid.PID`. `pid_clock` runs it in simulated time."""

import copy
from typing import Any

import numpy as np

from lispr_wrappers.sources.pid_clock import is_pid
from lispr_wrappers.sources.signatures import get_parameters
from lispr_wrappers.sources.source import Source


class PidController:
    """Runs a PID on a scalar measurement. Each episode starts from the PID's `starting_output`."""

    def __init__(self, pid: Any) -> None:
        self.pid = copy.copy(pid)
        self.initial_integral = pid._integral if pid._last_output is None else None  # A used PID has lost it.

    def reset(self) -> None:
        """Restores the initial state."""
        self.pid.reset()
        if self.initial_integral is not None:
            self.pid._integral = self.initial_integral

    def __call__(self, observation: Any) -> Any:
        if np.size(observation) != 1 or isinstance(observation, dict):
            raise ValueError("a PID takes one measurement. Pass Source(pid, observation_map=lambda values: values[0]).")
        return self.pid(np.asarray(observation, float).item())


def adapt_pid(source: Source) -> PidController | None:
    """The controller for a `simple_pid.PID`, or `None` for any other source."""
    pid = source.controller
    return PidController(pid) if is_pid(pid) and "dt" in get_parameters(pid) else None
