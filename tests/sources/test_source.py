import random
import threading
from typing import ClassVar

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from toy import RANDOM_OPTION, UNGUARDED, UNIT, Clock, Probe, get_stored_rows, idle, make_model, train_model

from lispr_wrappers import MainPolicy, RecoveryWrapper, Source, SourceError, StudentWrapper, evaluate
from lispr_wrappers.spaces.actions import Actions

pytestmark = pytest.mark.usefixtures("quick_fit")
PAIR = spaces.Box(-1.0, 1.0, (2,))


def run_source_only(probe, source, steps=32):
    return train_model("PPO", StudentWrapper(probe, source, threshold=-np.inf, **UNGUARDED), steps)


def halve(observation):
    return observation[:2] / 8


class Halver:
    def __call__(self, observation):
        return halve(observation)

    def act(self, observation):
        return halve(observation)


class Regressor:
    def predict(self, features):
        return halve(features)


class Unpicklable(Halver):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "source", [halve, lambda o: halve(o), Halver(), Halver, Halver().act, Regressor(), Unpicklable()]
)
def test_callables_are_accepted_as_they_are(source):
    probe = Probe(actions=PAIR, length=100)
    run_source_only(probe, source)
    np.testing.assert_array_equal(
        probe.executed_actions, [halve(observation) for observation in probe.emitted_observations[:-1]]
    )


@pytest.mark.parametrize("name", ["SAC", "RecurrentPPO"])
def test_an_sb3_model_is_a_source(name):
    model, probe = make_model(name, Probe()), Probe(length=32)
    run_source_only(probe, model)
    state = None
    for observation, ran in zip(probe.emitted_observations, probe.executed_actions, strict=False):
        action, state = model.predict(observation, state, deterministic=True)
        np.testing.assert_array_equal(ran, action)


def test_a_loaded_main_policy_is_a_source(tmp_path):
    train_model(
        "SAC", StudentWrapper(Probe(actions=PAIR), halve, threshold=np.inf, **RANDOM_OPTION)
    ).latest_policy.save(tmp_path)
    policy, probe = MainPolicy.load(tmp_path, halve), Probe(actions=PAIR, length=100)
    run_source_only(probe, policy)
    np.testing.assert_array_equal(
        probe.executed_actions, [policy.predict(observation)[0] for observation in probe.emitted_observations[:-1]]
    )
    assert not np.allclose(probe.executed_actions[0], halve(probe.emitted_observations[0]))


def test_a_model_with_its_own_normalisation():
    normalize = VecNormalize(DummyVecEnv([Probe]))
    model, probe = make_model("PPO", normalize).learn(32), Probe(length=100)
    run_source_only(probe, Source(model, observation_map=normalize.normalize_obs))
    expected = [
        model.predict(normalize.normalize_obs(o), deterministic=True)[0] for o in probe.emitted_observations[:-1]
    ]
    np.testing.assert_array_equal(probe.executed_actions, expected)


def test_maps_fit_a_source_from_other_spaces():
    probe = Probe(actions=PAIR, length=100)
    run_source_only(probe, Source(lambda x: x / 8, observation_map=lambda o: o[0], action_map=lambda a: [a, -a]))
    np.testing.assert_array_equal(
        probe.executed_actions, [[o[0] / 8, -o[0] / 8] for o in probe.emitted_observations[:-1]]
    )


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (PAIR, [0.5, 0], [0.5, 0]),
        (PAIR, np.float64([0.5, 0]), [0.5, 0]),
        (PAIR, torch.tensor([0.5, 0], requires_grad=True), [0.5, 0]),
        (PAIR, np.array([[0.5, 0]]), [0.5, 0]),
        (PAIR, [7, -7], [1, -1]),
        (Clock.action_space, 0.5, [0.5]),
        (Clock.action_space, np.array(0.5), [0.5]),
        (spaces.Box(0, 9, (1,), np.int32), 2.6, [3]),
        (spaces.Discrete(3, start=-1), -1, -1),
        (spaces.Discrete(3), np.array([2.0]), 2),
        (spaces.Discrete(2), True, 1),
        (spaces.MultiBinary(2), [True, False], [1, 0]),
    ],
)
def test_outputs_are_cast_to_the_space(space, value, expected):
    action = Actions(space).cast(value)
    assert space.contains(action)
    assert action.dtype == space.dtype
    np.testing.assert_array_equal(action, expected)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (PAIR, [0, 0, 0], r"expected shape \(2,\).*got shape \(3,\)"),
        (PAIR, 0.5, r"expected shape \(2,\).*got shape \(\)"),
        (PAIR, None, "expected numbers.*got None"),
        (PAIR, [np.nan, 0], "expected a finite action"),
        (spaces.Discrete(3), 3, r"Discrete\(3\), got 3"),
        (spaces.Discrete(3), 1.5, r"Discrete\(3\), got 1.5"),
        (spaces.MultiBinary(1), [256], r"MultiBinary\(1\), got \[256\]"),
    ],
)
def test_an_action_outside_the_space_is_refused_at_the_first_reset(space, value, message):
    with pytest.raises(SourceError, match=message):
        StudentWrapper(Probe(actions=space), lambda _: value).reset()


