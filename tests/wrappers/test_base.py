import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as gymnasium_check
from stable_baselines3.common.env_checker import check_env as sb3_check
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize
from toy import (
    RANDOM_OPTION,
    UNGUARDED,
    UNIT,
    Clock,
    Corridor,
    Probe,
    get_stored_rows,
    go_right,
    idle,
    make_constant_source,
    make_model,
    train_model,
)

from lispr_wrappers import (
    Evidence,
    OrnsteinUhlenbeck,
    RecoveryWrapper,
    StudentWrapper,
    SuccessPredictorCallback,
    evaluate,
)
from lispr_wrappers.envs import classic, lander

pytestmark = pytest.mark.usefixtures("quick_fit")
both_wrappers = pytest.mark.parametrize("wrapper", [StudentWrapper, RecoveryWrapper])
all_loops = pytest.mark.parametrize("learner", ["SAC", "PPO"])


@pytest.mark.filterwarnings("ignore::UserWarning")
@both_wrappers
@pytest.mark.parametrize(
    ("env_id", "source", "learner"),
    [
        ("Pendulum-v1", classic.overeager_swing_up, "SAC"),
        ("LunarLander-v3", lander.crippled_discrete, "PPO"),
        ("Corridor-v0", go_right, "DQN"),
    ],
)
def test_both_checkers_pass_before_and_after_training(wrapper, env_id, source, learner):
    env = wrapper(gym.make(env_id), source, priming=0)
    for _ in range(2):
        gymnasium_check(env, skip_render_check=True)
        sb3_check(env)
        train_model(learner, env, 32)


class OldEnv:
    observation_space = action_space = UNIT


