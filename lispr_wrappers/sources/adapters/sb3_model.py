"""Adapter for a Stable-Baselines3 model or policy, with the observation preprocessing that it was trained under."""

from typing import Any

import numpy as np
from gymnasium import spaces

from lispr_wrappers.sources.env_layers import get_action_masks
from lispr_wrappers.sources.isolation.copying import freeze_sb3_object, is_sb3
from lispr_wrappers.sources.isolation.references import find_references
from lispr_wrappers.sources.signatures import get_parameters
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.observations import is_image

NEUTRAL_VEC_WRAPPERS = "VecMonitor", "VecCheckNan", "VecVideoRecorder"
MISFIT_FACTOR = 5  # Statistics that were saved at another step of the same run fit far better than this.
AFFINE_TOLERANCE = 1e-5  # Above the float32 rounding of a normalized observation.
# An observation by Dict key. Any other space has the single key None.
Entries = dict[str | None, Any]


def _split_entries(value: Any) -> Entries:
    return dict(value.items()) if isinstance(value, dict | spaces.Dict) else {None: value}


class Normalization:
    """The observation statistics of a `VecNormalize`, frozen."""

    def __init__(self, normalizer: Any) -> None:
        statistics = _split_entries(normalizer.obs_rms) if normalizer.norm_obs else {}
        self.means = {key: rms.mean.copy() for key, rms in statistics.items()}
        self.deviations = {key: np.sqrt(rms.var + normalizer.epsilon) for key, rms in statistics.items()}
        self.clip = normalizer.clip_obs

    def __call__(self, key: str | None, value: np.ndarray, is_starting: bool) -> np.ndarray:
        if key not in self.means:
            return value
        return np.clip((value - self.means[key]) / self.deviations[key], -self.clip, self.clip).astype(np.float32)


class FrameStack:
    """`VecFrameStack` for one env. A key that is not in `axes` gets SB3's default: an image's channels, or the last."""

    def __init__(self, frame_count: int, axes: Entries) -> None:
        self.frame_count, self.axes = frame_count, axes
        self.frames: dict[str | None, list[np.ndarray]] = {}

    def __call__(self, key: str | None, value: np.ndarray, is_starting: bool) -> np.ndarray:
        previous = [np.zeros_like(value)] * self.frame_count if is_starting else self.frames[key]
        self.frames[key] = [*previous[1:], value]
        has_channels_first = value.dtype == np.uint8 and value.ndim == 3 and np.argmin(value.shape) == 0
        return np.concatenate(self.frames[key], self.axes.get(key, 0 if has_channels_first else -1))


class Transposition:
    """`VecTransposeImage` for one env: it moves the channels of the entries in `keys` first."""

    def __init__(self, keys: list[str | None]) -> None:
        self.keys = keys

    def __call__(self, key: str | None, value: np.ndarray, is_starting: bool) -> np.ndarray:
        return value.transpose(2, 0, 1) if key in self.keys else value


class SB3Controller:
    """A frozen model or policy that acts deterministically, after `stages` have preprocessed the observation."""

    def __init__(self, model: Any, stages: list[Any]) -> None:
        self.model, self.stages = freeze_sb3_object(model), stages
        vars(self.model).update(_vec_normalize_env=None)  # It cannot be pickled twice, and `stages` replaces it.
        self._takes_masks = "action_masks" in get_parameters(model.predict)
        self._env: Any = None
        self.reset()

    @property
    def policy(self) -> Any:
        """The frozen SB3 policy."""
        return getattr(self.model, "policy", self.model)

    def attach_env(self, env: Any) -> None:
        """Sets the env whose action masks apply."""
        self._env = env

    def reset(self) -> None:
        """Clears the recurrent state and the frame stack."""
        self._state, self._is_starting = None, True

    def __call__(self, observation: Any) -> Any:
        entries = {}
        for key, space in _split_entries(self.model.observation_space).items():
            value = np.asarray(observation if key is None else observation[key])
            value = np.atleast_1d(value) if space.shape else value
            for stage in self.stages:
                value = stage(key, value, self._is_starting)
            if value.size != np.prod(space.shape):
                raise ValueError(
                    f"the model takes observations of shape {space.shape}, got {value.shape}. If it was trained "
                    "under VecFrameStack, load it with that env and pass the model."
                )
            entries[key] = value
        keywords = {"action_masks": get_action_masks(self._env)} if self._takes_masks else {}
        action, self._state = self.model.predict(
            entries.get(None, entries),
            state=self._state,
            episode_start=np.array([self._is_starting]),
            deterministic=True,
            **keywords,
        )
        self._is_starting = False
        return action


