"""Makes any `EvalCallback` in the same run score the learner with its gate, as `latest_policy` would act."""

from collections.abc import Iterator, Sequence
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, EvalCallback
from stable_baselines3.common.vec_env import DummyVecEnv, unwrap_vec_normalize

from lispr_wrappers.sb3.vec_spaces import refresh_spaces
from lispr_wrappers.sources.source import Source
from lispr_wrappers.wrappers.messages import Description, Snapshot
from lispr_wrappers.wrappers.recovery import RecoveryWrapper
from lispr_wrappers.wrappers.student import StudentWrapper

SHARED_ENV = "EvalCallback would reset the training env in mid-episode. Give it its own env."


def _get_simulator_ids(env: Any) -> set[int]:
    return {id(inner_env.unwrapped) for inner_env in env.envs} if isinstance(env, DummyVecEnv) else set()


def walk_callbacks(callback: Any) -> Iterator[BaseCallback]:
    """A callback and all those nested in it."""
    if callback is not None:
        yield callback
        for child in [*getattr(callback, "callbacks", []), getattr(callback, "callback", None)]:
            yield from walk_callbacks(child)


class EvaluationEnvs:
    """The evaluation envs of one call of `learn`.

    The learner alone is only half of the policy, and its output may be a correction. So a plain evaluation env is
    wrapped for as long as training lasts.
    """

    def __init__(
        self, root: BaseCallback, training: list[Description], sources: Sequence[Source], is_safe: Any
    ) -> None:
        self._callbacks = [callback for callback in walk_callbacks(root) if isinstance(callback, EvalCallback)]
        self._plain: list[tuple[Any, list[Any]]] = []
        settings = training[0].settings
        wrapper = RecoveryWrapper if settings.recovers else StudentWrapper
        for callback in self._callbacks:
            env, inner = callback.eval_env, callback.eval_env.unwrapped
            if _get_simulator_ids(inner) & _get_simulator_ids(root.training_env.unwrapped):
                raise ValueError(SHARED_ENV)
            if env.has_attr("lispr_describe"):
                if not settings.extends_spaces:  # The run may have taken its settings from a checkpoint.
                    env.env_method("lispr_merge_settings", settings)
                    refresh_spaces(env)
                copies = env.env_method("lispr_describe")
                training_identities = {description.identity for description in training}
                if any(description.identity in training_identities for description in copies):
                    raise ValueError(SHARED_ENV)
                if any(description.settings != settings for description in copies):
                    raise ValueError("EvalCallback's env is wrapped with other settings. Wrap it as the training env.")
            elif isinstance(inner, DummyVecEnv):
                self._plain.append((env, inner.envs))
                inner.envs = [wrapper(plain, sources, is_safe=is_safe, **dict(settings)) for plain in inner.envs]
                refresh_spaces(env)
                if (normalize := unwrap_vec_normalize(env)) and (trained := root.model.get_vec_normalize_env()):
                    normalize.norm_obs_keys = getattr(trained, "norm_obs_keys", None)  # With the source's action.
            else:
                raise ValueError(f"EvalCallback's env has no source or gate. Wrap each in {wrapper.__name__}.")

    def is_due(self) -> bool:
        """Whether an `EvalCallback` evaluates before the next `_on_step` of the LISPR callback."""
        return any(
            callback.eval_freq > 0 and (callback.n_calls + 1) % callback.eval_freq == 0 for callback in self._callbacks
        )

    def send(self, snapshot: Snapshot) -> None:
        """Send `snapshot` to every evaluation env."""
        for callback in self._callbacks:
            callback.eval_env.env_method("lispr_receive", snapshot)

    def close(self) -> None:
        """Remove the wrappers that `__init__` added."""
        for env, envs in self._plain:
            env.unwrapped.envs = envs
            refresh_spaces(env)
