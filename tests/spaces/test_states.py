import numpy as np
import pytest
from gymnasium import spaces
from toy import UNIT

from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations
from lispr_wrappers.spaces.states import StateEncoder


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_state_keeps_the_precision_of_an_observation_with_a_large_offset(dtype):
    encoder = StateEncoder(Observations(spaces.Box(0, 2 * 10**9, (1,), dtype)), Actions(UNIT))
    leaves = (10**9 + np.arange(3, dtype=dtype)[:, None],)
    states = encoder.encode(leaves, np.zeros((3, 1), np.float32))
    assert (states[:, 0] - 10**9).tolist() == [0, 1, 2]
    assert encoder.to_learner(states, leaves)[0].dtype == np.float32