@both_wrappers
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (OldEnv, "old gym package"),
        (lambda: DummyVecEnv([Clock]), "make_vec_env"),
        (lambda: gym.make_vec("Pendulum-v1"), "make_vec_env"),
        (lambda: gym.wrappers.TimeLimit(StudentWrapper(Clock(), idle), 3), "already wrapped"),
        (lambda: Probe(spaces.Tuple([UNIT])), "FlattenObservation"),
        (lambda: Probe(actions=spaces.Dict({"a": UNIT})), "Expected Box, Discrete"),
        (lambda: Probe(actions=spaces.Box(-np.inf, np.inf, (1,))), "finite action bounds"),
    ],
)
def test_what_cannot_be_wrapped_is_refused(wrapper, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wrapper(make(), idle)


def test_stored_states_differ_when_the_env_reuses_its_array():
    class Reuses(gym.ObservationWrapper):
        array = np.zeros(1, np.float32)

        def observation(self, observation):
            self.array[:] = observation
            return self.array

    lispr = train_model("SAC", StudentWrapper(Reuses(Clock(terminates=True)), idle), 10, train_freq=1)
    assert get_stored_rows(lispr)["observation"]["0"].ravel().tolist() == [0, 1, 2, 3, 4] * 2
    assert lispr.model.replay_buffer.next_observations[:5, 0, 0].ravel().tolist() == [1, 2, 3, 4, 5]


@both_wrappers
@all_loops
@pytest.mark.parametrize("length", [1, None])
def test_episodes_of_one_step_or_with_no_end_train(wrapper, learner, length, monkeypatch):
    monkeypatch.setattr("lispr_wrappers.training.state.DEFAULT_BLOCK_STEPS", 20)
    lispr = train_model(
        learner, wrapper(Probe(actions=UNIT, length=length), idle, priming=10), 300, Evidence(max_pairs=3)
    )
    assert lispr.model._n_updates > 0
    assert not get_stored_rows(lispr)["source_acted"].all()


@pytest.mark.parametrize(
    ("add_nan", "message"),
    [
        (lambda env: gym.wrappers.TransformReward(env, lambda _: np.nan), "Pendulum-v1 gave the reward nan at step 1"),
        (
            lambda env: gym.wrappers.TransformObservation(env, lambda o: o * (1, 1, np.nan), None),
            r"Pendulum-v1 gave the observation .*nan\] at step 0",
        ),
    ],
)
def test_a_nan_from_the_env_is_an_error_at_that_step(add_nan, message):
    with pytest.raises(ValueError, match=message):
        train_model("SAC", StudentWrapper(add_nan(gym.make("Pendulum-v1")), idle))


@pytest.mark.parametrize(
    ("wrapper", "learner", "start_method"), [(StudentWrapper, "SAC", "spawn"), (RecoveryWrapper, "PPO", "fork")]
)
def test_dummy_and_subproc_give_one_trace_with_no_leak_between_episodes(wrapper, learner, start_method):
    def run(**vec_env):
        settings = {"source": lambda observation: observation / 10, "priming": 20, "threshold": np.inf}
        env = make_vec_env(lambda: Clock(True), 4, wrapper_class=wrapper, wrapper_kwargs=settings, **vec_env)
        lispr = train_model(learner, env, 400, Evidence(max_pairs=2), **({"n_steps": 8} if learner == "PPO" else {}))
        env.close()
        return get_stored_rows(lispr), lispr.progress.evidence

    rows, evidence = run()
    remote_rows, remote_evidence = run(vec_env_cls=SubprocVecEnv, vec_env_kwargs={"start_method": start_method})
    assert (rows == remote_rows).all()
    assert evidence == remote_evidence
    assert evidence.steps > 0
    np.testing.assert_array_equal(rows["next_observation"]["0"], rows["observation"]["0"] + 1)


@pytest.mark.parametrize(
    ("wrapper", "learner", "env_id"),
    [
        (StudentWrapper, "SAC", "Pendulum-v1"),
        (StudentWrapper, "PPO", "Pendulum-v1"),
        (StudentWrapper, "DQN", "CartPole-v1"),
        (RecoveryWrapper, "SAC", "Pendulum-v1"),
        (RecoveryWrapper, "PPO", "CartPole-v1"),
    ],
)
def test_a_gate_that_never_picks_the_source_is_plain_sb3(wrapper, learner, env_id):
    def make():
        return gym.make(env_id, max_episode_steps=8)

    plain = make_model(learner, make()).learn(256)
    env = wrapper(make(), make_constant_source(make().action_space), threshold=np.inf, **UNGUARDED)
    lispr = train_model(learner, env, 256)
    assert torch.equal(*(torch.tensor(model.policy.parameters_to_vector()) for model in (plain, lispr.model)))


@both_wrappers
@all_loops
def test_a_gate_that_always_picks_the_source_is_the_source(wrapper, learner):
    source, env = classic.overeager_swing_up, gym.make("Pendulum-v1", max_episode_steps=1500)
    rows = get_stored_rows(train_model(learner, wrapper(env, source, threshold=-np.inf, **UNGUARDED)))
    observation, _ = env.reset(seed=0)
    for row in rows[:1500]:
        np.testing.assert_array_equal(row["observation"]["0"], observation)
        observation = env.step(np.float32(source(observation)).clip(-2, 2))[0]
    assert rows["source_acted"].all()


@pytest.mark.parametrize("envs", [1, 4])
def test_priming_is_counted_in_environment_steps(envs):
    settings = UNGUARDED | {"source": idle, "threshold": np.inf, "priming": 40}
    env = make_vec_env(Clock, envs, wrapper_class=StudentWrapper, wrapper_kwargs=settings)
    assert get_stored_rows(train_model("SAC", env, 96))["source_acted"].tolist() == [True] * 40 + [False] * 56


def find_switch_steps(**settings):
    """Within one episode, whose learner never proposes the source's action: the gate would give that to the source."""
    env = StudentWrapper(gym.wrappers.TimeLimit(Probe(length=None), 1000), lambda _: [1, 1], **settings)
    rows = get_stored_rows(train_model("SAC", env, 600, learning_starts=600))
    return np.flatnonzero(np.diff(rows["source_acted"][50:]))


def test_threshold_noise_keeps_an_option_longer_than_epsilon_greedy():
    noise = RANDOM_OPTION | {"exploration": OrnsteinUhlenbeck(sigma=1000, theta=0.05)}
    assert 10 < len(find_switch_steps(**noise)) < len(find_switch_steps(**RANDOM_OPTION)) / 3


def test_vec_normalize_does_not_change_the_envs_image_space():
    def make_env():
        return Probe(spaces.Dict(x=spaces.Box(0, 1, (1,)), image=spaces.Box(0, 255, (36, 36, 1), np.uint8)), UNIT)

    lispr = train_model("PPO", VecNormalize(make_vec_env(lambda: StudentWrapper(make_env(), idle))), 32)
    assert evaluate(lispr.latest_policy, make_env, 1).policy.mean_length == 7


def test_dwell_stops_chattering_in_training():
    assert np.diff(find_switch_steps(dwell=5, **RANDOM_OPTION)).min() == 5


def test_the_harm_limit_protects_a_good_source():
    class PenaltyEnv(Corridor):
        def step(self, action):
            cell, reward, *rest = super().step(action)
            return cell, reward - (action == 0), *rest

    def measure_mean_return(**settings):
        env = StudentWrapper(PenaltyEnv(), go_right, threshold=np.inf, priming=0, **settings)
        rows = get_stored_rows(train_model("DQN", env, 900, learning_starts=10**6))
        return rows["reward"].sum() / rows["ended"].sum()

    assert measure_mean_return() > 0.95
    assert measure_mean_return(harm_limit=None) < 0


@both_wrappers
@all_loops
@pytest.mark.parametrize("remote", [False, True])
def test_training_without_the_callback_is_refused_but_evaluation_is_not(wrapper, learner, remote):
    makers = [lambda: wrapper(Clock(), idle)]
    env = SubprocVecEnv(makers, "fork") if remote else DummyVecEnv(makers)
    model = make_model(learner, env)
    for _ in range(2):
        observation = env.reset()
        for _ in range(150):
            observation, _, _, infos = env.step(model.predict(observation)[0])
            assert infos[0].get("episode") is None
        with pytest.raises(RuntimeError, match="SuccessPredictorCallback"):
            model.learn(32)
        model.learn(32, callback=SuccessPredictorCallback())
    env.close()
