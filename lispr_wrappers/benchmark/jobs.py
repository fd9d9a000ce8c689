"""One job of a benchmark: train a method on a task with a seed, and evaluate it at even intervals."""

import json
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict
from ruamel.yaml import YAML, YAMLError
from stable_baselines3.common.callbacks import BaseCallback

from lispr_wrappers.benchmark.baselines.base import Baseline, BaselineState
from lispr_wrappers.benchmark.baselines.registry import BASELINES, BLACK_BOX_BASELINES
from lispr_wrappers.benchmark.baselines.training import BaselineCallback, GuidedEnv
from lispr_wrappers.benchmark.fast_sac import accelerate
from lispr_wrappers.benchmark.results import (
    LISPR_METHODS,
    Configuration,
    Point,
    Run,
    compute_mark,
    find_main_mark_point,
    find_mark_point,
    select_recipe_keys,
)
from lispr_wrappers.benchmark.tabular import TableRun
from lispr_wrappers.evaluation.comparison import FIRST_SEED
from lispr_wrappers.evaluation.rollouts import (
    Chooser,
    compute_mean_info,
    compute_source_share,
    make_env_runners,
    play_batches,
)
from lispr_wrappers.recipes.recipe import Recipe, check_names
from lispr_wrappers.sources.env_runner import EnvRunner
from lispr_wrappers.sources.pool import as_list
from lispr_wrappers.tabular.q_lambda import QLambda
from lispr_wrappers.training.callback import SuccessPredictorCallback

DEFAULT_METHODS = ("lispr", *BLACK_BOX_BASELINES, "paper")


def _parse_method(method: str) -> tuple[str, dict[str, Any]]:
    name, _, text = method.partition(":")
    check_names([name], [*LISPR_METHODS, *BASELINES], "method")
    try:
        return name, YAML(typ="safe", pure=True).load("{" + text.replace("=", ": ") + "}")
    except YAMLError as error:
        raise ValueError(f"Expected a method such as residual:scale=2, got {method!r}.") from error


class Job(BaseModel):
    """The inputs of a run.

    Attributes:
        method: A name, with any settings after a colon, such as `jump-start:anneal=0.25,random=true`.
        recipe: The task, with the run's seed.
        evaluations: The number of evaluations.
        episodes: Episodes per evaluation.
        fast: Whether SAC's gradient step is the numpy one.
    """

    model_config = ConfigDict(frozen=True)

    task: str
    method: str
    recipe: Recipe
    evaluations: int
    episodes: int
    fast: bool = False

    @property
    def configuration(self) -> Configuration:
        """The form that is stored with its run."""
        recipe = json.loads(self.recipe.model_dump_json(exclude_defaults=True))
        return Configuration.model_validate(dict(self) | {"recipe": select_recipe_keys(recipe, self.method)})

    def resolve_method(self) -> Recipe | Baseline:
        """Return the effective recipe of a LISPR variant, or else the baseline."""
        name, settings = _parse_method(self.method)
        check_names(self.recipe.peers, BASELINES, "peer")
        if name in BASELINES:
            return BASELINES[name].model_validate(self.recipe.peers.get(name, {}) | settings)
        overrides = (self.recipe.methods.get(self.method) or {}).get("settings", {})
        recipe = Recipe.model_validate(dict(self.recipe) | LISPR_METHODS[name])
        return recipe.changed({"settings": overrides | settings})

    def make_run(self, **measurements: Any) -> Run:
        """Return the record of this job with the given fields of `Run`."""
        return Run(configuration=self.configuration, seed=self.recipe.seed, solved=self.recipe.solved, **measurements)


def _can_stop(points: Sequence[Point], mark: float | None) -> bool:
    """Whether no later evaluation can change the steps to `mark` of either policy."""
    if mark is None or find_mark_point(points, mark) is None:
        return False
    main_point = find_main_mark_point(points, mark)
    return points[-1].main is None or (main_point is not None and main_point is not points[-1])


