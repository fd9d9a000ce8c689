"""What the callback does to a stock SB3 model: one adapter for off-policy learners, and one for on-policy ones."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from lispr_wrappers.gating.gate import Gate
from lispr_wrappers.sb3.preprocessing import read_stages
from lispr_wrappers.sb3.relabel import BufferView, RecoveryView
from lispr_wrappers.sb3.teaching import TeachingView, teach_rollout
from lispr_wrappers.teacher.trainer import TeacherTrainer
from lispr_wrappers.wrappers.messages import Report

# Steps of each env between two fits of G and the teacher. On-policy, also a minimum over all envs together.
OFF_POLICY_FIT_PERIOD, ON_POLICY_FIT_PERIOD, ON_POLICY_FIT_STEPS = 16, 32, 128
SKIPS_PER_STEP, MIN_SKIP_STEPS = 4, 250  # In on-policy recovery, for each step of a rollout and for a whole one.


def _scale_outputs(model: Any, outputs: np.ndarray) -> np.ndarray:
    return model.policy.scale_action(outputs) if isinstance(model.action_space, spaces.Box) else outputs


def write_back(model: Any, step: dict[str, Any], env_index: int, executed: np.ndarray) -> None:
    """Have an off-policy learner store the action that ran. SB3 stores this array of its locals after the callbacks."""
    step["buffer_actions"][env_index] = _scale_outputs(model, executed)


class LearnerAdapter(ABC):
    """Changes only the data that the model trains on.

    Attributes:
        fit_period: The steps of each env between two fits, or `None` if the gate may change only between rollouts.
    """

    fit_period: int | None

    def __init__(self, model: Any, gate: Gate, teacher: TeacherTrainer | None) -> None:
        self.model, self._gate, self._teacher = model, gate, teacher

    @abstractmethod
    def start_rollout(self) -> None:
        """Undo what `end_rollout` did."""

    @abstractmethod
    def record_step(self, step: dict[str, Any], env_index: int, report: Report) -> None:
        """Correct one env's step before SB3 stores it. `step` is SB3's locals."""

    @abstractmethod
    def end_rollout(self, is_fitted: bool) -> None:
        """Prepare the data of the next update. `is_fitted` is whether G has been trained."""


class OffPolicyAdapter(LearnerAdapter):
    """Has the replay buffer store the action that ran, and replaces its samples during updates."""

    fit_period = OFF_POLICY_FIT_PERIOD

    def __init__(self, model: Any, gate: Gate, teacher: TeacherTrainer | None) -> None:
        super().__init__(model, gate, teacher)
        stages = read_stages(model.env, gate.learner_observations)
        self._stored_stages = [stage for stage in stages if stage.kind != "normalize"]
        self.start_rollout()

    def start_rollout(self) -> None:
        if isinstance(self.model.replay_buffer, BufferView):
            self.model.replay_buffer = self.model.replay_buffer.buffer

    def record_step(self, step: dict[str, Any], env_index: int, report: Report) -> None:
        if report.executed is not None:
            write_back(self.model, step, env_index, report.executed)

    def end_rollout(self, is_fitted: bool) -> None:
        model = self.model
        if self._teacher is not None:
            model.replay_buffer = TeachingView(model.replay_buffer, self._teacher)
        elif self._gate.settings.recovers and is_fitted:
            model.replay_buffer = RecoveryView(model.replay_buffer, self._gate, self._stored_stages, model.gamma)

    def _preprocess(self, leaves: Any, stacks: dict[int, np.ndarray], starts: np.ndarray) -> Any:
        """A batch as the replay buffer holds it. `stacks` has the frames so far, and gets the new ones."""
        parts = list(leaves)
        for index, stage in enumerate(self._stored_stages):
            stacks[index] = parts[stage.leaf] = stage.apply(parts[stage.leaf], stacks.get(index), starts)
        return self._gate.learner_observations.join(tuple(parts))

    def add_transitions(self, transitions: np.ndarray) -> None:
        """Fill the replay buffer with logged transition records, unless the teacher replaces its samples."""
        buffer, gate, env_count = self.model.replay_buffer, self._gate, self.model.n_envs
        row_count = min(len(transitions) // env_count, buffer.buffer_size)
        if self._teacher is not None or row_count == 0:
            return
        rows = np.arange(len(transitions) - row_count * env_count, len(transitions))  # A contiguous part for each env.
        inputs, next_inputs = (
            gate.read_input(
                gate.predictor.observations.gather(transitions[f"{prefix}observation"], rows),
                transitions[f"{prefix}source_actions"][rows],
            )
            for prefix in ("", "next_")
        )
        records, leaves, next_leaves = transitions[rows], gate.encode(inputs), gate.encode(next_inputs)
        outputs = _scale_outputs(
            self.model, gate.predictor.actions.to_learner(records["action"], inputs.source_actions)
        )
        is_last = records["ended"] | ~np.append(records["continues"][1:], False)
        is_last[row_count - 1 :: row_count] = True
        stacks: dict[int, np.ndarray] = {}
        for batch in np.arange(len(rows)).reshape(env_count, row_count).T:
            observations = self._preprocess([leaf[batch] for leaf in leaves], stacks, ~records["continues"][batch])
            no_starts = np.zeros(env_count, bool)
            next_observations = self._preprocess([leaf[batch] for leaf in next_leaves], dict(stacks), no_starts)
            infos = [{"TimeLimit.truncated": flag} for flag in is_last[batch] & ~records["terminated"][batch]]
            buffer.add(observations, next_observations, outputs[batch], records["reward"][batch], is_last[batch], infos)


class OnPolicyAdapter(LearnerAdapter):
    """Leaves the rollout's actions as proposed, so that their log-probabilities hold, and replaces its advantages."""

    def __init__(self, model: Any, gate: Gate, teacher: TeacherTrainer | None) -> None:
        super().__init__(model, gate, teacher)
        # A taught learner's targets do not depend on the gate, so that may change within a rollout.
        self.fit_period = None if teacher is None else max(ON_POLICY_FIT_PERIOD, ON_POLICY_FIT_STEPS // model.n_envs)
        self.start_rollout()

    def start_rollout(self) -> None:
        self._transitions: list[bytes] = []
        self._is_test: list[bool] = []

    def record_step(self, step: dict[str, Any], env_index: int, report: Report) -> None:
        self._transitions += report.transitions[-1:]
        self._is_test.append(report.is_test)
        if self._gate.settings.recovers:
            self._log_true_episodes(step["infos"][env_index], report)

    def _log_true_episodes(self, info: dict[str, Any], report: Report) -> None:
        """With segments, SB3 would count only the learner's steps, and an outer `Monitor` takes each for an episode."""
        model = self.model
        model.num_timesteps += max(len(report.transitions) - 1, 0)
        info.pop("episode", None)
        info.pop("is_success", None)
        for episode in report.episodes:
            model.ep_info_buffer.append(episode.logged.get("episode", {"r": episode.total, "l": episode.length}))
            if "is_success" in episode.logged:
                model.ep_success_buffer.append(episode.logged["is_success"])

    def end_rollout(self, is_fitted: bool) -> None:
        buffer = self.model.rollout_buffer
        if self._teacher is not None:
            transitions = np.frombuffer(b"".join(self._transitions), self._teacher.reader.buffer.rows.dtype)
            teach_rollout(buffer, self._teacher, transitions)
        elif (is_test := np.reshape(self._is_test, buffer.values.shape)).any():
            # The learner's action did not run. The others' mean is the advantage that normalisation takes to 0.
            buffer.returns[is_test] = buffer.values[is_test]
            buffer.advantages[is_test] = 0.0 if is_test.all() else buffer.advantages[~is_test].mean()

    def count_skip_steps(self, steps: int, total_timesteps: int) -> int:
        """How many source steps each env may run inside `reset` before G is next fitted."""
        model = self.model
        skip_steps = max(min(SKIPS_PER_STEP * model.n_steps, steps // model.n_envs), MIN_SKIP_STEPS)
        return max(min(skip_steps, (total_timesteps - model.num_timesteps) // model.n_envs - model.n_steps), 0)


def make_adapter(model: Any, gate: Gate, teacher: TeacherTrainer | None) -> LearnerAdapter:
    """The adapter for the model's kind of algorithm."""
    return (OffPolicyAdapter if isinstance(model, OffPolicyAlgorithm) else OnPolicyAdapter)(model, gate, teacher)
