"""Rejects configurations that would train incorrectly, with errors that name the remedy."""

import math
import re
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper

from lispr_wrappers.sb3.learner import count_updates, get_policy
from lispr_wrappers.sb3.preprocessing import Stage, read_stages
from lispr_wrappers.spaces.actions import Corrections
from lispr_wrappers.spaces.observations import Leaves, Observations
from lispr_wrappers.training.state import TrainingState
from lispr_wrappers.wrappers.messages import REPORT_KEY, Description, Report

CHECKED_STEPS = 20
KNOWN_OUTER_WRAPPERS = {"Monitor", "VecMonitor", "VecNormalize", "VecFrameStack", "VecTransposeImage"}
MOVE_INSIDE = (
    "Put that wrapper inside StudentWrapper or RecoveryWrapper, so that the source, G and the saved policy all see it."
)


def describe_envs(env: VecEnv) -> list[Description]:
    """Each env's description. Raises `ValueError` unless all have the same settings and number of sources."""
    if not env.has_attr("lispr_describe"):
        raise ValueError(
            "SuccessPredictorCallback needs every env wrapped: env = StudentWrapper(env, source), or RecoveryWrapper."
        )
    descriptions = env.env_method("lispr_describe")
    for index, description in enumerate(descriptions):
        for field in ("settings", "sources"):
            actual, expected = getattr(description, field), getattr(descriptions[0], field)
            if actual != expected:
                raise ValueError(
                    f"Env {index} has {field}={actual!r}; expected {expected!r} as in env 0, since they share one gate."
                )
    return descriptions


def check_learner(model: BaseAlgorithm, env: VecEnv, description: Description) -> None:
    """Raise `ValueError` if the model is incompatible with the wrapper."""
    actions = description.settings.make_actions(description.action_space)
    if not isinstance(model, OffPolicyAlgorithm | OnPolicyAlgorithm):
        raise ValueError(
            f"{type(model).__name__} steps the env outside the callback, so G would never see those steps. "
            "Use an SB3 on-policy or off-policy algorithm, such as PPO or SAC."
        )
    if model.action_space != actions.learner_space:
        raise ValueError(
            f"The learner acts in {model.action_space}, but the wrapper takes {actions.learner_space}. {MOVE_INSIDE}"
        )
    if type(get_policy(model)) is not model.policy_class:
        raise ValueError(
            f"model.policy was replaced by a {type(get_policy(model)).__name__}, but a saved agent is rebuilt as a "
            f"{model.policy_class.__name__}. Pass the class and its policy_kwargs to {type(model).__name__} instead."
        )
    if env.has_attr("action_masks") and not description.has_masks:
        raise ValueError(f"The action masks come from a wrapper outside the LISPR one. {MOVE_INSIDE}")
    buffer = getattr(model, "replay_buffer", None)
    if isinstance(buffer, HerReplayBuffer) and description.settings.recovers:
        raise ValueError("Recovery cannot use HER, which rewrites the rewards that recovery sets. Use StudentWrapper.")
    if isinstance(buffer, HerReplayBuffer) and isinstance(
        description.settings.without_teacher().make_actions(description.action_space), Corrections
    ):
        raise ValueError(
            "HER swaps the goal that a correction was relative to. "
            "Wrap with corrections=False, and with the default threshold if there is a max_deviation."
        )
    check_discount(getattr(buffer, "gamma", model.gamma), model.gamma, "replay buffer")


def check_replay_buffer(model: Any, state: TrainingState) -> None:
    """Refuse transitions that the user added, if the learner's observations or actions are not the env's."""
    buffer, has_own_spaces = getattr(model, "replay_buffer", None), state.settings.extends_spaces
    row_count = 0 if buffer is None or count_updates(model) else buffer.size()
    if row_count and (has_own_spaces or isinstance(state.actions, Corrections)):
        raise ValueError(
            f"The replay buffer already holds {row_count:,} rows, but the learner's actions or observations are "
            "not the env's. Pass the transitions as SuccessPredictorCallback(logs=...), which converts them."
        )


def check_discount(other: float, gamma: float, owner: str) -> None:
    """Raise `ValueError` unless `other`, the discount of `owner`, equals the learner's `gamma`."""
    if other != gamma:
        raise ValueError(
            f"The learner's discount is {gamma}, but that of the {owner} is {other}. "
            f"Keep gamma={other}, or start again with a new learner and callback."
        )


def check_same_task(previous: Description, current: Description) -> None:
    """Raise `ValueError` unless the settings, spaces and number of sources are unchanged."""
    for field in ("settings", "observation_space", "action_space", "sources"):
        if getattr(previous, field) != getattr(current, field):
            raise ValueError(
                f"Training began with {field} = {getattr(previous, field)}, but the env now has "
                f"{getattr(current, field)}. Wrap it as before, or start again with a new callback."
            )


