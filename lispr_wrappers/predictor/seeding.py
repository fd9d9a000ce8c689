"""Seeded initialisation of networks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def fork_torch_seed(seed: int) -> Iterator[None]:
    """Builds networks without drawing from torch's global generator, which belongs to the user and the learner."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
