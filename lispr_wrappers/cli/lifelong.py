"""`lispr lifelong`."""

import json
import os
from pathlib import Path
from typing import Annotated

import typer

from lispr_wrappers.cli.shell import Json, command_context, make_command_group

lifelong = make_command_group("Transfer across a family of tasks (Abel et al., 2018).")

WORLD_HELP = "four-rooms, octogrid, lava, spread or tight."
Out = Annotated[Path | None, typer.Option(help="The output directory for the table and the plot.")]
Steps = Annotated[int, typer.Option(min=1, help="The maximum episode length.")]


@lifelong.command()
def jumpstart(
    world: Annotated[str, typer.Option(help=WORLD_HELP)] = "four-rooms",
    gamma: Annotated[float, typer.Option(help="The discount to plan with.")] = 0.99,
    steps: Steps = 100,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Print the exact return of each jumpstart policy in an unknown task."""
    with command_context():
        from lispr_wrappers.benchmark.lifelong import format_jumpstart_table, write_jumpstart
        from lispr_wrappers.envs.task_families import world_tasks
        from lispr_wrappers.lifelong.jumpstart import jumpstart_returns

        returns = jumpstart_returns(world_tasks(world), gamma, steps)
        if out is not None:
            write_jumpstart(out, world, returns)
    typer.echo(json.dumps(returns) if as_json else format_jumpstart_table(returns))


@lifelong.command()
def maxqinit(
    world: Annotated[list[str] | None, typer.Option(help=f"{WORLD_HELP} Repeatable; by default the last two.")] = None,
    learner: Annotated[list[str] | None, typer.Option(help="q-learning, delayed-q or r-max. By default all.")] = None,
    init: Annotated[
        list[str] | None, typer.Option(help="vmax, qmax, maxqinit, maxqinit-solved, mean or zero. By default all.")
    ] = None,
    tasks: Annotated[int, typer.Option(min=1, help="The number of tasks drawn.")] = 100,
    episodes: Annotated[int, typer.Option(min=1, help="Episodes per task.")] = 100,
    steps: Steps = 100,
    gamma: Annotated[float, typer.Option(help="The learners' discount.")] = 0.95,
    delta: Annotated[float, typer.Option(help="The probability that MaxQInit may lose its optimism.")] = 0.05,
    seeds: Annotated[int, typer.Option(min=1, help="The number of seeds.")] = 3,
    first_seed: Annotated[int, typer.Option(min=0)] = 0,
    workers: Annotated[int, typer.Option(min=1, help="Worker processes.")] = os.cpu_count() or 1,
    out: Out = None,
    as_json: Json = False,
) -> None:
    """Compare initialisations of a learner's values over a sequence of tasks."""
    with command_context():
        from lispr_wrappers.benchmark.lifelong import compare_initialisations, format_initialisation_table
        from lispr_wrappers.envs.task_families import world_tasks
        from lispr_wrappers.lifelong.learners import LEARNERS
        from lispr_wrappers.lifelong.max_q_init import INITIALISATIONS, Lifetime

        worlds = {name: world_tasks(name) for name in world or ("spread", "tight")}
        lifetime = Lifetime(tasks=tasks, episodes=episodes, steps=steps, gamma=gamma, delta=delta)
        choices = learner or list(LEARNERS), init or INITIALISATIONS, range(first_seed, first_seed + seeds)
        rows = compare_initialisations(worlds, out, *choices, lifetime, workers, progress_bar=True)
    typer.echo(json.dumps([row.model_dump() for row in rows]) if as_json else format_initialisation_table(rows))
