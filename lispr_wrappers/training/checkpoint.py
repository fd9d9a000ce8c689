"""Checkpoints: the learner, its replay buffer and all of LISPR's state, saved together and atomically.

A run that began with no teacher, as in format 1, resumes without one.
"""

import io
import logging
import pickle
import warnings
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import safetensors.numpy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecEnv,
    VecNormalize,
    sync_envs_normalization,
    unwrap_vec_normalize,
)

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.policies.agent import KIND as AGENT_KIND
from lispr_wrappers.safety.trial import Evidence
from lispr_wrappers.sb3.relabel import BufferView
from lispr_wrappers.sb3.vec_spaces import refresh_spaces
from lispr_wrappers.storage.archive import (
    Writer,
    assign_owner,
    check_replaceable,
    read_archive,
    report_malformed_manifest,
    write_archive,
)
from lispr_wrappers.storage.migration import upgrade_checkpoint
from lispr_wrappers.storage.pickles import check_pickles
from lispr_wrappers.storage.replay_buffers import save_replay_buffer
from lispr_wrappers.storage.signatures import get_key_path, is_signed_by_user, sign_digests
from lispr_wrappers.training import validation
from lispr_wrappers.training.callback import SuccessPredictorCallback
from lispr_wrappers.training.model_state import ATTRIBUTE

KIND = "checkpoint"
STATE, MODEL, BUFFER, NORMALIZE = "lispr.safetensors", "model.zip", "replay_buffer.pkl", "vec_normalize.pkl"

logger = logging.getLogger(__name__)


def _write_model(model: BaseAlgorithm, path: Path) -> None:
    """Serializes in memory, so that a full disk raises `OSError` and not an error of torch's zip writer."""
    content = io.BytesIO()
    model.save(content, exclude=[ATTRIBUTE])
    path.write_bytes(content.getvalue())


def save_checkpoint(path: str | Path, lispr: SuccessPredictorCallback, overwrite: bool = False) -> None:
    """Saves a run atomically for `load_checkpoint`. The checkpoint of another run is replaced only with `overwrite`."""
    progress = lispr.progress
    model: Any = lispr.model
    data, arrays = progress.get_state()
    files: dict[str, Writer] = {
        STATE: lambda file: file.write_bytes(safetensors.numpy.save(arrays)),
        MODEL: partial(_write_model, model),
    }
    if (buffer := getattr(model, "replay_buffer", None)) is not None:
        files[BUFFER] = partial(save_replay_buffer, buffer.buffer if isinstance(buffer, BufferView) else buffer)
    if (normalize := model.get_vec_normalize_env()) is not None:
        files[NORMALIZE] = normalize.save
    manifest = {
        "algorithm": type(model).__name__,
        "settings": progress.description.settings.model_dump(mode="json"),
        "evidence": lispr.evidence and lispr.evidence.model_dump(mode="json"),
        "store_size": progress.buffer.size,
        "progress": data,
    }
    write_archive(path, KIND, manifest, files, progress.run_id, overwrite, sign_digests)


def load_checkpoint(
    path: str | Path,
    algorithm: type[BaseAlgorithm],
    env: gym.Env | VecEnv,
    device: str = "auto",
    custom_objects: Mapping[str, Any] | None = None,
    save_path: str | Path | None = None,
    trust: bool = False,
) -> tuple[Any, SuccessPredictorCallback]:
    """The model and its callback, ready for `model.learn(steps, callback=lispr, reset_num_timesteps=False)`.

    SB3's files in a checkpoint are pickles, which can run code. A checkpoint loads if the current user's key signed it,
    or if it is unsigned, as in format 1, and refers only to SB3's data classes and to `custom_objects`.

    Args:
        path: The checkpoint's directory.
        algorithm: The learner's class.
        env: A new env, wrapped as before. A `VecNormalize` in it gets the saved statistics.
        device: Where to train.
        custom_objects: As for `MainPolicy.load`.
        save_path: The callback's, if it had one. The agent there is replaced.
        trust: Whether to load the checkpoint regardless of its signature.
    """
    manifest, paths = read_archive(path, KIND)
    with report_malformed_manifest(path):
        if not trust:
            _check_provenance(path, manifest, paths, custom_objects or {})
        if manifest["algorithm"] != algorithm.__name__:
            raise ValueError(f"The checkpoint in {path} is of {manifest['algorithm']}, not {algorithm.__name__}.")
        weights, model_path = safetensors.numpy.load_file(paths[STATE]), paths[MODEL]
        if manifest["format_version"] == 1:
            manifest, weights = upgrade_checkpoint(manifest, weights)
            # Format 1 has no run id. With the archive's owner as its id, the run can replace its own files.
            for record in (manifest["progress"], *(item["info"] for item in manifest["progress"]["policies"].values())):
                record["run_id"] = manifest["owner"]
        settings = Settings.model_validate(manifest["settings"])
        source_count = len(manifest["progress"]["ledger"]["sources"])
        evidence = Evidence.model_validate(manifest["evidence"]) if manifest["evidence"] else None
        lispr = SuccessPredictorCallback(evidence, manifest["store_size"])
    _check_wrappers(env, settings, source_count)
    normalize = unwrap_vec_normalize(env) if isinstance(env, VecEnv) else None
    if (normalize is not None) != (NORMALIZE in paths):
        preposition = "with" if NORMALIZE in paths else "without"
        raise ValueError(f"The checkpoint in {path} was trained {preposition} VecNormalize. Build the env as before.")
    if normalize is not None:
        saved = VecNormalize.load(str(paths[NORMALIZE]), normalize.venv)
        sync_envs_normalization(saved, normalize)
        normalize.norm_obs_keys = saved.norm_obs_keys
    with warnings.catch_warnings():
        # On load, SB3 mistakes the n-step buffer class that it selected itself for a custom one.
        warnings.filterwarnings("ignore", r"`n_steps=\d+` is ignored")
        model: Any = algorithm.load(model_path, env=env, device=device)
    if BUFFER in paths:
        model.load_replay_buffer(paths[BUFFER])
        if (expected_count := model.replay_buffer.n_envs) != model.n_envs:
            raise ValueError(
                f"The replay buffer in {path} has n_envs={expected_count}, but the env has n_envs={model.n_envs}. "
                "Resume with the same number of envs."
            )
        _truncate_stored_episodes(model.replay_buffer)
    if model.seed is not None:
        model.set_random_seed(model.seed + model.num_timesteps)  # Avoids repeating the run's first episodes.
    lispr.init_callback(model)
    with report_malformed_manifest(path):
        lispr.progress.set_state(manifest["progress"], weights, custom_objects or {})
    # SB3 resets the env before the callback starts.
    model.env.env_method("lispr_receive", lispr.progress.make_snapshot())
    if save_path is not None and manifest["format_version"] == 1:
        assign_owner(save_path, AGENT_KIND, manifest["owner"])
    lispr.save_path = save_path
    return model, lispr


