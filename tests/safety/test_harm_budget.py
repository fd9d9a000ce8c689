import numpy as np
import pytest
from toy import Corridor, train_model

from lispr_wrappers import StudentWrapper
from lispr_wrappers.safety.harm_budget import HarmBudget, measure_variation


def train(source, learner, harm_limit=0.025, episodes=300, variation=0.0):
    """Returns and shares, where an episode earns a mix of the source's and the learner's return."""
    rng, harm_budget, history = np.random.default_rng(0), HarmBudget(), []
    for _ in range(episodes):
        share = harm_budget.get_exploration_share(harm_limit)
        total = (1 - share) * source(rng) + share * learner
        harm_budget = harm_budget.add(total, 0 if share == 0 else None, variation)
        history.append((total, share))
    return np.array(history).T


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_a_harmful_learner_costs_no_more_than_the_limit_and_its_credit(scale):
    def source(rng):
        return scale * rng.normal(100, 5)

    assert train(source, -100 * scale, variation=100 * scale)[0].mean() > 96.5 * scale
    assert train(source, -100 * scale, harm_limit=None)[0].mean() == pytest.approx(-100 * scale)


def test_better_learner_is_unrestricted_except_for_a_few_source_episodes():
    _, shares = train(lambda rng: rng.normal(100, 5), 120)
    assert np.mean(shares == 1) > 0.95
    assert (shares[0], np.sum(shares == 0)) == (0, 6)


def test_budget_grows_after_an_episode_above_the_source():
    def count_episodes_until_stopped(best):
        harm_budget = build_budget([100] * 3, [best])
        while harm_budget.get_exploration_share(0.025) > 0:
            harm_budget = harm_budget.add(0, None)
        return harm_budget.mixed_episodes

    assert count_episodes_until_stopped(110) == 4
    assert count_episodes_until_stopped(200) > 15


def test_high_variance_source_near_zero_does_not_block_the_learner():
    _, shares = train(lambda rng: rng.choice([-500, 500]), -300, episodes=2000)
    assert shares[1000:].mean() > 0.05


def test_a_source_that_scores_zero_has_a_bound():
    assert train(lambda rng: 0, -1)[0].mean() > -0.04


def test_a_constant_in_the_return_changes_nothing():
    shares = [train(lambda rng: rng.normal(offset, 5), offset - 30)[1] for offset in (0, 1e4)]  # noqa: B023
    np.testing.assert_allclose(*shares, atol=1e-6)
    assert measure_variation([1, 1, 4]) == measure_variation([101, 101, 104]) == 2


def test_blocked_learner_is_reported():
    class Costly(Corridor):
        def step(self, action):
            return 0, 1e-3 * self.np_random.random() - int(action), True, False, {}

    with pytest.warns(UserWarning, match="harm_limit"):
        train_model("DQN", StudentWrapper(Costly(), lambda _: 0, threshold=np.inf, priming=0), 190)


def build_budget(source_returns, mixed_returns):
    harm_budget = HarmBudget()
    for episode_return in source_returns:
        harm_budget = harm_budget.add(episode_return, 0, abs(episode_return))
    for episode_return in mixed_returns:
        harm_budget = harm_budget.add(episode_return, None)
    return harm_budget


@pytest.mark.parametrize(
    ("source_returns", "mixed_returns", "expected"),
    [
        ([-110, -90] * 2, [0] * 5, True),
        ([-110, -90] * 2, [-80] * 5, False),
        ([-110, -90] * 2, [0] * 4, False),
        ([-110, -90, -100], [0] * 5, False),
        ([-300, 100] * 10, [100] * 5, False),  # A source that succeeds in some episodes.
        ([-110, -90] * 2, [0] * 5 + [-100] * 10, False),
    ],
)
def test_source_is_dominated_only_while_far_below_the_learner(source_returns, mixed_returns, expected):
    assert build_budget(source_returns, mixed_returns).is_source_dominated == expected


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_trust_falls_after_harm_and_recovers(scale):
    source_returns = scale * np.array([90, 100, 110])
    assert build_budget(source_returns, scale * np.array([95, 100])).trust == 1
    assert build_budget(source_returns, [-100 * scale]).trust < 0.25
    assert build_budget(source_returns, scale * np.array([-100, 150, 150, 150])).trust == 1


def test_outlying_source_episode_is_checked_and_corrected():
    harm_budget = build_budget([100], [-100])
    assert harm_budget.get_exploration_share(10, uses_trust=True) == 0 < harm_budget.get_exploration_share(10)
    assert harm_budget.add(-200, 0).trust == 1


def test_debt_removes_all_trust_unless_there_is_no_harm_limit():
    harm_budget = build_budget([100] * 3, [-1000, 100, 100])
    assert (harm_budget.trust > 0, harm_budget.get_trust(0.025), harm_budget.get_trust(None)) == (True, 0, 1)


def test_noise_shrinks_before_corrections():
    harm_budget = build_budget([90, 100, 110], [60, 60])
    assert harm_budget.get_noise_level(0.025) < 0.7
    assert harm_budget.get_trust(0.025) == 1


def test_debt_stops_noise_first_and_then_the_learner():
    harm_budget = build_budget([90, 100, 110] * 2, [])
    while harm_budget.get_noise_level(0.025) > 0:
        harm_budget = harm_budget.add(93, None)
    assert harm_budget.get_trust(0.025) > 0.5
    harm_budget = harm_budget.add(-500, None)
    assert harm_budget.get_trust(0.025) == 0


@pytest.mark.parametrize(("mixed_returns", "expected"), [([95] * 7, False), ([95] * 8, True), ([130], True)])
def test_corrections_need_more_episodes_without_headroom(mixed_returns, expected):
    assert build_budget([100, 100], mixed_returns).has_measured(0) == expected


@pytest.mark.parametrize(("noise_level", "keeps_trust"), [(1.0, True), (0.0, False)])
def test_losses_under_noise_do_not_lower_the_trust(noise_level, keeps_trust):
    harm_budget = build_budget([90, 100, 110] * 2, [])
    for _ in range(20):
        harm_budget = harm_budget.add(80, None, noise_level=noise_level)
    assert harm_budget.get_noise_level(10) < 0.11
    assert harm_budget.trust == pytest.approx(1 if keeps_trust else 0.1, abs=0.01)


def test_learner_that_is_repaying_a_debt_keeps_its_corrections():
    harm_budget = build_budget([90, 100, 110] * 2, [-200] * 3)
    assert harm_budget.get_trust(0.025) == 0
    harm_budget = build_budget([90, 100, 110] * 3, [-200] * 3 + [112] * 25)
    assert (harm_budget.get_noise_level(0.025), harm_budget.get_trust(0.025)) == (0, 1)


def test_low_trust_makes_the_source_run_almost_as_often_as_the_learner():
    harm_budget, source_count = build_budget([90, 100, 110] * 2, [70] * 12), 0
    while harm_budget.get_exploration_share(10, uses_trust=True) == 0:
        harm_budget, source_count = harm_budget.add(100, 0, 100), source_count + 1
    assert source_count == 5
