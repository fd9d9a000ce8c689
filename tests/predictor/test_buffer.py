import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from toy import UNIT

from lispr_wrappers.predictor.buffer import TransitionBuffer, make_transition_dtype
from lispr_wrappers.spaces.actions import Actions, Corrections
from lispr_wrappers.spaces.observations import Observations

DTYPE = make_transition_dtype(Observations(UNIT), Actions(UNIT))
ATARI = make_transition_dtype(Observations(spaces.Box(0, 255, (4, 84, 84), np.uint8)), Actions(UNIT))
STEP = st.tuples(st.integers(0, 2), st.integers(-9, 9), st.booleans(), st.sampled_from(["", "", "", "cut", "end"]))


@given(st.lists(STEP, min_size=1, max_size=60), st.integers(1, 30), st.booleans())
def test_returns_follow_each_envs_own_episode_as_the_ring_wraps(steps, size, along_source):
    buffer, running = TransitionBuffer(DTYPE, size), set()
    for env, reward, as_source, ending in steps:
        row = np.zeros(1, DTYPE)[0]
        row["reward"], row["as_source"], row["terminated"] = reward, as_source, ending == "end"
        row["continues"] = env in running
        running = running - {env} if ending else running | {env}
        buffer.add(env, row)
    for start in range(max(len(steps) - size, 0), len(steps)):
        window = [steps[start]]
        for step in (step for step in steps[start + 1 :] if step[0] == steps[start][0]):
            if len(window) == 4 or window[-1][3] or (along_source and not step[2]):
                break
            window.append(step)
        result = buffer.compute_returns(np.array([start % size]), 0.5, 4, 0 if along_source else None)
        assert result.rewards == sum(0.5**k * step[1] for k, step in enumerate(window))
        assert result.discounts == 0.5 ** len(window) * (window[-1][3] != "end")


@pytest.mark.parametrize(("recent_count", "expected_share"), [(10, 0.55), (0, 0.1), (150, 0.1)])
def test_half_of_a_sample_is_of_the_latest_steps(recent_count, expected_share):
    buffer = TransitionBuffer(DTYPE, 100)
    for _ in range(150):
        buffer.add(0, np.zeros(1, DTYPE)[0])
    rows = buffer.sample(np.random.default_rng(0), 10_000, recent_count)
    assert set(rows) == set(range(100))
    assert np.isin(rows, range(40, 50)).mean() == pytest.approx(expected_share, abs=0.02)


@pytest.mark.parametrize(("step_count", "expected_share"), [(0, 0.1), (10, 0.55)])
def test_logs_are_sampled_uniformly_and_do_not_displace_the_runs_steps(step_count, expected_share):
    buffer = TransitionBuffer(DTYPE, 100)
    buffer.add_logged(np.zeros(100 - step_count, DTYPE))
    for _ in range(step_count):
        buffer.add(0, np.zeros(1, DTYPE)[0])
    assert (buffer.sample(np.random.default_rng(0), 10_000, 20) >= 90).mean() == pytest.approx(expected_share, abs=0.02)


def test_images_are_kept_within_a_gibibyte():
    assert 0.99 * 2**30 < TransitionBuffer(ATARI).rows.nbytes <= 2**30


def test_a_store_that_cannot_fit_is_refused():
    with pytest.raises(MemoryError, match=r"GiB.*store_size"):
        TransitionBuffer(ATARI, 10**9)


@given(st.floats(-2, 5), st.floats(-2, 5))
def test_a_correction_reaches_every_action_and_zero_is_the_source(source, expected):
    actions, source = Corrections(spaces.Box(-2, 5, (1,), np.float64)), np.array([source])
    assert actions.from_learner(actions.to_learner(source), source) == source
    correction = np.interp(expected, [-2, source[0], 5], [-1, 0, 1])
    assert actions.from_learner(np.array([correction]), source) == pytest.approx([expected], abs=1e-9)
