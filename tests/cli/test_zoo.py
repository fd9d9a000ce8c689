import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard, file_download
from typer.testing import CliRunner

from lispr_wrappers import Recipe, evaluate_agent, open_agent, zoo_agents
from lispr_wrappers.cli import main
from lispr_wrappers.publishing import hub as hub_module
from lispr_wrappers.publishing.card import build_model_card
from lispr_wrappers.recipes.zoo import get_zoo_directories

NAMES = list(get_zoo_directories())


def run_command(*arguments):
    result = CliRunner().invoke(main, [*map(str, arguments), "--json"])
    return json.loads(result.stdout) if result.stdout else result.stderr


def test_the_zoo_is_listed_and_small():
    assert [agent["name"] for agent in run_command("zoo", "list")] == NAMES
    assert "crippled-lander" in NAMES
    assert (
        sum(file.stat().st_size for directory in get_zoo_directories().values() for file in directory.iterdir()) < 25e6
    )
    assert "Did you mean 'crippled-lander'" in run_command("evaluate", "cripled-lander")


@pytest.mark.parametrize("agent", zoo_agents(), ids=NAMES)
def test_agent_outperforms_its_source_and_reproduces_its_card(agent):
    name, info = agent["name"], open_agent(agent["name"]).policy.info
    assert info.evaluation["verdict"]["answer"] in ("better", "not worse")
    stored_recipe = Recipe.model_validate(info.recipe)
    recipe = Recipe.load(name, seed=stored_recipe.seed)
    if info.run_id is None:  # In format 1, test episodes had other defaults and came on top of the steps.
        recipe = recipe.changed({"evidence": stored_recipe.evidence, "steps": stored_recipe.steps})
    assert stored_recipe == recipe
    assert (get_zoo_directories()[name] / "README.md").read_text(encoding="utf-8") == build_model_card(info, name)
    scores = evaluate_agent(name, episodes=10, seed=7).policy
    error = max(info.evaluation["policy"]["std_return"], scores.std_return) * (1 / 10 + 1 / 100) ** 0.5
    assert scores.mean_return == pytest.approx(agent["policy_return"], abs=3 * error)


def test_card_recipe_round_trips_and_reports_a_missing_learner(tmp_path):
    info = open_agent(NAMES[0]).policy.info
    recipe = Recipe.load(NAMES[0], settings={"threshold": float("inf"), "harm_limit": None})
    recipe = recipe.changed({"evidence": None, "env_kwargs": {"gains": {1: (2, None)}, "mode": "off"}})
    card = build_model_card(info.model_copy(update={"recipe": recipe.to_json()}), "local", has_learner=False)
    (tmp_path / "recipe.yaml").write_text(card.partition("```yaml")[2].partition("```")[0])
    assert Recipe.load(tmp_path / "recipe.yaml") == recipe
    assert "that source alone" in card


def test_card_escapes_names():
    info = open_agent(NAMES[0]).policy.info
    info = info.model_copy(update={"env_id": "<b>|x", "recipe": info.recipe | {"source": "a:b\n```\n; rm x"}})
    card = build_model_card(info, "user/agent")
    assert r"\<b\>\|x" in card
    assert "````sh\nlispr evaluate user/agent --source 'a:b\n```\n; rm x'\n````" in card


def test_push_uploads_only_the_agent_and_pull_restores_it(hub, tmp_path):
    shutil.copytree(get_zoo_directories()[NAMES[0]], "local")
    (tmp_path / "local" / "secrets.txt").write_text("not for the Hub")
    first = run_command("zoo", "push", "local", "user/agent")["revision"]
    (weights,) = (path.name for path in (tmp_path / "local").glob("*.safetensors"))
    assert set(hub.commits[first]) == {".gitattributes", "README.md", "manifest.json", weights}
    assert hub.private
    assert ModelCard(hub.commits[first]["README.md"].decode()).data.library_name == "lispr-wrappers"

    assert "--overwrite" in run_command("zoo", "push", NAMES[1], "user/agent")
    assert hub.head == first
    second = run_command("zoo", "push", NAMES[1], "user/agent", "--overwrite")["revision"]
    assert weights not in hub.commits[second]
    hub.commits[second]["model.pkl"] = b"never fetched"
    assert run_command("zoo", "pull", "user/agent")["revision"] == second
    assert run_command("zoo", "pull", f"user/agent@{first}", "--out", "pulled") == {"out": "pulled", "revision": first}
    assert (tmp_path / "pulled" / weights).read_bytes() == (tmp_path / "local" / weights).read_bytes()
    assert "already holds an agent" in run_command("zoo", "pull", "user/agent", "--out", "pulled")
    assert run_command("evaluate", "user/agent", "--episodes", 1) == run_command("evaluate", NAMES[1], "--episodes", 1)
    assert "model.pkl" not in hub.downloads


