import pytest

from lispr_wrappers.benchmark import runner
from lispr_wrappers.benchmark.analysis import report
from lispr_wrappers.benchmark.results import Point


@pytest.fixture
def no_plots(monkeypatch):
    """Plots take most of the time of a small benchmark."""
    monkeypatch.setattr(report, "write_plots", lambda *_: None)


@pytest.fixture
def executed_jobs(monkeypatch, no_plots):
    """Replaces training with a stub whose return is the source's action for 0, and records the jobs."""
    jobs = []

    def run_job(job, until_mark):
        jobs.append(job)
        latest = job.recipe.make_sources()[0].controller(0) if job.recipe.env == "Corridor-v0" else 0
        curve = [Point(steps=job.recipe.steps, all_steps=job.recipe.steps, latest=latest)]
        return job.make_run(source=0, curve=curve, training_return=None, seconds=1)

    monkeypatch.setattr(runner, "run_job", run_job)
    return jobs
