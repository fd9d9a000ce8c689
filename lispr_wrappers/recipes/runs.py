"""Trains a recipe, saves its agent and evaluates it: the implementation of `lispr train`.

| event | result |
|---|---|
| SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU | saves checkpoint and agent; the exit code is 128 + the signal |
| an exception in the env or the source | saves both, and reports the error |
| a checkpoint cannot be written | training continues; if the last fails, the agent is saved and the exit code is 2 |
| SIGKILL | the last periodic checkpoint remains |
"""

import logging
import time
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import gymnasium as gym
from pydantic import BaseModel
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from tqdm import tqdm

from lispr_wrappers.evaluation.comparison import FIRST_SEED, Evaluation, evaluate
from lispr_wrappers.policies.agent import KIND as AGENT_KIND
from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.recipes.interruption import SignalGuard
from lispr_wrappers.recipes.recipe import Recipe
from lispr_wrappers.recipes.run_directory import (
    CHECKPOINT,
    LOGS,
    RECIPE,
    check_same_recipe,
    find_checkpoint,
    lock_directory,
)
from lispr_wrappers.safety.verdict import Verdict
from lispr_wrappers.sources.env_layers import list_layers
from lispr_wrappers.storage.archive import MANIFEST, check_replaceable, write_text
from lispr_wrappers.training.callback import SuccessPredictorCallback
from lispr_wrappers.training.checkpoint import Checkpoints, load_checkpoint, save_checkpoint

SEED_STRIDE = 1000  # Each training seed is evaluated on a separate range of episode seeds.

logger = logging.getLogger(__name__)


class Summary(BaseModel):
    """The cost and the result of a training run.

    Attributes:
        steps: The environment steps of the run, priming and those inside `reset` included.
        evidence_steps: The part of those in test episodes.
        is_source: Whether no learner passed, so that the saved agent is the source alone.
        diagnosis: Why that is so, and what to try.
        trials: Each candidate's verdict, by the steps that shaped it.
    """

    out: Path
    steps: int
    evidence_steps: int
    seconds: float
    is_source: bool
    diagnosis: str | None
    trials: dict[int, Verdict]
    evaluation: Evaluation


class ProgressBar(BaseCallback):
    """Counts all env steps on standard error. SB3's own bar omits those inside `reset`."""

    def __init__(self, lispr: SuccessPredictorCallback, bar: tqdm, total: int) -> None:
        super().__init__()
        self._lispr, self._bar, self._total = lispr, bar, total

    def _on_step(self) -> bool:
        if self._bar.update(min(self.model.num_timesteps, self._total) - self._bar.n):
            best = self._lispr.progress.best
            self._bar.set_postfix_str(f"main policy: {f'step {best.info.steps:,}' if best else 'the source'}", False)
        return True


def _save_agent(lispr: SuccessPredictorCallback, recipe: Recipe, directory: Path, **info: Any) -> MainPolicy:
    policy = lispr.main_policy
    policy.info = policy.info.model_copy(update={"recipe": recipe.to_json(), **info})
    policy.save(directory)
    return policy


def _save_after_error(lispr: SuccessPredictorCallback, recipe: Recipe, directory: Path, error: BaseException) -> None:
    """Saves the checkpoint and the agent independently, and adds each outcome to the notes of `error`."""
    if all(parameter.isfinite().all() for parameter in lispr.model.policy.parameters()):
        try:
            save_checkpoint(directory / CHECKPOINT, lispr)
            error.add_note(f"Saved the checkpoint of step {lispr.model.num_timesteps:,}. Pass --resume to continue.")
        except Exception as save_error:
            error.add_note(f"Cannot save the checkpoint in {directory / CHECKPOINT}: {save_error}")
    else:
        error.add_note("The learner's weights are not finite, so no new checkpoint was saved.")
    try:
        _save_agent(lispr, recipe, directory)
        error.add_note(f"Saved the agent in {directory}.")
    except Exception as save_error:
        error.add_note(f"Cannot save the agent in {directory}: {save_error}")


