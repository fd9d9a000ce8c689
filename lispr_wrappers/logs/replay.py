"""Replays the sources along logged episodes, to make transition records.

A logged action counts as the source's if it is within `ACTION_TOLERANCE` of the replayed one. The tolerance grows by
that much in each step, up to `MAX_DRIFT`. Integer actions must be equal.
"""

import functools
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.logs.steps import LoggedSteps
from lispr_wrappers.predictor.buffer import make_transition_dtype
from lispr_wrappers.sources.adapters.registry import resolve_source
from lispr_wrappers.sources.isolation.copying import find_foreign_env
from lispr_wrappers.sources.isolation.references import find_references
from lispr_wrappers.sources.pool import SourcePool
from lispr_wrappers.sources.signatures import get_parameters
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations

# Both are shares of the action range. The first covers the rounding of a printed action and observation. The second
# bounds the offset that a controller's integrator accumulates from rounded observations.
ACTION_TOLERANCE, MAX_DRIFT = 0.0025, 0.025


def _reads_env(source: Source, actions: Actions, env: gym.Env | None) -> bool:
    """Whether a source takes the env or its `info`, or reads the state of an env that it references."""
    resolved = resolve_source(source)
    controller = resolved.controller
    if resolved.is_main_policy:
        return any(_reads_env(nested, actions, env) for nested in controller.sources)
    owner = getattr(controller, "__self__", controller)
    functions = [controller, *(getattr(owner, name, None) for name in ("__call__", "predict", "reset"))]
    if any("env" in get_parameters(function) for function in filter(callable, functions)):
        return True
    if env is None:
        references_env = any(isinstance(item, gym.Env) for item in find_references(resolved.parts))
    else:  # To a blank env of the same class, the live env is a foreign one.
        references_env = find_foreign_env(resolved.parts, object.__new__(type(env.unwrapped))) is not None
    return references_env or SourcePool([resolved], actions, env).takes_info


def _replay_sources(
    pool: SourcePool, logged: LoggedSteps, observations: Observations, first_row: int, transitions: np.ndarray
) -> None:
    """Fills in the sources' actions. The replay starts where the episode of `first_row` starts."""
    starts, join = logged.episode_starts, observations.join
    source_actions, next_source_actions = transitions["source_actions"], transitions["next_source_actions"]
    for row in range(np.flatnonzero(starts[: first_row + 1])[-1], len(starts)):
        if starts[row]:
            pool.reset(row)
            current = pool.act(functools.partial(join, logged.observations, row))
        previous = current
        pool.executed(logged.actions[row, ...])
        if not logged.terminations[row]:  # After a truncation, G still bootstraps from the source's next action.
            current = pool.act(functools.partial(join, logged.next_observations, row))
        if row >= first_row:
            source_actions[row - first_row], next_source_actions[row - first_row] = previous, current


def _match_actions(residuals: np.ndarray, continues: np.ndarray, space: Any) -> np.ndarray:
    """Whether each logged action was the source's, from the source's actions less the logged ones."""
    residuals = residuals.reshape(len(residuals), -1)
    if space.dtype.kind != "f":
        return np.count_nonzero(residuals, axis=1) == 0
    action_range = (space.high.astype(np.float64) - space.low).ravel()
    tolerance = ACTION_TOLERANCE * action_range
    matches = (abs(residuals) <= tolerance).all(axis=1)
    # A larger residual is drift if it is within the tolerance of the episode's latest matching residual.
    rows = np.arange(len(residuals))
    anchors = np.maximum.accumulate(np.where(matches | ~continues, rows, 0))
    latest_drift_row = 0
    for row in rows[~matches & (abs(residuals) <= MAX_DRIFT * action_range).all(axis=1)]:
        previous = max(anchors[row], latest_drift_row)
        if matches[previous] and (abs(residuals[row] - residuals[previous]) <= tolerance).all():
            matches[row], latest_drift_row = True, row
    return matches


def to_transitions(
    logged: LoggedSteps,
    sources: Sequence[Source],
    observations: Observations,
    actions: Actions,
    env: gym.Env | None = None,
    limit: int | None = None,
) -> np.ndarray:
    """Transition records for logged steps, with the actions that new instances of the sources take there.

    A source that reads the live env or its `info` cannot be replayed, so the logged actions are taken to be its own.

    Args:
        logged: From `read_logs`.
        sources: Each is reset at the start of each episode, and told every logged action.
        observations: Of the env's observation space.
        actions: Of the env's action space.
        env: The live env. It is not reset or stepped, and the copies of the sources share its parts.
        limit: The maximum number of records. The latest steps are kept.

    Raises:
        ValueError: If one of several sources cannot be replayed.
    """
    if limit is not None and limit < 1:
        raise ValueError(f"Expected limit >= 1, got {limit}.")
    live_sources = [source.name for source in sources if _reads_env(source, actions, env)]
    if live_sources and len(sources) > 1:
        raise ValueError(
            f"The source {live_sources[0]} reads the live env or its info, so it cannot be replayed on logs. Use "
            "logs with that source alone, or with sources that read only the observation."
        )
    first_row = max(len(logged.rewards) - (limit or len(logged.rewards)), 0)
    transitions = np.zeros(len(logged.rewards) - first_row, make_transition_dtype(observations, actions, len(sources)))
    for field, leaves in (("observation", logged.observations), ("next_observation", logged.next_observations)):
        for index, leaf in enumerate(leaves):
            transitions[field][str(index)] = leaf[first_row:]
    transitions["action"] = transitions["proposal"] = logged.actions[first_row:]
    transitions["reward"] = logged.rewards[first_row:]
    transitions["terminated"] = logged.terminations[first_row:]
    transitions["ended"] = (logged.terminations | logged.truncations)[first_row:]
    transitions["continues"][1:] = ~transitions["ended"][:-1]
    if live_sources:
        transitions["source_actions"][:, 0] = transitions["action"]
        # The action after an episode's last step is not logged, so that step's action is held.
        next_rows = np.arange(len(transitions)) + ~transitions["ended"]
        transitions["next_source_actions"] = transitions["source_actions"][next_rows]
    else:
        _replay_sources(SourcePool(sources, actions, env), logged, observations, first_row, transitions)
    for index in range(len(sources)):
        residuals = np.subtract(transitions["source_actions"][:, index], transitions["action"], dtype=np.float64)
        transitions["as_source"][:, index] = _match_actions(residuals, transitions["continues"], actions.space)
    transitions["source_acted"] = transitions["as_source"].any(axis=1)
    return transitions
