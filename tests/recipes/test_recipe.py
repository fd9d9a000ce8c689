import datetime
import math

import gymnasium as gym
import pytest
import torch
from toy import Clock

from lispr_wrappers import Evidence, Recipe
from lispr_wrappers.recipes.recipe import list_zoo_recipes

REQUIRED_KEYS = "env: Pendulum-v1\nsource: toy:idle\nalgo: sac\nsteps: 1e6\n"


@pytest.fixture
def load_recipe(tmp_path):
    def write_and_load(text, encoding="utf-8", **overrides):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return Recipe.load(tmp_path / "recipe.yaml", **overrides)

    return write_and_load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_number_formats_and_encodings(load_recipe, encoding, newline):
    text = REQUIRED_KEYS + "hyperparameters:\n  learning_rate: 3e-4\n  buffer_size: 1e3\n  learning_starts: 1_000\n"
    recipe = load_recipe(text.replace("\n", newline), encoding)
    model = recipe.make_model(recipe.make_training_env())
    assert (recipe.steps, model.learning_rate, model.buffer_size, model.learning_starts) == (10**6, 3e-4, 1000, 1000)


def test_names_and_lists_become_sb3_objects(load_recipe):
    text = "hyperparameters: {train_freq: [1, episode], action_noise: 0.1, policy_kwargs: {activation_fn: Tanh}}"
    recipe = load_recipe(REQUIRED_KEYS + text, algo="TD3", seed=None)
    model = recipe.make_model(recipe.make_training_env())
    assert (model.train_freq.unit.value, model.policy.activation_fn) == ("episode", torch.nn.Tanh)
    assert model.action_noise._sigma == [0.1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REQUIRED_KEYS + "sede: 1", "Did you mean 'seed'"),
        (REQUIRED_KEYS + "steps: 5", 'duplicate key "steps"'),
        (REQUIRED_KEYS + "settings: {treshold: 1}", "Did you mean 'threshold'"),
        (REQUIRED_KEYS + "hyperparameters: {gama: 1}", "Did you mean 'gamma'"),
        (REQUIRED_KEYS.replace("sac", "PP0"), "Did you mean 'PPO'"),
        (REQUIRED_KEYS.replace("1e6", "0.5"), "steps"),
        (REQUIRED_KEYS + "seed: !!python/name:os.getpid", "Cannot read"),
        ("", "keys env, source, algo and steps"),
        (REQUIRED_KEYS + "hyperparameters: {use_sde: maybe}", "use_sde to be of type bool"),
        (REQUIRED_KEYS + "hyperparameters: {gamma: yes}", "gamma to be of type float"),
        (REQUIRED_KEYS + "hyperparameters:\n  gamma: 0,99", "gamma to be of type float"),
        (REQUIRED_KEYS + "hyperparameters: {batch_size: 1.5}", "batch_size to be of type int"),
        (REQUIRED_KEYS + "hyperparameters: {learning_rate: lin_fast}", "learning_rate"),
        (REQUIRED_KEYS + "hyperparameters: {policy_kwargs: [64]}", "policy_kwargs to be a mapping"),
        (REQUIRED_KEYS + "hyperparameters: [64]", "hyperparameters"),
        (REQUIRED_KEYS + "policy_kwargs: dict(net_arch=open('file'))", "literals and class names"),
        (REQUIRED_KEYS + "policy_kwargs: dict(activation_fn=os.system)", "Unknown activation_fn"),
        (REQUIRED_KEYS + "policy: my.Policy", "Unknown policy"),
        (REQUIRED_KEYS + "n_timesteps: 5", "sets steps twice"),
        (REQUIRED_KEYS + "seed: yes", "Expected an integer"),
        (REQUIRED_KEYS + "seed: &a [*a, *a]", "recursive"),
        (REQUIRED_KEYS + "seed: " + "[" * 999, "nested deeper"),
        (
            REQUIRED_KEYS + "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
            "aliases",
        ),
        (REQUIRED_KEYS + "#" * 200_000, "larger than"),
        (REQUIRED_KEYS + "x" * 900 + ": 1", "Unknown key"),
    ],
    ids=lambda value: value[-30:],
)
def test_invalid_recipe_gets_a_short_error(load_recipe, text, message):
    with pytest.raises(ValueError, match=message) as raised:
        load_recipe(text)
    assert len(str(raised.value)) < 1000


def test_zoo_recipes_load_by_name():
    recipe = Recipe.load("crippled-lander")
    assert recipe.make_model(recipe.make_training_env()).batch_size == 128
    with pytest.raises(ValueError, match="Did you mean 'crippled-lander'"):
        Recipe.load("cripled-lander")


def test_a_hyperparameter_in_quotes_is_the_same_number():
    quoted = {"batch_size": "128", "learning_rate": "1e-3", "ent_coef": "auto_0.1", "tensorboard_log": "2027"}
    read = Recipe(env="Pendulum-v1", source="toy:idle", algo="SAC", steps=1, hyperparameters=quoted).hyperparameters
    assert read == quoted | {"batch_size": 128, "learning_rate": 0.001}
    assert type(read["batch_size"]) is int


