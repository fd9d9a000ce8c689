"""`lispr report` and `lispr enjoy`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from lispr_wrappers.cli.shell import (
    AGENT_HELP,
    AgentName,
    EnvId,
    EnvKwargs,
    FirstSeed,
    IsSafe,
    Json,
    SourceName,
    Threads,
    command_context,
    parse_env_kwargs,
)


def _replace_log_path(recipe_logs: Any, path: str | None) -> Any:
    """`--logs` replaces the path of a recipe's table and keeps its column names, unless it names an .npz file."""
    if path is not None and isinstance(recipe_logs, dict) and Path(path).suffix.lower() != ".npz":
        return recipe_logs | {"path": path}
    return path or recipe_logs


def report(
    agent: Annotated[
        str | None, typer.Argument(help=f"{AGENT_HELP} Without one, give --recipe, or --env and --source.")
    ] = None,
    out: Annotated[Path, typer.Option(help="The HTML file.")] = Path("report.html"),
    source: SourceName = None,
    env: EnvId = None,
    env_kwargs: EnvKwargs = None,
    is_safe: IsSafe = None,
    recipe: Annotated[
        str | None, typer.Option(help="A recipe for the axis names, and with no agent for the env, source and logs.")
    ] = None,
    logs: Annotated[
        str | None, typer.Option(help="With no agent: a log file or a Minari id to fit G on, with no env step.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, help="New episodes to run.")] = 100,
    seed: FirstSeed = None,
    dimensions: Annotated[
        tuple[int, int] | None, typer.Option(help="Two indices into the observation, for the maps.")
    ] = None,
    steps: Annotated[int, typer.Option(help="With no agent and no logs: steps of the source to fit G on.")] = 20_000,
    gamma: Annotated[
        float | None, typer.Option(help="With no agent: the discount of G. By default the recipe's, or 0.99.")
    ] = None,
    threads: Threads = 1,
    as_json: Json = False,
) -> None:
    """Write one HTML page on an agent, or on where a controller fails."""
    with command_context(threads):
        from lispr_wrappers.evaluation.comparison import FIRST_SEED
        from lispr_wrappers.recipes.recipe import Recipe, make_env
        from lispr_wrappers.recipes.saved import open_agent
        from lispr_wrappers.reporting.report import open_controller, write_log_report, write_report
        from lispr_wrappers.sources.pool import as_list, resolve_sources

        task: Any = dict(Recipe.load(recipe, env=env)) if recipe else {"env": env}
        options: Any = {key: task.get(key, ()) for key in ("observation_names", "action_names")} | {
            "dimensions": dimensions
        }
        source_names = as_list(source or task.get("source", []))
        env_arguments = task.get("env_kwargs", {}) | parse_env_kwargs(env_kwargs)
        gamma = task.get("hyperparameters", {}).get("gamma", 0.99) if gamma is None else gamma
        task_logs, verdict = _replace_log_path(task.get("logs"), logs), None
        if agent is None and not (task["env"] and len(source_names) == 1):
            raise ValueError("Expected an agent, or else --env and one --source, or a --recipe with one source.")
        if agent is not None and logs is not None:
            raise ValueError(f"Expected either an agent or --logs, got {agent} and {logs}.")
        if agent is None and task_logs is not None:
            sources = resolve_sources(source_names)  # First, since its module may register the env.
            with make_env(task["env"], env_arguments) as instance:
                write_log_report(instance, sources, task_logs, out, gamma, **options)
        else:
            if agent is None:
                loaded = open_controller(task["env"], source_names[0], steps, gamma, env_kwargs=env_arguments)
            else:
                loaded = open_agent(agent, source, env, parse_env_kwargs(env_kwargs), is_safe)
            verdict = write_report(
                loaded, out, episodes, FIRST_SEED if seed is None else seed, **options
            ).verdict.answer
    typer.echo(json.dumps({"out": str(out), "verdict": verdict}) if as_json else f"Wrote {out}")


def enjoy(
    agent: AgentName,
    video: Annotated[Path | None, typer.Option(help="An .mp4 file to write, in place of a window.")] = None,
    source: SourceName = None,
    env: EnvId = None,
    env_kwargs: EnvKwargs = None,
    is_safe: IsSafe = None,
    episodes: Annotated[int, typer.Option(min=1)] = 3,
    seed: FirstSeed = None,
    threads: Threads = 1,
    as_json: Json = False,
) -> None:
    """Watch an agent in a window, or record a video."""
    with command_context(threads):
        from lispr_wrappers.evaluation.comparison import FIRST_SEED
        from lispr_wrappers.recipes.saved import open_agent
        from lispr_wrappers.reporting.video import enjoy as render_episodes

        first_seed = FIRST_SEED if seed is None else seed
        outcomes = render_episodes(
            open_agent(agent, source, env, parse_env_kwargs(env_kwargs), is_safe), episodes, first_seed, video
        )
    lines = [f"Return {item.total:.4g} in {item.length} steps, {item.source_steps} by the source" for item in outcomes]
    typer.echo(json.dumps({"returns": [outcome.total for outcome in outcomes]}) if as_json else "\n".join(lines))
