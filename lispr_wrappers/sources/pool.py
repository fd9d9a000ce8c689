"""Several sources running side by side in one env.

Each source runs one episode alone at the start of training, and occasionally another. The one with the best mean return
is the reference for the harm limit. In each state the one with the highest G is the primal option.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.sources.adapters.registry import resolve_source
from lispr_wrappers.sources.digest import compute_digest
from lispr_wrappers.sources.source import ResolvedSource, Source, SourceError, SourceInstance
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import copy_row


def as_list(source: Any) -> Sequence[Any]:
    """A list or tuple as it is, and anything else as a list of one."""
    return source if isinstance(source, list | tuple) else [source]


def resolve_sources(source: Any) -> tuple[ResolvedSource, ...]:
    """The `Source`s for a controller, its name as `module:attr` or the path of a model file, or for a list of those."""
    if not (given := as_list(source)):
        raise ValueError("Expected at least one source, got an empty list.")
    return tuple(map(resolve_source, given))


def format_source_names(sources: Sequence[Source]) -> str:
    """The names of the sources, as saved agents record them."""
    return ", ".join(source.name for source in sources)


def are_copyable(sources: Sequence[Source], env: gym.Env | None = None) -> bool:
    """Whether the sources can run in several envs at once. `env` is the first of those envs."""
    for source in map(resolve_source, sources):
        source.freeze(env)
        nested = source.controller.sources if source.is_main_policy else ()
        if not (source.is_copyable and are_copyable(nested, env)):
            return False
    return True


def _select_actions(actions: list[np.ndarray], indices: list[int]) -> np.ndarray:
    return np.array([actions[index] for index in indices])


def _are_identical(first: ResolvedSource, second: ResolvedSource) -> bool:
    """Whether both are snapshots of the same objects, with no change in between."""
    if first.origin != second.origin:
        return False
    return first.parts == second.parts or compute_digest(first.parts) == compute_digest(second.parts)


class SourcePool:
    """One env's running copies of its sources. Call it once for each visited state, in order.

    It is flat. A main policy among them is handed the actions of its own sources, which run here, each once however
    many policies build on it. Otherwise every task that added a policy would double the cost of a step.

    Attributes:
        takes_info: Whether a source has a parameter for the env's `info`.
        needs_executed: Whether `executed` has any effect.
    """

    def __init__(self, sources: Sequence[Source], actions: Actions, env: gym.Env | None) -> None:
        self._instances: list[SourceInstance] = []
        self._latest_actions: list[np.ndarray] = []
        self._output_indices = [self._add_source(resolve_source(source), actions, env) for source in sources]
        self.takes_info = any(instance.takes_info for instance in self._instances)
        self.needs_executed = any(instance.needs_executed for instance in self._instances)

    def _add_source(self, source: ResolvedSource, actions: Actions, env: gym.Env | None) -> int:
        source.freeze(env)
        for index, instance in enumerate(self._instances):
            if _are_identical(instance.source, source):
                return index
        is_flat = source.is_main_policy and not (source.observation_map or source.action_map)
        indices = [self._add_source(nested, actions, env) for nested in source.controller.sources] if is_flat else []
        get_source_actions = partial(_select_actions, self._latest_actions, indices) if indices else None
        self._instances.append(SourceInstance(source, actions, env, len(self._instances), get_source_actions))
        return len(self._instances) - 1

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode."""
        for instance in self._instances:
            instance.reset(seed)

    def act(self, observe: Callable[[], Any], info: Mapping[str, Any] | None = None) -> np.ndarray:
        """Each source's action.

        Args:
            observe: Returns a new copy of the observation, since a source may write into it.
            info: The env's, for this state. Without it, a source that requires it raises `SourceError`.
        """
        if len(self._instances) == len(self._output_indices) == 1:
            return self._instances[0].act(observe(), info)[None]
        self._latest_actions.clear()
        for instance in self._instances:
            self._latest_actions.append(instance.act(observe(), info))
        return _select_actions(self._latest_actions, self._output_indices)

    @staticmethod
    def act_on_batch(pools: list["SourcePool"], batch: Any, infos: Sequence[Any], actions: Actions) -> np.ndarray:
        """`act` of each pool on its row of `batch`. The actions of a single source are cast together."""
        rows = list(zip(range(len(pools)), pools, infos, strict=True))
        if not len(pools[0]._instances) == len(pools[0]._output_indices) == 1:
            return np.array([pool.act(partial(copy_row, batch, row), info) for row, pool, info in rows])
        cast = actions.copy_or_cast
        outputs = [pool._instances[0].act(copy_row(batch, row), info, cast) for row, pool, info in rows]
        if (result := actions.cast_batch(outputs)) is None:
            row = next(row for row, output in enumerate(outputs) if not np.isfinite(output).all())
            raise SourceError(
                f"The source {pools[0]._instances[0].source.name} failed on the observation {copy_row(batch, row)!r}: "
                f"expected a finite action, got {outputs[row]}"
            )
        return result[:, None]

    def executed(self, action: np.ndarray) -> None:
        """Tells every source which action runs."""
        for instance in self._instances:
            instance.executed(action)
