"""A plain SB3 policy in a directory with no pickle, to serve as a source."""

from pathlib import Path

import safetensors.numpy
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy

from lispr_wrappers.sb3.learner import FrozenLearner
from lispr_wrappers.spaces.observations import Observations
from lispr_wrappers.storage.archive import WEIGHTS, read_archive, write_archive
from lispr_wrappers.storage.serialization import space_from_json

KIND = "network"


def save_network(path: str | Path, model: BaseAlgorithm) -> None:
    """Saves the policy of a model that was trained on the env's own observations."""
    description, weights = FrozenLearner.from_model(model, Observations(model.observation_space)).describe()
    if description["preprocessing"]:
        raise ValueError("Expected a model with no VecNormalize, VecFrameStack or VecTransposeImage.")
    write_archive(path, KIND, description, {WEIGHTS: lambda file: file.write_bytes(safetensors.numpy.save(weights))})


def load_network(path: str | Path) -> BasePolicy:
    """The inverse of `save_network`."""
    description, paths = read_archive(path, KIND)
    observations = Observations(space_from_json(description["spaces"][0]))
    return FrozenLearner.from_description(
        observations, description, safetensors.numpy.load_file(paths[WEIGHTS]), {}
    ).policy
