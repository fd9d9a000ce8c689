"""Adapter for a saved Stable-Baselines3 model. It is the only module in this package that imports SB3.

The `VecNormalize` statistics of `model.zip` are looked up in this order:

1. `"model.zip+statistics.pkl"`, or `Source(..., vec_normalize=...)`, where `False` disables them.
2. `CheckpointCallback`'s file of the same step, or `model_vecnormalize.pkl`.
3. rl_zoo3's `ENV/vecnormalize.pkl`, with `frame_stack` from `ENV/config.yml`.
4. `vecnormalize.pkl` or `vec_normalize.pkl` beside the zip.

An on-policy model with missing statistics is refused. So is an off-policy one, if its last observations show that
it had any.
Normalisation is applied after `observation_map`, unless that map normalises.
"""

import inspect
import pickle
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from lispr_wrappers.sources.adapters.sb3_model import (
    FrameStack,
    SB3Controller,
    adapt_sb3_model,
    check_statistics,
    map_normalizes,
)
from lispr_wrappers.sources.generators import preserve_global_generators
from lispr_wrappers.sources.isolation.copying import is_sb3
from lispr_wrappers.sources.source import Source

# What only training needs. The seed would reseed the global generators, and pickled schedules depend on the Python
# version.
INFERENCE_OVERRIDES: dict[str, Any] = {
    "seed": None,
    "n_envs": 1,
    "buffer_size": 1,
    "optimize_memory_usage": False,
    "replay_buffer_class": None,
    "replay_buffer_kwargs": {},
    "learning_rate": 0.0,
    "lr_schedule": None,
    "exploration_schedule": None,
    "clip_range": 0.2,
    "clip_range_vf": None,
    "verbose": 0,
}


def load_model(path: Path) -> Any:
    """Loads a zip with the algorithm that fits its policy class and its stored hyperparameters."""
    import sb3_contrib
    import stable_baselines3
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.save_util import load_from_zip_file

    data = load_from_zip_file(path, custom_objects=INFERENCE_OVERRIDES, device="cpu")[0] or {}
    policy_class = data.get("policy_class", object)
    algorithms = [
        item
        for item in (*vars(stable_baselines3).values(), *vars(sb3_contrib).values())
        if inspect.isclass(item)
        and issubclass(item, BaseAlgorithm)
        and issubclass(policy_class, tuple(item.policy_aliases.values()))
    ]
    if not algorithms:
        raise ValueError(f"{path} holds no model of Stable-Baselines3 or sb3-contrib.")

    def rank_algorithm(algorithm: Any) -> tuple[int, int]:
        depth = min(
            policy_class.__mro__.index(base)
            for base in algorithm.policy_aliases.values()
            if issubclass(policy_class, base)
        )
        return depth, len(inspect.signature(algorithm).parameters.keys() - data.keys())

    with preserve_global_generators():  # Building the networks draws their initial weights.
        return min(algorithms, key=rank_algorithm).load(path, device="cpu", custom_objects=INFERENCE_OVERRIDES)


def load_normalizer(value: Any) -> Any:
    """The `VecNormalize` in the file that `value` names. Any other value is returned as it is."""
    if isinstance(value, str | Path):
        try:
            normalizer = pickle.loads(Path(value).expanduser().read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"Cannot read the VecNormalize file {value}: {error}") from error
    else:
        normalizer = value
    if not (normalizer is None or normalizer is False or is_sb3(normalizer, "VecNormalize")):
        raise TypeError(f"Expected vec_normalize to be a VecNormalize, the path of one, or False, got {value!r}.")
    return normalizer


def find_zoo_directory(path: Path) -> Path | None:
    """The subdirectory in which rl_zoo3 keeps the configuration of the run that saved `path`."""
    directories = [file.parent for name in ("config.yml", "vecnormalize.pkl") for file in path.parent.glob(f"*/{name}")]
    # rl_zoo3 saves to ENV_1/ENV.zip or ENV_1/best_model.zip, and the configuration to ENV_1/ENV/.
    run_name = path.resolve().parent.name
    return next((item for item in directories if item.name == path.stem or run_name.startswith(f"{item.name}_")), None)


def find_normalizer_file(path: Path) -> Path | None:
    """The `VecNormalize` file of a zip, as `CheckpointCallback`, rl_zoo3 or SB3's examples name it."""
    checkpoint_stem = re.sub(r"_(\d+_steps)$", r"_vecnormalize_\1", path.stem)
    candidates = [path.with_name(f"{checkpoint_stem}.pkl")] if checkpoint_stem != path.stem else []
    candidates.append(path.with_name(f"{path.stem}_vecnormalize.pkl"))
    if (zoo_directory := find_zoo_directory(path)) is not None:
        candidates.append(zoo_directory / "vecnormalize.pkl")
    candidates += [path.with_name("vecnormalize.pkl"), path.with_name("vec_normalize.pkl")]
    return next((candidate for candidate in candidates if candidate.is_file()), None)


def _read_zoo_setting(path: Path, name: str) -> str | None:
    """A scalar from rl_zoo3's config.yml, which is an `OrderedDict` that only an unsafe YAML loader constructs."""
    directory = find_zoo_directory(path)
    if directory is None or not (directory / "config.yml").is_file():
        return None
    match = re.search(rf"(?:^|- ){name}(?::|\s+-) +(.+)", (directory / "config.yml").read_text(), re.MULTILINE)
    return match[1].strip() if match else None


def adapt_sb3_file(source: Source) -> SB3Controller | None:
    """The controller for the path of a zip, or `None` for any other source."""
    path, normalizer = source.controller, source.vec_normalize
    if not (isinstance(path, Path) and path.suffix.lower() == ".zip"):
        return None
    model = load_model(path)
    if normalizer is None and not map_normalizes(source):
        # A model that was trained under a VecNormalize has this attribute. Otherwise, a file belongs to another model.
        if model._last_original_obs is not None or model._last_obs is None:
            normalizer = load_normalizer(find_normalizer_file(path))
        if normalizer is not None:
            check_statistics(model, normalizer, source.name)
        if normalizer is None and _read_zoo_setting(path, "normalize") not in (None, "false"):
            raise ValueError(f"{path} was trained under VecNormalize, but its vecnormalize.pkl is missing.")
    controller = adapt_sb3_model(replace(source, controller=model, vec_normalize=normalizer))
    assert controller is not None
    if (frame_count := _read_zoo_setting(path, "frame_stack") or "").isdigit() and int(frame_count) > 1:
        controller.stages.append(FrameStack(int(frame_count), {}))
    return controller
