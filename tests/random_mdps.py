"""Random finite MDPs for property tests."""

import numpy as np
from hypothesis import strategies as st

from lispr_wrappers import FiniteMDP

rngs = st.integers(0, 2**32).map(np.random.default_rng)


def make_random_mdp(rng, states=5, actions=3):
    shape = states, actions, 2
    probabilities, start = rng.dirichlet([0.5, 0.5], shape[:2]), rng.dirichlet(np.ones(states))
    return FiniteMDP(
        probabilities, rng.integers(states, size=shape), rng.normal(size=shape), rng.random(shape) < 0.1, start
    )


def make_random_policy(rng, mdp):
    return rng.integers(mdp.actions, size=mdp.states)
