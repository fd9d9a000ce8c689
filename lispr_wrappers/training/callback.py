"""The callback that fits G beside an unmodified SB3 learner."""

from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback

from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.safety.evidence_log import Event
from lispr_wrappers.safety.trial import Evidence
from lispr_wrappers.sb3.adapters import OffPolicyAdapter, OnPolicyAdapter, make_adapter
from lispr_wrappers.sb3.learner import count_updates
from lispr_wrappers.sb3.teaching import supports_teacher
from lispr_wrappers.storage.archive import MANIFEST
from lispr_wrappers.training import validation
from lispr_wrappers.training.channel import Channel, get_user_code
from lispr_wrappers.training.diagnosis import diagnose
from lispr_wrappers.training.eval_callbacks import EvaluationEnvs, walk_callbacks
from lispr_wrappers.training.logged import add_logs
from lispr_wrappers.training.model_state import ATTRIBUTE, StateReference, restore_loaded_state
from lispr_wrappers.training.state import DEFAULT_EVIDENCE, TrainingState
from lispr_wrappers.wrappers.acting_models import WAITING_WORKERS
from lispr_wrappers.wrappers.messages import Report

LOG_PERIOD = 64  # The fewest environment steps between two refreshes of the logged figures.
CONTINUING_STEPS = 1000  # If no episode ends in this many steps, `evaluate` compares in blocks as the run does.
MAX_CONTINUING_EPISODES = 3  # If at most this many ended before an unfinished one, the plant is continuing.


