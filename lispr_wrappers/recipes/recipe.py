"""A recipe: an env, a source, a learner and a step budget, as YAML."""

import json
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import gymnasium as gym
import torch
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, field_validator, model_validator
from sb3_contrib import QRDQN, TQC, TRPO, CrossQ, MaskablePPO, RecurrentPPO
from stable_baselines3 import A2C, DDPG, DQN, PPO, SAC, TD3
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.recipes.environments import make_env
from lispr_wrappers.recipes.hyperparameters import (
    convert_hyperparameters,
    get_hyperparameter_names,
    make_action_noise,
    parse_strings,
)
from lispr_wrappers.recipes.parameters import check_names, check_value, get_parameter_types, parse_scalar
from lispr_wrappers.recipes.rl_zoo import translate_recipe
from lispr_wrappers.safety.trial import Evidence
from lispr_wrappers.sources.adapters.registry import add_working_directory_to_path
from lispr_wrappers.sources.pool import resolve_sources
from lispr_wrappers.sources.source import ResolvedSource, Source
from lispr_wrappers.storage.serialization import arguments_from_json, value_to_json
from lispr_wrappers.storage.yaml_files import EMPTY, MAX_FILE_BYTES, parse_yaml, replace_empty
from lispr_wrappers.tabular.q_lambda import QLambda
from lispr_wrappers.wrappers.recovery import RecoveryWrapper
from lispr_wrappers.wrappers.student import StudentWrapper

ALGORITHMS: dict[str, Any] = {
    algorithm.__name__: algorithm
    for algorithm in (SAC, TD3, DDPG, DQN, TQC, QRDQN, CrossQ, PPO, A2C, TRPO, RecurrentPPO, MaskablePPO)
}
ZOO_DIRECTORIES = "recipes", "suite", "held-out", "paper", "ablation", "several"
LEARNERS = ALGORITHMS | {"QLambda": QLambda}
ALGORITHM_ALIASES = {name.lower(): name for name in LEARNERS} | {"ppo_lstm": "RecurrentPPO"}
HYPERPARAMETER_NAMES = {name for algorithm in ALGORITHMS.values() for name in get_hyperparameter_names(algorithm)}
WRAPPERS = {"student": StudentWrapper, "recovery": RecoveryWrapper}


def list_zoo_recipes() -> dict[str, Traversable]:
    """The installed recipes by name. A benchmark task's name starts with its directory, as in `suite/pendulum`."""
    recipe_files = {
        f"{directory}/{file.name}".removeprefix("recipes/").removesuffix(".yaml"): file
        for directory in ZOO_DIRECTORIES
        for file in (files("lispr_wrappers.zoo") / directory).iterdir()
    }
    return dict(sorted(recipe_files.items()))


def use_threads(threads: int) -> None:
    """Configures torch in a process that only runs this package's training."""
    torch.set_num_threads(threads)
    # Validation takes a tenth of a small learner's time, and the wrappers check every action.
    torch.distributions.Distribution.set_default_validate_args(False)


def import_safety_check(name: str) -> Callable[..., Any]:
    """The `is_safe` function with the name `module:attr`."""
    add_working_directory_to_path()
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"Cannot import is_safe {name!r} from {Path.cwd()}: {error}. Expected module:attr.") from error


def _decode_value(value: Any) -> Any:
    try:
        return arguments_from_json(value, {})
    except (TypeError, LookupError) as error:
        raise ValueError(f"Malformed tagged value: {error}") from error


T = TypeVar("T")
# A field whose values keep their types through JSON, such as integer keys, tuples and infinities.
Lossless = Annotated[T, BeforeValidator(_decode_value), PlainSerializer(value_to_json, when_used="json")]


