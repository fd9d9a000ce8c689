import numpy as np
import pytest
from toy import (
    UNGUARDED,
    UNIT,
    Corridor,
    Probe,
    go_right,
    idle,
    make_corridor_learner,
    make_model,
    stuck_at_two,
    train_model,
)

from lispr_wrappers import Evidence, StudentWrapper, SuccessPredictorCallback

pytestmark = pytest.mark.usefixtures("quick_fit")


class Costly(Corridor):
    def step(self, action):
        return 0, 1.0 - 5 * int(action), True, False, {}


class Quadratic(Probe):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1 - 1e3 * float(action[0]) ** 2, *rest


@pytest.mark.parametrize(
    ("make_env", "steps", "expected"),
    [
        (lambda: StudentWrapper(Corridor(), go_right), 16, "learning_starts"),
        (lambda: StudentWrapper(Corridor(), go_right), 64, "priming"),
        (lambda: StudentWrapper(Costly(), lambda _: 0, threshold=np.inf, priming=0), 64, "harm_limit"),
        (lambda: StudentWrapper(Corridor(), go_right, threshold=-np.inf, **UNGUARDED), 64, "gate chose the learner"),
        (lambda: StudentWrapper(Corridor(), go_right, threshold=np.inf, **UNGUARDED), 64, "evidence=None"),
    ],
)
def test_diagnosis_names_the_cause(make_env, steps, expected):
    assert expected in train_model("DQN", make_env(), steps).diagnosis


@pytest.mark.parametrize(
    ("env", "expected"), [(Probe(actions=UNIT, length=None), "TimeLimit"), (Quadratic(actions=UNIT), "scaled down")]
)
def test_diagnosis_with_a_teacher(env, expected):
    assert expected in train_model("SAC", StudentWrapper(env, idle, priming=0, harm_limit=1e3), 128).diagnosis


@pytest.mark.parametrize(("max_pairs", "expected"), [(3, "undecided"), (100, None)])
def test_undecided_test_is_reported_and_a_promotion_is_not(max_pairs, expected):
    env = StudentWrapper(Corridor(), stuck_at_two, threshold=np.inf, **UNGUARDED)
    model, lispr = make_model("PPO", env, learning_rate=0), SuccessPredictorCallback(Evidence(max_pairs=max_pairs))
    model.policy.action_net.bias.data[1] = 3.0
    model.learn(400, callback=lispr)
    assert lispr.diagnosis is None if expected is None else expected in lispr.diagnosis


def test_verbose_run_prints_the_diagnosis(capsys):
    make_corridor_learner().learn(32, callback=SuccessPredictorCallback(verbose=1))
    assert "still the source. All 32 steps were priming" in capsys.readouterr().out
