"""One self-contained HTML page on an agent, or on a controller alone."""

from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym

from lispr_wrappers.evaluation.comparison import FIRST_SEED, Evaluation, Score, compare, resolve_comparison
from lispr_wrappers.recipes.recipe import make_env
from lispr_wrappers.recipes.saved import LoadedAgent
from lispr_wrappers.reporting import correction_plots, success_plots
from lispr_wrappers.reporting.corrections import Regressor, explain_corrections, list_regressors
from lispr_wrappers.reporting.loops import fit_loops
from lispr_wrappers.reporting.metrics import compute_metrics, join_metrics
from lispr_wrappers.reporting.traces import Trace, record_traces, split_transitions
from lispr_wrappers.reporting.variables import Variable, get_action_variables, get_observation_variables
from lispr_wrappers.safety.verdict import Comparison
from lispr_wrappers.sources.pool import resolve_sources
from lispr_wrappers.storage.archive import write_text
from lispr_wrappers.training.survey import Survey, survey

try:
    import jinja2
except ImportError as error:
    raise ValueError("A report needs the extra: pip install 'lispr-wrappers[plots]'") from error


def open_controller(
    env: str,
    source: str,
    steps: int = 20_000,
    gamma: float = 0.99,
    envs: int = 1,
    env_kwargs: Mapping[str, Any] | None = None,
) -> LoadedAgent:
    """A controller, as `module:attr`, with a G fitted to it by `survey`."""
    sources = resolve_sources(source)  # First, since its module may register the env.
    with make_env(env, env_kwargs or {}) as instance:
        policy = survey(instance, sources, steps, gamma)
    return LoadedAgent(policy, env, dict(env_kwargs or {}), envs)


def _get_map_candidates(variables: Sequence[Variable], dimensions: Sequence[int] | None) -> list[Regressor]:
    if dimensions is None:
        return list_regressors(variables)
    if not (len(dimensions) == 2 and set(dimensions) <= set(range(len(variables)))):
        raise ValueError(f"Expected two dimensions from 0 to {len(variables) - 1}, got {list(dimensions)}.")
    return [Regressor(variables[index], index) for index in dimensions]


def _prepare_output(out: str | Path) -> None:
    if Path(out).is_dir():
        raise ValueError(f"Expected out to be the name of a file, got the directory {out}.")
    Path(out).parent.mkdir(parents=True, exist_ok=True)


def _describe_changes(
    policy_traces: Sequence[Trace],
    source_traces: Sequence[Trace],
    observations: Sequence[Variable],
    actions: Sequence[Variable],
) -> dict[str, Any]:
    """The template's variables for the section on what the agent changed."""
    corrections = explain_corrections(policy_traces, observations, actions)
    plotted = correction_plots.select_largest(corrections, correction_plots.MAX_PLOTTED_ACTIONS)
    if not plotted:
        return {}
    pair = correction_plots.select_median_pair(policy_traces, source_traces)
    loops = fit_loops(corrections, policy_traces, source_traces)
    return {
        "loops": loops,
        "gains_plot": loops and correction_plots.plot_gains(loops),
        "corrections": corrections,
        "plotted_count": len(plotted),
        "corrections_plot": correction_plots.plot_corrections(policy_traces, plotted),
        "episode_seed": pair[0].episode_id,
        "episode_plot": correction_plots.plot_episode(*pair, corrections),
    }


def _write_page(
    out: str | Path,
    policy_traces: Sequence[Trace],
    source_traces: Sequence[Trace],
    map_candidates: Sequence[Regressor],
    actions: Sequence[Variable],
    is_log: bool,
    **variables: Any,
) -> None:
    source_label, id_label = ("log", "episode") if is_log else ("source", "seed")
    traces = ({"main policy": policy_traces} if policy_traces else {}) | {source_label: source_traces}
    map_axes = success_plots.select_map_axes(source_traces, map_candidates)
    template = (files("lispr_wrappers.reporting") / "report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True).render(
        is_log=is_log,
        has_learner=bool(policy_traces),
        id_label=id_label,
        episode_ids=[trace.episode_id for trace in source_traces],
        scores={name: Score.from_outcomes([trace.outcome for trace in items]) for name, items in traces.items()},
        metrics=join_metrics([compute_metrics(items, actions) for items in traces.values()]),
        returns_plot=success_plots.plot_returns(policy_traces, source_traces, source_label),
        maps_plot=success_plots.plot_maps(policy_traces, source_traces, map_axes),
        map_labels=[regressor.variable.label for regressor in map_axes],
        calibration=success_plots.plot_calibration(source_traces, variables["gamma"]),
        worst_plot=success_plots.plot_worst_episodes(policy_traces or source_traces, id_label),
        **variables,
    )
    write_text(Path(out), page)


