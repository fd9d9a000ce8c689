"""Time and peak memory of reading logs and of replaying a PI controller: python benchmarks/logs.py [ROW_COUNT ...]

Each measurement runs in a new process. Its memory is the growth of that process's peak resident set size on Linux.
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from lispr_wrappers.envs.process import QuadrupleTank, mistuned_tank_pi
from lispr_wrappers.logs.reader import read_logs
from lispr_wrappers.logs.replay import to_transitions
from lispr_wrappers.sources.pool import resolve_sources
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations

OBSERVATIONS, ACTIONS = ["h1", "h2", "h3", "h4", "sp1", "sp2"], ["v1", "v2"]
COLUMNS = {"observations": OBSERVATIONS, "actions": ACTIONS, "reward": "reward", "episode": "episode"}
FILE_NAMES = "log.npz", "log.parquet", "log.csv", "decimal-commas.csv"


def write_logs(directory: Path, row_count: int) -> None:
    """Writes random steps of the quadruple tank's shape in each format."""
    values = np.random.default_rng(0).uniform(0, 10, (row_count + 1, 9)).round(4)
    rows, flags = values[:-1], np.zeros(row_count, bool)
    np.savez(
        directory / "log.npz",
        observations=rows[:, :6],
        actions=rows[:, 6:8],
        rewards=rows[:, 8],
        next_observations=values[1:, :6],
        terminations=flags,
        truncations=np.arange(row_count) % 100 == 99,
    )
    table = pa.table([*rows.T, np.arange(row_count) // 100], [*OBSERVATIONS, *ACTIONS, "reward", "episode"])
    pyarrow.parquet.write_table(table, directory / "log.parquet")
    pyarrow.csv.write_csv(table, directory / "log.csv")
    text = (directory / "log.csv").read_bytes()
    (directory / "decimal-commas.csv").write_bytes(text.replace(b",", b";").replace(b".", b","))


def measure_file(path: Path, includes_replay: bool) -> None:
    """Prints one row of the table."""
    env = QuadrupleTank()
    logs: Any = path if path.suffix == ".npz" else {"path": path} | COLUMNS
    start_kib, start_seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    logged = read_logs(logs, env.observation_space, env.action_space)
    if includes_replay:
        spaces = Observations(env.observation_space), Actions(env.action_space)
        to_transitions(logged, resolve_sources(mistuned_tank_pi), *spaces, limit=200_000)
    seconds = time.process_time() - start_seconds
    memory_mib = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - start_kib) / 2**10
    name = path.name + (", and replay" if includes_replay else "")
    print(
        f"| {name} | {len(logged.rewards):,} | {path.stat().st_size / 2**20:.0f} | {seconds:.1f} | {memory_mib:.0f} |"
    )


def run_in_process(function: Any, *arguments: Any) -> None:
    """Calls a function in a new process, so that peak memory is measured separately."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(function, arguments)
        pool.close()
        pool.join()


if __name__ == "__main__":
    print("| file | steps | file, MiB | CPU seconds | peak memory, MiB |\n|---|---|---|---|---|", flush=True)
    for row_count in map(int, sys.argv[1:] or [250_000, 1_000_000]):
        with tempfile.TemporaryDirectory() as directory:
            run_in_process(write_logs, Path(directory), row_count)
            for file_name in FILE_NAMES:
                run_in_process(measure_file, Path(directory) / file_name, False)
            run_in_process(measure_file, Path(directory) / FILE_NAMES[0], True)
