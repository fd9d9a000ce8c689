"""What both wrappers do: run the source beside the learner, let the gate choose, and report every step."""

import copy
import dataclasses
import math
import multiprocessing
import uuid
from collections.abc import Callable
from typing import Any, ClassVar, SupportsFloat

import cloudpickle
import gymnasium as gym
import numpy as np

from lispr_wrappers.gating.exploration import LEARNER_ONLY, NO_PERTURBATION, SOURCE_ONLY, ActionNoise
from lispr_wrappers.gating.gate import GateInput, Selection
from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.predictor.buffer import make_transition_dtype
from lispr_wrappers.predictor.network import SuccessPredictor
from lispr_wrappers.sources.env_layers import compute_task_digest, get_action_masks
from lispr_wrappers.sources.env_runner import EnvRunner, get_make_arguments, get_time_limit
from lispr_wrappers.sources.isolation.env_references import TRAINING_ENVS
from lispr_wrappers.sources.pool import format_source_names, resolve_sources
from lispr_wrappers.sources.source import SourceError
from lispr_wrappers.spaces.limits import SafetyCheck, find_unsafe
from lispr_wrappers.spaces.observations import Observations, is_finite
from lispr_wrappers.teacher.gate import TeacherGate, make_gate, supports_spaces
from lispr_wrappers.teacher.noise import NoiseProcess
from lispr_wrappers.wrappers.acting_models import MODEL_STATES, ModelTracker, guess_snapshot
from lispr_wrappers.wrappers.messages import REPORT_KEY, Description, Episode, GuardedInfo, Report, Snapshot
from lispr_wrappers.wrappers.periods import PeriodTracker
from lispr_wrappers.wrappers.validation import check_env

StepResult = tuple[float, bool, bool, dict[str, Any]]
UNPAUSED_STEPS = 300  # The action noise has no pause in its first steps, so that the teacher can start.


