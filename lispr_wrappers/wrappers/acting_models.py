"""Finds the SB3 model that acts in a wrapper outside training.

A model needs the gate that it was trained with, but SB3 tells an env nothing about its caller. So each known model
records when its policy runs, and a wrapper takes the gate of the one that ran between an observation and its action.
"""

import itertools
import multiprocessing
import os
import weakref
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from lispr_wrappers.wrappers.messages import Description, Snapshot

NOTICE_KEY = "lispr_worker"
AMBIGUOUS_MODEL = (
    "Several models that were trained in an env like this one ran before this step, so it is not known whose gate to "
    "apply. Step each env right after its model's predict, or evaluate lispr.latest_policy on the plain env."
)
OTHER_TASK = (
    "The model that acts here was trained with other wrapper settings or another source, so it would act without its "
    "gate. Wrap the env as in training."
)

CLOCK = itertools.count()  # Orders observations and policy calls.
MODEL_STATES: weakref.WeakSet["ModelState"] = weakref.WeakSet()
# By process id, the workers whose wrappers wait for a model of this process, and whether they have any gate.
WAITING_WORKERS: dict[int, bool] = {}


def describe_task(description: Description) -> tuple:
    """What must be equal for a stored gate to apply."""
    return description.settings, description.observation_space, description.action_space, description.source_name


class ModelState(ABC):
    """The run of a live or loaded model.

    Attributes:
        task: `describe_task` of its envs.
        called_at: The `CLOCK` value of its policy's latest call.
    """

    __slots__ = "__weakref__", "called_at", "task"  # SB3 writes the text of an attribute's `__dict__` to its zip files.
    is_loaded = False

    def __init__(self, task: tuple) -> None:
        self.task, self.called_at = task, -1
        MODEL_STATES.add(self)

    @abstractmethod
    def watch_policy(self) -> None:
        """Keep `called_at` up to date from now on."""

    @abstractmethod
    def make_snapshot(self) -> Snapshot:
        """Makes a wrapper act as `latest_policy` does."""

    @abstractmethod
    def freeze_learner(self) -> Any:
        """The model's `FrozenLearner`."""

    def describe_missing_limit(self, description: Description) -> str:
        """An error message if the model was trained under a hard limit that the wrapper lacks, or else ""."""
        stored, settings = self.task[0], description.settings
        if stored.has_safety_check and not settings.has_safety_check:
            return "The model was trained with is_safe. Pass the same check to the wrapper."
        if stored.max_deviation is not None and settings.max_deviation is None:
            return f"The model was trained with max_deviation={stored.max_deviation}. Pass one to the wrapper."
        return ""

    def check_wrapper(self, description: Description) -> None:
        """Raise `RuntimeError` if the model fits the wrapper's spaces, but would act wrongly with its settings."""
        task = describe_task(description)
        if task != self.task and task[1:3] == self.task[1:3] and (self.is_loaded or self.task[0].extends_spaces):
            raise RuntimeError(self.describe_missing_limit(description) or OTHER_TASK)


def _watch_policies() -> None:
    for state in list(MODEL_STATES):
        state.watch_policy()


def guess_snapshot(description: Description) -> Snapshot | None:
    """That of the only loaded model of the wrapper's task, which a first observation is encoded for."""
    states = [state for state in MODEL_STATES if state.is_loaded and state.task == describe_task(description)]
    return states[0].make_snapshot() if len(states) == 1 else None


@dataclass
class WorkerNotice:
    """An `info` entry that adds its worker to `WAITING_WORKERS` in the process that unpickles it."""

    process_id: int
    has_gate: bool
    is_sent: bool = field(default=False, compare=False)

    def __reduce__(self) -> tuple:
        was_sent, self.is_sent = self.is_sent, True  # `SubprocVecEnv` sends the latest reset's info with every step.
        return WorkerNotice if was_sent else _receive_notice, (self.process_id, self.has_gate)


def _receive_notice(process_id: int, has_gate: bool) -> WorkerNotice:
    if process_id != os.getpid():
        WAITING_WORKERS.pop(process_id, None)  # The latest comes last.
        WAITING_WORKERS[process_id] = has_gate
        _watch_policies()
    return WorkerNotice(process_id, has_gate, is_sent=True)


class ModelTracker:
    """Follows which model acts in one wrapper."""

    def __init__(self) -> None:
        self._observed_at, self._state_id, self._has_ended = 0, 0, False

    def record_observation(self, is_first: bool, is_last: bool, has_gate: bool) -> dict[str, WorkerNotice]:
        """Note that the wrapper returns an observation, and return the entries to add to its `info`."""
        _watch_policies()
        WAITING_WORKERS.clear()  # The next prediction is for this wrapper.
        starts_evaluation = is_first and not self._has_ended  # A `VecEnv` itself resets after each last step.
        self._observed_at, self._has_ended = next(CLOCK), is_last
        self._state_id = 0 if is_first else self._state_id  # The model may have been trained further.
        if multiprocessing.parent_process() is None or (has_gate and not starts_evaluation):
            return {}
        return {NOTICE_KEY: WorkerNotice(os.getpid(), has_gate)}

    def list_new_models(self) -> list[ModelState]:
        """The models that ran since the latest observation, or none if that of the present gate is among them."""
        states = [state for state in MODEL_STATES if state.called_at > self._observed_at]
        return [] if self._state_id in map(id, states) else states

    def select_model(self, states: list[ModelState], description: Description, has_gate: bool) -> ModelState | None:
        """Of `list_new_models`, the one whose gate applies. If several could, a wrapper with a gate keeps its own."""
        matches = [state for state in states if state.task == describe_task(description)]
        if len(matches) == 1:
            self._state_id = id(matches[0])
            return matches[0]
        if matches and not has_gate:
            raise RuntimeError(AMBIGUOUS_MODEL)
        for state in () if matches else states:
            state.check_wrapper(description)
        return None