def _check_provenance(
    path: str | Path, manifest: Mapping[str, Any], paths: Mapping[str, Path], custom_objects: Mapping[str, Any]
) -> None:
    """Raises `PermissionError`, before any pickle can run code, unless the checkpoint is safe to load."""
    try:
        if manifest.get("signature") is None:
            for role in paths.keys() & {MODEL, BUFFER, NORMALIZE}:
                check_pickles(paths[role], custom_objects.values())
            return
        if is_signed_by_user(manifest["files"], manifest["signature"]):
            return
        reason = f"was not signed with your key ({get_key_path()})"
    except pickle.UnpicklingError as error:
        reason = f"is unsigned and {error}"
    raise PermissionError(
        f"The checkpoint in {path} {reason}. Resuming runs its pickles, so resume only a run of your own. "
        "If it is yours, pass --trust, or trust=True in Python."
    )


def _check_wrappers(env: gym.Env | VecEnv, settings: Settings, source_count: int) -> None:
    """Refuse other settings or sources than the run's. Default wrappers take those of a run that has no teacher."""
    vec_env = env if isinstance(env, VecEnv) else DummyVecEnv([lambda: env])
    validation.describe_envs(vec_env)
    if not settings.extends_spaces:
        vec_env.env_method("lispr_merge_settings", settings)
        refresh_spaces(vec_env)
    now = validation.describe_envs(vec_env)[0]
    validation.check_same_task(now._replace(settings=settings, sources=source_count), now)


def _truncate_stored_episodes(buffer: Any) -> None:
    """Marks unfinished episodes as truncated, so that no n-step return extends into the episodes after the resume."""
    if getattr(buffer, "n_steps", 1) > 1 and buffer.size():
        running = buffer.dones[buffer.pos - 1] == 0
        buffer.dones[buffer.pos - 1, running] = buffer.timeouts[buffer.pos - 1, running] = 1


class Checkpoints(BaseCallback):
    """Saves a checkpoint periodically, and when training ends.

    Args:
        lispr: The run's `SuccessPredictorCallback`.
        path: The directory, which holds only the latest checkpoint.
        every: Environment steps between saves. A save waits for the end of the learner's update. If one fails,
            training continues and the error is logged; if the final one fails, it is raised.
        overwrite: Whether to replace the checkpoint of another run.
    """

    def __init__(
        self, lispr: SuccessPredictorCallback, path: str | Path, every: int = 10_000, overwrite: bool = False
    ) -> None:
        super().__init__()
        self._lispr, self._path, self._every, self._overwrite = lispr, path, every, overwrite

    def _on_training_start(self) -> None:
        check_replaceable(self._path, KIND, self._lispr.progress.run_id, self._overwrite)
        self._saved_at = self.model.num_timesteps

    def _on_rollout_start(self) -> None:
        if self.model.num_timesteps - self._saved_at >= self._every:
            self._saved_at = self.model.num_timesteps
            try:
                save_checkpoint(self._path, self._lispr, self._overwrite)
            except OSError as error:
                logger.warning("Cannot save the checkpoint of step %d in %s: %s", self._saved_at, self._path, error)

    def _on_step(self) -> bool:
        return True

    def _on_training_end(self) -> None:
        save_checkpoint(self._path, self._lispr, self._overwrite)
