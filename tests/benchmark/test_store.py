import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lispr_wrappers import Recipe, bench
from lispr_wrappers.benchmark.runner import rebuild_report
from lispr_wrappers.benchmark.store import RunStore
from lispr_wrappers.cli import main

FORMAT1 = Path(__file__).parents[1] / "format1" / "results"
RECORDS = [json.loads(path.read_bytes()) for path in sorted(FORMAT1.glob("runs/*.json"))]
pytestmark = pytest.mark.usefixtures("no_plots")


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(FORMAT1, tmp_path / "results")


def test_format1_runs_are_migrated_without_loss(directory):
    RunStore(directory).load_runs()
    shutil.rmtree(directory / "runs")
    for run, record in zip(RunStore(directory).load_runs(), RECORDS, strict=True):
        job = record["job"]
        assert (run.configuration.method, run.seed, run.digest) == (job["method"], job["recipe"]["seed"], None)
        assert run.configuration.recipe["hyperparameters"] == job["recipe"]["hyperparameters"]
        measurements = {key: value for key, value in record.items() if key not in ("job", "curve")}
        assert run.model_dump(include=set(measurements)) == measurements
        for point, expected in zip(run.curve, record["curve"], strict=True):
            assert point.model_dump(include=set(expected)) == expected
    recipes = [line for line in (directory / "runs.jsonl").read_text().splitlines() if '"recipe":' in line]
    assert len(recipes) == len(set(recipes)) < len(RECORDS)


def test_report_only_covers_all_format1_runs_without_training(directory, executed_jobs):
    result = CliRunner().invoke(main, ["bench", "--out", str(directory), "--report-only", "--json"])
    rows = {(row["task"], row["method"]): row for row in json.loads(result.stdout)}
    assert (sum(row["seeds"] for row in rows.values()), executed_jobs) == (len(RECORDS), [])
    assert all("unknown code" in row["stale"] for row in rows.values())
    (record,) = (record for record in RECORDS if record["job"]["task"] == "several/best-alone")
    row = rows["several/best-alone", "lispr"]
    promotions = [point["main_since"] for point in record["curve"] if point["main"] >= row["mark"]]
    assert row["main_steps_to_mark"]["mean"] == promotions[0]


def test_unknown_recipe_fields_and_methods_stay_readable(tmp_path):
    job = RECORDS[0]["job"]
    recipe = job["recipe"] | {"removed_key": 1, "evidence": {"removed": 2}, "settings": {"removed": 3}}
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "run.json").write_text(
        json.dumps(RECORDS[0] | {"job": job | {"recipe": recipe, "method": "x"}})
    )
    (row,) = rebuild_report(tmp_path)
    assert (row.label, row.source) == ("x (other recipe, unknown code)", RECORDS[0]["source"])


def test_stored_baselines_appear_beside_new_runs_and_later_files_are_merged(tmp_path, executed_jobs):
    records = [record for record in RECORDS if record["job"]["method"] == "residual"]
    job = records[0]["job"]
    tasks = {job["task"]: Recipe.model_validate(job["recipe"] | {"evidence": None})}
    (tmp_path / "runs").mkdir()
    for count, record in enumerate(records, 1):
        (tmp_path / "runs" / f"{count}.json").write_text(json.dumps(record))
        rows = bench(tasks, tmp_path, ["lispr"], [100], evaluations=job["evaluations"], episodes=job["episodes"])
        assert [(row.label, row.seeds) for row in rows] == [("lispr", 1), ("residual (unknown code)", count)]
    assert len(executed_jobs) == 1
    rows = bench(tasks, tmp_path, ["residual"], [100], evaluations=job["evaluations"], episodes=job["episodes"])
    assert [(row.label, row.seeds) for row in rows[1:]] == [("residual", 1), ("residual (unknown code)", 2)]


def test_concurrent_writers_lose_no_run(directory, tmp_path):
    run = RunStore(directory).load_runs()[0]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda seed: RunStore(tmp_path).add_runs([run.model_copy(update={"seed": seed})]), range(12)))
    assert sorted(run.seed for run in RunStore(tmp_path).load_runs()) == list(range(12))


def test_an_interrupted_write_keeps_the_stored_runs(directory, monkeypatch):
    store = RunStore(directory)
    runs = store.load_runs()
    shutil.rmtree(directory / "runs")

    def write_partially(path, text, **_):
        path.write_bytes(text[:50].encode())
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "write_text", write_partially)
    with pytest.raises(KeyboardInterrupt):
        store.add_runs([runs[0].model_copy(update={"seed": 7})])
    assert store.load_runs() == runs


def test_a_resaved_file_is_read_and_a_damaged_one_is_reported(directory):
    runs, path = RunStore(directory).load_runs(), directory / "runs.jsonl"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert RunStore(directory).load_runs() == runs
    path.write_text('{"format_version":2}\n{"task":')
    with pytest.raises(ValueError, match=r"runs\.jsonl, line 2"):
        RunStore(directory).load_runs()
