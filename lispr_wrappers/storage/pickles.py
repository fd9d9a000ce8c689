"""Checks that SB3's pickles refer only to the data classes of SB3, Gymnasium and numpy."""

import base64
import collections
import io
import json
import pickle
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from gymnasium import spaces
from sb3_contrib.common.maskable import buffers as maskable_buffers
from sb3_contrib.common.recurrent import buffers as recurrent_buffers
from sb3_contrib.common.recurrent.type_aliases import RNNStates
from stable_baselines3.common import buffers, noise, running_mean_std, type_aliases, utils
from stable_baselines3.common.sb2_compat.rmsprop_tf_like import RMSpropTFLike
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import GoalSelectionStrategy, HerReplayBuffer

from lispr_wrappers.storage.replay_buffers import pad_rows
from lispr_wrappers.storage.serialization import KNOWN_CLASSES

ALLOWED_OBJECTS = (
    *KNOWN_CLASSES.values(),
    *(collections.OrderedDict, collections.deque, torch.device, pad_rows),
    *(spaces.Box, spaces.Dict, spaces.Discrete, spaces.MultiBinary, spaces.MultiDiscrete),
    *(buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer, HerReplayBuffer),
    *(buffers.RolloutBuffer, buffers.DictRolloutBuffer, GoalSelectionStrategy, RNNStates),
    *(maskable_buffers.MaskableRolloutBuffer, maskable_buffers.MaskableDictRolloutBuffer),
    *(recurrent_buffers.RecurrentRolloutBuffer, recurrent_buffers.RecurrentDictRolloutBuffer),
    *(noise.NormalActionNoise, noise.OrnsteinUhlenbeckActionNoise, noise.VectorizedActionNoise),
    *(utils.FloatSchedule, utils.LinearSchedule, utils.ConstantSchedule),
    *(type_aliases.TrainFreq, type_aliases.TrainFrequencyUnit, VecNormalize, running_mean_std.RunningMeanStd),
    *(torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop, torch.optim.SGD, RMSpropTFLike),
    *(np.dtype, np.ndarray, np.float32, np.float64, np.random.PCG64, np.random.SeedSequence),
)
# What numpy 1 and 2 reduce arrays, scalars and generators to.
NUMPY_FUNCTIONS = {
    *((f"numpy.{core}.multiarray", name) for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *((f"numpy.{core}.numeric", "_frombuffer") for core in ("core", "_core")),
    *(("numpy.random._pickle", name) for name in ("__generator_ctor", "__bit_generator_ctor")),
    ("numpy.random.bit_generator", "__pyx_unpickle_SeedSequence"),
}


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], allowed_names: set[tuple[str, str]]) -> None:
        super().__init__(file)
        self._allowed_names = allowed_names

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in self._allowed_names:
            raise pickle.UnpicklingError(f"it refers to {f'{module}.{name}'!r:.100}")
        return super().find_class(module, name)


def check_pickles(path: Path, extra_objects: Iterable[Any]) -> None:
    """Raises `UnpicklingError` if a pickle, or one in a model's zip file, refers to an object that is not allowed.

    SB3 loads the torch files in the zip file with `weights_only=True`.
    """
    objects = (*ALLOWED_OBJECTS, *(item for item in extra_objects if hasattr(item, "__qualname__")))
    allowed_names = NUMPY_FUNCTIONS | {(item.__module__, item.__qualname__) for item in objects}
    try:
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                entries = json.loads(archive.read("data").decode()).values()
            for entry in entries:
                if isinstance(entry, dict) and ":serialized:" in entry:
                    content = base64.b64decode(entry[":serialized:"].encode())
                    _RestrictedUnpickler(io.BytesIO(content), allowed_names).load()
        else:
            with path.open("rb") as file:
                _RestrictedUnpickler(file, allowed_names).load()
    except (zipfile.BadZipFile, EOFError) as error:
        raise pickle.UnpicklingError(f"it is corrupt: {error}") from error
