"""All that LISPR has learned and measured in a run, apart from the learner itself."""

import dataclasses
import hashlib
import math
import uuid
import warnings
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from pydantic import TypeAdapter
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm

from lispr_wrappers.gating.exploration import ActionNoise
from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.policies.agent import Agent, AgentInfo, describe_agent, rebuild_agent
from lispr_wrappers.policies.gated_learner import GatedLearner
from lispr_wrappers.predictor.buffer import TransitionBuffer, make_transition_dtype
from lispr_wrappers.predictor.network import SuccessPredictor
from lispr_wrappers.predictor.weights import Weights, add_prefix, select_prefix
from lispr_wrappers.safety.evidence_log import Event, EvidenceLog
from lispr_wrappers.safety.harm_budget import HarmBudget, RunningStatistics
from lispr_wrappers.safety.trial import Evidence
from lispr_wrappers.sb3.learner import FrozenLearner, count_updates
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.limits import SafetyCheck
from lispr_wrappers.spaces.observations import Observations
from lispr_wrappers.teacher.data import TransitionReader
from lispr_wrappers.teacher.gate import TeacherGate, make_gate
from lispr_wrappers.teacher.trainer import TeacherTrainer
from lispr_wrappers.training.evidence import SEED_COUNT, TrialCoordinator
from lispr_wrappers.training.metrics import Metrics
from lispr_wrappers.training.predictor_trainer import PredictorTrainer
from lispr_wrappers.training.user_code import UserCode
from lispr_wrappers.wrappers.messages import Description, Period, PeriodRule, Report, Snapshot

FIRST_FIT_STEPS, FIRST_FIT_UPDATES = 200, 100
# The last step of each phase, and the environment steps for each update in it. Early updates gain the most.
PREDICTOR_SCHEDULE = {4000: 2, 16_000: 4, math.inf: 8}
TEACHER_SCHEDULE = {2500: 6, 10_000: 12, math.inf: 24}  # G then has the same.
ON_POLICY_PERIOD_FACTOR = 4  # An on-policy learner's own steps are far cheaper.
# The teacher starts after this many perturbed steps. Earlier data cannot tell an action's effect from the state's.
FIRST_PERTURBED_STEPS, FIRST_TEACHER_UPDATES = 64, 40
LOGGED_STEPS_PER_UPDATE, MAX_LOGGED_UPDATES = 8, 2000  # For G.
DEFAULT_BLOCK_STEPS = 200  # In an env with no time limit, until an episode ends.
# With no time limit, an episode counts as unfinished at this length, or at this multiple of the longest if more.
MIN_UNFINISHED_STEPS, MAX_STEPS_FACTOR = 1000, 3
DEFAULT_EVIDENCE = Evidence()
STALLED = (
    "The learner's losses are so large beside the source's returns that the harm limit keeps it out of nearly every "
    "episode. Raise the wrapper's harm_limit, or pass harm_limit=None, to let it learn."
)
PLAIN_FIELDS = (
    "run_id",
    "steps",
    "logged_steps",
    "unbudgeted_steps",
    "episodes",
    "longest_episode",
    "taught_since",
    "is_continuing",
)


