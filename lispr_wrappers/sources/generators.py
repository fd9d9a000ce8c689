"""Seeding, saving and restoring random number generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = np.random.Generator, np.random.RandomState, random.Random


def reseed_generator(generator: Any, seed: list[int]) -> None:
    """Seeds one of `GENERATOR_TYPES` in place."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))


@contextmanager
def preserve_global_generators() -> Iterator[None]:
    """Restores the global generators of Python, numpy and torch on exit."""
    python_state, numpy_state = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
