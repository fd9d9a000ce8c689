import threading
from typing import ClassVar

import cloudpickle
import numpy as np
import pytest
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv
from tank_plant import Tank, make_runner, run_episodes, run_source

from lispr_wrappers import Source, SourceError, StudentWrapper
from lispr_wrappers.sources.pool import are_copyable, resolve_sources


class Counter:
    def __init__(self):
        self.count, self.lock = 0, threading.Lock()

    def __call__(self, observation):
        self.count += 1
        return self.count


class Stream:
    """A generator cannot be copied."""

    def __init__(self):
        self.values = (value for value in range(1, 100))

    def act(self, observation):
        return next(self.values)


def make_nonlocal_counter():
    count = 0

    def increment():
        nonlocal count
        count += 1

    return lambda observation: increment() or count


def make_global_counter():
    namespace = {}
    exec("count = 0\ndef act(observation):\n global count\n count += 1\n return count", namespace)
    return namespace["act"]


def make_dict_counter():
    state = {"count": 0}

    def act(observation):
        state["count"] += 1
        return state["count"]

    return act


def make_object_closure():
    counter = Counter()
    return lambda observation: counter(observation)


def make_stateful_map():
    return Source(lambda count: count, observation_map=Counter())


@pytest.mark.parametrize(
    "make_source",
    [Counter, make_nonlocal_counter, make_global_counter, make_dict_counter, make_object_closure, make_stateful_map],
)
def test_envs_do_not_share_state(make_source):
    source = make_source()
    assert run_episodes([make_runner(source) for _ in range(3)]) == [[1, 2, 3, 4]] * 3


@pytest.mark.parametrize(
    "code",
    [
        "class C:\n count = 0\n def __call__(self, x):\n  C.count += 1\n  return self.count\nact = C()",
        "class C:\n count = 0\n def __call__(self, x):\n  type(self).count += 1\n  return self.count\nact = C",
        "class C:\n count = 0\n @classmethod\n def f(cls, x):\n  cls.count += 1\n  return cls.count\nact = C.f",
        "class C:\n xs = []\n def f(self, x):\n  self.xs.append(x)\n  return len(self.xs)\nact = C().f",
        "class C:\n counter = Counter()\n def __call__(self, x): return self.counter(x)\nact = C()",
        "class B:\n n = 0\n def f(self): B.n += 1\nclass act(B):\n def __call__(self, x): return super().f() or B.n",
        "count = 0\nclass C:\n def __call__(self, x):\n  global count\n  count += 1\n  return count\nact = C()",
        "class State:\n count = 0\ndef act(x):\n State.count += 1\n return State.count",
        "def act(x):\n act.count += 1\n return act.count\nact.count = 0",
    ],
)
def test_envs_do_not_share_class_state(code):
    namespace = {"Counter": Counter}
    exec(code, namespace)
    assert run_episodes([make_runner(namespace["act"]) for _ in range(3)]) == [[1, 2, 3, 4]] * 3


def test_log_in_a_class_attribute_receives_every_env():
    class Logger:
        observations: ClassVar[list] = []

        def __call__(self, observation):
            self.observations.append(observation)
            return 0

    run_episodes([make_runner(Logger()) for _ in range(2)])
    assert len(Logger.observations) == 10


def test_separate_closures_do_not_share_one_object():
    counter = Counter()
    runners = [make_runner(lambda observation: counter(observation)) for _ in range(2)]
    assert run_episodes(runners) == [[1, 2, 3, 4]] * 2


def test_uncopyable_source_runs_in_one_env_at_a_time():
    stream = Stream()
    first = make_runner(stream.act)
    assert not are_copyable([stream.act])
    with pytest.raises(SourceError, match="two envs would share its state"):
        make_runner(stream.act)
    assert run_episodes([first], 1) == [[1]]
    second = make_runner(stream.act)
    assert run_episodes([second], 1) == [[3]]
    with pytest.raises(SourceError, match="two envs would share its state"):
        run_episodes([first, second])
    assert first.length == 0