def test_default_values_are_excluded_from_the_json_that_benchmarks_hash(load_recipe):
    assert set(load_recipe(REQUIRED_KEYS).model_dump(mode="json", exclude_defaults=True)) == {
        "env",
        "source",
        "algo",
        "steps",
    }


def test_every_zoo_recipe_round_trips_through_json():
    for recipe in map(Recipe.load, list_zoo_recipes()):
        assert Recipe.model_validate(recipe.to_json()) == recipe


@pytest.mark.parametrize(("word", "expected"), [("no", False), ("Off", False), ("'false'", False), ("YES", True)])
def test_yaml_1_1_booleans_in_hyperparameters(load_recipe, word, expected):
    text = f"hyperparameters: {{use_sde: {word}, target_kl: None, policy_kwargs: {{ortho_init: {word}}}}}"
    recipe = load_recipe(REQUIRED_KEYS + text, algo="PPO")
    model = recipe.make_model(recipe.make_training_env())
    assert (model.use_sde, model.policy.ortho_init, model.target_kl) == (expected, expected, None)


class Configurable(Clock):
    def __init__(self, mode: str, untyped=None, **arguments):
        super().__init__(**arguments)
        self.mode, self.untyped = mode, untyped


gym.register("Configurable-v0", Configurable)


def test_env_arguments_are_converted_by_parameter_type(load_recipe):
    def make_env(arguments):
        return load_recipe(f"{REQUIRED_KEYS}env_kwargs: {{mode: off, {arguments}}}", env="Configurable-v0").make_env()

    env = make_env("terminates: no, reward: '2.5', untyped: 'no'").unwrapped
    assert (env.mode, env.terminates, env.reward, env.untyped) == ("off", False, 2.5, "no")
    with pytest.raises(ValueError, match=r"untyped\.wind is no.*true or false"):
        make_env("untyped: {wind: no}")
    with pytest.raises(TypeError, match="tokn") as raised:
        make_env("tokn: SECRET")
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize("key", [name for name, field in Recipe.model_fields.items() if not field.is_required()])
def test_empty_section_means_its_defaults(load_recipe, key):
    assert load_recipe(f"{REQUIRED_KEYS}{key}:\n  # share: 0.5\n") == load_recipe(REQUIRED_KEYS)


def test_only_an_explicit_null_disables_a_setting(load_recipe):
    recipe = load_recipe(REQUIRED_KEYS + "evidence:\n  share:\nsettings:\n  harm_limit:\npeers:\n  prefill:\n")
    assert (recipe.evidence, recipe.settings, recipe.peers) == (Evidence(), {}, {"prefill": {}})
    recipe = load_recipe(REQUIRED_KEYS + "evidence: null\nsettings: {harm_limit: ~}\nhyperparameters: null")
    assert (recipe.evidence, recipe.settings, recipe.hyperparameters) == (None, {"harm_limit": None}, {})


RL_ZOO_ENTRIES = """
  n_timesteps: !!float 2e4
  policy: 'MlpPolicy'
  n_envs: 2
  normalize: "dict(norm_obs=True, norm_reward=False)"
  learning_rate: lin_4e-4
  noise_type: 'ornstein-uhlenbeck'
  noise_std: 0.5
  buffer_size: 100
  policy_kwargs: "dict(net_arch=dict(pi=[8], qf=[4]),
                       activation_fn=nn.Tanh, optimizer_class=RMSpropTFLike, optimizer_kwargs=dict(eps=1e-5))"
"""


@pytest.mark.parametrize("section", ["Pendulum-v1:", "hyperparameters:", ""])
def test_rl_zoo3_spellings(load_recipe, section):
    entries = RL_ZOO_ENTRIES if section else RL_ZOO_ENTRIES.replace("\n  ", "\n")
    recipe = load_recipe(f"env: Pendulum-v1\nsource: toy:idle\nalgo: td3\n{section}{entries}")
    model = recipe.make_model(recipe.make_training_env())
    assert (recipe.steps, model.n_envs, model.env.norm_obs, model.env.norm_reward) == (20_000, 2, True, False)
    assert [model.lr_schedule(remaining) for remaining in (1, 0.25)] == pytest.approx([4e-4, 1e-4])
    assert (model.policy.net_arch, model.policy.activation_fn) == ({"pi": [8], "qf": [4]}, torch.nn.Tanh)
    assert (model.action_noise._sigma[0], model.action_noise._theta) == pytest.approx((0.05, 0.0015))


def test_values_round_trip_through_json(load_recipe):
    recipe = load_recipe(REQUIRED_KEYS + "env_kwargs: {gains: {1: -.inf, '1': Infinity}, day: 2026-01-02, none: }")
    restored = Recipe.model_validate_json(recipe.model_dump_json())
    assert restored.env_kwargs == {
        "gains": {1: -math.inf, "1": "Infinity"},
        "day": datetime.date(2026, 1, 2),
        "none": None,
    }