class Recipe(BaseModel):
    """One training run. `env`, `source`, `algo` and `steps` are required.

    Unknown keys, repeated keys and wrong types are refused. An empty value selects the default, and `null` disables a
    feature. `yes`, `no`, `on` and `off` are booleans for a boolean parameter; for an untyped parameter, write `true` or
    `false`, or quote the string. A file may have 128 KiB and 16 nesting levels, and 256 KiB with its aliases expanded.

    rl_zoo3's `n_timesteps`, `lin_3e-4`, `noise_type`, `noise_std` and `"dict(...)"` are accepted, as are
    hyperparameters at the top level or under the env's id. Its `env_wrapper`, `frame_stack` and `callback` are refused.

    Attributes:
        env: A Gymnasium id. The source's module is imported first, so it can register the env.
        source: `module:attr` or the path of a model file, or a list of them.
        algo: The name of an SB3 or sb3-contrib algorithm.
        steps: The budget of env steps, including test episodes.
        wrapper: `student` or `recovery`.
        preset: The wrapper's preset.
        settings: Fields of `Settings`.
        evidence: Fields of `Evidence`, or `null` for no test episodes.
        hyperparameters: Arguments of the algorithm. A class is given by name, as in `activation_fn: Tanh`.
            `action_noise` is a standard deviation, or `{sigma, theta}` for Ornstein-Uhlenbeck noise.
        env_kwargs: Arguments of `gymnasium.make`.
        n_envs: The number of training envs, which run in a `DummyVecEnv`.
        normalize: `true`, or arguments of `VecNormalize`.
        store_size: The number of transitions in G's buffer.
        checkpoint_every: Env steps between checkpoints.
        evaluation_envs: The number of envs in the final comparison. With 1 it reuses the training env.
        policy: The name of an SB3 policy. By default it follows the observation space.
        is_safe: The safety check, as `module:attr`.
        logs: The path of a log, or the fields of a `LogTable`.
        observation_names: A report label such as `level 1 (cm)` for each element of the flattened observation, except
            those of images and of arrays with more than 1,024 elements.
        action_names: The same for the action.
        solved: For benchmarks, the return at which the task counts as solved.
        info_keys: For benchmarks, the entries of each episode's last `info` whose means are reported.
        methods: The default methods of a benchmark, with overrides of the recipe, as in
            `{lispr: , "lispr:harm_limit=null": , scratch: {steps: 1e6}}`.
        peers: Settings of baselines, as in `{residual: {scale: 1}}`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="strings", hide_input_in_errors=True)

    env: str
    source: str | Annotated[list[str], Field(min_length=1)]
    algo: str
    steps: int = Field(gt=0)
    seed: int = Field(default=0, ge=0, lt=2**31)
    wrapper: Literal["student", "recovery"] = "student"
    preset: str = "default"
    settings: Lossless[dict[str, Any]] = {}
    evidence: Evidence | None = Evidence()
    hyperparameters: Lossless[dict[str, Any]] = {}
    env_kwargs: Lossless[dict[str, Any]] = {}
    n_envs: int = Field(default=1, ge=1)
    normalize: Lossless[bool | dict[str, Any]] = False
    store_size: int | None = Field(default=None, ge=1)
    checkpoint_every: int = Field(default=10_000, ge=1)
    evaluation_envs: int = Field(default=1, ge=1, le=1024)
    policy: str | None = None
    is_safe: str | None = None
    logs: Lossless[str | dict[str, Any] | None] = None
    observation_names: list[str] = []
    action_names: list[str] = []
    solved: float | None = None
    info_keys: list[str] = []
    methods: Lossless[dict[str, dict[str, Any] | None]] = {}
    peers: Lossless[dict[str, dict[str, Any]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _normalize_keys(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        collections = [name for name, field in cls.model_fields.items() if isinstance(field.default, dict | list)]
        data = {key: value for key, value in data.items() if not (key in collections and value is None)}
        data = translate_recipe(data, HYPERPARAMETER_NAMES)
        check_names(data, cls.model_fields, "key")
        return data

    @field_validator("steps", "seed", "n_envs", "store_size", "checkpoint_every", "evaluation_envs", mode="before")
    @classmethod
    def _parse_integer(cls, value: Any) -> Any:
        if isinstance(parsed := parse_scalar(value), bool):
            raise ValueError(f"Expected an integer, got {value}.")
        return parsed

    @field_validator("evidence", mode="before")
    @classmethod
    def _parse_evidence_switch(cls, value: Any) -> Any:
        value = parse_scalar(value)
        return {} if value is True else None if value is False else value

    @field_validator("algo")
    @classmethod
    def _resolve_algorithm_name(cls, name: str) -> str:
        name = ALGORITHM_ALIASES.get(name.lower(), name)
        check_names([name], LEARNERS, "algorithm")
        return name

    @field_validator("hyperparameters", "normalize")
    @classmethod
    def _parse_strings(cls, value: Any) -> Any:
        return parse_strings(value)

    @model_validator(mode="after")
    def _check_arguments(self) -> "Recipe":
        check_names(self.settings, Settings.model_fields, "setting")
        convert_hyperparameters(self.algorithm, self.hyperparameters)
        if self.policy is not None and self.algo in ALGORITHMS:
            check_names([self.policy], self.algorithm.policy_aliases, f"policy of {self.algo}")
        if isinstance(self.normalize, dict):
            types = get_parameter_types(VecNormalize)
            check_names(self.normalize, types, "argument of VecNormalize")
            for name, value in self.normalize.items():
                check_value(f"normalize.{name}", value, types[name])
        return self

    @classmethod
    def load(cls, name: str | Path, **overrides: Any) -> "Recipe":
        """Reads a YAML file, or a zoo recipe by its name. Overrides that are `None` are ignored."""
        if not Path(name).is_file():
            check_names([str(name)], list_zoo_recipes(), "recipe file or zoo recipe")
        with (Path(name) if Path(name).is_file() else list_zoo_recipes()[str(name)]).open("rb") as file:
            data = parse_yaml(file.read(MAX_FILE_BYTES + 1), str(name))
        if not isinstance(data, dict):
            raise ValueError(f"Expected {name} to hold the keys env, source, algo and steps, got {data!r:.200}.")
        for key, default in (("methods", None), ("peers", {})):  # An entry without a value selects that method.
            if isinstance(data.get(key), dict):
                data[key] = {method: default if value is EMPTY else value for method, value in data[key].items()}
        data = translate_recipe(replace_empty(data, delete_keys=True), HYPERPARAMETER_NAMES)
        return cls.model_validate(data | {key: value for key, value in overrides.items() if value is not None})

    def to_json(self) -> dict[str, Any]:
        """JSON data from which `model_validate` restores every value exactly."""
        return json.loads(self.model_dump_json())

    def changed(self, changes: Mapping[str, Any]) -> "Recipe":
        """A validated copy with other values. `settings` and `hyperparameters` are updated key by key."""
        merged = {key: getattr(self, key) | changes[key] for key in ("settings", "hyperparameters") if key in changes}
        return Recipe.model_validate(dict(self) | dict(changes) | merged)

    @property
    def algorithm(self) -> Any:
        """The learner's class."""
        return LEARNERS[self.algo]

    def make_sources(self) -> tuple[ResolvedSource, ...]:
        """Imports the sources."""
        return resolve_sources(self.source)

    def make_env(self) -> gym.Env:
        """The plain env."""
        return make_env(self.env, self.env_kwargs)

    def make_training_env(self, wrap: Any = None) -> VecEnv:
        """The envs that the learner trains in, each wrapped by `wrap(env, sources)`, or by default for LISPR."""
        sources = self.make_sources()
        arguments = self.settings | ({"is_safe": import_safety_check(self.is_safe)} if self.is_safe else {})

        def wrap_for_lispr(env: gym.Env, sources: Sequence[Source]) -> gym.Env:
            return WRAPPERS[self.wrapper](env, sources, self.preset, **arguments)

        wrap = wrap or wrap_for_lispr
        env = make_vec_env(self.make_env, self.n_envs, wrapper_class=lambda env: wrap(env, sources))
        if self.normalize is False:
            return env
        options = {} if self.normalize is True else self.normalize
        return VecNormalize(env, **{"gamma": self.hyperparameters.get("gamma", 0.99)} | options)

    def make_model(self, env: VecEnv, policy: Any = None, **policy_arguments: Any) -> Any:
        """An untrained learner, by default with the recipe's `policy` or the one for the env's observation space."""
        if self.algorithm is QLambda:
            raise ValueError("QLambda gives a table, not an agent to save. Run it with `lispr bench`, or use DQN.")
        space = env.observation_space
        kind = "MultiInput" if isinstance(space, gym.spaces.Dict) else "Cnn" if is_image_space(space) else "Mlp"
        policy = policy or self.policy or kind + ("LstmPolicy" if self.algorithm is RecurrentPPO else "Policy")
        arguments = convert_hyperparameters(self.algorithm, self.hyperparameters)
        if arguments.get("action_noise") is not None:
            arguments["action_noise"] = make_action_noise(arguments["action_noise"], env.action_space)
        if policy_arguments:
            arguments["policy_kwargs"] = (arguments.get("policy_kwargs") or {}) | policy_arguments
        try:
            return self.algorithm(policy, env, seed=self.seed, **arguments)
        except (AssertionError, TypeError, KeyError, RuntimeError) as error:  # SB3's and torch's argument checks.
            raise ValueError(f"Cannot build {self.algo} for {self.env}: {error}") from error
