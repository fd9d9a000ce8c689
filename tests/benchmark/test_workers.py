"""A benchmark that is killed, or that loses a worker, ends with the results of an uninterrupted local one."""

import os
import shutil
import signal
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import MagicMock

import psutil
import pytest
import ray
from ray._private import node, ray_constants
from ray._private.runtime_env import uv_runtime_env_hook
from ray.cluster_utils import Cluster

from lispr_wrappers import Recipe, bench
from lispr_wrappers.benchmark import runner
from lispr_wrappers.benchmark.digest import list_method_code
from lispr_wrappers.benchmark.store import RunStore
from lispr_wrappers.benchmark.workers import run_jobs, run_jobs_on_ray

RECIPE = """
env: Corridor-v0
source: my_controller:act
algo: PPO
steps: 128
hyperparameters: {n_steps: 32, n_epochs: 1, batch_size: 32, policy_kwargs: {net_arch: [16]}}
"""
# While the file `workers.block` exists and a run is stored, each worker blocks and records its process id.
CONTROLLER = """
import os, pathlib, time, toy
DIRECTORY = pathlib.Path({directory!r})
def act(cell):
    if any(DIRECTORY.glob("*.block")) and any(DIRECTORY.glob("resumed/runs*.jsonl")):
        (DIRECTORY / f"blocked-{{os.getpid()}}").touch()
        while any(DIRECTORY.glob("*.block")):
            time.sleep(0.05)
    return int(cell != 2)
"""
OPTIONS = ["--method=scratch", "--seeds=4", "--evaluations=2", "--episodes=4", "--out=resumed"]


@pytest.fixture
def expected_csv(tmp_path, monkeypatch, pytestconfig):
    """Change to a user's project directory, and return the results of a local run there."""
    shutil.copy(pytestconfig.rootpath / "tests" / "toy.py", tmp_path)
    (tmp_path / "my_controller.py").write_text(CONTROLLER.format(directory=str(tmp_path)))
    (tmp_path / "task.yaml").write_text(RECIPE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "my_controller", raising=False)
    bench({"task.yaml": Recipe.load("task.yaml")}, "expected", ["scratch"], range(4), evaluations=2, episodes=4)
    del sys.modules["my_controller"]
    return Path("expected/results.csv").read_text()


def start_until_blocked(*options):
    """The command's process, and that of a worker in the middle of a run."""
    Path("workers.block").touch()
    command = psutil.Popen([sys.executable, "-m", "lispr_wrappers", "bench", "task.yaml", *OPTIONS, *options])
    while not (blocked := list(Path().glob("blocked-*"))):
        assert command.poll() is None
        time.sleep(0.05)
    return command, psutil.Process(int(blocked[0].name.partition("-")[2]))


def test_a_killed_benchmark_leaves_no_worker_and_finishes_on_a_rerun(expected_csv):
    command, worker = start_until_blocked("--workers=2")
    command.kill()
    command.wait()
    deadline = time.monotonic() + 60
    while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    Path("workers.block").unlink()
    assert 0 < len(RunStore(Path("resumed")).load_runs()) < 4
    bench({"task.yaml": Recipe.load("task.yaml")}, "resumed", ["scratch"], range(4), evaluations=2, episodes=4)
    del sys.modules["my_controller"]
    assert Path("resumed/results.csv").read_text() == expected_csv


def test_a_failed_job_does_not_lose_running_jobs():
    done = []
    with pytest.raises(ValueError, match="invalid literal"):
        done.extend(key for key, _ in run_jobs({"slow": partial(time.sleep, 1), "bad": partial(int, "x")}, 2))
    assert done == ["slow"]


@pytest.fixture
def mock_ray(monkeypatch, tmp_path):
    """Replace the `ray` module with a mock that is not initialized."""
    mock = MagicMock(exceptions=ray.exceptions, **{"is_initialized.return_value": False})
    mock.wait.side_effect = lambda references: (references[:1], references[1:])
    monkeypatch.setitem(sys.modules, "ray", mock)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    monkeypatch.chdir(tmp_path)
    return mock


