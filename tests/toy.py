"""Small envs whose answers are known, and small learners."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from lispr_wrappers import EpsilonGreedy, StudentWrapper, SuccessPredictorCallback
from lispr_wrappers.recipes.recipe import ALGORITHMS

UNIT = spaces.Box(-1.0, 1.0, (1,))
ACTIONS = {
    "Box": spaces.Box(np.float32([0, -2]), np.float32([10, 5])),
    "Discrete": spaces.Discrete(3, start=-1),
    "MultiDiscrete": spaces.MultiDiscrete([2, 3], start=[1, -1]),
    "MultiBinary": spaces.MultiBinary(2),
}
OBSERVATIONS = {
    "vector": spaces.Box(-3.0, 5.0, (3,)),
    "Dict": spaces.Dict({"position": spaces.Box(-3.0, 5.0, (2,)), "mode": spaces.Discrete(3)}),
    "Discrete": spaces.Discrete(5),
    "image": spaces.Box(0, 255, (36, 36, 1), np.uint8),
    "goal": spaces.Dict({key: spaces.Box(-1.0, 1.0, (2,)) for key in ("observation", "achieved_goal", "desired_goal")}),
}
# The option is chosen uniformly at random at every step.
RANDOM_OPTION = {"exploration": EpsilonGreedy(epsilon=1.0), "priming": 0, "harm_limit": None}
UNGUARDED = {"exploration": None, "priming": 0, "harm_limit": None}


class Probe(gym.Env):
    """Random observations in any space. It keeps every action that it ran, and checks that each is in its space."""

    def __init__(self, observations="vector", actions="Box", length=7):
        self.observation_space = OBSERVATIONS.get(observations) if isinstance(observations, str) else observations
        self.action_space = ACTIONS.get(actions) if isinstance(actions, str) else actions
        self.length, self.executed_actions, self.emitted_observations = length, [], []

    def observe(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.emitted_observations.append(self.observation_space.sample())
        return self.emitted_observations[-1]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.executed_actions.append(np.array(action))
        self.time += 1
        return self.observe(), float(np.sum(action)), self.time == self.length, False, {}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(axis=-1)


class MaskedProbe(Probe):
    def action_masks(self):
        size = spaces.flatdim(self.action_space)
        return np.ones(2 * size if isinstance(self.action_space, spaces.MultiBinary) else size, bool)


def make_constant_source(space):
    """Always the same action, which is at neither end of a Box."""
    if isinstance(space, spaces.Box):
        action = (0.75 * space.low + 0.25 * space.high).astype(space.dtype)
    else:
        action = np.asarray(getattr(space, "start", 0) + np.ones(space.shape, int), space.dtype)
    return lambda observation: action


class Clock(gym.Env):
    """Pays `reward` at each step. It ends at step 5, by a time limit that it hides or by termination that it shows."""

    action_space = UNIT
    observation_space = spaces.Box(0.0, 5.0, (1,))

    def __init__(self, terminates=False, reward=1.0, length=5):
        self.terminates, self.reward, self.length = terminates, reward, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        is_last_step = self.time == self.length
        observation = np.full(1, self.time * self.terminates, np.float32)
        return observation, self.reward, is_last_step and self.terminates, is_last_step and not self.terminates, {}


class Corridor(gym.Env):
    """Five cells, starting in a random one. Going right from the last pays 1; action 0 stays put. Cut at 12 steps."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Discrete(5)

    def __init__(self, reward=1.0):
        self.reward, self.steps, self.episode_returns = reward, 0, []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell, self.time = int(self.np_random.integers(5)), 0
        return self.cell, {}

    def step(self, action):
        self.steps, self.time, self.cell = self.steps + 1, self.time + 1, self.cell + int(action)
        arrived, is_timeout = self.cell == 5, self.time == 12
        if arrived or is_timeout:
            self.episode_returns.append(self.reward * arrived)
        return min(self.cell, 4), self.reward * arrived, arrived, is_timeout, {"is_success": arrived}


gym.register("Corridor-v0", Corridor)


def go_right(cell):
    return 1


def stand_still(cell):
    return 0


def stuck_at_two(cell):
    """Succeeds from two cells of five."""
    return int(cell != 2)


def idle(observation):
    return [0.0]


def make_model(name, env, **arguments):
    """A learner that starts training within a few steps."""
    algorithm = ALGORITHMS[name]
    space = env.observation_space
    kind = "MultiInput" if isinstance(space, spaces.Dict) else "Cnn" if space == OBSERVATIONS["image"] else "Mlp"
    policy = {"net_arch": [16]} | arguments.pop("policy_kwargs", {})
    if kind == "Cnn":
        policy["features_extractor_kwargs"] = {"features_dim": 8}
    if name == "RecurrentPPO":
        kind, policy["lstm_hidden_size"] = kind + "Lstm", 8
    if issubclass(algorithm, OffPolicyAlgorithm):
        defaults = {"learning_starts": 24, "batch_size": 16, "buffer_size": 5000, "train_freq": 8}
    else:
        defaults = {"n_steps": 32} | ({} if name == "A2C" else {"batch_size": 32})
        defaults |= {"n_epochs": 1} if "PPO" in name else {}
    return algorithm(kind + "Policy", env, policy_kwargs=policy, **({"seed": 0} | defaults | arguments))


def train_model(name, env, steps=64, evidence=None, **arguments):
    """Trains a small learner on a wrapped env, and returns the callback."""
    lispr = SuccessPredictorCallback(evidence)
    make_model(name, env, **arguments).learn(steps, callback=lispr)
    return lispr


def get_stored_rows(lispr):
    """The rows of G's buffer."""
    return lispr.progress.buffer.rows[: lispr.progress.steps]


def make_corridor_learner(source=stuck_at_two, wrapper=StudentWrapper, **settings):
    """A DQN that learns the corridor in about a thousand steps."""
    env = wrapper(gym.make("Corridor-v0"), source, **settings)
    return make_model("DQN", env, gamma=0.9, learning_rate=5e-3, train_freq=2, target_update_interval=50)


def randomize_plan(lispr):
    """Replaces a barely trained plan, which stays at the source's action, so that the gate makes both choices."""
    weights = lispr.progress.teacher.planner.network.output_weights
    weights.data.copy_(torch.randn(weights.shape, generator=torch.Generator().manual_seed(0)))