@pytest.mark.parametrize("fault", ["weights", "path"])
def test_a_tampered_agent_is_refused(hub, tmp_path, fault):
    files = hub.commits[run_command("zoo", "push", NAMES[0], "user/agent")["revision"]]
    if fault == "weights":
        files[next(name for name in files if name.endswith("safetensors"))] += b"0"
    else:
        files["manifest.json"] = files["manifest.json"].replace(b'"weights.safetensors"', b'"/../../x.y"')
    assert {"weights": "altered", "path": "no file of"}[fault] in run_command(
        "zoo", "pull", "user/agent", "--out", "pulled"
    )
    assert not (tmp_path / "pulled").exists()


@pytest.mark.parametrize(("file", "message"), [("README.md", "other than an agent"), ("manifest.json", "its kind is")])
def test_another_kind_of_repository_is_not_overwritten(hub, file, message):
    hub.commits[hub.head][file] = b"{}"
    assert message in run_command("zoo", "push", NAMES[0], "user/agent")
    assert len(hub.commits) == 1


def test_mistyped_directory_is_not_resolved_on_the_hub(hub, tmp_path):
    (tmp_path / "user").mkdir()
    assert "no manifest.json" in run_command("evaluate", "user/agent")
    assert "404" in run_command("evaluate", "nobody/agent")


def copy_agent(recipe_changes=(), **info_changes):
    """Copies the zoo's pendulum agent to `local`, with changes to its manifest."""
    path = Path(shutil.copytree(get_zoo_directories()["pendulum"], "local")) / "manifest.json"
    manifest = json.loads(path.read_bytes())
    manifest["info"] |= info_changes | {"recipe": manifest["info"]["recipe"] | dict(recipe_changes)}
    path.write_text(json.dumps(manifest))


def test_push_redacts_credentials_and_local_paths(hub):
    secrets = {"url": "opc://u:SECRET@plant", "pin": 77, "number": 918273645, "headers": {"SECRET": True}}
    arguments, source = secrets | {"g": 9.0, "gains": [1, 2.5]}, "/home/SECRET/model.zip"
    hyperparameters = {"tensorboard_log": "/home/SECRET"}
    recipe = {"env_kwargs": arguments, "source": source, "logs": "SECRET.csv", "hyperparameters": hyperparameters}
    copy_agent(recipe, env_kwargs=arguments, source_name=source)
    run_command("zoo", "push", "local", "user/agent")
    files = hub.commits[hub.head]
    assert not [name for name, content in files.items() if b"SECRET" in content or b"918273645" in content]
    info = json.loads(files["manifest.json"])["info"]
    assert info["env_kwargs"] == info["recipe"]["env_kwargs"] == arguments | dict.fromkeys(secrets, "<redacted>")
    assert info["source_name"] == "model.zip"
    assert "--source" in run_command("evaluate", "user/agent")
    run_command("zoo", "push", "local", "user/agent", "--no-redact")
    assert b"SECRET" in hub.commits[hub.head]["manifest.json"]


def test_redacted_env_argument_must_be_passed_again(hub):
    copy_agent({"env_kwargs": {"g": 1001}})
    run_command("zoo", "push", "local", "user/agent")
    assert "env_kwargs.g was redacted" in run_command("evaluate", "user/agent")
    expected = run_command("evaluate", "local", "--episodes", 1)
    assert run_command("evaluate", "user/agent", "--episodes", 1, "--env-kwargs", "g: 1001") == expected


