"""`lispr bench` and `lispr tune`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from lispr_wrappers.cli.shell import Json, command_context

TASKS_HELP = "Recipes, as for train. A zoo directory, such as suite or paper, stands for all its recipes."
Tasks = Annotated[list[str], typer.Argument(help=TASKS_HELP)]
Out = Annotated[Path, typer.Option(help="The directory for the results. Stored runs are reused unless they are stale.")]
SeedCount = Annotated[int, typer.Option(min=1, help="The number of seeds.")]
FirstSeed = Annotated[int, typer.Option(min=0)]
Steps = Annotated[float | None, typer.Option(metavar="N", help="Overrides each recipe's budget.")]
Workers = Annotated[int, typer.Option(min=1, help="Worker processes, with one thread each.")]
Evaluations = Annotated[int, typer.Option(min=2, help="Evaluations per run.")]
Episodes = Annotated[int, typer.Option(min=1, help="Episodes per evaluation.")]
Fast = Annotated[bool, typer.Option("--fast", help="Take SAC's gradient steps in numpy, for every method.")]
CPU_COUNT = os.cpu_count() or 1


def bench(
    out: Out,
    tasks: Annotated[list[str] | None, typer.Argument(help=TASKS_HELP)] = None,
    method: Annotated[
        list[str] | None, typer.Option(help="Repeatable, such as resfit:scale=0.1. By default all.")
    ] = None,
    seeds: SeedCount = 3,
    first_seed: FirstSeed = 0,
    steps: Steps = None,
    workers: Workers = CPU_COUNT,
    evaluations: Annotated[int | None, typer.Option(min=2, help="Evaluations per run. By default 20.")] = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="Episodes per evaluation. By default 30.")] = None,
    until_mark: Annotated[bool, typer.Option("--until-mark", help="Stop each run at the mark.")] = False,
    ray_address: Annotated[str | None, typer.Option(help="A Ray cluster to run on, such as auto or host:6379.")] = None,
    fast: Fast = False,
    report_only: Annotated[
        bool, typer.Option("--report-only", help="Rebuild the report from stored runs, by default of all tasks.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Compare LISPR with other ways to reuse a source: methods x tasks x seeds."""
    if not (tasks or report_only):
        raise typer.BadParameter("Expected at least one task, or --report-only.")
    with command_context(threads=1):
        from lispr_wrappers.benchmark import runner
        from lispr_wrappers.benchmark.analysis.report import format_markdown

        recipes, seed_range = runner.load_tasks(tasks or [], steps=steps), range(first_seed, first_seed + seeds)
        if report_only:
            rows = runner.rebuild_report(out, recipes, evaluations, episodes)
        else:
            protocol = evaluations or runner.EVALUATIONS, episodes or runner.EPISODES
            rows = runner.bench(
                recipes, out, method, seed_range, workers, *protocol, True, ray_address, until_mark, fast
            )
    typer.echo(json.dumps([row.model_dump(mode="json") for row in rows]) if as_json else format_markdown(rows))


def tune(
    tasks: Tasks,
    out: Out,
    method: Annotated[list[str], typer.Option(help="Repeatable, with | between values: 'resfit:scale=0.1|0.3|1'.")],
    seeds: SeedCount = 3,
    first_seed: FirstSeed = 0,
    steps: Steps = None,
    workers: Workers = CPU_COUNT,
    evaluations: Evaluations = 10,
    episodes: Episodes = 10,
    fast: Fast = False,
    as_json: Json = False,
) -> None:
    """Rank settings on each task by their mean return over the run, dropping the worse half after each seed."""
    with command_context(threads=1):
        from lispr_wrappers.benchmark import runner, tuning
        from lispr_wrappers.storage.tables import format_markdown_table

        recipes, seed_range = runner.load_tasks(tasks, steps=steps), range(first_seed, first_seed + seeds)
        candidates = tuning.tune(recipes, out, method, seed_range, workers, evaluations, episodes, fast, True)
    rows = [candidate._asdict() for candidate in candidates]
    typer.echo(json.dumps(rows) if as_json else format_markdown_table(rows))