def _learn_and_save(
    model: Any, lispr: SuccessPredictorCallback, recipe: Recipe, directory: Path, progress_bar: bool
) -> None:
    """Trains up to the recipe's `steps`. The checkpoint and the agent are saved however training ends."""
    first_step, guard = model.num_timesteps, SignalGuard()
    if model.tensorboard_log is None:
        model.set_logger(configure(str(directory / LOGS / f"from-step-{first_step}"), ["csv"]))
    callbacks: list[BaseCallback] = [lispr, Checkpoints(lispr, directory / CHECKPOINT, recipe.checkpoint_every)]
    bar = tqdm(total=recipe.steps, initial=first_step, unit="step", mininterval=1, disable=not progress_bar)
    callbacks.append(ProgressBar(lispr, bar, recipe.steps))
    with bar, guard.install_handlers():
        try:
            model.learn(recipe.steps - first_step, guard.enclose_callbacks(callbacks), reset_num_timesteps=False)
        except BaseException as error:
            guard.set_deferring(True)
            if model.num_timesteps > first_step:
                _save_after_error(lispr, recipe, directory, error)
            elif not (directory / CHECKPOINT / MANIFEST).exists():
                (directory / RECIPE).unlink()
            raise
        finally:
            with suppress(OSError, AttributeError):  # The disk is full, or `learn` failed before it had a logger.
                model.logger.close()
        _save_agent(lispr, recipe, directory)
        guard.set_deferring(False)


def _start_or_resume(
    recipe: Recipe, env: VecEnv, directory: Path, checkpoint: Path | None, trust: bool
) -> tuple[Any, SuccessPredictorCallback]:
    if checkpoint is None:
        model = recipe.make_model(env)
        lispr = SuccessPredictorCallback(recipe.evidence, recipe.store_size, logs=recipe.logs)
        write_text(directory / RECIPE, recipe.model_dump_json(indent=2))
        return model, lispr
    device = recipe.hyperparameters.get("device", "auto")
    model, lispr = load_checkpoint(checkpoint, recipe.algorithm, env, device, save_path=directory, trust=trust)
    lispr.save_path = None  # `_save_agent` adds the recipe to the agent.
    check_replaceable(directory, AGENT_KIND, lispr.progress.run_id)
    # The stored directory is data from the checkpoint, and can be a path on another machine.
    model.tensorboard_log = recipe.hyperparameters.get("tensorboard_log")
    logger.warning("Resuming %s from step %d.", directory, model.num_timesteps)
    return model, lispr


def _get_plain_env(vec_env: Any) -> gym.Env:
    """The first training env, without the LISPR wrapper and the `Monitor` that `make_vec_env` adds."""
    return next(layer.env for layer in list_layers(vec_env.unwrapped.envs[0]) if isinstance(layer, Monitor))


def train(
    recipe: Recipe,
    out: str | Path,
    resume: bool = False,
    episodes: int = 100,
    progress_bar: bool = False,
    trust: bool = False,
) -> Summary:
    """Trains, saves the main policy in `out`, and compares it with the source on new episodes.

    After an exception or a termination signal, it saves the checkpoint and the agent and then raises. A signal raises
    `KeyboardInterrupt`.

    Args:
        recipe: What to train.
        out: The directory for the agent, its checkpoint and its logs.
        resume: Whether to continue the run in `out`, if there is one, until the recipe's `steps`.
        episodes: The number of episodes in the comparison, for the policy and for the source.
        progress_bar: Whether to show one on standard error.
        trust: As for `load_checkpoint`.
    """
    out, start_time = Path(out), time.perf_counter()
    with lock_directory(out):
        if checkpoint := find_checkpoint(out, resume):
            check_same_recipe(out, recipe)
        elif resume:
            logger.warning("%s holds no run to resume, so a new run starts at step 0.", out)
        with closing(recipe.make_training_env()) as training_env:
            model, lispr = _start_or_resume(recipe, training_env, out, checkpoint, trust)
            if model.num_timesteps < recipe.steps:
                _learn_and_save(model, lispr, recipe, out, progress_bar)
            env = _get_plain_env(training_env) if recipe.evaluation_envs == 1 else recipe.make_env
            seed = FIRST_SEED + SEED_STRIDE * recipe.seed
            evaluation = evaluate(lispr.main_policy, env, episodes, seed, lispr.evidence, recipe.evaluation_envs)
            policy = _save_agent(lispr, recipe, out, evaluation=evaluation.model_dump(mode="json"))
    return Summary(
        out=out,
        steps=lispr.progress.steps,
        evidence_steps=lispr.progress.evidence.steps,
        seconds=time.perf_counter() - start_time,
        is_source=policy.is_source,
        diagnosis=lispr.diagnosis,
        trials=lispr.progress.evidence.verdicts,
        evaluation=evaluation,
    )
