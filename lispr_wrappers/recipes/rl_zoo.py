"""Translates the spellings of rl_zoo3's hyperparameter files. Their Python expressions are parsed, never evaluated."""

import ast
import re
from collections.abc import Collection
from typing import Any

from lispr_wrappers.recipes.parameters import check_names, parse_scalar

ENV_ID_PATTERN = re.compile(r".+-v\d+")
# The keys that rl_zoo3 lists among the hyperparameters, and their names at the top level of a recipe.
TOP_LEVEL_KEYS = {"n_timesteps": "steps"} | {key: key for key in ("policy", "normalize", "n_envs", "env_kwargs")}
NOISE_KEYS = "noise_type", "noise_std"
EXPRESSION_KEYS = "policy_kwargs", "replay_buffer_kwargs", "rollout_buffer_kwargs", "normalize", "env_kwargs"
NOISE_THETA, NOISE_TIME_STEP = 0.15, 0.01  # SB3's defaults, which rl_zoo3 uses. A recipe's time step is 1.
MAX_EXPRESSION_LENGTH = 2000


def _convert_node(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=keywords) if all(item.arg for item in keywords):
            return {keyword.arg: _convert_node(keyword.value) for keyword in keywords}
        case ast.Dict(keys=keys, values=values):
            return {ast.literal_eval(key): _convert_node(item) for key, item in zip(keys, values, strict=True)}  # type: ignore[arg-type]
        case ast.List(elts=items):
            return list(map(_convert_node, items))
        case ast.Name(id=name) | ast.Attribute(attr=name):  # A class such as nn.ReLU, which is resolved by name.
            return name
    return ast.literal_eval(node)


def _parse_expression(key: str, value: Any) -> Any:
    if key not in EXPRESSION_KEYS or not isinstance(value, str) or not value.lstrip().startswith(("dict", "{")):
        return value
    try:
        if len(value) > MAX_EXPRESSION_LENGTH:
            raise ValueError
        return _convert_node(ast.parse(value.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise ValueError(
            f"Expected {key} to be a mapping, or a dict(...) of literals and class names, got {value!r:.200}."
        ) from None


def _set_once(target: dict[str, Any], key: str, value: Any) -> None:
    if target.setdefault(key, value) is not value and target[key] != value:
        raise ValueError(f"The recipe sets {key} twice: to {target[key]!r:.100} and to {value!r:.100}.")


def _translate_noise(hyperparameters: dict[str, Any]) -> None:
    noise_type, deviation = (parse_scalar(hyperparameters.pop(key, None)) for key in NOISE_KEYS)
    if noise_type is None and deviation is None:
        return
    check_names([noise_type], ("normal", "ornstein-uhlenbeck"), "noise_type")
    if not isinstance(deviation, int | float):
        raise ValueError(f"Expected a number for noise_std, got {deviation!r:.100}.")
    correlated = {"sigma": deviation * NOISE_TIME_STEP**0.5, "theta": NOISE_THETA * NOISE_TIME_STEP}
    _set_once(hyperparameters, "action_noise", deviation if noise_type == "normal" else correlated)


def translate_recipe(data: dict[Any, Any], hyperparameter_names: Collection[str]) -> dict[str, Any]:
    """Moves rl_zoo3's keys to their position in a recipe, and parses its expressions.

    Args:
        data: A recipe's keys. As in rl_zoo3, hyperparameters can be at the top level or under the env's id.
        hyperparameter_names: The top-level keys that are moved to `hyperparameters`.
    """
    recipe: dict[str, Any] = {}
    hyperparameters: dict[str, Any] = {}
    entries = []  # Each key and value, and whether it is in the `hyperparameters` section.
    for key, value in data.items():
        is_env_section = ENV_ID_PATTERN.fullmatch(str(key)) is not None
        if isinstance(value, dict) and (is_env_section or key == "hyperparameters"):
            entries += [("env", key, False)] if is_env_section else []
            entries += [(name, item, not is_env_section) for name, item in value.items()]
        else:
            entries.append((key, value, False))
    for key, value, is_nested in entries:
        is_hyperparameter = key not in TOP_LEVEL_KEYS and (is_nested or key in (*hyperparameter_names, *NOISE_KEYS))
        target = hyperparameters if is_hyperparameter else recipe
        _set_once(target, TOP_LEVEL_KEYS.get(key, key), _parse_expression(key, value))
    _translate_noise(hyperparameters)
    if hyperparameters:
        _set_once(recipe, "hyperparameters", hyperparameters)
    return recipe
