"""Puts the gate, G and the verdicts into every zip file that SB3 saves of a model.

The zip also holds the latest 1 MiB of transitions. A loaded model acts as `latest_policy` did, in any wrapper with the
same settings and source. `learn` with a new callback continues the run.
"""

import weakref
from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.sb3.learner import FrozenLearner
from lispr_wrappers.spaces.observations import Observations
from lispr_wrappers.storage.archive import FORMAT_VERSION
from lispr_wrappers.training.model_hooks import add_policy_hooks, find_instances
from lispr_wrappers.training.state import TrainingState
from lispr_wrappers.wrappers.acting_models import ModelState, describe_task
from lispr_wrappers.wrappers.messages import Snapshot

ATTRIBUTE = "lispr_state"
MAX_SAVED_BYTES = 2**20  # Of the latest transitions. As with SB3's replay buffer, the rest is left to checkpoints.


class StateReference(ModelState):
    """An attribute of the model, which `model.save` pickles as the state of the run at that moment."""

    __slots__ = "_is_watched", "_model", "_state"

    def __init__(self, model: Any, state: TrainingState) -> None:
        self._model, self._state, self._is_watched = model, state, False
        super().__init__(describe_task(state.description))

    def watch_policy(self) -> None:
        if not self._is_watched:
            self._is_watched = True
            add_policy_hooks(self._model.policy, self)

    def make_snapshot(self) -> Snapshot:
        return self._state.make_snapshot(self._model)

    def freeze_learner(self) -> FrozenLearner:
        return FrozenLearner.from_model(self._model, self._state.gate.learner_observations)

    def __reduce__(self) -> tuple:
        state, snapshot = self._state, self.make_snapshot()
        settings, *task = describe_task(state.description)
        progress, weights = state.get_state(max(MAX_SAVED_BYTES // state.buffer.rows.itemsize, 1))
        return load_state, (
            {
                "format_version": FORMAT_VERSION,
                "settings": [settings.model_dump(), state.settings.model_dump()],
                "task": task,
                "gate": {"steps": snapshot.steps, "trust": snapshot.trust, "weights": snapshot.weights},
                "progress": (progress, weights),
            },
        )


class LoadedState(ModelState):
    """What a model's zip file holds of its run.

    Attributes:
        progress: The result of `TrainingState.get_state`.
    """

    __slots__ = "_data", "_models", "_snapshot", "progress"
    is_loaded = True

    def __init__(self, data: dict[str, Any]) -> None:
        wrapper_settings, settings = map(Settings.model_validate, data["settings"])
        self._data, self._snapshot, self.progress = data, Snapshot(settings, **data["gate"]), data["progress"]
        self._models: weakref.WeakSet[BaseAlgorithm] | None = None
        super().__init__((wrapper_settings, *data["task"]))

    def watch_policy(self) -> None:
        if self._models is None:  # `load` unpickles this object before it builds the model.
            models = find_instances(BaseAlgorithm)
            self._models = weakref.WeakSet(model for model in models if getattr(model, ATTRIBUTE, None) is self)
            for model in self._models:
                add_policy_hooks(model.policy, self)

    def make_snapshot(self) -> Snapshot:
        return self._snapshot

    def freeze_learner(self) -> FrozenLearner:
        model = next(iter(self._models or ()))
        return FrozenLearner.from_model(model, Observations(model.observation_space))

    def __reduce__(self) -> tuple:
        return load_state, (self._data,)


def load_state(data: dict[str, Any]) -> LoadedState:
    """The inverse of `StateReference.__reduce__`. Zip files refer to this function by its name."""
    return LoadedState(data)


def _walk_values(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk_values(item)
    else:
        yield value


def restore_loaded_state(model: Any, state: TrainingState) -> bool:
    """Continue the run that `model` was saved in, if it is on the same task with the same sources."""
    loaded = getattr(model, ATTRIBUTE, None)
    if not isinstance(loaded, LoadedState):
        return False
    if message := loaded.describe_missing_limit(state.description):
        raise ValueError(message)
    if loaded.task != describe_task(state.description):
        return False
    data, weights = loaded.progress
    fits_buffer = int(weights["store/added"]) <= state.buffer.size
    if (
        loaded.make_snapshot().settings != state.settings
        or not fits_buffer
        or not state.user_code.has_sources(data["fingerprint"])
    ):
        return False
    values = _walk_values([model.policy_class, model.policy_kwargs])
    state.set_state(data, weights, {getattr(value, "__name__", type(value).__name__): value for value in values})
    return True
