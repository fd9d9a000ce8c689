"""Saved agents by name, with the source and the env that each needs."""

import pkgutil
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
from pydantic import BaseModel, Field
from stable_baselines3.common.policies import BasePolicy

from lispr_wrappers.evaluation.comparison import FIRST_SEED, Evaluation, evaluate
from lispr_wrappers.policies.agent import Agent, load_agent
from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.publishing.hub import pull
from lispr_wrappers.recipes.environments import make_env
from lispr_wrappers.recipes.parameters import check_names
from lispr_wrappers.recipes.recipe import import_safety_check
from lispr_wrappers.recipes.zoo import get_zoo_directories
from lispr_wrappers.safety.verdict import Comparison
from lispr_wrappers.sources.pool import as_list
from lispr_wrappers.sources.source import Source
from lispr_wrappers.storage.archive import report_malformed_manifest
from lispr_wrappers.storage.serialization import arguments_from_json

BUILTIN_SOURCE_PATTERN = re.compile(r"lispr_wrappers\.envs\.[a-z]\w*:[A-Za-z]\w*")
HUB_ID_PATTERN = re.compile(r"\w[\w.-]*/\w[\w.-]*(@.+)?")
MAX_ENV_COUNT = 64  # The most that an agent's files can request at once.


def find_agent(name: str | Path) -> Path:
    """The directory at that path, else of the zoo's agent of that name, else of the Hub's `user/repo[@revision]`."""
    path = Path(name)
    if path.exists() or isinstance(name, Path):
        return path
    if HUB_ID_PATTERN.fullmatch(name) and not Path(path.parts[0]).exists():  # Otherwise it is a mistyped path.
        return pull(name)[0]
    if len(path.parts) > 1:
        return path
    check_names([name], get_zoo_directories(), "directory or zoo agent")
    return get_zoo_directories()[name]


def load_named_agent(name: str | Path) -> Agent:
    """Loads the agent that `find_agent` locates, without its source."""
    directory = find_agent(name)
    with report_malformed_manifest(directory):
        return load_agent(directory, {})


class LoadedAgent(NamedTuple):
    """A main policy, and how to make its env.

    Attributes:
        envs: Its recipe's `evaluation_envs`.
    """

    policy: MainPolicy
    env_id: str
    arguments: dict[str, Any]
    envs: int = 1

    def make_env(self, **arguments: Any) -> gym.Env:
        """A new plain env."""
        return make_env(self.env_id, self.arguments | arguments)


class StoredRecipe(BaseModel):
    """The keys of a stored recipe that loading uses. The others can be from an earlier release."""

    env: str
    source: str | list[str]
    env_kwargs: dict[str, Any] | None
    evidence: dict[str, Any] | None = None
    evaluation_envs: int = Field(default=1, ge=1)


def _is_builtin_source(name: str) -> bool:
    """Whether the name is an attribute of `lispr_wrappers.envs` that is defined there, and not one that it imports."""
    if not BUILTIN_SOURCE_PATTERN.fullmatch(name):
        return False
    try:
        source = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        return False
    if isinstance(source, BasePolicy):  # A network from the zoo, whose class is SB3's.
        return True
    module_name = getattr(getattr(source, "func", source), "__module__", None) or ""
    return module_name.startswith(("lispr_wrappers.envs.", Source.__module__)) and source is not Source


def open_agent(
    name: str | Path,
    source: str | Sequence[str] | None = None,
    env: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    is_safe: str | None = None,
) -> LoadedAgent:
    """Loads an agent. Of the names in its files, only this package's sources and registered envs are resolved.

    Args:
        name: See `find_agent`.
        source: Its source as `module:attr` or a model file, or a list of them.
        env: An env id, if not the one that it was trained on.
        env_kwargs: Overrides the stored arguments of the env, such as those that a push redacted.
        is_safe: Its safety check as `module:attr`, if it was trained with one.
    """
    if not isinstance(env_kwargs or {}, Mapping):
        raise ValueError(f"Expected env_kwargs to be a mapping such as {{gravity: 9.8}}, got {env_kwargs!r:.200}.")
    agent = load_named_agent(name)
    info = agent.info
    defaults = {"env": info.env_id or "", "source": info.source_name, "env_kwargs": info.env_kwargs}
    recipe = StoredRecipe.model_validate(defaults | (info.recipe or {}))
    if not source and not all(map(_is_builtin_source, as_list(recipe.source))):
        raise ValueError(
            f"The agent in {name} was trained with the source {recipe.source!r}. A source is code, and is never "
            "loaded from a name in an agent's files: pass --source module:attr, or --source FILE for a model."
        )
    if env is None and (recipe.env_kwargs is None or ":" in recipe.env):
        raise ValueError(
            f"The env of the agent in {name} ({recipe.env!r}) cannot be rebuilt without your code. Register it with "
            "any wrappers and pass --env module:Name-v0, or call evaluate(policy, make_env) in Python."
        )
    is_same_env = env is None or env.rpartition(":")[2] in (recipe.env.rpartition(":")[2], info.env_id)
    with report_malformed_manifest(name):
        arguments = arguments_from_json(recipe.env_kwargs or {}, {}) if is_same_env else {}
        arguments = {**arguments, **(env_kwargs or {})}
    if info.comparison is None and recipe.evidence:  # Format 1 stored it only in the recipe.
        fields = {name: value for name, value in recipe.evidence.items() if name in Comparison.model_fields}
        agent = agent._replace(info=info.model_copy(update={"comparison": Comparison.model_validate(fields)}))
    policy = MainPolicy(agent, as_list(source or recipe.source), import_safety_check(is_safe) if is_safe else None)
    with report_malformed_manifest(name):
        policy.check_sources()
    return LoadedAgent(policy, env or recipe.env, arguments, min(recipe.evaluation_envs, MAX_ENV_COUNT))


def evaluate_agent(
    path: str | Path,
    source: str | Sequence[str] | None = None,
    env: str | None = None,
    episodes: int | None = None,
    seed: int = FIRST_SEED,
    comparison: Comparison | Mapping[str, Any] | None = None,
    envs: int | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    is_safe: str | None = None,
) -> Evaluation:
    """`evaluate`, for the agent that `open_agent` returns.

    `comparison` is by default the one of its training, and a mapping overrides single fields of that. `envs` is by
    default its recipe's `evaluation_envs`. With 1, all episodes run in a single env instance.
    """
    agent = open_agent(path, source, env, env_kwargs, is_safe)
    if not isinstance(comparison, Comparison):
        comparison = Comparison.model_validate(dict(agent.policy.info.comparison or {}) | dict(comparison or {}))
    if (env_count := envs or agent.envs) > 1:
        return evaluate(agent.policy, agent.make_env, episodes, seed, comparison, env_count)
    with closing(agent.make_env()) as single_env:
        return evaluate(agent.policy, single_env, episodes, seed, comparison)