class OptionsWrapper(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """The base of `StudentWrapper` and `RecoveryWrapper`.

    While a callback is attached it explores, plays tests and reports. Otherwise it applies the gate of the trained
    model that acts in it, or else the latest that it was sent. With none, it runs any action within the limits. The
    `lispr_` methods are the callback's.
    """

    recovers: ClassVar[bool]

    def __init__(
        self, env: gym.Env, source: Any, preset: str = "default", is_safe: SafetyCheck | None = None, **settings: Any
    ) -> None:
        check_env(env)
        if not (is_safe is None or callable(is_safe)):
            raise TypeError(f"Expected is_safe to be a function of (observation, action), got {is_safe!r}.")
        self.lispr_sources, self._is_safe = resolve_sources(source), is_safe
        gym.utils.RecordConstructorArgs.__init__(
            self, _disable_deepcopy=True, source=self.lispr_sources, preset=preset, is_safe=is_safe, **settings
        )
        gym.Wrapper.__init__(self, env)
        observations = Observations(env.observation_space)
        own_fields = {"recovers": self.recovers, "has_safety_check": is_safe is not None}
        resolved = Settings.from_preset(preset, **settings | own_fields)
        actions = resolved.make_actions(env.action_space)
        self._runner = EnvRunner(env, self.lispr_sources, observations, actions)
        if not supports_spaces(observations, actions) or env.has_wrapper_attr("action_masks"):
            resolved = resolved.without_teacher()
        self._configure(resolved.model_copy(update={"extends_spaces": resolved.teaches}))
        TRAINING_ENVS[id(env.unwrapped)] = env.unwrapped
        self._dtype = make_transition_dtype(observations, actions, len(self.lispr_sources))
        self._task_digest = compute_task_digest(env)  # Now, before the env's state can alter its attributes.
        self._identity, self._rng = uuid.uuid4().hex, np.random.default_rng()
        self._perturbation, self._noise = NO_PERTURBATION, NoiseProcess(actions)
        self._report, self._steps, self._continues = Report(), 0, False
        self._tested_policy: Any = None
        self._is_managed, self._tracker = False, ModelTracker()
        self._corrected_output: np.ndarray | None = None
        self._dwell_counts = np.zeros(1, int)
        self._start_period()

    def _configure(self, settings: Settings) -> None:
        self.settings, self._snapshot = settings, Snapshot(settings)
        self._build_gate(settings)
        # A copy, since VecNormalize changes the image entries of a `Dict` space in place.
        self.observation_space = copy.deepcopy(self._gate.learner_observations.space)
        self.action_space = self._actions.learner_space

    def _build_gate(self, settings: Settings) -> None:
        self._actions = settings.make_actions(self.env.action_space)
        observations, source_count = self._runner.observations, len(self.lispr_sources)
        self._gate = make_gate(settings, SuccessPredictor(observations, self._actions, settings.members, source_count))
        self._has_weights = False
        self._inputs: GateInput | None = None

    def lispr_merge_settings(self, stored: Settings) -> None:
        """Take from the settings of a stored run with no teacher what this wrapper's arguments leave open."""
        self._configure(self.settings.merge_stored(stored))

    def lispr_describe(self) -> Description:
        """The settings, spaces and identity of this wrapper, for the callback."""
        env = self.env
        return Description(
            self._identity,
            self.settings,
            env.observation_space,
            env.action_space,
            env.spec.id if env.spec else None,
            get_make_arguments(env),
            get_time_limit(env),
            env.has_wrapper_attr("action_masks"),
            len(self.lispr_sources),
            format_source_names(self.lispr_sources),
            self._task_digest,
        )

    def lispr_get_user_code(self, pickled: bool) -> Any:
        """The sources and `is_safe`. Pickled, they can reach another process even if they hold a lambda."""
        user_code = self.lispr_sources, self._is_safe
        return cloudpickle.dumps(user_code) if pickled else user_code

    def lispr_receive(self, snapshot: Snapshot) -> Report | None:
        """Take the state of training. When that ends an attachment, return what was not yet reported."""
        was_attached, self._snapshot = self._snapshot.attachment, snapshot
        self._is_managed, self._corrected_output = True, None
        if snapshot.settings != self._gate.settings:
            self._build_gate(snapshot.settings)
        if snapshot.weights is not None:
            self._gate.write(snapshot.weights[0])
            self._gate.steps, self._has_weights, self._inputs = snapshot.weights[1], True, None
        if snapshot.tested_policy is not None:
            self._tested_policy = dataclasses.replace(snapshot.tested_policy.var, is_safe=self._is_safe)
        self._gate.trust, self._steps = snapshot.trust, snapshot.steps + len(self._report.transitions)
        if self._period.slot is not None and self._period.slot not in snapshot.slots:
            self._period.cancel_test()
        if len(self.lispr_sources) > 1:
            self._inputs = None
        if snapshot.attachment and not was_attached:
            self._report = Report(number=1, error=self._report.error)
        return self._take_report() if was_attached and not snapshot.attachment else None

    def lispr_apply_gate(self, snapshot: Snapshot, get_learner: Callable[[], Any]) -> None:
        """Take a model's gate. If the model has just seen another encoding of the state, its output is recomputed."""
        if self._snapshot.attachment:
            return
        emitted = self._gate.encode(self._get_inputs())
        self.lispr_receive(snapshot)
        expected = self._gate.encode(self._get_inputs())
        if not all(map(np.array_equal, emitted, expected)):
            self._corrected_output = get_learner().propose(expected, None, np.ones(1, bool), True, None)[0]

    def _follow_acting_model(self, action: Any) -> Any:
        states = self._tracker.list_new_models()
        if states and (state := self._tracker.select_model(states, self.lispr_describe(), self._has_weights)):
            self.lispr_apply_gate(state.make_snapshot(), state.freeze_learner)
        corrected_output, self._corrected_output = self._corrected_output, None
        return action if corrected_output is None else corrected_output

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self._rng = np.random.default_rng([seed, 2])  # A stream apart from the env's and the source's.
        if not self._is_managed and MODEL_STATES and (snapshot := guess_snapshot(self.lispr_describe())):
            self.lispr_receive(snapshot)
            self._is_managed = False
        try:
            info = self._reset(seed, options)
        except Exception as error:
            # SB3's first reset comes before the callback, when being in a child process is all there is to go by.
            is_unattended = self._snapshot.attachment is None and multiprocessing.parent_process() is not None
            self._forward_error(error, is_unattended and isinstance(error, SourceError))
            info = {}
        if self._snapshot.attachment is None:
            self._corrected_output = None
            info = info | self._tracker.record_observation(True, False, self._has_weights)
        return self._gate.learner_observations.join(self._gate.encode(self._get_inputs()), 0), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        report, attachment = self._report, self._snapshot.attachment
        if report.error is not None and attachment is None:
            raise self._take_report().error  # type: ignore[misc]
        if attachment is None:
            action = self._follow_acting_model(action)
        reward, terminated, truncated, info = 0.0, False, False, dict[str, Any]()
        try:
            if report.error is None:
                report.received = np.array(action)
                reward, terminated, truncated, info = self._step(report.received.reshape(1, *self._actions.space.shape))
        except Exception as error:
            self._forward_error(error)
        report.ended, report.emitted = terminated or truncated, self._gate.encode(self._get_inputs())
        self._take_report()
        if attachment is None:
            info |= self._tracker.record_observation(False, report.ended, self._has_weights)
        info = GuardedInfo(info, **{REPORT_KEY: report if attachment else None})
        return self._gate.learner_observations.join(report.emitted, 0), reward, terminated, truncated, info

    def _forward_error(self, error: Exception, always: bool = False) -> None:
        if not (always or (self._snapshot.attachment and self._snapshot.attachment.remote)):
            raise error
        is_picklable = type(error).__module__.partition(".")[0] in ("builtins", "lispr_wrappers")
        self._report.error = error if is_picklable else RuntimeError(f"{type(error).__name__}: {error}")

    def _take_report(self) -> Report:
        report, self._report = self._report, Report(number=self._report.number + 1)
        return report

    def _start_period(self, may_test: bool = True) -> None:
        slots = self._snapshot.slots if may_test else ()
        self._period = PeriodTracker(slots[0] if slots else None)

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> dict[str, Any]:
        rule, self._continues, self._inputs = self._snapshot.rule, False, None
        if rule.block_steps is None or rule.is_provisional or not self._period.is_valid:
            self._start_period()
            seed = self._period.slot.seed if seed is None and self._period.slot else seed
        self._dwell_counts, self._period.policy_state = np.zeros(1, int), None
        return self._runner.reset(seed, options)

    def _begin_step(self) -> None:
        """At a period's first step, fix who plays it."""
        period, snapshot = self._period, self._snapshot
        if period.exploration_share is None and snapshot.attachment:
            period.exploration_share = snapshot.exploration_share if period.slot is None else 1.0
            scheduled_index = snapshot.source_index if self._is_source_only else None
            period.source_index = scheduled_index if period.slot is None else period.slot.source_index
            self._inputs = None if len(self.lispr_sources) > 1 else self._inputs
            if self._is_source_only:  # The learner's dwell time does not extend into a block of the source.
                self._dwell_counts = np.zeros(1, int)

    @property
    def _is_source_only(self) -> bool:
        period = self._period
        if period.slot is not None:
            return period.slot.source_index is not None
        return self._steps < self.settings.priming or period.exploration_share == 0

    def _get_inputs(self) -> GateInput:
        """The present state, as a batch of one."""
        if self._inputs is None:
            runner, index = self._runner, self._period.source_index
            is_scheduled = index is not None and self._snapshot.attachment and self._is_source_only
            primal = np.array([index]) if is_scheduled else None if self._has_weights else np.zeros(1, int)
            self._inputs = self._gate.read_input(runner.leaves, runner.source_actions[None], primal)
        return self._inputs

    def _get_perturbation(self) -> float:
        if self._snapshot.attachment is None:
            return NO_PERTURBATION if self._has_weights else LEARNER_ONLY
        if self._is_source_only or self._period.slot is not None:
            return SOURCE_ONLY
        # The harm budget limits only exploration. Executing the gate's choices produces the data that corrects it.
        share = self._period.exploration_share or 0.0
        return self._perturbation if share == 1 or self._rng.random() < share else NO_PERTURBATION

    def _step(self, outputs: np.ndarray) -> StepResult:
        """One step of the learner, which here is one step of the env."""
        if outputs.dtype.kind == "f" and not is_finite(outputs):
            raise ValueError(f"The learner proposed {outputs[0]} in {self._runner.name}: its training has diverged.")
        self._begin_step()
        report, slot, perturbation = self._report, self._period.slot, self._get_perturbation()
        selection = self._gate.select_option(
            self._get_inputs(), outputs, self._dwell_counts, perturbation, self._is_safe
        )
        proposal, report.is_test = selection.proposals[0, ...], slot is not None and bool(self._snapshot.attachment)
        if report.is_test and not self._is_source_only:
            selection = self._select_for_test()
            report.executed = selection.outputs[0]
        elif math.isfinite(perturbation):
            is_change = proposal.tobytes() != self._get_inputs().source_actions.tobytes()
            report.prefers_learner = is_change and bool(selection.prefers_learner[0])
        report.is_outside, report.is_vetoed = bool(selection.is_outside), bool(selection.is_unsafe)
        action, source_acts, self._dwell_counts = (
            selection.actions[0, ...],
            bool(selection.dwell_counts[0] > 0),
            selection.dwell_counts,
        )
        if (noisy_action := self._add_noise(action)) is not None:
            report.is_vetoed = source_acts = self._is_unsafe(noisy_action)
            action = proposal = self._get_inputs().source_actions[0, ...] if source_acts else noisy_action
        if source_acts:
            report.executed = self._actions.to_learner(action)
        return self._run_action(action, proposal, source_acts, int(selection.primal[0]))

    def _select_for_test(self) -> Selection:
        runner, period, masks = self._runner, self._period, get_action_masks(self.env)
        _, period.policy_state = self._tested_policy.choose(
            runner.leaves,
            runner.source_actions[None],
            period.policy_state,
            np.array([period.policy_state is None]),
            masks=None if masks is None else np.array([masks]),
        )
        return period.policy_state.selection

    def _add_noise(self, action: np.ndarray) -> np.ndarray | None:
        """The action with the teacher's exploration noise, if this step has any."""
        gate, noise, report, snapshot = self._gate, self._gate.settings.exploration, self._report, self._snapshot
        if not (snapshot.attachment and isinstance(noise, ActionNoise) and isinstance(gate, TeacherGate)):
            return None
        if self._is_source_only or report.is_test or report.is_outside or report.is_vetoed:
            return None
        share = noise.share if self._noise.step_count * snapshot.attachment.env_count >= UNPAUSED_STEPS else 1.0
        size, reach = snapshot.noise_level * noise.scale, gate.model.scales["reach"]
        noisy_action = self._noise.perturb(action, size, share, reach, self._rng)
        source_action = self._get_inputs().source_actions[0, ...]
        return None if noisy_action is None else self._actions.limit(noisy_action, source_action)

    def _is_unsafe(self, action: np.ndarray) -> bool:
        runner, is_safe = self._runner, self._is_safe
        return is_safe is not None and bool(
            find_unsafe(is_safe, runner.observations, runner.leaves, action[None], True)
        )

    def _run_action(self, action: np.ndarray, proposal: np.ndarray, source_acts: bool, primal: int) -> StepResult:
        """Step the env, and record the transition."""
        runner, attachment = self._runner, self._snapshot.attachment
        leaves, pool_actions = runner.leaves, runner.source_actions
        reward, terminated, truncated, info = runner.step(action)
        self._inputs, ended = None, terminated or truncated
        info = {**info, "source_acted": source_acts, "primal_source": primal}
        if attachment is None:
            self._continues, self._period.slot, self._period.is_valid = False, None, False
            self._snapshot = self._snapshot._replace(slots=())
            return reward, terminated, truncated, info
        as_source = [action.tobytes() == pool_actions[index, ...].tobytes() for index in range(len(pool_actions))]
        states = tuple(leaf[0] for leaf in leaves), tuple(leaf[0] for leaf in runner.leaves)
        actions = action, pool_actions, proposal, runner.source_actions
        flags = terminated, ended, self._continues, as_source, source_acts
        self._report.transitions.append(np.array((*states, *actions, reward, *flags), self._dtype).tobytes())
        self._continues = True
        self._steps += 1 if attachment.segments else attachment.env_count
        if (exploration := self._gate.settings.exploration) is not None:
            self._perturbation = exploration.draw_perturbation(self._perturbation, self._rng)
        self._period.add_step(reward, primal if source_acts else None)
        if ended:
            logged: dict[str, Any] = {key: info[key] for key in ("episode", "is_success") if key in info}
            self._report.episodes.append(Episode(runner.total, runner.length, logged))
        if self._period.is_over(self._snapshot.rule, ended):
            self._end_period(runner.length if ended else None, info.get("is_success"))
        return reward, terminated, truncated, info

    def _end_period(self, episode_length: int | None, is_success: Any) -> None:
        snapshot, slot = self._snapshot, self._period.slot
        if period := self._period.summarize(snapshot.rule, episode_length, is_success):
            self._report.periods.append(period)
        self._snapshot = snapshot._replace(slots=tuple(other for other in snapshot.slots if other != slot))
        self._start_period(may_test=snapshot.rule.block_steps is not None)