def take_report(info: dict[str, Any], done: bool, number: int) -> Report:
    """Removes the wrapper's report from the `info` of the learner's step with that number."""
    report = info.pop(REPORT_KEY, None)
    if report is None or report.number != number:
        raise ValueError(f"An outer wrapper drops infos, repeats actions or takes steps of its own. {MOVE_INSIDE}")
    if done and not report.ended:
        raise ValueError(f"An outer wrapper, such as TimeLimit, ended an episode. {MOVE_INSIDE}")
    return report


class OuterWrapperCheck:
    """Compares steps as the learner saw them with the same steps inside the wrapper.

    It checks the first steps of each `learn`, and every step if an outer wrapper is of an unknown class.
    """

    def __init__(self, model: Any, state: TrainingState) -> None:
        self._model, self._observations = model, state.gate.learner_observations
        self._checks_reward = state.settings.teaches or (state.settings.recovers and not state.segments)
        self._checks_every_step = not set(_get_outer_wrapper_names(model.env)) <= KNOWN_OUTER_WRAPPERS

    def check_step(self, step: dict[str, Any], env_index: int, report: Report, transition: np.void | None) -> None:
        """Raise if the action, observation or reward was changed. `step` is SB3's locals."""
        if transition is None or not (self._checks_every_step or report.number <= CHECKED_STEPS):
            return
        model, observations = self._model, self._observations
        _check_action(report, step.get("clipped_actions", step["actions"])[env_index], model.action_space)
        assert report.emitted is not None
        received = step["infos"][env_index]["terminal_observation"] if report.ended else step["new_obs"]
        row = None if report.ended else slice(env_index, env_index + 1)
        _check_observation(read_stages(model.env, observations), observations, report.emitted, received, row)
        if self._checks_reward and _changes_reward(model, step, env_index, transition):
            raise ValueError(
                f"An outer wrapper changed the reward {transition['reward']}, which G learns from. {MOVE_INSIDE}"
            )


def _get_outer_wrapper_names(env: VecEnv) -> list[str]:
    if isinstance(env, VecEnvWrapper):
        return [type(env).__name__, *_get_outer_wrapper_names(env.venv)]
    # A wrapper's string names every layer, the outermost first, and can be had from another process.
    outer_parts = (re.split("<StudentWrapper|<RecoveryWrapper", text)[0] for text in env.env_method("__str__"))
    return [name for part in outer_parts for name in re.findall(r"<(\w+)", part)]


def _check_observation(
    stages: list[Stage], observations: Observations, leaves: Leaves, received: Any, row: slice | None
) -> None:
    """The main policy must be able to rebuild what the learner sees from the env's own observation."""
    rebuilt = list(leaves)
    for stage in stages:
        rebuilt[stage.leaf] = stage.apply(rebuilt[stage.leaf], None, np.ones(1, bool))
    keys = observations.keys
    matches = isinstance(received, dict) == (keys is not None) and (keys is None or set(received) == set(keys))
    for leaf, expected in enumerate(rebuilt if matches else []):
        actual = np.asarray(received if keys is None else received[keys[leaf]])[row]
        matches = matches and actual.shape == expected.shape
        for stage in reversed([stage for stage in stages if stage.leaf == leaf] if matches else []):
            expected, actual = stage.undo(expected), stage.undo(actual)  # Leaves the newest frame of a stack.
        matches = matches and np.allclose(actual, expected, rtol=1e-4, atol=1e-6)
    if not matches:
        raise ValueError(
            "An outer wrapper changes the observations. Only VecNormalize, VecFrameStack and VecTransposeImage may. "
            + MOVE_INSIDE
        )


def _check_action(report: Report, sent: np.ndarray, space: spaces.Space) -> None:
    """The executed action is written back as it is, so nothing on the way may change actions."""
    if isinstance(space, spaces.Box):
        sent = np.clip(sent, space.low, space.high)
    if report.received is None or not np.allclose(np.ravel(report.received), np.ravel(sent), atol=1e-5):
        raise ValueError(f"An outer wrapper changed the learner's action {sent} to {report.received}. {MOVE_INSIDE}")


def _changes_reward(model: Any, step: dict[str, Any], env: int, transition: np.void) -> bool:
    """Whether the learner stores another reward than G learns from, so that their values cannot be added."""
    normalize = model.get_vec_normalize_env()
    received = (normalize.get_original_reward() if normalize else step["rewards"])[env]
    return not math.isclose(received, transition["reward"], rel_tol=1e-4, abs_tol=float(np.finfo(np.float32).tiny))