class CurveCallback(BaseCallback):
    """Evaluates at `count` even intervals of `budget`. Given a `mark`, it stops once all policies have reached it."""

    def __init__(self, evaluate: Callable[[], Point], budget: int, count: int, mark: float | None) -> None:
        super().__init__()
        self._evaluate, self._budget, self._count, self._mark = evaluate, budget, count, mark
        self._is_stopped = False
        self.points: list[Point] = []
        self._excluded_seconds = time.process_time()

    @property
    def seconds(self) -> float:
        """The processor time since construction, evaluations excluded."""
        return time.process_time() - self._excluded_seconds

    def _extend_points(self, count: int) -> None:
        if count > len(self.points):
            seconds, point = self.seconds, self._evaluate()
            self.points += [point.model_copy(update={"seconds": seconds}) for _ in range(len(self.points), count)]
            self._excluded_seconds = time.process_time() - seconds
            self._is_stopped = _can_stop(self.points, self._mark)

    def _on_step(self) -> bool:
        self._extend_points(min(self.model.num_timesteps * self._count // self._budget, self._count - 1))
        return not self._is_stopped

    def _on_training_end(self) -> None:
        if not self._is_stopped:
            self._extend_points(self._count)


Scorer = Callable[[Chooser | int, int], Point]
Setup = tuple[Any, BaseCallback, Callable[[], Point]]


def _set_up_lispr(recipe: Recipe, score_policy: Scorer) -> Setup:
    lispr = SuccessPredictorCallback(recipe.evidence, recipe.store_size)
    main_returns: dict[int | None, float] = {}  # By version. A revoked promotion restores an earlier version.

    def evaluate() -> Point:
        main = lispr.main_policy
        version = None if main.is_source else main.info.steps
        if recipe.evidence and version not in main_returns:
            main_returns[version] = score_policy(main.learner or main.info.fallback_source, lispr.progress.steps).latest
        point = score_policy(lispr.latest_policy.learner or 0, lispr.progress.steps)
        step_counts = {"all_steps": lispr.true_steps, "evidence_steps": lispr.progress.evidence.steps}
        return point.model_copy(update={"main": main_returns.get(version), **step_counts})

    return recipe.make_model(recipe.make_training_env()), lispr, evaluate


def _set_up_baseline(recipe: Recipe, baseline: Baseline, score_policy: Scorer) -> Setup:
    state = BaselineState(recipe.steps, np.random.default_rng(recipe.seed))
    env = recipe.make_training_env(partial(GuidedEnv, baseline=baseline, state=state))
    state.model = baseline.make_model(recipe, env)
    callback = BaselineCallback(baseline, state)
    return state.model, callback, lambda: score_policy(callback.policy, state.steps)


def _run_tabular(job: Job, solved: float | None) -> Run:
    method, points = job.resolve_method(), []
    run = TableRun(job.recipe if isinstance(method, Baseline) else method, isinstance(method, Baseline))
    mark = compute_mark(run.source_return, solved)
    for steps, score in run.train_and_score(job.evaluations):
        points.append(Point(steps=steps, all_steps=steps, latest=score, seconds=run.seconds))
        if _can_stop(points, mark):
            break
    return job.make_run(source=run.source_return, curve=points, training_return=None, seconds=run.seconds, until=mark)


def run_job(job: Job, until_mark: bool = False) -> Run:
    """Train and evaluate one job. With `until_mark` it stops at the mark, if the recipe has a `solved` return."""
    recipe = job.recipe
    solved = recipe.solved if until_mark else None
    if recipe.algorithm is QLambda:
        return _run_tabular(job, solved)
    sources = recipe.make_sources()  # First, since their module may register the env.
    with ExitStack() as stack:
        envs = [stack.enter_context(recipe.make_env()) for _ in range(min(recipe.evaluation_envs, job.episodes))]
        return _run_model(job, solved, make_env_runners(envs, sources))


def _run_model(job: Job, solved: float | None, evaluation_envs: Sequence[EnvRunner]) -> Run:
    recipe, method, seeds = job.recipe, job.resolve_method(), range(FIRST_SEED, FIRST_SEED + job.episodes)

    def score_policy(chooser: Chooser | int, steps: int) -> Point:
        outcomes = play_batches(evaluation_envs, seeds, chooser)
        latest = float(np.mean([outcome.total for outcome in outcomes]))
        infos = {key: compute_mean_info(outcomes, key) or 0.0 for key in recipe.info_keys}
        return Point(
            steps=steps, all_steps=steps, latest=latest, source_share=compute_source_share(outcomes), infos=infos
        )

    source_points = [score_policy(index, 0) for index in range(len(as_list(recipe.source)))]
    best_source = max(source_points, key=lambda point: point.latest)
    mark = compute_mark(best_source.latest, solved)
    if isinstance(method, Baseline):
        model, callback, evaluate = _set_up_baseline(recipe, method, score_policy)
    else:
        model, callback, evaluate = _set_up_lispr(method, score_policy)
    if job.fast:
        accelerate(model)
    curve = CurveCallback(evaluate, recipe.steps, job.evaluations, mark)
    model.learn(recipe.steps, callback=[callback, curve])
    returns = np.concatenate(model.env.env_method("get_episode_rewards"))  # The inner Monitors record every episode.
    model.env.close()
    return job.make_run(
        source=best_source.latest,
        source_infos=best_source.infos,
        curve=curve.points,
        training_return=float(returns.mean()) if len(returns) else None,
        seconds=curve.seconds,
        until=mark,
    )
