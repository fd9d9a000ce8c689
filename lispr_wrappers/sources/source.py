"""The source as a black box: anything that maps an observation to an action."""

import copy
import inspect
import math
import os
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from lispr_wrappers.sources.env_layers import get_action_masks
from lispr_wrappers.sources.generators import reseed_generator
from lispr_wrappers.sources.isolation.closures import is_state_variable
from lispr_wrappers.sources.isolation.copying import (
    CopyError,
    copy_controller,
    find_foreign_env,
    freeze_controller,
    get_captured_state_keys,
)
from lispr_wrappers.sources.isolation.env_references import reads_part_of_other_env
from lispr_wrappers.sources.isolation.ownership import StateLease
from lispr_wrappers.sources.pid_clock import SimulatedClock, get_time_step, uses_pid
from lispr_wrappers.sources.signatures import BoundCall, bind_call, get_parameters, is_policy
from lispr_wrappers.spaces.actions import Actions


class SourceError(RuntimeError):
    """The source raised, returned something that is no action of the env, or cannot act in this env."""


@dataclass(frozen=True)
class Source:
    """A controller, with the maps that fit it to an env. A bare controller is accepted wherever a `Source` is.

    Args:
        controller: A callable `f(observation)` or `f(observation, info)`, an object with SB3's `predict`, or a class
            of either; a torch module or a `simple_pid.PID`; the path of an SB3 zip or an ONNX file; or a name as
            `module:attr`. A parameter named `env` is given the live env, and one named `rng` a seeded
            `numpy.random.Generator`. Each env gets its own copy of an object. Its `reset()` or `reset(observation)`
            is called when an episode starts, and its `executed(action)` after each step with the action that ran.
        observation_map: Turns the env's observation into the one that the controller expects.
        action_map: Turns the controller's action into one of the env.
        name: What saved agents call it. By default, the controller's own name.
        vec_normalize: For an SB3 model, its `VecNormalize` or the path of that, or `False` for no normalization. By
            default it is taken from the model's env, or from the directory of its zip.
        time_step: For a controller that is or holds a `simple_pid.PID`, the duration of an env step. By default, the
            env's `dt`.
    """

    controller: Any
    observation_map: Callable[[Any], Any] | None = None
    action_map: Callable[[Any], Any] | None = None
    name: str = ""
    vec_normalize: Any = None
    time_step: float | None = None

    def __post_init__(self) -> None:
        controller = self.controller
        if isinstance(controller, str | os.PathLike):
            default_name = os.fspath(controller)
        else:
            default_name = getattr(controller, "__name__", type(controller).__name__)
        if self.time_step is not None and not 0 < self.time_step < math.inf:
            raise ValueError(f"Expected time_step to be a positive number, got {self.time_step!r}.")
        object.__setattr__(self, "name", self.name or default_name)

    def __deepcopy__(self, memo: dict) -> "Source":
        # Gymnasium deep-copies a wrapper's arguments for its spec. This is a description: instances do the copying.
        return self


@dataclass(frozen=True)
class ResolvedSource(Source):
    """A `Source` whose controller is loaded and adapted.

    Attributes:
        origin: The ids of the controller and the maps that the user passed.
        is_copyable: Whether each env gets its own copy, or `None` before `freeze`.
        env_time_step: The `dt` of the first env, for a PID that later acts with no env.
    """

    origin: tuple[int, ...] = field(default=(), compare=False, repr=False)
    is_copyable: bool | None = field(default=None, compare=False, repr=False)
    env_time_step: float | None = field(default=None, compare=False, repr=False)

    @property
    def parts(self) -> tuple[Any, Any, Any]:
        """The controller, `observation_map` and `action_map`."""
        return self.controller, self.observation_map, self.action_map

    @property
    def is_main_policy(self) -> bool:
        """Whether the controller is a `MainPolicy`, which is immutable and makes its own copies with `for_env`."""
        return hasattr(self.controller, "for_env")

    @property
    def copied_parts(self) -> tuple[Any, Any, Any]:
        """`parts`, with `None` instead of a main policy."""
        return None if self.is_main_policy else self.controller, self.observation_map, self.action_map

    @cached_property
    def has_captured_state(self) -> bool:
        """Whether it keeps state in a closure variable or a global."""
        return bool(get_captured_state_keys(self.copied_parts))

    @cached_property
    def has_pid(self) -> bool:
        """Whether each copy needs a `SimulatedClock`."""
        return bool(self.is_copyable) and uses_pid(self.copied_parts)

    def freeze(self, env: gym.Env | None) -> None:
        """On the first call, replaces `parts` with a snapshot, so that changes to the user's objects have no effect.

        It needs the first env, since references to that env's attributes must stay live.
        """
        if self.is_copyable is not None:
            return
        vars(self).update(env_time_step=get_time_step(env))
        try:
            controller, *maps = snapshot = freeze_controller(self.copied_parts, env)
            if get_captured_state_keys(snapshot):
                copy_controller(snapshot, env, is_state_variable)
        except CopyError:
            vars(self).update(is_copyable=False)
        else:
            controller = self.controller if self.is_main_policy else controller
            vars(self).update(controller=controller, observation_map=maps[0], action_map=maps[1], is_copyable=True)


