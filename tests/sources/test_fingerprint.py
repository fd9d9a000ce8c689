import json
import random
import time

import numpy as np
import pytest
from gymnasium import spaces
from simple_pid import PID
from tank_plant import Tank, make_runner, run_episodes
from toy import RANDOM_OPTION, Corridor, go_right, stuck_at_two, train_model

from lispr_wrappers import StudentWrapper
from lispr_wrappers.sources.fingerprint import check_fingerprint, record_fingerprint
from lispr_wrappers.sources.pool import resolve_sources
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations

SPACES = Observations(Tank.observation_space), Actions(Tank.action_space)
PROBES = (np.sin(np.arange(20, dtype=np.float32))[:, None],)
INTEGRATOR = """
class act:
    def reset(self):
        self.integral = 0.0
    def __call__(self, x):
        self.integral += x[0]
        return -x - GAIN * self.integral
"""


def define(code, gain=1.0):
    namespace = {"np": np, "random": random, "time": time, "PID": PID, "GAIN": gain}
    exec(code, namespace)
    return namespace["act"]


def record(source, probes=PROBES, env_spaces=SPACES):
    return json.loads(json.dumps(record_fingerprint(resolve_sources(source), *env_spaces, probes), allow_nan=False))


def matches_fingerprint(fingerprint, source, env_spaces=SPACES):
    return check_fingerprint(fingerprint, resolve_sources(source), *env_spaces)


@pytest.mark.parametrize(
    ("code", "is_probed"),
    [
        ("def act(x): return -GAIN * x", True),
        (INTEGRATOR, True),
        ("K = np.array([GAIN])\ndef act(x):\n u = np.zeros(1)\n u[0] = K @ x\n return u", True),
        (f"{INTEGRATOR}\ninner = act()\ninner.reset()\nact = lambda x: inner(x)", False),
        ("pid = PID(1.0, GAIN)\nact = lambda x: pid(x[0])", True),
        ("act = PID(1.0, GAIN)", True),
        ("def act(x, rng): return GAIN * rng.normal()", True),
        ("def act(x): return GAIN * (np.random.rand() + random.random())", True),
        ("rng = np.random.default_rng()\ndef act(x): return GAIN * rng.normal()", True),
        ("def act(x): return GAIN * np.random.default_rng().normal()", False),
        ("def act(x, env): return -GAIN * env.level", False),
        ("def act(x, info=None): return -GAIN * info['level'] if info else 0", False),
        ("total = 0\ndef act(x):\n global total\n total += GAIN\n return total", False),
    ],
)
def test_changed_gain_is_detected(code, is_probed):
    fingerprint = record(define(code))
    assert ("actions" in fingerprint["sources"][0]) == is_probed
    assert matches_fingerprint(fingerprint, define(f"# A comment.\n\n{code}"))
    assert not matches_fingerprint(fingerprint, define(code, gain=1.01))


def test_equivalent_code_matches():
    fingerprint = record(lambda x: -x / 3)
    assert matches_fingerprint(fingerprint, lambda observation: [float(observation[0]) * -0.3333333])


def test_digest_ignores_names_and_documentation_but_not_logic():
    fingerprint = record(define("def act(x, env): return x - env.level * 2"))
    documented = 'def other(y, env):\n """Text."""\n return (\n y\n - env.level * 2)\nact = other'
    assert matches_fingerprint(fingerprint, define(documented))
    edited = define("def act(x, env): return x + env.level * 2")
    assert not matches_fingerprint(fingerprint, edited)


def test_another_python_version_compares_parameters_but_not_bytecode():
    fingerprint = record(define("def act(x, env): return GAIN * x - env.level * 0.5"))
    fingerprint["sources"][0]["python"] = "CPython 3.99.0"
    assert matches_fingerprint(fingerprint, define("def act(x, env): return x * GAIN - 0.5 * env.level"))
    assert not matches_fingerprint(fingerprint, define("def act(x, env): return GAIN * x - env.level * 0.6"))
    assert not matches_fingerprint(fingerprint, define("def act(x, env): return GAIN * x - env.level * 0.5", 2.0))


def test_order_and_count_of_sources_matter():
    fingerprint = record([np.sin, np.cos])
    assert matches_fingerprint(fingerprint, [np.sin, np.cos])
    assert not matches_fingerprint(fingerprint, [np.cos, np.sin])
    assert not matches_fingerprint(fingerprint, [np.sin])


def test_probes_include_the_extremes():
    probes = np.random.default_rng(0).uniform(-1, 1, (10_000, 1)).astype(np.float32)
    probes[7777] = 5
    assert not matches_fingerprint(record(lambda x: -x, (probes,)), lambda x: -x if x < 4 else x)


def test_probing_has_no_side_effects():
    calls, rng = [], np.random.default_rng(0)

    class Logger:
        def __call__(self, observation):
            calls.append(observation)
            return 0

    sources = resolve_sources(define(INTEGRATOR)())
    runner = make_runner(sources)
    expected = run_episodes([runner])[0]
    runner.reset()
    global_state = random.getstate()
    record([*sources, Logger(), lambda x: calls.append(x) or rng.normal() + random.random()])
    runner.step(runner.source_actions[0])
    assert runner.source_actions.item() == expected[1]
    assert (calls, rng.normal(), random.getstate()) == ([], np.random.default_rng(0).normal(), global_state)


def test_image_fingerprint_is_small():
    env_spaces = Observations(spaces.Box(0, 255, (84, 84, 3), np.uint8)), SPACES[1]
    frames = (np.random.default_rng(0).integers(0, 256, (40, 84, 84, 3), np.uint8),)
    fingerprint = record(lambda image: image[:42].mean() / 255, frames, env_spaces)
    assert len(json.dumps(fingerprint)) < 1000
    assert matches_fingerprint(fingerprint, lambda image: image[:42].mean() / 255, env_spaces)
    assert not matches_fingerprint(fingerprint, lambda image: image[42:].mean() / 255, env_spaces)


@pytest.mark.usefixtures("quick_fit")
def test_main_policy_as_a_source():
    env_spaces = Observations(Corridor.observation_space), Actions(Corridor.action_space)
    policy = train_model("DQN", StudentWrapper(Corridor(), stuck_at_two, **RANDOM_OPTION), 20).main_policy
    fingerprint = record(policy, (np.arange(5),), env_spaces)
    assert matches_fingerprint(fingerprint, stuck_at_two, env_spaces)
    assert not matches_fingerprint(fingerprint, go_right, env_spaces)


@pytest.mark.parametrize("change", [{"probe_count": 10**9}, {"probes": []}, {"sources": [{}]}, {"sources": None}])
def test_malformed_fingerprint_is_refused(change):
    with pytest.raises(ValueError, match="fingerprint is malformed"):
        matches_fingerprint(record(np.sin) | change, np.sin)
