"""What a stack of SB3 `VecEnv` wrappers does to observations, frozen so that it can be saved and applied anywhere."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecFrameStack, VecNormalize, VecTransposeImage

from lispr_wrappers.spaces.observations import Leaves, Observations


@dataclass(frozen=True)
class Stage:
    """One wrapper's effect on one leaf of a batch of observations.

    Attributes:
        leaf: Its index.
        kind: "transpose" moves channels first; "stack" joins the latest `frames` along `axis`; "normalize"
            standardises by `mean` and `deviation`, then clips to `±clip`.
    """

    leaf: int
    kind: Literal["transpose", "stack", "normalize"]
    frames: int = 1
    axis: int = -1
    clip: float = 0.0
    mean: Any = None
    deviation: Any = None

    def apply(self, batch: np.ndarray, memory: np.ndarray | None, starts: np.ndarray) -> np.ndarray:
        """Transforms a batch. `memory` is this stage's previous output, which episodes in `starts` forget."""
        if self.kind == "transpose":
            return batch.transpose(0, 3, 1, 2)
        if self.kind == "normalize":
            return np.clip((batch - self.mean) / self.deviation, -self.clip, self.clip).astype(np.float32)
        if memory is None:
            return np.concatenate([np.zeros_like(batch)] * (self.frames - 1) + [batch], self.axis)
        stacked = np.concatenate([*np.split(memory, self.frames, self.axis)[1:], batch], self.axis)
        if starts.any():
            stacked[starts] = self.apply(batch[starts], None, starts)
        return stacked

    def undo(self, batch: np.ndarray) -> np.ndarray:
        """The batch that came in, but for what clipping lost."""
        if self.kind == "transpose":
            return batch.transpose(0, 2, 3, 1)
        if self.kind == "normalize":
            return batch * self.deviation + self.mean
        return np.split(batch, self.frames, self.axis)[-1]


def _read_wrapper_stages(wrapper: VecEnvWrapper, keys: list[Any]) -> list[Stage]:
    incoming = wrapper.venv.observation_space
    stages = []
    for leaf, key in enumerate(keys):
        if isinstance(wrapper, VecTransposeImage):
            if not wrapper.skip and is_image_space(incoming[key] if isinstance(incoming, spaces.Dict) else incoming):
                stages.append(Stage(leaf, "transpose"))
        elif isinstance(wrapper, VecFrameStack):
            stack = wrapper.stacked_obs if key is None else wrapper.stacked_obs.sub_stacked_observations[key]
            stages.append(Stage(leaf, "stack", frames=stack.n_stack, axis=stack.stack_dimension))
        elif isinstance(wrapper, VecNormalize) and wrapper.norm_obs:
            rms = wrapper.obs_rms.get(key) if isinstance(wrapper.obs_rms, dict) else wrapper.obs_rms
            if rms is not None:
                mean, deviation = rms.mean.copy(), np.sqrt(rms.var + wrapper.epsilon)
                stages.append(Stage(leaf, "normalize", clip=float(wrapper.clip_obs), mean=mean, deviation=deviation))
    return stages


def read_stages(env: VecEnv, observations: Observations) -> list[Stage]:
    """The current stages between the wrapped envs and the learner, innermost first."""
    if not isinstance(env, VecEnvWrapper):
        return []
    return read_stages(env.venv, observations) + _read_wrapper_stages(env, observations.keys or [None])


def undo_stages(stages: list[Stage], observations: Observations, batch: Any) -> Leaves:
    """The env's own observations, from a batch of the learner's."""
    leaves = [np.asarray(batch)] if observations.keys is None else [np.asarray(batch[key]) for key in observations.keys]
    for stage in reversed(stages):
        leaves[stage.leaf] = stage.undo(leaves[stage.leaf])
    # SB3's buffers give a Discrete observation an axis of its own.
    return tuple(leaf.reshape(-1, *space.shape) for leaf, space in zip(leaves, observations.leaves, strict=True))