def test_uv_run_does_not_upload_the_current_directory(mock_ray, monkeypatch):
    monkeypatch.delenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV")
    monkeypatch.setattr(uv_runtime_env_hook, "_get_uv_run_cmdline", lambda: ["uv", "run", "--no-project", "lispr"])
    list(run_jobs_on_ray({"job": int}, "address", int))
    runtime_env = uv_runtime_env_hook.hook(mock_ray.init.call_args.kwargs["runtime_env"])
    assert Path(runtime_env["working_dir"]) != Path.cwd()
    assert os.environ["RAY_ENABLE_UV_RUN_RUNTIME_ENV"] == "0"


def test_ray_wait_timeout_does_not_abort_jobs(mock_ray):
    mock_ray.wait.side_effect = lambda references: (references if mock_ray.wait.call_count > 1 else [], [])
    assert list(dict(run_jobs_on_ray({"job": int}, "address", int))) == ["job"]


def test_existing_ray_connection_is_rejected_unless_there_are_no_jobs(mock_ray):
    mock_ray.is_initialized.return_value = True
    assert not list(run_jobs_on_ray({}, "address", int))
    with pytest.raises(ValueError, match="already initialized"):
        list(run_jobs_on_ray({"job": int}, "address", int))
    mock_ray.init.assert_not_called()


@pytest.fixture
def cluster(monkeypatch):
    """A head with no CPU and two nodes with one each, on loopback."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Despite its name, this binds Linux to loopback too.
    monkeypatch.setenv("RAY_worker_niceness", "0")  # Or they get no CPU time beside the other tests.
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", False)
    # Even with the dashboard and the statistics off, this process would ask the cloud's metadata service where it is.
    monkeypatch.setattr(node.Node, "start_api_server", lambda *_, **__: None)
    options = {"node_ip_address": "127.0.0.1", "object_store_memory": 80 * 2**20}
    sigterm_handler = signal.getsignal(signal.SIGTERM)  # Ray replaces it, and does not restore it.
    ray_cluster = Cluster(initialize_head=True, head_node_args=options | {"num_cpus": 0, "include_dashboard": False})
    try:
        yield ray_cluster, [ray_cluster.add_node(num_cpus=1, **options) for _ in range(2)]
    finally:
        ray_cluster.shutdown()
        ray.shutdown()
        signal.signal(signal.SIGTERM, sigterm_handler)


def test_a_node_with_another_library_version_is_refused(monkeypatch):
    method_code = {"scratch": list_method_code("scratch")}
    runner._start_node(method_code)
    monkeypatch.setattr("gymnasium.__version__", "0")
    with pytest.raises(RuntimeError, match="another version"):
        runner._start_node(method_code)


def test_ray_workers_receive_exactly_the_listed_files(cluster, tmp_path, monkeypatch):
    def list_file_modes():
        return {path: path.stat().st_mode & 0o700 for path in Path().rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    monkeypatch.setattr(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
    Path("venv").mkdir()
    files = [Path("venv/simulator")]
    files[0].touch(0o700)
    Path("unlisted.txt").touch()
    results = run_jobs_on_ray({"job": list_file_modes}, cluster[0].address, int, files)
    assert dict(results) == {"job": dict.fromkeys(files, 0o700)}


def test_a_ray_cluster_that_loses_a_node_gives_the_local_results(expected_csv, cluster):
    ray_cluster, nodes = cluster
    command, worker = start_until_blocked(f"--ray-address={ray_cluster.address}")
    assert {path.name for path in Path(worker.cwd()).glob("*.*")} == {"my_controller.py", "toy.py"}
    ancestor_ids = {process.pid for process in worker.parents()}
    (lost,) = (item for item in nodes if item.all_processes["raylet"][0].process.pid in ancestor_ids)
    worker.kill()
    ray_cluster.remove_node(lost, allow_graceful=False)
    Path("workers.block").unlink()
    assert command.wait(300) == 0
    assert len(RunStore(Path("resumed")).load_runs()) == 4
    assert Path("resumed/results.csv").read_text() == expected_csv