class TrainingState:
    """G and the teacher with their buffer, the totals of training, and the trials.

    Attributes:
        gate: The training gate, with G.
        teacher: Its trainer, if the settings have one.
        steps: The environment steps of the run, test episodes included.
        logged_steps: The transitions that came from logs.
        unbudgeted_steps: In a run that began in format 1, the test steps that came on top of `steps`.
        episodes: How many have ended.
        taught_since: How many periods the learner had taken part in when the teacher started.
        is_continuing: Whether the env has turned out to run on, although an episode of it has ended.
    """

    def __init__(
        self,
        model: Any,
        description: Description,
        settings: Settings,
        sources: Sequence[Source],
        is_safe: SafetyCheck | None,
        store_size: int | None,
    ) -> None:
        self.description, self.gamma = description, float(model.gamma)
        self.settings, self.run_id = settings, uuid.uuid4().hex
        self.observations = Observations(description.observation_space)
        self.actions = settings.make_actions(description.action_space)
        on_policy, source_count = isinstance(model, OnPolicyAlgorithm), description.sources
        self.segments = self.settings.recovers and on_policy
        self._period_factor = ON_POLICY_PERIOD_FACTOR if on_policy else 1
        rng = np.random.default_rng(None if model.seed is None else [model.seed, 3])
        self.buffer = TransitionBuffer(make_transition_dtype(self.observations, self.actions, source_count), store_size)
        self.user_code = UserCode(sources, is_safe, self.observations, self.actions, self.buffer)
        self.trainer = PredictorTrainer(
            self.observations, self.actions, source_count, settings, self.gamma, model.device, rng
        )
        self.gate = make_gate(settings, self.trainer.predictor, int(rng.integers(2**31)) if settings.teaches else 0)
        self.teacher: TeacherTrainer | None = None
        if isinstance(self.gate, TeacherGate):
            reader = TransitionReader(self.buffer, self.gate.encoder, self.gate)
            self.teacher = TeacherTrainer(self.gate.planner, reader, self.gamma, rng)
        self.metrics = Metrics(model.n_envs)
        self.harm_budget = HarmBudget((RunningStatistics(),) * source_count)
        log = EvidenceLog(first_seed=SEED_COUNT // 2 + int(rng.integers(SEED_COUNT // 4)))
        self.trials = TrialCoordinator(log, source_count, model.n_envs)
        self.steps = self.logged_steps = self.unbudgeted_steps = self.episodes = self.longest_episode = 0
        self.taught_since: int | None = None
        self.is_continuing = False

    @property
    def true_steps(self) -> int:
        """Every environment step of the run."""
        return self.steps + self.unbudgeted_steps

    @property
    def evidence(self) -> EvidenceLog:
        """The state of all trials."""
        return self.trials.log

    @property
    def best(self) -> Agent | None:
        """The main policy, once a candidate has passed."""
        return self.trials.main_agent

    def get_period_rule(self, evidence: Evidence | None) -> PeriodRule:
        """Whether returns are those of episodes or of blocks."""
        evidence, has_time_limit = evidence or DEFAULT_EVIDENCE, self.description.time_limit is not None
        if evidence.block_steps is None and (has_time_limit or self.longest_episode) and not self.is_continuing:
            max_steps = max(MIN_UNFINISHED_STEPS, MAX_STEPS_FACTOR * self.longest_episode)
            return PeriodRule(max_steps=None if has_time_limit else max_steps)
        block_steps = evidence.block_steps or DEFAULT_BLOCK_STEPS
        is_provisional = evidence.block_steps is None and not self.is_continuing
        return PeriodRule(block_steps, evidence.get_washout_steps(block_steps), is_provisional)

    def record_steps(self, env_index: int, report: Report) -> np.void | None:
        """Add the transitions and episodes of one env, and return its last transition."""
        transition = None
        for record in report.transitions:
            transition = np.frombuffer(record, self.buffer.rows.dtype)[0]
            self.metrics.add_step(env_index, self.buffer.added, transition)
            self.buffer.add(env_index, transition)
        self.steps += len(report.transitions)
        self.evidence.steps += report.is_test
        self.metrics.add_report(report)
        for episode in report.episodes:
            self.episodes, self.longest_episode = self.episodes + 1, max(self.longest_episode, episode.length)
        return transition

    def record_period(self, period: Period) -> None:
        """Add a return to the harm budget and to what the trials know of the plant."""
        budget = self.harm_budget
        noise_level = budget.get_noise_level(self.settings.harm_limit) if period.slot is None else 0.0
        self.harm_budget = budget.add(period.outcome.total, period.source_index, period.variation, noise_level)
        if self.harm_budget.is_stalled:
            warnings.warn(STALLED, stacklevel=1)
        is_source = period.source_index is not None
        if period.is_finished and (not is_source or period.source_index == self.harm_budget.best_source):
            self.evidence.record_episode(period.outcome, is_source, period.slot is not None)

    def resolve_evidence(self, evidence: Evidence) -> Evidence:
        """`evidence` with the length of the blocks that are in use, for the verdicts to state."""
        rule = self.get_period_rule(evidence)
        return evidence.model_copy(update={"block_steps": rule.block_steps}) if rule.block_steps else evidence

    def discard_returns(self, cause: str) -> list[Event]:
        """Drop every verdict and measured return, since later ones cannot be compared with them."""
        events = self.evidence.discard_verdicts(cause)
        self.trials.cancel_rounds()
        self.harm_budget = HarmBudget((RunningStatistics(),) * self.description.sources)
        self.taught_since = self.taught_since and 0
        return events

    def _adopt_fingerprint(self, fingerprint: Any, probed_count: int) -> list[Event]:
        is_same = self.user_code.adopt_fingerprint(fingerprint, probed_count)
        return [] if is_same else self.discard_returns("is_safe has changed")

    def move_to_env(
        self, description: Description, env_count: int, sources: Sequence[Source], is_safe: SafetyCheck | None
    ) -> list[Event]:
        """Continue in new envs. The verdicts stand only with the same id, arguments, class, wrappers and `is_safe`."""
        previous_digest, fingerprint = self._get_task_digest(), self.user_code.get_fingerprint()
        user_code = UserCode(sources, is_safe, self.observations, self.actions, self.buffer)
        user_code.check_sources(fingerprint)
        probed_count = self.user_code.probed_count
        self.description, self.user_code = description, user_code
        self.metrics, self.trials.slots = Metrics(env_count), [[] for _ in range(env_count)]
        self.trials.cancel_rounds()
        self.evidence.request_monitoring()
        is_same = previous_digest == self._get_task_digest()
        events = [] if is_same and description.env_kwargs is not None else self.discard_returns("The env has changed")
        return events + self._adopt_fingerprint(fingerprint, probed_count)

    def _count_due_updates(self) -> int:
        """The number of updates that the schedule requires so far, after the first fit."""
        schedule = PREDICTOR_SCHEDULE if self.teacher is None else TEACHER_SCHEDULE
        bounds = [int(min(bound, self.steps)) for bound in (FIRST_FIT_STEPS, *schedule)]
        phases = zip(pairwise(bounds), schedule.values(), strict=True)
        return sum((end - start) // (period * self._period_factor) for (start, end), period in phases)

    def fit(self) -> None:
        """Run the updates of G and the teacher that are due for the steps so far."""
        due_count, has_data = self._count_due_updates(), self.buffer.added >= FIRST_FIT_STEPS
        logged_count = min(self.logged_steps // LOGGED_STEPS_PER_UPDATE, MAX_LOGGED_UPDATES)
        while has_data and self.trainer.updates < FIRST_FIT_UPDATES + logged_count + due_count:
            self.trainer.update(self.buffer)
        if self.teacher is not None and self.buffer.added:
            starts = self.taught_since is None and has_data and self._has_perturbed_steps()
            self.teacher.refresh_scales(force=starts or not self.steps)
            self.taught_since = self.harm_budget.mixed_episodes if starts else self.taught_since
            while self.taught_since is not None and self.teacher.update_count < FIRST_TEACHER_UPDATES + due_count:
                steps = self.steps + self.logged_steps // LOGGED_STEPS_PER_UPDATE
                self.teacher.update(steps, self.harm_budget.is_source_dominated)
        self.gate.steps = self.steps

    def _has_perturbed_steps(self) -> bool:
        perturbed_count = int(np.count_nonzero(~self.buffer.rows["source_acted"][: len(self.buffer)]))
        has_noise = isinstance(self.settings.exploration, ActionNoise)
        return not has_noise or perturbed_count >= min(FIRST_PERTURBED_STEPS, self.buffer.size // 20)

    def get_trust(self, model: Any = None) -> float:
        """The factor on a taught learner's corrections in training, or for a `model` outside it.

        Outside training it is 0 until the learner has had an update and episodes have measured its corrections.
        """
        budget = self.harm_budget
        if self.teacher is not None and self.taught_since is None:
            return 0.0
        is_measured = self.taught_since is None or budget.has_measured(self.taught_since)
        is_ready = model is None or self.teacher is None or (is_measured and count_updates(model) > 0)
        return is_ready * budget.get_trust(self.settings.harm_limit)

    def is_worth_testing(self, model: Any) -> bool:
        """Whether the `model`'s `latest_policy` differs from the source."""
        has_trust = self.teacher is None or self.get_trust(model) > 0
        return self.trainer.updates > 0 and has_trust and self.metrics.learner_share > 0

    def get_figures(self) -> dict[str, float]:
        """The totals to log, by name."""
        promoted, limit = self.evidence.promoted, self.settings.harm_limit
        figures: dict[str, Any] = {
            "true_steps": self.true_steps,
            "evidence_steps": self.evidence.steps,
            "main_policy_steps": promoted[-1].steps if promoted else 0,
            "revocations": len(self.evidence.revoked),
            "freedom": self.harm_budget.get_exploration_share(limit, self.settings.teaches),
        }
        if promoted:
            verdict = self.evidence.verdicts[promoted[-1].steps]
            figures |= {"gain": verdict.gain, "gain_low": verdict.gain_low, "gain_high": verdict.gain_high}
        if self.teacher is not None:
            figures |= {"trust": self.get_trust(), "reach": self.teacher.model.scales["reach"].mean() / 2}
        return {name: value for name, value in figures.items() if value is not None}

    def make_snapshot(self, model: Any = None, with_weights: bool = True) -> Snapshot:
        """What every wrapper needs: for training, or to act as the `model`'s `latest_policy` does."""
        budget, limit = self.harm_budget, self.settings.harm_limit
        return Snapshot(
            self.settings,
            steps=self.steps + self.logged_steps,
            trust=self.get_trust(model),
            noise_level=budget.get_noise_level(limit),
            exploration_share=budget.get_exploration_share(limit, self.settings.teaches),
            source_index=budget.best_source if budget.due_source is None else budget.due_source,
            weights=(self.gate.read_for_decisions(), self.gate.steps) if with_weights else None,
        )

    def freeze(self, model: Any = None) -> Agent:
        """The current learner and G, or with no model G alone."""
        predictor = SuccessPredictor(self.observations, self.actions, self.settings.members, self.description.sources)
        gate = make_gate(self.settings, predictor)
        gate.write(self.gate.read())
        info = AgentInfo(
            settings=self.settings,
            gamma=self.gamma,
            env_id=self.description.env_id,
            env_kwargs=self.description.env_kwargs,
            source_name=self.description.source_name,
            steps=self.steps,
            fallback_source=self.harm_budget.best_source if self.harm_budget.source.episodes else 0,
            run_id=self.run_id,
        )
        if model is None:
            return Agent(info, predictor, None)
        gate.steps, gate.trust = self.steps, self.get_trust(model)
        learner = FrozenLearner.from_model(model, gate.learner_observations)
        return Agent(info, predictor, GatedLearner(learner, gate, self.segments))

    def _get_task_digest(self) -> str:
        task = self.description
        return hashlib.sha256(repr((task.env_id, task.env_kwargs, task.task_digest)).encode()).hexdigest()[:16]

    def get_state(self, max_rows: int | None = None) -> tuple[dict[str, Any], Weights]:
        """Everything that `set_state` needs, as plain data and arrays, with the latest `max_rows` transitions."""
        arrays = add_prefix("store", self.buffer.get_state(max_rows)) | add_prefix("trainer", self.trainer.get_state())
        arrays |= add_prefix("teacher", self.teacher.get_state() if self.teacher else {})
        policies = {}
        for steps, agent in self.trials.policies.items():
            policies[str(steps)], weights = describe_agent(agent)
            arrays |= add_prefix(f"policy{steps}", weights)
        data = {name: getattr(self, name) for name in PLAIN_FIELDS} | {
            "fingerprint": self.user_code.get_fingerprint(),
            "task_digest": self._get_task_digest(),
            "ledger": dataclasses.asdict(self.harm_budget),
            "evidence": self.evidence.model_dump(mode="json"),
            "rng": self.trainer.rng.bit_generator.state,
            "policies": policies,
        }
        return data, arrays

    def set_state(self, data: Mapping[str, Any], weights: Weights, custom_objects: Mapping[str, Any]) -> None:
        """Continue from a saved state. Its verdicts are dropped if it has another env or `is_safe`."""
        self.user_code.check_sources(data["fingerprint"])
        vars(self).update({name: data[name] for name in PLAIN_FIELDS})
        self.harm_budget = TypeAdapter(HarmBudget).validate_python(data["ledger"])
        self.trials.log = EvidenceLog.model_validate(data["evidence"])
        self.trials.policies = {
            int(steps): rebuild_agent(manifest, select_prefix(f"policy{steps}", weights), custom_objects)
            for steps, manifest in data["policies"].items()
        }
        self.trainer.rng.bit_generator.state, self.gate.steps = data["rng"], self.steps
        self.buffer.set_state(select_prefix("store", weights))
        self.trainer.set_state(select_prefix("trainer", weights))
        if self.teacher is not None:
            self.teacher.set_state(select_prefix("teacher", weights))
        self.evidence.request_monitoring()
        is_same = data["task_digest"] in (None, self._get_task_digest())  # Format 1 has none.
        events = [] if is_same else self.discard_returns("The env has changed")
        for event in events + self._adopt_fingerprint(data["fingerprint"], self.buffer.added):
            print(event)
