import json
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

import lispr_wrappers
from lispr_wrappers import Settings, open_agent
from lispr_wrappers.cli import main

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def read_page(name):
    return PAGES[name].read_text(encoding="utf-8")


def find_code_blocks(name, language=r"\w+"):
    return re.findall(rf"```({language})\n(.*?)```", read_page(name), re.DOTALL)


@pytest.mark.parametrize("name", [name for name in PAGES if find_code_blocks(name, "python") and name != "tutorial.md"])
def test_python_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for base in (OffPolicyAlgorithm, OnPolicyAlgorithm):

        def learn_briefly(self, total_timesteps, learn=base.learn, **arguments):
            return learn(self, 120, **arguments)

        monkeypatch.setattr(base, "learn", learn_briefly)
    namespace = {}
    for _, code in find_code_blocks(name, "python"):
        exec(code, namespace)
    if "env" in namespace:
        observation, _ = namespace["env"].reset(seed=0)
        assert observation in namespace["env"].observation_space
    elif "lispr" in namespace:  # The other pages have their own assertions.
        assert namespace["lispr"].true_steps == namespace["model"].num_timesteps > 0


def iterate_steps(name):
    """Write a page's files to the working directory, and yield its commands and scripts, all with short budgets."""
    for language, block in find_code_blocks(name):
        code = block.replace("6000", "300").replace("2000", "240").replace("range(50)", "range(3)")
        if file_name := re.match(r"# (\w+\.\w+)\n", code):
            Path(file_name[1]).write_text(code)
        elif language == "sh":
            yield from map(shlex.split, code.splitlines())
        else:
            yield code


def run_lispr(*arguments):
    episode_option = ["--episodes", "2"] if arguments[0] in ("train", "evaluate", "report") else []
    result = CliRunner().invoke(main, [*arguments, *episode_option, "--json"])
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    sys.modules.pop("my_controller", None)
    yield
    sys.modules.pop("my_controller", None)


@pytest.mark.usefixtures("hub", "working_directory", "quick_fit")
def test_tutorial_runs():
    steps = iterate_steps("tutorial.md")
    outputs = [exec(step, {}) if isinstance(step, str) else run_lispr(*step[1:]) for step in steps]
    _, _, evaluation, *_, downloaded_evaluation = outputs
    assert downloaded_evaluation == evaluation
    settings = open_agent(
        "agent", "my_controller:LevelController", is_safe="my_controller:is_safe"
    ).policy.info.settings
    assert (settings.max_deviation, settings.has_safety_check) == ((2, 2), True)
    assert "pump 2" in Path("report.html").read_text(encoding="utf-8")


@pytest.mark.usefixtures("working_directory")
def test_rl_zoo3_configuration_trains_an_agent():
    *_, command = iterate_steps("training.md")
    subprocess.run([sys.executable, *command[1:], "--log-interval=1", "--n-timesteps=420"], check=True)
    assert (
        run_lispr("evaluate", "agent", "--source", "lispr_wrappers.envs.classic:overeager_swing_up")["verdict"]
        == "identical"
    )
    (event_file,) = Path("boards").rglob("events*")
    assert {"lispr/source_share", "eval/mean_reward"} <= set(
        EventAccumulator(str(event_file)).Reload().Tags()["scalars"]
    )


def test_api_reference_is_up_to_date():
    assert runpy.run_path(ROOT / "docs" / "write_api.py")["render_page"]() == read_page("api.md")


def test_api_reference_lists_every_public_name():
    assert sorted(re.findall(r"(?m)^### `(\w+)`", read_page("api.md"))) == sorted(lispr_wrappers.__all__)


def find_anchors(path):
    headings = re.findall(r"(?m)^#+ (.+)", path.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", read_page(name)):
        path = PAGES[name].parent / target if target else PAGES[name]
        assert path.exists()
        assert not anchor or anchor in find_anchors(path), target


def test_every_setting_is_documented():
    undocumented = {name for name in Settings.model_fields if f"| `{name}` |" not in read_page("settings.md")}
    assert undocumented == {"recovers", "extends_spaces", "has_safety_check"}  # The wrapper sets these.


def test_architecture_lists_every_package():
    packages = {path.parent.name for path in (ROOT / "lispr_wrappers").glob("*/__init__.py")} - {"zoo"}
    assert set(re.findall(r"(?m)^\| \d+ \| `(\w+)`", read_page("architecture.md"))) == packages
