"""Starts a run from logged steps."""

from typing import Any

import numpy as np

from lispr_wrappers.logs.reader import read_logs
from lispr_wrappers.logs.replay import to_transitions
from lispr_wrappers.safety.evidence_log import FIRST_TRIAL_STEPS, FIRST_TRIAL_STEPS_WITH_LOGS
from lispr_wrappers.safety.harm_budget import measure_variation
from lispr_wrappers.sb3.adapters import LearnerAdapter, OffPolicyAdapter
from lispr_wrappers.training.state import TrainingState
from lispr_wrappers.wrappers.messages import PeriodRule

MAX_REFERENCE_EPISODES = 20  # More would keep new episodes from correcting the source's mean, if the plant has moved.


def _split_periods(transitions: np.ndarray, rule: PeriodRule, time_limit: int | None) -> tuple[list[np.ndarray], bool]:
    """The latest whole episodes, or blocks less their washout, and whether they are blocks."""
    if rule.block_steps is None or (rule.is_provisional and transitions["terminated"].any()):
        episodes = np.split(transitions, np.flatnonzero(transitions["ended"])[:-1] + 1)[1:]  # The first may be cut.
        return [rows for rows in episodes if rows["terminated"][-1] or len(rows) == time_limit], False
    ends = range(len(transitions), rule.block_steps - 1, -rule.block_steps)[::-1]
    return [transitions[end - rule.block_steps + rule.washout_steps : end] for end in ends], True


def _record_source_returns(transitions: np.ndarray, state: TrainingState, rule: PeriodRule) -> None:
    """Add the latest periods that one source played to the harm budget. They are no evidence for a verdict."""
    periods, are_blocks = _split_periods(transitions, rule, state.description.time_limit)
    for rows in periods[-MAX_REFERENCE_EPISODES:]:
        if len(source_indices := np.flatnonzero(rows["as_source"].all(axis=0))):
            total, variation = float(rows["reward"].sum()), measure_variation(rows["reward"])
            state.harm_budget = state.harm_budget.add(total, int(source_indices[0]), variation)
            state.evidence.risk_log.record_source(total, None)
            state.longest_episode = max(state.longest_episode, 0 if are_blocks else len(rows))


def add_logs(logs: Any, state: TrainingState, adapter: LearnerAdapter, rule: PeriodRule) -> None:
    """Fit G and the normalisation to the latest logged steps that fit its buffer, and give them to the learner."""
    logged = read_logs(logs, state.observations.space, state.actions.space)
    transitions = to_transitions(
        logged, state.user_code.sources, state.observations, state.actions, limit=state.buffer.size
    )
    state.buffer.add_logged(transitions)
    state.logged_steps = len(transitions)
    if state.logged_steps >= FIRST_TRIAL_STEPS:
        state.evidence.first_trial_steps = FIRST_TRIAL_STEPS_WITH_LOGS
    _record_source_returns(transitions, state, rule)
    state.fit()
    if isinstance(adapter, OffPolicyAdapter):
        adapter.add_transitions(transitions)
