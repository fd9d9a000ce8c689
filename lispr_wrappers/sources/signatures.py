"""Decides from a controller's signature which arguments it receives."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

OBSERVATION_NAMES = "observation", "obs"


def get_parameters(function: Any) -> dict[str, inspect.Parameter]:
    """The named parameters of a callable."""
    try:
        parameters = inspect.signature(function).parameters
    except ValueError:  # Built-in functions have no signature.
        return {}
    return {name: item for name, item in parameters.items() if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}


class BoundCall(NamedTuple):
    """A controller's function behind the signature `(observation, info)`."""

    call: Callable[[Any, Any], Any]
    takes_observation: bool
    takes_info: bool
    requires_info: bool


def bind_call(function: Any, context: dict[str, Any], always_observes: bool) -> BoundCall:
    """Binds the values of `context` by parameter name, and finds the parameters for the observation and the info.

    The observation goes to the first other parameter. The info goes to the one named `info`, or else to a second
    required one.

    Args:
        function: The controller, or its `reset` method.
        context: The values for `env`, `rng` and `seed` that `function` takes.
        always_observes: If false, an optional parameter gets the observation only if it is in `OBSERVATION_NAMES`.
    """
    parameters = get_parameters(function)
    others = [name for name in parameters if name not in context and name != "info"]
    required = [name for name in others if parameters[name].default is inspect.Parameter.empty]
    observation_name = others[0] if others else None
    takes_observation = always_observes or bool(required) or observation_name in OBSERVATION_NAMES
    info_name = "info" if "info" in parameters else required[1] if len(required) > 1 else None
    requires_info = info_name is not None and parameters[info_name].default is inspect.Parameter.empty
    keyword = (
        None if not parameters or observation_name == next(iter(parameters)) else observation_name or "observation"
    )

    def call(observation: Any, info: Any) -> Any:
        keywords = context if info_name is None or info is None else context | {info_name: dict(info)}
        if not takes_observation:
            return function(**keywords)
        return function(observation, **keywords) if keyword is None else function(**keywords, **{keyword: observation})

    return BoundCall(call, takes_observation, info_name is not None, requires_info)


def is_policy(controller: Any) -> bool:
    """Whether `controller` has a `predict` method with SB3's signature."""
    return hasattr(controller, "predict") and "state" in list(get_parameters(controller.predict))[1:]
