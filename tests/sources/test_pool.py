"""Several sources."""

from functools import partial

import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import SubprocVecEnv
from toy import (
    RANDOM_OPTION,
    Corridor,
    Probe,
    get_stored_rows,
    go_right,
    make_constant_source,
    make_model,
    stuck_at_two,
    train_model,
)

from lispr_wrappers import (
    Evidence,
    MainPolicy,
    RecoveryWrapper,
    StudentWrapper,
    SuccessPredictorCallback,
    evaluate,
    load_checkpoint,
    save_checkpoint,
)
from lispr_wrappers.gating.gate import select_best_source
from lispr_wrappers.safety.harm_budget import HarmBudget, RunningStatistics

GAMMA = 0.9


def stay(cell):
    return 0


@pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
def test_each_source_has_its_own_g_and_the_best_is_the_primal(wrapper):
    sources = [stay, stuck_at_two, go_right]
    env = wrapper(Corridor(), sources, **RANDOM_OPTION)
    policy = train_model("DQN", env, 900, gamma=GAMMA, learning_starts=10**6).latest_policy
    cells = np.arange(5)
    success = [policy.success(cells, [source(cell) for cell in cells], index) for index, source in enumerate(sources)]
    np.testing.assert_allclose(success, [[0] * 5, [0, 0, 0, GAMMA, 1], GAMMA ** (4 - cells)], atol=0.03)
    source_actions = np.array([[0, stuck_at_two(cell), 1] for cell in cells])
    assert policy.learner.gate.select_primal((cells,), source_actions)[:3].tolist() == [2, 2, 2]


def test_a_stored_head_start_keeps_a_source_primal_unless_another_is_clearly_ahead():
    success = np.array([[[0.1, 1.0]], [[0.0, 0.0]], [[0.0, 0.0]]])
    assert select_best_source(success, np.array([0, 0.25, 0])).tolist() == [1, 0]


@pytest.mark.usefixtures("quick_fit")
def test_a_list_of_one_is_the_bare_source():
    runs = [
        get_stored_rows(train_model("DQN", StudentWrapper(Corridor(), source), 300))
        for source in (stuck_at_two, [stuck_at_two])
    ]
    assert (runs[0] == runs[1]).all()


def test_each_source_runs_alone_once_and_then_the_best_is_the_reference():
    harm_budget, order = HarmBudget((RunningStatistics(),) * 3), []
    while harm_budget.due_source is not None:
        order.append(harm_budget.best_source)
        harm_budget = harm_budget.add([1.0, 5.0, 3.0][harm_budget.best_source], harm_budget.best_source)
    assert (order, harm_budget.best_source, harm_budget.source.mean) == ([0, 1, 2], 1, 5)


def test_one_low_return_does_not_exclude_the_best_source():
    harm_budget = HarmBudget((RunningStatistics(),) * 2).add(0.0, 0)
    for _ in range(30):
        source_index = harm_budget.due_source
        harm_budget = harm_budget.add(0.1 if source_index == 1 else 1.0, source_index)
    assert harm_budget.best_source == 0


def test_with_no_harm_limit_each_source_still_runs_alone_once():
    harm_budget = HarmBudget((RunningStatistics(),) * 2).add(1.0, 0)
    assert (harm_budget.get_exploration_share(None), harm_budget.due_source) == (0, 1)
    assert harm_budget.add(0.0, 1).get_exploration_share(None) == 1


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize(("second", "promoted"), [(stuck_at_two, True), (go_right, False)])
def test_a_candidate_must_pass_against_every_source(second, promoted):
    lispr = SuccessPredictorCallback(Evidence(share=3))
    env = StudentWrapper(Corridor(), [stay, second], threshold=np.inf, exploration=None, priming=0, harm_limit=None)
    model = make_model("PPO", env, learning_rate=0)
    model.policy.action_net.bias.data[1] = 3.0
    model.learn(400, callback=lispr)
    assert lispr.main_policy.is_source != promoted
    assert min(verdict.source_mean for verdict in lispr.progress.evidence.verdicts.values()) > 0
    assert evaluate(lispr.main_policy, Corridor, 30).verdict.answer == ("better" if promoted else "identical")


@pytest.mark.usefixtures("quick_fit")
def test_growing_pool_calls_each_source_once_a_step_and_matches_nested_policies():
    calls = []

    def count_calls(cell):
        calls.append(cell)
        return stuck_at_two(cell)

    source_pool = [count_calls]
    for seed in range(4):
        source_pool.append(
            train_model("DQN", StudentWrapper(Corridor(), source_pool, **RANDOM_OPTION), 40, seed=seed).latest_policy
        )
    calls.clear()
    rows = get_stored_rows(train_model("DQN", StudentWrapper(Corridor(), source_pool, **RANDOM_OPTION), 40))
    assert len(calls) == 40 + 1 + np.sum(rows["ended"] & ~rows["terminated"])
    for index, policy in enumerate(source_pool[1:], 1):
        np.testing.assert_array_equal(policy.predict(rows["observation"]["0"])[0], rows["source_actions"][:, index])


@pytest.mark.usefixtures("quick_fit")
@pytest.mark.parametrize(("name", "actions"), [("SAC", "Box"), ("PPO", "MultiDiscrete"), ("DQN", "Discrete")])
@pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
def test_several_sources_train_save_load_and_resume(name, actions, wrapper, tmp_path):
    space = Probe(actions=actions).action_space
    sources = [make_constant_source(space), lambda _: getattr(space, "high", getattr(space, "start", 0))]
    lispr = train_model(name, wrapper(Probe(actions=actions), sources, priming=0, corrections=True), 96)
    lispr.latest_policy.save(tmp_path / "agent")
    observations = np.random.default_rng(0).normal(size=(20, 3))
    loaded = MainPolicy.load(tmp_path / "agent", sources)
    np.testing.assert_array_equal(loaded.predict(observations)[0], lispr.latest_policy.predict(observations)[0])
    with pytest.raises(ValueError, match="2 sources"):
        MainPolicy.load(tmp_path / "agent", sources[0])
    save_checkpoint(tmp_path / "run", lispr)
    env = wrapper(Probe(actions=actions), sources, priming=0, corrections=True)
    assert (
        load_checkpoint(tmp_path / "run", type(lispr.model), env)[1].progress.harm_budget == lispr.progress.harm_budget
    )
    with pytest.raises(ValueError, match="sources = 2"):
        load_checkpoint(
            tmp_path / "run",
            type(lispr.model),
            wrapper(Probe(actions=actions), sources[0], priming=0, corrections=True),
        )


@pytest.mark.usefixtures("quick_fit")
def test_pool_stays_flat_across_processes():
    source_pool = [stuck_at_two, train_model("DQN", StudentWrapper(Corridor(), stuck_at_two), 40).latest_policy]
    wrap = partial(StudentWrapper, source=source_pool)
    env = make_vec_env(
        Corridor, 1, wrapper_class=wrap, vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": "fork"}
    )
    sources = train_model("DQN", env, 24).latest_policy.sources
    env.close()
    assert sources[1].controller.source.controller is sources[0].controller


def test_an_empty_list_is_refused():
    with pytest.raises(ValueError, match="at least one source"):
        StudentWrapper(Corridor(), [])