def test_local_path_that_cannot_be_removed_stops_the_push(hub):
    copy_agent({"hyperparameters": {"policy_kwargs": {"features_extractor_kwargs": {"weights": "/home/me/w.pt"}}}})
    assert "weights holds a local path" in run_command("zoo", "push", "local", "user/agent")
    assert hub.private is None


@pytest.mark.parametrize(
    ("private", "flags", "message"), [(False, [], "is public"), (True, ["--public"], "is private")]
)
def test_push_to_a_repository_with_the_other_visibility_is_refused(hub, private, flags, message):
    hub.private = private
    assert message in run_command("zoo", "push", "pendulum", "user/agent", "--overwrite", *flags)
    assert (len(hub.commits), hub.private) == (1, private)
    assert (
        run_command("zoo", "push", "pendulum", "user/agent", *([] if private else ["--public"]))["revision"] == hub.head
    )


def test_card_is_regenerated_unless_it_was_edited(hub):
    run_command("zoo", "push", "pendulum", "user/agent")
    copy_agent(steps=123_456)
    run_command("zoo", "push", "local", "user/agent")
    assert b"123,456" in hub.commits[hub.head]["README.md"]
    hub.commits["1" * 40] = hub.commits[hub.head] | {"README.md": b"edited"}
    run_command("zoo", "push", "pendulum", "user/agent")
    assert (len(hub.commits), hub.commits[hub.head]["README.md"]) == (5, b"edited")
    run_command("zoo", "push", "pendulum", "user/agent", "--overwrite")
    assert b"LISPR" in hub.commits[hub.head]["README.md"]


def test_push_does_not_check_a_stale_cached_card(hub, monkeypatch):
    for _ in range(2):  # The second push caches the manifest and the card.
        run_command("zoo", "push", "pendulum", "user/agent")
    hub.commits["1" * 40] = hub.commits[hub.head] | {"README.md": b"edited"}
    failed_metadata = (None, None, None, None, None, OSError("HEAD failed"))
    monkeypatch.setattr(file_download, "_get_metadata_or_catch_error", lambda **_: failed_metadata)
    copy_agent(steps=123_456)
    run_command("zoo", "push", "local", "user/agent")
    assert hub.commits[hub.head]["README.md"] == b"edited"


def test_push_reports_files_that_the_remote_gitignore_excludes(hub, monkeypatch):
    def ignore_weights(_api, *, additions, **_):
        for addition in additions:
            addition._upload_mode, addition._should_ignore = "regular", addition.path_in_repo.endswith("safetensors")

    run_command("zoo", "push", NAMES[0], "user/agent")
    hub.commits["1" * 40] = hub.commits[hub.head] | {".gitignore": b"*.safetensors"}
    monkeypatch.setattr(HfApi, "preupload_lfs_files", ignore_weights)
    assert ".gitignore" in run_command("zoo", "push", NAMES[1], "user/agent", "--overwrite")


def test_commit_during_a_push_is_not_overwritten(hub, monkeypatch):
    def commit_concurrently(*arguments):
        hub.commits["1" * 40] = {"README.md": b"concurrent"}
        return build_model_card(*arguments)

    monkeypatch.setattr(hub_module, "build_model_card", commit_concurrently)
    assert "412" in run_command("zoo", "push", "pendulum", "user/agent")
    assert hub.head == "1" * 40


@pytest.mark.parametrize(
    ("recipe_changes", "message"),
    [
        ({"source": "model.zip"}, "--source"),
        ({"source": "lispr_wrappers.envs.classic:np"}, "--source"),
        ({"source": 5}, "source"),
        ({"evaluation_envs": "many"}, "evaluation_envs"),
        ({"env_kwargs": {"g": {"$tuple": 1}}}, "manifest"),
    ],
)
def test_stored_recipe_cannot_load_code_or_cause_a_traceback(recipe_changes, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_agent(recipe_changes)
    assert message in run_command("evaluate", "local")


def test_agent_without_a_stored_comparison_uses_the_evidence_of_its_recipe(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    copy_agent({"evidence": {"tolerance": 7, "return_range": None, "share": 0.5}}, comparison=None)
    assert run_command("evaluate", "local", "--episodes", 1)["test"]["tolerance"] == 7