@pytest.mark.parametrize("is_global", [False, True])
def test_captured_env_is_rebound_to_the_acting_env(is_global):
    env = Tank(1.0)
    source = eval("lambda _: -env.level", {"env": env}) if is_global else lambda _: -env.unwrapped.level
    runners = [make_runner(source, env), make_runner(source, Tank(2.0))]
    assert run_episodes(runners, 2) == [[-1, -0.5], [-2, -1]]


def test_env_that_cannot_be_rebound_is_refused():
    envs = {"plant": Tank()}

    class Reader:
        def __call__(self, observation):
            return -envs["plant"].level

    for source in (Reader(), lambda _: -envs["plant"].level):
        assert run_source(source, envs["plant"])[:2] == [-1, -0.5]
        with pytest.raises(SourceError, match="parameter named `env`"):
            make_runner(source)


def test_vector_env_that_is_assigned_after_wrapping_is_refused():
    def read_first_env(observation):
        return -vec_env.envs[0].unwrapped.level

    vec_env = DummyVecEnv([lambda: StudentWrapper(Tank(), read_first_env)] * 2)
    with pytest.raises(SourceError, match="parameter named `env`"):
        vec_env.reset()


def test_constants_of_a_nominal_env_are_not_rebound():
    nominal = Tank(dt=2.0)
    assert run_source(lambda _: nominal.unwrapped.dt, Tank(dt=3.0)) == [2] * 4


def test_part_of_another_env_is_refused():
    class InPlaceTank(Tank):
        def __init__(self):
            super().__init__()
            self.levels = np.zeros(1)

        def reset(self, **options):
            self.levels[0] = 2
            return super().reset(**options)

    env = StudentWrapper(InPlaceTank(), np.sin).unwrapped
    levels = env.levels
    assert run_source(lambda _: levels, env) == [2] * 4
    with pytest.raises(SourceError, match="parameter named `env`"):
        make_runner(lambda _: levels, InPlaceTank())


def test_private_simulator_is_not_rebound():
    simulator = Tank(3.0)

    def plan(observation):
        simulator.reset()
        return simulator.step([2.0])[0]

    assert run_source(plan) == [4] * 4


class ModelHolder:
    def __init__(self, model):
        self.model = model

    def __call__(self, observation):
        return self.model.predict(observation, deterministic=True)[0]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: model,
        lambda model: model.policy,
        lambda model: model.predict,
        lambda model: lambda observation: model.predict(observation, deterministic=True)[0],
        lambda model: lambda observation, model=model: model.predict(observation, deterministic=True)[0],
        lambda model: eval("lambda o: model.predict(o, deterministic=True)[0]", {"model": model}),
        ModelHolder,
    ],
)
def test_training_a_model_does_not_change_the_source(wrap):
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": []}}
    model = PPO("MlpPolicy", Tank(), learning_rate=0.1, use_sde=True, seed=0, **options).learn(8)
    expected, env = run_source(model), StudentWrapper(Tank(), wrap(model))
    assert run_source(model.learn(8)) != expected
    assert run_source(env.lispr_sources) == expected
    assert run_source(cloudpickle.loads(cloudpickle.dumps(env.lispr_sources))) == expected


def test_changing_an_object_after_wrapping_does_not_change_the_source():
    counter, network = Counter(), torch.nn.Linear(1, 1, bias=False)
    sources = resolve_sources([counter, network])
    runners = [make_runner([source]) for source in sources]
    expected = run_episodes(runners)
    counter.count = 5
    torch.nn.init.constant_(network.weight, 3)
    assert [run_source([source]) for source in sources] == expected


def test_pool_tells_two_snapshots_of_one_object_apart():
    counter = Counter()
    counter.offset = 0
    (earlier,) = resolve_sources(counter)
    make_runner([earlier])
    counter.offset, counter.count = 1, 5
    runner = make_runner([earlier, counter, counter])
    runner.reset()
    np.testing.assert_array_equal(runner.source_actions[:, 0], [1, 6, 6])
