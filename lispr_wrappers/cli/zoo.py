"""`lispr zoo`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from lispr_wrappers.cli.shell import AgentName, Json, command_context, make_command_group

zoo = make_command_group("Trained agents: those that come with the package, and those on the Hugging Face Hub.")


@zoo.command("list")
def list_agents(as_json: Json = False) -> None:
    """List the agents that evaluate, enjoy and report take by name."""
    from lispr_wrappers.recipes.zoo import zoo_agents

    agents = zoo_agents()
    line = "{name:<28}{env:<28}{algo:<6}{wrapper:<10}return {policy_return:.4g}, from the source's {source_return:.4g}"
    typer.echo(json.dumps(agents) if as_json else "\n".join(line.format_map(agent) for agent in agents))


@zoo.command()
def push(
    agent: AgentName,
    repo_id: Annotated[str, typer.Argument(help="Such as user/repo.")],
    public: Annotated[bool, typer.Option("--public", help="Push to a public repository, new or existing.")] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace another run's agent, and an edited model card.")
    ] = False,
    redact: Annotated[bool, typer.Option(help="Remove local paths, and env_kwargs that could be credentials.")] = True,
    as_json: Json = False,
) -> None:
    """Upload an agent with a model card. Its source, checkpoint and logs are not uploaded."""
    with command_context():
        from lispr_wrappers.publishing import hub
        from lispr_wrappers.recipes.saved import find_agent

        commit = hub.push(find_agent(agent), repo_id, public, overwrite, redact)
    typer.echo(json.dumps({"repo_id": repo_id, "revision": commit}) if as_json else f"Pushed {repo_id}@{commit}")


@zoo.command()
def pull(
    name: Annotated[str, typer.Argument(help="user/repo, or user/repo@revision.")],
    out: Annotated[Path | None, typer.Option(help="The output directory. By default the Hub's cache.")] = None,
    as_json: Json = False,
) -> None:
    """Download an agent from one commit, and check its hashes."""
    with command_context():
        from lispr_wrappers.publishing import hub

        directory, commit = hub.pull(name, out)
    typer.echo(
        json.dumps({"out": str(directory), "revision": commit}) if as_json else f"Commit {commit} is in {directory}"
    )
