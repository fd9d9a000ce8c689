"""The protocol between a wrapper and the callback, which may be in different processes.

The callback sends a `Snapshot`, and each step returns a `Report` in its `info`. All statistics belong to the callback.
"""

from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.predictor.weights import Weights
from lispr_wrappers.safety.verdict import Outcome
from lispr_wrappers.spaces.observations import Leaves

REPORT_KEY = "lispr_report"
OWN_KEYS = REPORT_KEY, "source_acted", "primal_source"


class Description(NamedTuple):
    """A wrapper's settings, spaces and identity, which the callback reads before training."""

    identity: str
    settings: Settings
    observation_space: gym.Space
    action_space: gym.Space
    env_id: str | None
    env_kwargs: dict[str, Any] | None
    time_limit: int | None
    has_masks: bool
    sources: int
    source_name: str
    task_digest: str


class Attachment(NamedTuple):
    """How a wrapper is being trained.

    Attributes:
        gamma: The learner's discount.
        segments: Whether the learner sees only its own segments of an episode, as on-policy recovery needs.
        remote: Whether the wrapper is in another process, where an exception would reach the user as an `EOFError`.
        env_count: How many envs are trained together.
    """

    gamma: float
    segments: bool
    remote: bool
    env_count: int


class PeriodRule(NamedTuple):
    """What returns are summed over: whole episodes, or blocks of steps.

    Attributes:
        block_steps: The length of a block, or `None` for episodes.
        washout_steps: The first steps of a block, which do not count.
        is_provisional: Whether blocks are used only because no episode has ended yet.
        max_steps: An episode that reaches this length is reported as unfinished.
    """

    block_steps: int | None = None
    washout_steps: int = 0
    is_provisional: bool = False
    max_steps: int | None = None


class Slot(NamedTuple):
    """One test period: its round, its seed, and the source that plays it, or `None` for the policy under test."""

    round_index: int
    seed: int
    source_index: int | None


class Snapshot(NamedTuple):
    """The state of training, as far as one wrapper needs it.

    Attributes:
        settings: The wrapper's own, but without the teacher if the learner cannot be taught.
        attachment: `None` outside training, where the wrapper neither explores nor reports.
        steps: The transitions of all envs so far, logged ones included.
        trust: The factor on a taught learner's corrections.
        noise_level: The factor on the action noise.
        exploration_share: For a period that starts now. At 0 the source `source_index` runs alone.
        slots: The tests that this env has yet to finish, in order.
        weights: The gate's, with the steps of training behind them, if they have changed.
        tested_policy: The frozen policy that `slots` test, in a `CloudpickleWrapper`, if it has changed.
        skip_steps: In on-policy recovery, how many of the source's steps may run inside `reset`, if that has changed.
    """

    settings: Settings
    attachment: Attachment | None = None
    steps: int = 0
    trust: float = 1.0
    noise_level: float = 1.0
    exploration_share: float = 1.0
    source_index: int = 0
    rule: PeriodRule = PeriodRule()
    slots: tuple[Slot, ...] = ()
    weights: tuple[Weights, int] | None = None
    tested_policy: Any = None
    skip_steps: int | None = None


class Period(NamedTuple):
    """An episode or a block.

    Attributes:
        outcome: Its return and success.
        variation: `measure_variation` of its rewards.
        source_index: The source that ran all of it, if one was meant to.
        slot: The test that it was, if any.
        is_block: Whether it was summed as a block.
        is_finished: False for the first `max_steps` of an episode that goes on.
    """

    outcome: Outcome
    variation: float
    source_index: int | None
    slot: Slot | None
    is_block: bool
    is_finished: bool


class Episode(NamedTuple):
    """A whole episode of the env, with the keys of its last `info` that SB3 logs."""

    total: float
    length: int
    logged: dict[str, Any]


@dataclass(slots=True)
class Report:
    """All that happened in one env since its previous report, the steps inside `reset` included.

    Attributes:
        number: Which step of the learner it closes, counted from 1 in each `learn`.
        transitions: Records of `make_transition_dtype`, as bytes.
        is_test: Whether the learner's step belongs to a test, in which its action is ignored.
        prefers_learner: The gate's choice at that step, if it made one.
        is_outside: Whether the observation was outside the declared space.
        is_vetoed: Whether `is_safe` vetoed an action.
        received: The action that reached the wrapper.
        emitted: The observation that left it.
        executed: If another action ran than the learner's, the output that would have had the same effect.
        ended: Whether the wrapper told the learner that its episode is over.
        error: An exception that was raised in another process.
    """

    number: int = 0
    transitions: list[bytes] = field(default_factory=list)
    periods: list[Period] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    is_test: bool = False
    prefers_learner: bool | None = None
    is_outside: bool = False
    is_vetoed: bool = False
    received: np.ndarray | None = None
    emitted: Leaves | None = None
    executed: np.ndarray | None = None
    ended: bool = False
    error: Exception | None = None


class GuardedInfo(dict):
    """An `info` that raises if SB3 trains on it before any callback has taken its report.

    A wrapper cannot tell training from evaluation, least of all in a worker process. But right after the callbacks,
    SB3's training loops read "episode" and then "is_success" with `get`, at every step. Its evaluation does not.
    """

    _previous_key: Any = None

    def __deepcopy__(self, memo: dict) -> "GuardedInfo":
        # DummyVecEnv deep-copies every info, but the wrapper never touches a report that it has sent.
        return GuardedInfo({key: item if key in OWN_KEYS else deepcopy(item, memo) for key, item in self.items()})

    def get(self, key: Any, default: Any = None) -> Any:
        if REPORT_KEY in self:
            if (self._previous_key, key) == ("episode", "is_success") and "terminal_observation" not in self:
                raise RuntimeError(
                    "This env is wrapped for LISPR, but is being trained without the callback that fits G. "
                    "Call model.learn(..., callback=SuccessPredictorCallback())."
                )
            self._previous_key = key
        return super().get(key, default)
