import numpy as np
import pytest
from toy import Clock, idle, train_model

from lispr_wrappers import StudentWrapper, evaluate


@pytest.fixture(scope="module")
def policy():
    return train_model("SAC", StudentWrapper(Clock(), idle), 8).main_policy


class SelfSeededClock(Clock):
    """Ignores the seed of `reset`: each instance draws the same sequence of rewards, one for each episode."""

    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.reward = self.rng.random()
        return super().reset()


def test_env_that_seeds_itself_gives_distinct_episodes(policy):
    assert len(set(evaluate(policy, SelfSeededClock, 10).policy.returns)) == 10


def test_long_episode_is_not_truncated(policy):
    score = evaluate(policy, Clock(length=12_000), 1).policy
    assert (score.mean_length, score.mean_return) == (12_000, 12_000)