def test_non_callable_source_is_refused():
    with pytest.raises(TypeError, match="callable or has a `predict`"):
        StudentWrapper(Probe(), 0.5)


def test_the_clipped_action_is_learned_from():
    lispr = run_source_only(Probe(actions=PAIR), lambda _: [3.0, -0.5])
    np.testing.assert_array_equal(get_stored_rows(lispr)["action"], [[1.0, -0.5]] * 32)


def test_a_source_that_reuses_or_overwrites_arrays_changes_nothing_stored():
    output = np.zeros(2, np.float32)

    def mutating_source(observation):
        output[:] = halve(observation)
        observation[:] = 0
        return output

    clean, mutated = (
        train_model("SAC", StudentWrapper(Probe(actions=PAIR), source, **RANDOM_OPTION))
        for source in (halve, mutating_source)
    )
    assert (get_stored_rows(clean) == get_stored_rows(mutated)).all()
    np.testing.assert_array_equal(clean.model.replay_buffer.observations, mutated.model.replay_buffer.observations)


class FailsLate:
    def __init__(self, failure):
        self.failure, self.calls = failure, 0

    def __call__(self, observation):
        self.calls += 1
        return self.failure() if self.calls == 40 else [0.0]


@pytest.mark.parametrize("vec_env", [DummyVecEnv, SubprocVecEnv])
@pytest.mark.parametrize(("failure", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (lambda: np.nan, "finite")])
def test_a_late_failure_names_the_observation(failure, message, vec_env):
    arguments = {"start_method": "fork"} if vec_env is SubprocVecEnv else {}
    env = vec_env([lambda: StudentWrapper(Clock(terminates=True), FailsLate(failure))], **arguments)
    with pytest.raises(SourceError, match=rf"FailsLate failed on the observation array\(\[4\.\].*{message}"):
        train_model("PPO", env)
    env.close()


class CallRecorder:
    """Records every call, in a list that its copies share."""

    logs: ClassVar[dict] = {}

    def record(self, *entry):
        self.logs.setdefault(id(self), []).append(entry)

    def reset(self):
        self.record("reset")

    def __call__(self, observation):
        self.record("called", observation.tolist())
        return [0.0, 0.0]

    def executed(self, action):
        self.record("executed", action.tolist())


@pytest.mark.parametrize(("wrapper", "learner"), [(StudentWrapper, "SAC"), (RecoveryWrapper, "PPO")])
def test_a_stateful_source_follows_each_env_state_by_state(wrapper, learner):
    CallRecorder.logs.clear()
    env = make_vec_env(
        lambda: Probe(actions=PAIR),
        3,
        wrapper_class=wrapper,
        wrapper_kwargs={"source": CallRecorder(), **RANDOM_OPTION},
    )
    train_model(learner, env, 96)
    assert len(CallRecorder.logs) == 3
    for log, probe in zip(CallRecorder.logs.values(), env.get_attr("unwrapped"), strict=True):
        expected, ran = [], iter(probe.executed_actions)
        for index, observation in enumerate(probe.emitted_observations):
            time = index % (probe.length + 1)
            expected.append(("executed", next(ran).tolist()) if time else ("reset",))
            if time < probe.length:  # Nothing follows a terminal state.
                expected.append(("called", observation.tolist()))
        assert log == expected


class ReadsClock:
    def __init__(self, env):
        self.env = env

    def __call__(self, observation):
        return self.env.unwrapped.time / 10