class SuccessPredictorCallback(BaseCallback):
    """Trains the success predictor G and any teacher from the wrapped envs' steps, and keeps the policy to deploy.

    It belongs to one model. In a second call of `learn`, it continues from its previous state.

    Args:
        evidence: How candidates are tested, in episodes of the run itself. With `None` none is, and `main_policy` stays
            the source.
        store_size: How many transitions G learns from. By default 200,000, or as many as fit in 1 GiB.
        verbose: 1 prints each trial's verdict, and at the end any `diagnosis`. So does a verbose model.
        save_path: A directory in which `main_policy` is saved at the start, whenever it changes, and at the end.
        logs: Logged steps to start from, in any form that `read_logs` takes.
    """

    def __init__(
        self,
        evidence: Evidence | None = DEFAULT_EVIDENCE,
        store_size: int | None = None,
        verbose: int = 0,
        save_path: str | Path | None = None,
        logs: Any = None,
    ) -> None:
        super().__init__(verbose)
        if store_size is not None and store_size < 1:
            raise ValueError(f"Expected a store_size of at least 1, got {store_size}.")
        self.evidence = None if evidence is None else Evidence.model_validate(evidence)  # A mapping, from YAML.
        self.store_size, self.save_path, self._logs = store_size, save_path, logs
        self._state: TrainingState | None = None
        self._evaluation_envs: EvaluationEnvs | None = None
        self._policies: dict[str, MainPolicy] = {}
        self._logged_at, self._figures = -LOG_PERIOD, dict[str, float]()

    @property
    def progress(self) -> TrainingState:
        """G, its buffer, the totals of training and the log of evidence."""
        if self._state is None:
            raise RuntimeError("There is no policy yet. Call model.learn(..., callback=this_callback) first.")
        return self._state

    @property
    def true_steps(self) -> int:
        """Every environment step so far, those of test episodes and those inside `reset` included."""
        return self.progress.true_steps

    @property
    def main_policy(self) -> MainPolicy:
        """The best policy for which there is evidence that it is no worse than the source. Until then, the source."""
        if "main" not in self._policies:
            latest, best = self.progress.freeze(), self.progress.best
            self._policies["main"] = self._make_policy(best._replace(predictor=latest.predictor) if best else latest)
        return self._policies["main"]

    @property
    def latest_policy(self) -> MainPolicy:
        """The current learner and G, untested."""
        if "latest" not in self._policies:
            self._policies["latest"] = self._make_policy(self.progress.freeze(self.model))
        return self._policies["latest"]

    @property
    def diagnosis(self) -> str | None:
        """Why `main_policy` is still the source and what to try, or `None` once it is not."""
        return diagnose(self.progress, self.evidence, count_updates(self.model) > 0)

    def _make_policy(self, agent: Any) -> MainPolicy:
        state, evidence = self.progress, self.evidence or DEFAULT_EVIDENCE
        is_continuing = state.steps >= CONTINUING_STEPS or agent.info.evidence is not None
        comparison = (state.resolve_evidence(evidence) if is_continuing else evidence).get_comparison()
        code = state.user_code
        info = agent.info.model_copy(update={"comparison": comparison, "fingerprint": code.get_fingerprint()})
        return MainPolicy(agent._replace(info=info), code.sources, code.is_safe)

    def init_callback(self, model: BaseAlgorithm) -> None:
        if self._state is not None and model is not self.model:
            raise ValueError(
                "This callback already belongs to another model. Make a new one for each, "
                "or resume both together with load_checkpoint."
            )
        super().init_callback(model)

    def _init_callback(self) -> None:
        model: Any = self.model
        env = self.training_env
        self._descriptions = validation.describe_envs(env)
        description = self._descriptions[0]
        validation.check_learner(model, env, description)
        if self._state is not None:
            validation.check_discount(self._state.gamma, model.gamma, "success predictor")
            if description.identity == self._state.description.identity:
                return
            validation.check_same_task(self._state.description, description)
            self._report_events(self._state.move_to_env(description, env.num_envs, *get_user_code(env)))
            return
        if self.save_path is not None and (Path(self.save_path) / MANIFEST).exists():
            raise FileExistsError(f"{self.save_path} already holds an agent. Choose another save_path.")
        settings = description.settings if supports_teacher(model) else description.settings.without_teacher()
        self._state = TrainingState(model, description, settings, *get_user_code(env), self.store_size)
        if restore_loaded_state(model, self._state):
            env.env_method("lispr_receive", self._state.make_snapshot(model))
        setattr(model, ATTRIBUTE, StateReference(model, self._state))
        self._save()  # Now, to detect a permission error before training.

    def _on_training_start(self) -> None:
        model, env, state, root = self.model, self.training_env, self.progress, self.locals["callback"]
        if sum(isinstance(callback, SuccessPredictorCallback) for callback in walk_callbacks(root)) > 1:
            raise ValueError("Expected one SuccessPredictorCallback for the model, got several.")
        WAITING_WORKERS.clear()  # SB3's first reset was for training.
        self._adapter = make_adapter(model, state.gate, state.teacher)
        if state.buffer.added == 0:
            validation.check_replay_buffer(model, state)
            if self._logs is not None:
                add_logs(self._logs, state, self._adapter, state.get_period_rule(self.evidence))
        self._channel = Channel(env, state)
        if self._evaluation_envs:  # The previous `learn` was interrupted.
            self._evaluation_envs.close()
            self._channel.detach(state.get_period_rule(self.evidence), model)
        self._evaluation_envs = EvaluationEnvs(
            root, self._descriptions, state.user_code.sources, state.user_code.is_safe
        )
        self._outer_wrappers = validation.OuterWrapperCheck(model, state)
        self._step_count = 0
        self._send()

    def _send(self, env_indices: Iterable[int] | None = None, skip_steps: int | None = None) -> None:
        self._channel.send(self.progress.get_period_rule(self.evidence), env_indices, skip_steps)

    def _on_rollout_start(self) -> None:
        adapter, state = self._adapter, self.progress
        adapter.start_rollout()
        self._policies.clear()
        if isinstance(adapter, OnPolicyAdapter) and adapter.fit_period is None:
            skip_steps = adapter.count_skip_steps(state.steps, self.locals["total_timesteps"])
            self._send(skip_steps=skip_steps if state.segments else None)

    def _on_step(self) -> bool:
        state, step, fit_period = self.progress, self.locals, self._adapter.fit_period
        self._step_count += 1
        self._policies.clear()
        ended_indices = []
        for env_index, info in enumerate(step["infos"]):
            report = validation.take_report(info, step["dones"][env_index], self._step_count)
            transition = self._record_report(env_index, report)
            self._outer_wrappers.check_step(step, env_index, report, transition)
            self._adapter.record_step(step, env_index, report)
            if report.periods or report.episodes:
                ended_indices.append(env_index)
        is_fit_due = fit_period is not None and self.n_calls % fit_period == 0
        if is_fit_due:
            state.fit()
        if ended_indices and self.evidence is not None:
            freeze = partial(state.freeze, self.model) if state.is_worth_testing(self.model) else None
            state.trials.schedule(self.evidence, state.steps, freeze, is_fresh=not state.segments)
        if is_fit_due or ended_indices:
            self._send(None if is_fit_due else ended_indices)
        if self._evaluation_envs and self._evaluation_envs.is_due():
            self._evaluation_envs.send(state.make_snapshot(self.model))
        if ended_indices and isinstance(self._adapter, OffPolicyAdapter):  # That is when it writes its log.
            self._log(force=False)
        return True

    def _on_rollout_end(self) -> None:
        if isinstance(self._adapter, OnPolicyAdapter):
            self.progress.fit()
            self._log()
        self._adapter.end_rollout(self.progress.trainer.updates > 0)

    def _on_training_end(self) -> None:
        if self._evaluation_envs is None:  # Training has already ended: RL Baselines3 Zoo calls this hook again.
            return
        state = self.progress
        self._adapter.start_rollout()
        if self._adapter.fit_period is None:
            state.fit()
        for env_index, report in enumerate(self._channel.detach(state.get_period_rule(self.evidence), self.model)):
            self.model.num_timesteps += len(report.transitions)
            self._record_report(env_index, report)
        self._evaluation_envs.send(state.make_snapshot(self.model))
        self._evaluation_envs.close()
        self._evaluation_envs = None
        self._policies.clear()
        self._log()
        self._save()
        if (self.verbose or self.model.verbose) and (diagnosis := self.diagnosis):
            print(f"The main policy is still the source. {diagnosis}")

    def _record_report(self, env_index: int, report: Report) -> Any:
        """Add what happened in one env, and return its last transition."""
        state = self.progress
        if report.error is not None:
            raise report.error
        if not (report.episodes or report.periods):
            return state.record_steps(env_index, report)
        previous_rule = state.get_period_rule(self.evidence)
        transition = state.record_steps(env_index, report)
        is_unfinished = not all(period.is_finished for period in report.periods)
        state.is_continuing |= is_unfinished and state.episodes <= MAX_CONTINUING_EPISODES
        is_block = state.get_period_rule(self.evidence).block_steps is not None
        if is_block != (previous_rule.block_steps is not None):
            self._report_events(state.discard_returns(f"The env turned out {'not ' * is_block}to have episodes"))
        for period in (period for period in report.periods if period.is_block == is_block):
            state.record_period(period)
            if self.evidence is not None:
                evidence = state.resolve_evidence(self.evidence)
                self._report_events(state.trials.record_period(evidence, env_index, period))
        return transition

    def _report_events(self, events: list[Event]) -> None:
        for event in events:
            if self.verbose or self.model.verbose or event.is_revocation:
                print(event)
        if events:
            self._save()

    def _save(self) -> None:
        self._policies.clear()
        if self.save_path is not None:
            self.main_policy.save(self.save_path)

    def _log(self, force: bool = True) -> None:
        state = self.progress
        if force or state.steps - self._logged_at >= LOG_PERIOD:
            self._logged_at = state.steps
            self._figures = state.metrics.summarize(state.buffer, state.trainer.predictor, state.gamma)
        for name, value in (self._figures | state.get_figures()).items():
            self.logger.record(f"lispr/{name}", value)
