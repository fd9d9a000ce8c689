"""Gymnasium's BipedalWalker as the paper uses it, and a network that walks on its flat ground."""

from functools import cache
from importlib.resources import as_file, files
from typing import Any

from Box2D import b2World
from gymnasium.envs.box2d import bipedal_walker
from gymnasium.utils import EzPickle

FRAME_SKIP = 3
START = bipedal_walker.TERRAIN_STEP * bipedal_walker.TERRAIN_STARTPAD / 2
FINISH = bipedal_walker.TERRAIN_STEP * (bipedal_walker.TERRAIN_LENGTH - bipedal_walker.TERRAIN_GRASS)


class Walker(bipedal_walker.BipedalWalker):
    """Holds each action for three frames. `info` has the `distance` covered in metres, of 84, and `is_success`."""

    metadata = bipedal_walker.BipedalWalker.metadata | {"render_fps": round(bipedal_walker.FPS / FRAME_SKIP)}

    def __init__(self, hardcore: bool = False, render_mode: str | None = None) -> None:
        super().__init__(render_mode, hardcore)
        EzPickle.__init__(self, hardcore, render_mode)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._destroy()
        self.world = b2World()  # A used world orders its contacts differently, so a seed would not repeat.
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for _ in range(FRAME_SKIP):
            observation, reward, terminated, _, _ = super().step(action)
            total += float(reward)
            if terminated:
                break
        position = self.hull.position[0]  # type: ignore[union-attr]
        info = {"distance": position - START, "is_success": position > FINISH and not self.game_over}
        return observation, total, terminated, False, info


@cache
def _flat_ground_policy() -> Any:
    from lispr_wrappers.sb3.networks import load_network

    with as_file(files("lispr_wrappers.zoo") / "sources" / "walker") as directory:
        return load_network(directory)


def __getattr__(name: str) -> Any:
    """`flat_ground` is the source: an SB3 policy from `benchmarks/walker_source.py`, loaded when first asked for."""
    if name != "flat_ground":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _flat_ground_policy()
