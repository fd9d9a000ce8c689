"""The state: an observation together with the source's action, which carries most of a controller's memory."""

from itertools import accumulate

import numpy as np
from gymnasium import spaces

from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Flattener, Leaves, Observations, is_image

SOURCE_ACTION_KEY = "source_action"


def has_images(observations: Observations) -> bool:
    """Whether any leaf is an image, which has no state vector."""
    return any(map(is_image, observations.leaves))


def _make_unbounded_box(shape: tuple[int, ...]) -> spaces.Box:
    return spaces.Box(-np.inf, np.inf, shape, np.float32)


class StateEncoder:
    """Encodes states as vectors for the world model, and as observations for the learner.

    The learner's observation is the state vector. If the env's is a `Dict`, it is a `Dict` with the same keys and
    `"source_action"`.

    Attributes:
        size: The length of a state vector. Its last `action_size` entries are the source's action.
        learner_observations: The learner's observation space.
    """

    def __init__(self, observations: Observations, actions: Actions) -> None:
        self.observations, self.actions = observations, actions
        # A value with a large offset keeps its precision until it is standardised.
        self._flatteners = [
            Flattener(leaf, np.result_type(leaf.dtype, np.float32) if isinstance(leaf, spaces.Box) else np.float32)
            for leaf in observations.leaves
        ]
        self._offsets = [0, *accumulate(flattener.size for flattener in self._flatteners)]
        self.action_size = actions.flatten.size
        self.size = self._offsets[-1] + self.action_size
        learner_space: spaces.Space = _make_unbounded_box((self.size,))
        if observations.keys is not None:
            if SOURCE_ACTION_KEY in observations.keys:
                raise ValueError(f"The observation key {SOURCE_ACTION_KEY!r} is reserved. Rename it in the env.")
            leaves = [
                (key, _make_unbounded_box(leaf.shape) if isinstance(leaf, spaces.Box) else leaf)
                for key, leaf in zip(observations.keys, observations.leaves, strict=True)
            ]
            learner_space = spaces.Dict([*leaves, (SOURCE_ACTION_KEY, _make_unbounded_box((self.action_size,)))])
        self.learner_observations = Observations(learner_space)

    def encode(self, leaves: Leaves, source_actions: np.ndarray) -> np.ndarray:
        """A batch of state vectors, with the observation in the env's units."""
        parts = [flatten(leaf) for flatten, leaf in zip(self._flatteners, leaves, strict=True)]
        return np.concatenate([*parts, self.actions.to_features(source_actions)], 1)

    def to_learner(self, states: np.ndarray, leaves: Leaves) -> Leaves:
        """The learner's observations for a batch of state vectors. Categorical `Dict` entries come from `leaves`."""
        states = states.astype(np.float32)
        if self.observations.keys is None:
            return (states,)
        parts = [
            states[:, start:end].reshape(-1, *space.shape) if isinstance(space, spaces.Box) else leaf
            for space, leaf, start, end in zip(
                self.observations.leaves, leaves, self._offsets, self._offsets[1:], strict=False
            )
        ]
        return (*parts, states[:, -self.action_size :])