def _read_stages(vec_env: Any, name: str) -> list[Any]:
    """The preprocessing of a stack of `VecEnv` wrappers, innermost first."""
    if not is_sb3(vec_env, "VecEnvWrapper"):
        return []
    stages = _read_stages(vec_env.venv, name)
    if is_sb3(vec_env, "VecNormalize"):
        stages.append(Normalization(vec_env))
    elif is_sb3(vec_env, "VecFrameStack"):
        stack = vec_env.stacked_obs
        stacks = getattr(stack, "sub_stacked_observations", {None: stack})
        stages.append(
            FrameStack(stack.n_stack, {key: 0 if entry.channels_first else -1 for key, entry in stacks.items()})
        )
    elif is_sb3(vec_env, "VecTransposeImage"):
        entries = {} if vec_env.skip else _split_entries(vec_env.observation_space)
        stages.append(Transposition([key for key, space in entries.items() if is_image(space)]))
    elif not is_sb3(vec_env, *NEUTRAL_VEC_WRAPPERS):
        raise ValueError(
            f"The source {name} was trained under {type(vec_env).__name__}, which may change observations. "
            "Pass Source(model.policy, observation_map=...) with the preprocessing that it needs."
        )
    return stages


def map_normalizes(source: Source) -> bool:
    """Whether the source's `observation_map` uses a `VecNormalize` itself."""
    return any(is_sb3(item, "VecNormalize") for item in find_references(source.observation_map))


def _is_normalized_copy(batch: np.ndarray, original: np.ndarray, space: Any) -> bool:
    """Whether `batch` cannot be the observations that followed `original`, and so is their normalized form."""
    if not isinstance(space, spaces.Box) or np.array_equal(batch, original):
        return False
    if all(map(space.contains, original)) and (batch.dtype != space.dtype or not all(map(space.contains, batch))):
        return True
    # Normalization is one affine map for all envs, which three distinct values can confirm.
    inputs, outputs = (array.reshape(len(array), -1).astype(np.float64) for array in (original, batch))
    has_three_values = np.count_nonzero(np.diff(np.sort(inputs, axis=0), axis=0), axis=0) >= 2
    is_changed = (inputs != outputs).any(axis=0)
    inputs, outputs = inputs - inputs.mean(0), outputs - outputs.mean(0)
    slopes = (inputs * outputs).sum(0) / np.maximum((inputs**2).sum(0), np.finfo(np.float64).tiny)
    return bool((has_three_values & is_changed).any() and np.allclose(slopes * inputs, outputs, atol=AFFINE_TOLERANCE))


def _shows_normalization(model: Any) -> bool:
    if getattr(model, "_last_original_obs", None) is None:
        return False
    if is_sb3(model, "OnPolicyAlgorithm"):
        return True
    # With no `VecNormalize`, an off-policy model keeps the observations before the latest in this attribute.
    originals, entry_spaces = _split_entries(model._last_original_obs), _split_entries(model.observation_space)
    batches = {} if model._last_obs is None else _split_entries(model._last_obs)
    return any(_is_normalized_copy(batch, originals[key], entry_spaces[key]) for key, batch in batches.items())


def check_unnormalized(model: Any, name: str) -> None:
    """Raises `ValueError` if the model shows that it was trained under a `VecNormalize`."""
    if _shows_normalization(model):
        raise ValueError(
            f"The source {name} was trained under VecNormalize, but its statistics were not found. Pass "
            "Source(model, vec_normalize='vecnormalize.pkl') or 'model.zip+vecnormalize.pkl', or vec_normalize=False "
            "if only rewards were normalized."
        )


def check_statistics(model: Any, normalizer: Any, name: str) -> None:
    """Raises `ValueError` if an off-policy model's latest observations fit far better with no normalization."""
    if model._last_obs is None or _shows_normalization(model):
        return
    normalize, originals = Normalization(normalizer), _split_entries(model._last_original_obs)
    raw_error = normalized_error = 0.0
    for key, batch in _split_entries(model._last_obs).items():
        if key in normalize.means and normalize.means[key].shape == batch.shape[1:]:
            raw_error += np.abs(originals[key] - batch.astype(float)).sum()
            normalized_error += np.abs(normalize(key, originals[key], False) - batch).sum()
    if normalized_error > MISFIT_FACTOR * raw_error:
        raise ValueError(
            f"The VecNormalize file beside the source {name} does not fit that model's observations. Pass "
            "Source(model, vec_normalize=False) if it was trained with none, or else the path of its statistics."
        )


def adapt_sb3_model(source: Source) -> SB3Controller | None:
    """The controller for a live model or policy, or `None` for any other source."""
    model, normalizer = source.controller, source.vec_normalize
    if not is_sb3(model, "BaseAlgorithm", "BasePolicy"):
        return None
    stages = _read_stages(getattr(model, "env", None), source.name)
    while stages and isinstance(stages[-1], Transposition):  # `predict` transposes images itself.
        stages.pop()
    positions = [index for index, stage in enumerate(stages) if isinstance(stage, Normalization)]
    if normalizer is None and map_normalizes(source):
        normalizer = False
    if normalizer is not None:
        replacement = [] if normalizer is False else [Normalization(normalizer)]
        start = positions[0] if positions else 0
        stages[start : start + bool(positions)] = replacement
    elif source.observation_map is None and not positions:
        check_unnormalized(model, source.name)
    elif source.observation_map is not None and any(stages[index].means for index in positions):
        raise ValueError(
            f"The source {source.name} was trained under VecNormalize and has an observation_map. Pass "
            "vec_normalize=model.get_vec_normalize_env() to normalize after the map, or False if the map normalizes."
        )
    return SB3Controller(model, stages)
