"""The callback's end of the protocol: snapshots to the wrappers, and reports from them."""

from collections.abc import Iterable
from typing import Any

import cloudpickle
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv
from stable_baselines3.common.vec_env.base_vec_env import CloudpickleWrapper

from lispr_wrappers.policies.agent import Agent
from lispr_wrappers.sources.adapters.registry import add_working_directory_to_path
from lispr_wrappers.training.state import TrainingState
from lispr_wrappers.wrappers.messages import Attachment, PeriodRule, Report


def get_user_code(env: VecEnv) -> tuple[Any, Any]:
    """The first wrapper's sources and `is_safe`."""
    if isinstance(env.unwrapped, DummyVecEnv):
        return env.env_method("lispr_get_user_code", False, indices=0)[0]
    add_working_directory_to_path()  # As the workers did, if a source was given by name.
    return cloudpickle.loads(env.env_method("lispr_get_user_code", True, indices=0)[0])


class Channel:
    """Keeps the wrappers of one call of `learn` up to date."""

    def __init__(self, env: VecEnv, state: TrainingState) -> None:
        self._env, self._state = env, state
        is_remote = not isinstance(env.unwrapped, DummyVecEnv)
        self._attachment = Attachment(state.gamma, state.segments, is_remote, env.num_envs)
        self._sent_policies: list[Agent | None] = [None] * env.num_envs
        self._sent_rule = PeriodRule()
        self._sent_slots: list[tuple] = [()] * env.num_envs

    def send(self, rule: PeriodRule, env_indices: Iterable[int] | None = None, skip_steps: int | None = None) -> None:
        """Send the gate to every env, or only the totals to those with `env_indices` and to any with other slots."""
        trials = self._state.trials
        snapshot = self._state.make_snapshot(with_weights=env_indices is None)
        snapshot = snapshot._replace(attachment=self._attachment, rule=rule, skip_steps=skip_steps)
        has_new_rule, self._sent_rule = rule != self._sent_rule, rule
        policy = None if trials.target is None else trials.policies[trials.target.steps]
        if env_indices is None and not any((*trials.slots, *self._sent_slots)):
            self._env.env_method("lispr_receive", snapshot)
            return
        recipients = set(range(self._env.num_envs) if env_indices is None or has_new_rule else env_indices)
        for index, slots in enumerate(map(tuple, trials.slots)):
            has_new_policy = bool(slots) and policy is not self._sent_policies[index]
            if index in recipients or has_new_policy or slots != self._sent_slots[index]:
                tested_policy = CloudpickleWrapper(policy.learner) if policy and has_new_policy else None
                message = snapshot._replace(slots=slots, tested_policy=tested_policy)
                self._env.env_method("lispr_receive", message, indices=index)
                self._sent_slots[index] = slots
                self._sent_policies[index] = policy if has_new_policy else self._sent_policies[index]

    def detach(self, rule: PeriodRule, model: Any) -> list[Report]:
        """Have the wrappers act as `latest_policy` does, and return their last reports. A test can resume later."""
        snapshot = self._state.make_snapshot(model)._replace(rule=rule)
        return [
            self._env.env_method("lispr_receive", snapshot._replace(slots=tuple(slots)), indices=index)[0]
            for index, slots in enumerate(self._state.trials.slots)
        ]
