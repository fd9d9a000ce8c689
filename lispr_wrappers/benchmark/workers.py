"""Runs independent jobs: in this process, in several, or on a Ray cluster.

Ray receives only the local modules and files that the recipes need, so each node must have the packages installed.
Hidden files and those outside the working directory are not uploaded, and Ray limits the upload to 512 MiB.
"""

import multiprocessing
import os
import shutil
import threading
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

Key = TypeVar("Key")
Result = TypeVar("Result")


def _start_worker(initializer: Callable[[], None] | None) -> None:
    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)  # Otherwise the worker outlives a parent that received SIGKILL.

    threading.Thread(target=exit_with_parent, daemon=True).start()
    if initializer is not None:
        initializer()


def run_jobs(
    jobs: Mapping[Key, Callable[[], Result]], workers: int, initializer: Callable[[], None] | None = None
) -> Generator[tuple[Key, Result], None, None]:
    """Yield each job's result as it completes. `initializer` runs first in every new process.

    After a job fails no more start, and the results of running jobs are yielded before its error is raised.
    """
    if workers == 1 or len(jobs) < 2:
        yield from ((key, job()) for key, job in jobs.items())
        return
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(min(workers, len(jobs)), context, partial(_start_worker, initializer)) as pool:
        try:
            futures = {pool.submit(job): key for key, job in jobs.items()}
            failed = []
            for future in as_completed(futures):
                if future.cancelled():
                    continue
                if isinstance(future.exception(), BrokenExecutor | None):  # A lost worker fails every job at once.
                    yield futures[future], future.result()
                    continue
                failed.append(future)
                for other in futures:
                    other.cancel()
            for future in failed:
                future.result()
        finally:
            pool.shutdown(cancel_futures=True)


def _run_remotely(job: Callable[[], Result], initializer: Callable[[], None]) -> Result:
    initializer()
    return job()


def run_jobs_on_ray(
    jobs: Mapping[Key, Callable[[], Result]], address: str, initializer: Callable[[], None], files: Iterable[Path] = ()
) -> Generator[tuple[Key, Result], None, None]:
    """Like `run_jobs`, with one of the cluster's CPUs for each job. Ray repeats a job whose worker is lost.

    An error is raised once all the other jobs have run. `files`, given relative to the working directory, are
    uploaded as the workers' working directory.
    """
    if not jobs:
        return
    # Read on import. Under `uv run`, Ray would otherwise require `pyproject.toml` in `working_dir`.
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError as error:
        raise ValueError("A Ray cluster needs the extra: pip install 'lispr-wrappers[ray]'") from error
    if ray.is_initialized():
        raise ValueError(f"Cannot connect to {address=}: Ray is already initialized. Call ray.shutdown() first.")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        for file in files:
            (directory / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, directory / file)
        # `working_dir` is set even if it is empty, because Ray's `uv run` hook defaults it to the whole current
        # directory. "!*" negates Ray's default excludes, such as `venv`.
        stack.enter_context(ray.init(address, runtime_env={"working_dir": str(directory), "excludes": ["!*"]}))
        task: Any = ray.remote(_run_remotely)
        pending = {task.remote(job, initializer): key for key, job in jobs.items()}
        errors = []
        while pending:
            ready, _ = ray.wait(list(pending))  # Empty after Ray's implicit timeout of 10**6 seconds.
            for reference in ready:
                key = pending.pop(reference)
                try:
                    yield key, ray.get(reference)
                except ray.exceptions.RayError as error:
                    errors.append(error)
        if errors:
            raise errors[0]
