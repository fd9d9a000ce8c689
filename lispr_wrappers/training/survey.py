"""Fits G for a controller with no learner, to see where it fails."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.logs.reader import read_logs
from lispr_wrappers.logs.replay import to_transitions
from lispr_wrappers.policies.agent import Agent, AgentInfo
from lispr_wrappers.policies.main_policy import MainPolicy
from lispr_wrappers.predictor.buffer import TransitionBuffer, make_transition_dtype
from lispr_wrappers.sources.env_runner import EnvRunner, get_make_arguments
from lispr_wrappers.sources.pool import format_source_names, resolve_sources
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations
from lispr_wrappers.training.predictor_trainer import PredictorTrainer

MIN_STEPS = 200
STEPS_PER_UPDATE, MAX_UPDATES = 2, 5000
SOURCE_ONLY = {"threshold": -np.inf, "exploration": None, "harm_limit": None}


class Survey:
    """The transitions of one source in one env, and the G that is fitted to them."""

    def __init__(self, env: gym.Env, source: Any, gamma: float) -> None:
        self.env, self.gamma = env, gamma
        self.sources: Sequence[Source] = resolve_sources(source)
        if len(self.sources) > 1 or not 0 <= gamma < 1:
            raise ValueError(
                f"Expected one source and 0 <= gamma < 1, got {format_source_names(self.sources)} and {gamma}."
            )
        self.observations, self.actions = Observations(env.observation_space), Actions(env.action_space)
        self.buffer = TransitionBuffer(make_transition_dtype(self.observations, self.actions))

    def collect_steps(self, steps: int, seed: int) -> None:
        """Runs the source in the env."""
        if steps < MIN_STEPS:
            raise ValueError(f"Expected steps >= {MIN_STEPS}, got {steps}.")
        runner = EnvRunner(self.env, self.sources, self.observations, self.actions)
        ended = True
        for step in range(steps):
            if ended:
                runner.reset(seed if step == 0 else None)
            record: Any = np.zeros(1, self.buffer.rows.dtype)
            record["observation"] = tuple(leaf[0] for leaf in runner.leaves)
            record["action"] = record["proposal"] = record["source_actions"] = runner.source_actions[0]
            record["continues"], record["as_source"], record["source_acted"] = not ended, True, True
            record["reward"], terminated, truncated, _ = runner.step(runner.source_actions[0, ...])
            record["next_observation"] = tuple(leaf[0] for leaf in runner.leaves)
            record["next_source_actions"] = runner.source_actions
            ended = terminated or truncated
            record["terminated"], record["ended"] = terminated, ended
            self.buffer.add(0, record[0])

    def add_logs(self, logs: Any) -> np.ndarray:
        """Adds the latest logged steps that fit in the buffer, and returns their records."""
        logged = read_logs(logs, self.env.observation_space, self.env.action_space)
        transitions = to_transitions(logged, self.sources, self.observations, self.actions, self.env, self.buffer.size)
        for transition in transitions:
            self.buffer.add(0, transition)
        return transitions

    def fit_policy(self, seed: int) -> MainPolicy:
        """The source as a main policy, with G fitted to the buffer."""
        settings, rng = Settings.model_validate(SOURCE_ONLY), np.random.default_rng(seed)
        trainer = PredictorTrainer(self.observations, self.actions, 1, settings, self.gamma, torch.device("cpu"), rng)
        for _ in range(min(max(self.buffer.added, MIN_STEPS) // STEPS_PER_UPDATE, MAX_UPDATES)):
            trainer.update(self.buffer, recent_count=0)  # No policy changes during a survey.
        info = AgentInfo(
            settings=settings,
            gamma=self.gamma,
            env_id=self.env.spec.id if self.env.spec else None,
            env_kwargs=get_make_arguments(self.env),
            source_name=format_source_names(self.sources),
            steps=self.buffer.added,
        )
        return MainPolicy(Agent(info, trainer.predictor, None), self.sources)


def survey(
    env: gym.Env, source: Any, steps: int = 20_000, gamma: float = 0.99, seed: int = 0, logs: Any = None
) -> MainPolicy:
    """Runs the source alone for `steps`, and returns it as a main policy whose `success` is its G.

    With `logs` (see `read_logs`), G is fitted to those instead, and the env is neither reset nor stepped. G says
    nothing of actions that were never taken.
    """
    data = Survey(env, source, gamma)
    if logs is None:
        data.collect_steps(steps, seed)
    else:
        data.add_logs(logs)
    return data.fit_policy(seed)