@pytest.mark.parametrize("source", [ReadsClock, lambda env, s: env.unwrapped.time / 10])
def test_a_source_gets_its_own_env_in_that_envs_process(source):
    makers = [lambda n=n: StudentWrapper(Clock(length=n), source, threshold=-np.inf, **UNGUARDED) for n in (2, 4)]
    env = SubprocVecEnv(makers, start_method="fork")
    lispr = train_model("PPO", env)
    env.close()
    np.testing.assert_allclose(
        get_stored_rows(lispr)["action"].reshape(-1, 2)[:4].T, [[0, 0.1, 0, 0.1], [0, 0.1, 0.2, 0.3]]
    )

    policy, clock = lispr.main_policy, Clock()
    with pytest.raises(ValueError, match="set_env"):
        policy.predict(clock.reset()[0])
    policy.set_env(clock)
    assert policy.predict(clock.step([0])[0])[0] == pytest.approx([0.1])


def test_a_copied_source_still_points_at_the_live_env():
    clock = gym.wrappers.TimeLimit(Clock(), 9)
    lispr = run_source_only(clock, ReadsClock(clock))
    np.testing.assert_allclose(get_stored_rows(lispr)["action"][:3, 0], [0, 0.1, 0.2])


def test_one_seed_repeats_a_random_source():
    def run(seed):
        env = StudentWrapper(Clock(), lambda observation, rng: rng.uniform(-1, 1), **RANDOM_OPTION)
        return get_stored_rows(train_model("SAC", env, seed=seed))["source_actions"][:, 0]

    np.testing.assert_array_equal(run(0), run(0))
    assert len(np.unique([run(0), run(1)])) == 2 * 64


def test_a_source_is_named_after_its_controller():
    assert [Source(idle).name, Source(Halver()).name, Source(idle, name="pid").name] == ["idle", "Halver", "pid"]


def test_the_usual_ways_to_pass_predict():
    class TakesState:
        def predict(self, state):
            return halve(state)

    model = make_model("SAC", Probe(actions=PAIR))
    for source, expected in ((TakesState(), halve), (model.predict, lambda o: model.predict(o, deterministic=True)[0])):
        probe = Probe(actions=PAIR, length=100)
        run_source_only(probe, source)
        np.testing.assert_array_equal(
            probe.executed_actions, [expected(observation) for observation in probe.emitted_observations[:-1]]
        )


def test_a_method_of_the_env_does_not_get_the_env_reset():
    class Expert(Probe):
        def expert(self, observation):
            return [0, 0]

    env = Expert()
    StudentWrapper(env, env.expert).reset()
    assert len(env.emitted_observations) == 1


def test_a_source_that_holds_one_env_is_refused_in_another():
    clock = Clock()
    policy = run_source_only(clock, ReadsClock(clock)).main_policy
    assert evaluate(policy, clock, 1).source.returns == [5]
    with pytest.raises(SourceError, match="parameter named `env`"):
        evaluate(policy, Clock, 1)


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_sources_own_generator_differs_between_episodes_and_follows_the_seed(make):
    class Noisy:
        def __init__(self):
            self.generator = make()

        def __call__(self, observation):
            return self.generator.uniform(-1, 1)

    def collect_returns():
        policy = run_source_only(Probe(actions=UNIT), Noisy()).main_policy
        return evaluate(policy, lambda: Probe(actions=UNIT), 5).source.returns

    assert len(set(collect_returns() + collect_returns())) == 5


def test_nested_source_receives_the_executed_action():
    inner, probe = run_source_only(Probe(actions=PAIR), CallRecorder()).main_policy, Probe(actions=PAIR)
    CallRecorder.logs.clear()
    train_model("SAC", StudentWrapper(probe, inner, **RANDOM_OPTION), 7, train_freq=1)
    reported_actions = [entry[1] for log in CallRecorder.logs.values() for entry in log if entry[0] == "executed"]
    np.testing.assert_array_equal(reported_actions, probe.executed_actions)


def test_a_failure_at_the_first_reset_of_a_subprocess_is_shown():
    env = SubprocVecEnv([lambda: StudentWrapper(Clock(), lambda _: [0, 0])], start_method="fork")
    with pytest.raises(SourceError, match="expected shape"):
        train_model("PPO", env)
    env.close()
