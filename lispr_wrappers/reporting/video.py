"""Renders an agent's episodes in a window or a video."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from lispr_wrappers.evaluation.comparison import FIRST_SEED
from lispr_wrappers.evaluation.rollouts import Outcome, Step, play_seeds
from lispr_wrappers.recipes.saved import LoadedAgent

SOURCE_COLOUR, LEARNER_COLOUR = (31, 119, 180), (255, 127, 14)
BAR_PIXELS = 16
DEFAULT_FPS = 30


def enjoy(
    agent: LoadedAgent, episodes: int = 3, seed: int = FIRST_SEED, video: str | Path | None = None
) -> list[Outcome]:
    """Plays in a window, or into an .mp4 file whose top bar is blue for the source and orange for the learner."""
    if video is not None and Path(video).suffix != ".mp4":
        raise ValueError(f"Expected video to end in .mp4, got {video}.")
    policy, seeds = agent.policy, range(seed, seed + episodes)
    with ExitStack() as stack:
        env = stack.enter_context(agent.make_env(render_mode="human" if video is None else "rgb_array"))
        chooser = policy.learner or policy.info.fallback_source
        play = partial(
            play_seeds, env, seeds, policy.sources, chooser, 1, policy.check_env, max_steps=policy.block_steps
        )
        if video is None:
            return play()
        try:
            from imageio.v2 import get_writer
        except ImportError as error:
            raise ValueError("A video needs the extra: pip install 'lispr-wrappers[video]'") from error
        writer = stack.enter_context(
            get_writer(video, fps=env.metadata.get("render_fps", DEFAULT_FPS), macro_block_size=2)
        )

        def write_frame(step: Step) -> None:
            frame = np.asarray(env.render())
            bar = np.full(
                (BAR_PIXELS, *frame.shape[1:]), SOURCE_COLOUR if step.source_acted else LEARNER_COLOUR, np.uint8
            )
            writer.append_data(np.vstack([bar, frame]))

        return play(watch=write_frame)