def write_report(
    agent: LoadedAgent,
    out: str | Path,
    episodes: int = 100,
    seed: int = FIRST_SEED,
    dimensions: Sequence[int] | None = None,
    comparison: Comparison | None = None,
    observation_names: Sequence[str] = (),
    action_names: Sequence[str] = (),
) -> Evaluation:
    """Runs new episodes and writes the page.

    Args:
        agent: From `open_agent`, or `open_controller`.
        out: The HTML file.
        episodes: The number of episodes of the policy, and of its source.
        seed: The first episode's seed.
        dimensions: Two indices into the flattened observation, for the maps. By default those that G depends on most.
        comparison: The settings of the verdict.
        observation_names: A `name` or `name (unit)` for each element of the flattened observation, without images.
            By default those of the agent's recipe.
        action_names: The same for the action.
    """
    policy, seeds, recipe = agent.policy, range(seed, seed + episodes), agent.policy.info.recipe or {}
    observation_names = observation_names or recipe.get("observation_names", ())
    observations = get_observation_variables(policy.predictor.observations, observation_names)
    actions = get_action_variables(policy.predictor.actions.space, action_names or recipe.get("action_names", ()))
    map_candidates = _get_map_candidates(observations, dimensions)
    if episodes < 1:
        raise ValueError(f"Expected episodes >= 1, got {episodes}.")
    _prepare_output(out)
    traces_by_source = [record_traces(agent, seeds, index) for index in range(len(policy.sources))]
    policy_traces = [] if policy.learner is None else record_traces(agent, seeds, policy.learner)
    outcomes, *source_outcomes = ([trace.outcome for trace in traces] for traces in (policy_traces, *traces_by_source))
    evaluation = compare(
        outcomes or policy.info.fallback_source, source_outcomes, seed, resolve_comparison(policy, comparison)
    )
    best_index = [[item.total for item in items] for items in source_outcomes].index(evaluation.source.returns)
    source_traces = traces_by_source[best_index]
    _write_page(
        out,
        policy_traces,
        source_traces,
        map_candidates,
        actions,
        is_log=False,
        env=agent.env_id,
        source=policy.sources[best_index].name,
        first_source=policy.sources[0].name if len(policy.sources) > 1 else None,
        gamma=policy.info.gamma,
        verdict=evaluation.verdict,
        **(_describe_changes(policy_traces, source_traces, observations, actions) if policy_traces else {}),
    )
    return evaluation


def write_log_report(
    env: gym.Env,
    source: Any,
    logs: Any,
    out: str | Path,
    gamma: float = 0.99,
    dimensions: Sequence[int] | None = None,
    observation_names: Sequence[str] = (),
    action_names: Sequence[str] = (),
) -> Score:
    """Writes the page on where a controller fails, from its logs, and returns the score of the logged episodes.

    The env gives only the spaces: it is neither reset nor stepped. `logs` is as for `read_logs`, and the other
    arguments are as for `survey` and `write_report`.
    """
    data = Survey(env, source, gamma)
    map_candidates = _get_map_candidates(get_observation_variables(data.observations, observation_names), dimensions)
    actions = get_action_variables(env.action_space, action_names)
    _prepare_output(out)
    transitions = data.add_logs(logs)
    traces = split_transitions(data.fit_policy(seed=0), transitions)
    env_name = env.spec.id if env.spec else type(env.unwrapped).__name__
    variables = {"env": env_name, "source": data.sources[0].name, "gamma": gamma, "step_count": len(transitions)}
    _write_page(out, [], traces, map_candidates, actions, is_log=True, **variables)
    return Score.from_outcomes([trace.outcome for trace in traces])
