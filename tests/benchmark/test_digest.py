import sys
from pathlib import Path

import gymnasium as gym
import pytest
import stable_baselines3

import lispr_wrappers
from lispr_wrappers import Recipe, bench, tune
from lispr_wrappers.benchmark.dependencies import list_data_files
from lispr_wrappers.benchmark.digest import TaskCode, list_method_code

FILES = {
    "user_source.py": 'from user_package import gains\nSCALE = int(open("scale.txt").read())\n'
    "def act(_):\n    return SCALE * gains.GAIN\n",
    "user_package/__init__.py": "",
    "user_package/gains.py": "from .units import UNIT\nGAIN = UNIT\n",
    "user_package/units.py": "UNIT = 1\n",
    "user_package/unused.py": "",
    "user_env.py": 'import gymnasium\ngymnasium.register("User-v0", "user_plant:Plant")\n',
    "user_plant.py": "MASS = 1\n",
    "scale.txt": "1",
    "map.txt": "1",
    "credentials.json": "{}",
}
RECIPE = Recipe(env="Corridor-v0", source="user_source:act", algo="DQN", steps=10)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    import toy  # noqa: F401  Registers Corridor-v0.

    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    gym.registry.pop("User-v0", None)
    for name in [name for name in sys.modules if name.startswith("user_")]:
        del sys.modules[name]


def run_benchmark(seeds=(0,), method="scratch", recipe=RECIPE):
    return bench({"task": recipe}, "out", [method], seeds)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("user_source.py", "def act(_):\n    return 20\n", 20),
        ("user_package/units.py", "UNIT = 20\n", 20),
        ("scale.txt", "20", 20),
        ("user_package/units.py", '"""A docstring."""\nUNIT = 1  # A comment.\n', 1),
        ("user_package/unused.py", "UNIT = 20\n", 1),
    ],
)
def test_a_job_runs_again_only_if_its_source_changed(name, text, expected, executed_jobs):
    run_benchmark()
    Path(name).write_text(text)
    (row,) = run_benchmark()
    assert (row.final_return.mean, row.stale, len(executed_jobs)) == (expected, None, 1 + (expected != 1))


def test_tune_does_not_reuse_a_stale_run(executed_jobs):
    tune({"task": RECIPE}, "out", ["scratch"], [0])
    Path("scale.txt").write_text("20")
    assert tune({"task": RECIPE}, "out", ["scratch"], [0])[0].mean_return == (0 + 20) / 2


def test_versions_never_share_a_row(executed_jobs):
    run_benchmark([0, 1])
    Path("scale.txt").write_text("20")
    current, stale = run_benchmark([1, 2])
    assert [(row.seeds, row.final_return.mean) for row in (current, stale)] == [(2, 20), (2, 1)]
    assert stale.stale.startswith("other code")
    assert stale.label in Path("out/table.md").read_text()


def test_runs_with_other_settings_are_labelled(executed_jobs):
    run_benchmark([0], "lispr")
    rows = run_benchmark([1], "lispr", RECIPE.changed({"settings": {"dwell": 2}}))
    assert [row.label for row in rows] == ["lispr", "lispr (other settings)"]


@pytest.mark.parametrize("name", ["user_plant.py", "map.txt"])
def test_the_digest_covers_the_env(name):
    recipe = RECIPE.changed({"env": "user_env:User-v0", "env_kwargs": {"map_file": "map.txt"}})
    digest = TaskCode(recipe).compute_digest([])
    Path(name).write_text("MASS = 20")
    assert TaskCode(recipe).compute_digest([]) != digest


def test_only_required_files_are_uploaded():
    recipe = RECIPE.changed({"env": "user_env:User-v0", "env_kwargs": {"map_file": "map.txt"}})
    assert TaskCode(recipe).local_files == set(map(Path, FILES.keys() - {"credentials.json", "user_package/unused.py"}))


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("gating/gate.py", {"lispr"}),
        ("benchmark/baselines/jump_start.py", {"jump-start"}),
        ("evaluation/rollouts.py", {"lispr", "jump-start", "scratch"}),
        ("benchmark/analysis/report.py", set()),
    ],
)
def test_a_package_edit_affects_only_the_methods_that_run_it(file, expected, monkeypatch):
    before = {method: list_method_code(method) for method in ("lispr", "jump-start", "scratch")}
    edited, read_bytes = Path(lispr_wrappers.__file__).parent / file, Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read_bytes(path) + b"print()" * (path == edited))
    assert {method for method, code in before.items() if list_method_code(method) != code} == expected


def test_the_digest_covers_the_sb3_version(executed_jobs, monkeypatch):
    run_benchmark()
    monkeypatch.setattr(stable_baselines3, "__version__", "0")
    run_benchmark()
    assert len(executed_jobs) == 2


@pytest.mark.parametrize("source", ["model.zip", "model"])
def test_a_model_file_is_hashed_and_uploaded(source):
    recipe, digests = Recipe(env="CartPole-v1", source=source, algo="DQN", steps=10), set()
    for seed in range(2):
        stable_baselines3.A2C("MlpPolicy", "CartPole-v1", policy_kwargs={"net_arch": []}, seed=seed).save("model")
        digests |= {TaskCode(recipe).compute_digest([]) for _ in range(2)}
    assert (len(digests), TaskCode(recipe).local_files) == (2, {Path("model.zip")})


def test_a_model_with_normalization_statistics_names_two_files():
    Path("model.zip").touch()
    assert list_data_files(Path(), " model.zip+scale.txt") == [Path("model.zip"), Path("scale.txt")]