class SourceInstance:
    """One env's own running copy of a source. Call it once for each visited state, in order.

    Args:
        source: From `resolve_sources`.
        actions: The env's action space.
        env: For a source that reads the simulator.
        index: Its index in the pool, which separates its random numbers from those of the other sources.
        get_source_actions: For a main policy whose own sources run in the pool, returns their current actions.

    Attributes:
        takes_info: Whether the controller has a parameter for the env's `info`.
        needs_executed: Whether `executed` has any effect.
    """

    def __init__(
        self,
        source: ResolvedSource,
        actions: Actions,
        env: gym.Env | None,
        index: int = 0,
        get_source_actions: Callable[[], np.ndarray] | None = None,
    ) -> None:
        self.source = source
        self.rng = np.random.default_rng()
        self._actions, self._env, self._index = actions, env, index
        self._generators: list[Any] = [self.rng]
        self._state: Any = None
        self._is_starting = True
        self._pending_reset: BoundCall | None = None
        source.freeze(env)
        controller, self._observation_map, self._action_map = self._copy_parts()
        self._unchecked_parts: Any = None if source.is_main_policy else (controller, self._observation_map)
        if inspect.isclass(controller):
            controller = controller(**self._get_context(controller))
        elif source.is_main_policy:
            controller = controller.for_env(env, self.rng, get_source_actions)
        owner = controller.__self__ if inspect.ismethod(controller) else controller
        owner = None if isinstance(owner, gym.Env) else owner  # An env's `reset` is not the source's.
        if hasattr(owner, "attach_env"):
            owner.attach_env(env)
        self._reset, self._executed = getattr(owner, "reset", None), getattr(owner, "executed", None)
        self.needs_executed = self._executed is not None or not source.is_copyable
        self._parts = controller, self._observation_map, self._action_map
        self._clock = None
        if source.has_pid:
            self._clock = SimulatedClock(source.time_step or (get_time_step(env) if env else source.env_time_step))
        self._call = self._bind_policy(controller) if is_policy(controller) else self._bind_function(controller)
        calls = [call for call in (self._call, self._bind_reset(None)) if call is not None]
        self.takes_info = any(call.takes_info for call in calls)
        self._requires_info = any(call.requires_info for call in calls)

    def _copy_parts(self) -> tuple[Any, ...]:
        source, env = self.source, self._env
        parts: tuple[Any, ...] = source.copied_parts
        keys = get_captured_state_keys(parts) if source.has_captured_state else set()
        if source.is_copyable:
            # The first env uses the state in closures and globals itself, since the user's code may reset or read it.
            self._lease = StateLease(keys, env)
            if is_first := self._lease.is_available():
                self._lease.acquire()
            parts, generators = copy_controller(parts, env, (lambda *_: False) if is_first else is_state_variable)
            self._generators += generators
        else:
            self._lease = StateLease({id(getattr(source.controller, "__self__", source.controller)), *keys}, env)
            if self._lease.is_concurrent():
                raise self._make_sharing_error()
            if self._lease.is_available():
                self._lease.acquire()
        if env is not None and (find_foreign_env(parts, env) or reads_part_of_other_env(source.copied_parts, env)):
            raise self._make_env_error()
        return (source.controller, *parts[1:]) if source.is_main_policy else parts

    def _make_env_error(self) -> SourceError:
        return SourceError(
            f"The source {self.source.name} holds an env other than the one that it is to act in. Give it a "
            "parameter named `env`, or pass its class if the constructor has one, and it will get the right env."
        )

    def _make_sharing_error(self) -> SourceError:
        return SourceError(
            f"The source {self.source.name} cannot be copied, so two envs would share its state. "
            "Pass its class instead, and one will be built for each env, or use one env."
        )

    def _check_exclusive_use(self) -> None:
        if not self._lease.is_available():
            raise self._make_sharing_error()

    def _get_context(self, function: Any, **values: Any) -> dict[str, Any]:
        parameters = get_parameters(function)
        if "env" in parameters and self._env is None:
            raise ValueError(
                f"The source {self.source.name} takes `env`, but there is none here. "
                "Call `policy.set_env(env)`, or pass `env=` to `MainPolicy.load`."
            )
        values |= {"env": self._env, "rng": self.rng}
        return {name: value for name, value in values.items() if name in parameters}

    def _bind_function(self, controller: Any) -> BoundCall:
        function = controller if callable(controller) else controller.predict
        return bind_call(function, self._get_context(function), always_observes=True)

    def _bind_reset(self, seed: int | None) -> BoundCall | None:
        if self._reset is None:
            return None
        return bind_call(self._reset, self._get_context(self._reset, seed=seed), always_observes=False)

    def _bind_policy(self, policy: Any) -> BoundCall:
        parameters = get_parameters(policy.predict)
        instance = weakref.proxy(self)  # With no reference cycle, a discarded instance frees its controller at once.

        def call(observation: Any, info: Any) -> Any:
            keywords = {"state": instance._state, "episode_start": np.array([instance._is_starting])}
            keywords |= {"deterministic": True, "info": info}
            if "action_masks" in parameters:
                keywords["action_masks"] = get_action_masks(instance._env)
            keywords = {name: value for name, value in keywords.items() if name in parameters}
            action, instance._state = policy.predict(observation, **keywords)
            return action

        return BoundCall(call, True, "info" in parameters, False)

    def reset(self, seed: int | None = None) -> None:
        """Starts an episode. A seed restarts the generators that a random source draws from."""
        if self._unchecked_parts is not None:  # A global may have been assigned since this instance was built.
            if self._env is not None and find_foreign_env(self._unchecked_parts, self._env):
                raise self._make_env_error()
            self._unchecked_parts = None
        if not self.source.is_copyable:
            self._lease.acquire()
        if seed is not None:
            # A copied generator would draw the same numbers in every copy. The 1 keeps these apart from the env's.
            for index, generator in enumerate(self._generators):
                reseed_generator(generator, [seed, 1, index, self._index])
        self._state, self._is_starting = None, True
        if self._clock is not None and self._reset is None:
            for pid in self._clock.attach(self._parts):
                pid.reset()
        if (reset := self._bind_reset(seed)) is not None:
            if reset.takes_observation or reset.takes_info:
                self._pending_reset = reset
            else:
                reset.call(None, None)

    def act(self, observation: Any, info: Mapping[str, Any] | None = None, cast: Any = None) -> np.ndarray:
        """The source's action after `cast`, by default to the env's space. The source may write into `observation`."""
        if info is None and self._requires_info:
            raise SourceError(
                f"The source {self.source.name} takes the env's `info`, but got none. "
                "Pass the info from env.reset or env.step: policy.predict(observation, info=info)."
            )
        if not self.source.is_copyable:
            self._check_exclusive_use()
        try:
            mapped = observation if self._observation_map is None else self._observation_map(observation)
            if self._pending_reset is not None:
                reset, self._pending_reset = self._pending_reset, None
                reset.call(copy.deepcopy(mapped), info)
            if self._clock is not None:
                if self._is_starting:  # `reset` may have constructed new PIDs.
                    self._clock.attach(self._parts)
                self._clock.step_count += 1
            action = self._call.call(mapped, info)
            self._is_starting = False
            return (cast or self._actions.cast)(action if self._action_map is None else self._action_map(action))
        except Exception as error:
            raise SourceError(
                f"The source {self.source.name} failed on the observation {observation!r}: "
                f"{type(error).__name__}: {error}"
            ) from error

    def executed(self, action: np.ndarray) -> None:
        """Passes the action that runs to the controller's `executed`, which a PID loop needs for anti-windup."""
        if not self.source.is_copyable:
            self._check_exclusive_use()
            self._lease.has_stepped = True
        if self._executed is not None:
            self._executed(action.copy()[()])
