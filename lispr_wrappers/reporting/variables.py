"""Names and units for the elements of observations and actions."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from lispr_wrappers.spaces.observations import Observations, is_image

NAME_WITH_UNIT = re.compile(r"(?P<name>.*\S)\s+[(\[](?P<unit>.+)[)\]]")
MAX_LEAF_SIZE = 1024  # A larger array, such as a depth map, is treated as an image.


class Variable(NamedTuple):
    """One element of an observation or an action. `bounds` is `None` for a categorical one."""

    name: str
    unit: str = ""
    bounds: tuple[float, float] | None = None

    @property
    def label(self) -> str:
        """The text for an axis."""
        return f"{self.name} ({self.unit})" if self.unit else self.name


def is_plottable(space: Any) -> bool:
    """Whether the elements of an observation leaf are variables of the report."""
    return not is_image(space) and np.prod(space.shape) <= MAX_LEAF_SIZE


def _list_variables(name: str, space: Any) -> list[Variable]:
    size = int(np.prod(space.shape))
    is_box = isinstance(space, spaces.Box)
    bounds = zip(space.low.ravel().tolist(), space.high.ravel().tolist(), strict=True) if is_box else [None] * size
    return [Variable(name if size == 1 else f"{name}[{index}]", "", pair) for index, pair in enumerate(bounds)]


def _apply_names(variables: list[Variable], labels: Sequence[str], parameter: str) -> list[Variable]:
    if not labels:
        return variables
    if len(labels) != len(variables):
        expected = ", ".join(variable.name for variable in variables)
        raise ValueError(f"Expected {len(variables)} {parameter}, for {expected}, got {list(labels)}.")
    matches = [NAME_WITH_UNIT.fullmatch(label.strip()) for label in labels]
    return [
        variable._replace(name=match["name"], unit=match["unit"]) if match else variable._replace(name=label)
        for variable, label, match in zip(variables, labels, matches, strict=True)
    ]


def get_observation_variables(observations: Observations, labels: Sequence[str] = ()) -> list[Variable]:
    """The elements of the flattened observation, without images. A label is `name`, `name (unit)` or `name [unit]`."""
    leaves = zip(observations.keys or ["observation"], observations.leaves, strict=True)
    variables = [variable for key, leaf in leaves if is_plottable(leaf) for variable in _list_variables(key, leaf)]
    return _apply_names(variables, labels, "observation_names")


def get_action_variables(space: spaces.Space, labels: Sequence[str] = ()) -> list[Variable]:
    """The elements of the flattened action."""
    return _apply_names(_list_variables("action", space), labels, "action_names")
