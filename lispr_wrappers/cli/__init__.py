"""The `lispr` command. Each command imports what it needs when it runs, so that `--help` is fast."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from lispr_wrappers.cli.benchmark import bench, tune
from lispr_wrappers.cli.lifelong import lifelong
from lispr_wrappers.cli.shell import (
    AgentName,
    EnvId,
    EnvKwargs,
    FirstSeed,
    IsSafe,
    Json,
    SourceName,
    Threads,
    command_context,
    make_command_group,
    parse_env_kwargs,
)
from lispr_wrappers.cli.viewing import _replace_log_path, enjoy, report
from lispr_wrappers.cli.zoo import zoo

if TYPE_CHECKING:
    from lispr_wrappers.evaluation.comparison import Evaluation

EXIT_CODES = {"better": 0, "not worse": 0, "identical": 0, "undecided": 3, "worse": 4}


main = make_command_group("Improve a controller that mostly works with an unmodified Stable-Baselines3 agent.")
main.add_typer(lifelong, name="lifelong")
main.add_typer(zoo, name="zoo")


def _format_json(evaluation: "Evaluation") -> dict[str, Any]:
    data = evaluation.model_dump(mode="json", exclude_none=True)
    return data | {"verdict": evaluation.verdict.answer, "test": data["verdict"]}


def _format_text(evaluation: "Evaluation") -> str:
    lines = [f"Mean return over {evaluation.verdict.episodes} new episodes"]
    for name, score in (("source", evaluation.source), ("policy", evaluation.policy)):
        rate = "" if score.success_rate is None else f", succeeds in {score.success_rate:.0%}"
        lines.append(f"  {name}  {score.mean_return:>9.4g}  (standard deviation {score.std_return:.3g}{rate})")
    lines.append(f"The source takes {evaluation.policy.source_share:.0%} of the policy's steps.")
    return "\n".join([*lines, f"Verdict: {evaluation.verdict}"])


@main.command()
def train(
    recipe: Annotated[str, typer.Argument(help="A YAML file, or the name of a zoo recipe such as crippled-lander.")],
    out: Annotated[Path, typer.Option(help="The directory for the agent, its checkpoint and its logs.")],
    env: EnvId = None,
    source: SourceName = None,
    algo: Annotated[str | None, typer.Option(help="An SB3 algorithm, such as SAC or PPO.")] = None,
    steps: Annotated[float | None, typer.Option(metavar="N", help="Environment steps to learn for.")] = None,
    seed: Annotated[int | None, typer.Option(help="The training seed.")] = None,
    wrapper: Annotated[str | None, typer.Option(help="student or recovery.")] = None,
    preset: Annotated[str | None, typer.Option(help="default or paper.")] = None,
    n_envs: Annotated[int | None, typer.Option(help="Envs to train in together.")] = None,
    logs: Annotated[str | None, typer.Option(help="A file of logged transitions to learn from first.")] = None,
    is_safe: IsSafe = None,
    max_deviation: Annotated[
        float | None, typer.Option(help="The largest difference between an action and the source's.")
    ] = None,
    episodes: Annotated[int, typer.Option(min=1, help="New episodes to score policy and source on.")] = 100,
    resume: Annotated[bool, typer.Option("--resume", help="Continue from the checkpoint in --out.")] = False,
    trust: Annotated[
        bool, typer.Option("--trust", help="Resume a checkpoint that your key did not sign. Its pickles run.")
    ] = False,
    threads: Threads = 1,
    as_json: Json = False,
) -> None:
    """Train a recipe, save its main policy and compare it with the source. Flags override the recipe."""
    with command_context(threads):
        from lispr_wrappers.recipes import runs
        from lispr_wrappers.recipes.recipe import Recipe

        task = {
            "env": env,
            "source": source[0] if source and len(source) == 1 else source or None,
            "algo": algo,
            "steps": steps,
        }
        loaded = Recipe.load(recipe, **task, seed=seed, wrapper=wrapper, preset=preset, n_envs=n_envs, is_safe=is_safe)
        loaded = loaded.changed({"logs": _replace_log_path(loaded.logs, logs)})
        if max_deviation is not None:
            loaded = loaded.changed({"settings": {"max_deviation": max_deviation}})
        summary = runs.train(loaded, out, resume, episodes, progress_bar=True, trust=trust)
    if as_json:
        typer.echo(
            json.dumps(summary.model_dump(mode="json", exclude={"evaluation"}) | _format_json(summary.evaluation))
        )
        return
    cost = f"{summary.steps:,} steps, {summary.evidence_steps:,} of them in test episodes,"
    typer.echo(f"Trained with {cost} in {summary.seconds:.0f} s.\n{_format_text(summary.evaluation)}")
    if summary.is_source:
        typer.echo(f"No learner was shown to be as good, so the agent is the source.\n{summary.diagnosis}")
    typer.echo(f"Saved the agent in {summary.out}")


@main.command()
def evaluate(
    agent: AgentName,
    source: SourceName = None,
    env: EnvId = None,
    env_kwargs: EnvKwargs = None,
    is_safe: IsSafe = None,
    episodes: Annotated[int | None, typer.Option(min=1, help="By default 100 to 500, until it is decided.")] = None,
    seed: FirstSeed = None,
    tolerance: Annotated[float | None, typer.Option(help="The mean return that may be lost.")] = None,
    return_range: Annotated[float | None, typer.Option(help="The best minus the worst possible return.")] = None,
    alpha: Annotated[float | None, typer.Option(help="The verdict's error rate.")] = None,
    success_tolerance: Annotated[float | None, typer.Option(help="The success rate that may be lost.")] = None,
    block_steps: Annotated[int | None, typer.Option(help="For an env that never resets: steps in a block.")] = None,
    washout_steps: Annotated[int | None, typer.Option(help="Unscored steps at the start of each block.")] = None,
    envs: Annotated[int | None, typer.Option(min=1, help="Envs to open at once. By default as in its recipe.")] = None,
    threads: Threads = 1,
    as_json: Json = False,
) -> None:
    """Compare an agent with its source. Exits with 0 if better, not worse or identical, 3 if undecided, 4 if worse.

    The verdict uses the evidence settings of the agent's recipe. Flags override them.
    """
    with command_context(threads):
        from lispr_wrappers.evaluation.comparison import FIRST_SEED
        from lispr_wrappers.recipes.saved import evaluate_agent

        flags = {
            "tolerance": tolerance,
            "return_range": return_range,
            "alpha": alpha,
            "success_tolerance": success_tolerance,
            "block_steps": block_steps,
            "washout_steps": washout_steps,
        }
        overrides = {name: value for name, value in flags.items() if value is not None}
        seed = FIRST_SEED if seed is None else seed
        evaluation = evaluate_agent(
            agent, source, env, episodes, seed, overrides, envs, parse_env_kwargs(env_kwargs), is_safe
        )
    typer.echo(json.dumps(_format_json(evaluation)) if as_json else _format_text(evaluation))
    raise typer.Exit(EXIT_CODES[evaluation.verdict.answer])


@main.command()
def export(
    agent: AgentName,
    out: Annotated[Path, typer.Option(help="The ONNX file.")] = Path("agent.onnx"),
    as_json: Json = False,
) -> None:
    """Write an agent's learner, G and gate as one ONNX graph. The source is not part of the graph."""
    with command_context():
        from lispr_wrappers.publishing.export import export_onnx
        from lispr_wrappers.recipes.saved import load_named_agent

        names = export_onnx(load_named_agent(agent), out)
    text = f"Wrote {out}, from {', '.join(names['inputs'])} to {', '.join(names['outputs'])}"
    typer.echo(json.dumps({"out": str(out), **names}) if as_json else text)


main.command()(report)
main.command()(enjoy)
main.command()(bench)
main.command()(tune)
