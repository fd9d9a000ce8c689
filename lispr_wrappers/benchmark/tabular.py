"""A benchmark's run with a tabular learner, whose policies are scored exactly."""

import time
from collections.abc import Iterator

import numpy as np

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.recipes.recipe import Recipe
from lispr_wrappers.sources.env_runner import get_time_limit
from lispr_wrappers.sources.source import SourceInstance
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.tabular.exact import expected_return
from lispr_wrappers.tabular.lispr import TabularLispr, train_table
from lispr_wrappers.tabular.mdp import FiniteMDP
from lispr_wrappers.tabular.q_lambda import QLambda


class TableRun:
    """Q(λ) on a recipe's env, alone or as LISPR's learner. The source is queried once for each state.

    Attributes:
        source_return: The source's exact expected return.
        seconds: The processor time spent in training so far.
    """

    def __init__(self, recipe: Recipe, is_baseline: bool) -> None:
        if not is_baseline and len(recipe.make_sources()) > 1:
            raise ValueError(f"Tabular LISPR takes one source, got {recipe.source}.")
        with recipe.make_env() as env:
            self._mdp, limit = FiniteMDP.from_env(env), get_time_limit(env)
            source = SourceInstance(recipe.make_sources()[0], Actions(env.action_space), env)
            if limit is None:
                raise ValueError(f"A tabular run needs a time limit. Give {recipe.env} env_kwargs: max_episode_steps.")
            self._limit = limit
            source.reset(recipe.seed)
            actions = [int(source.act(np.int64(state))) for state in range(self._mdp.states)]
        learner = QLambda(self._mdp, seed=recipe.seed, **recipe.hyperparameters)
        settings = Settings.from_preset(recipe.preset, **recipe.settings | {"recovers": recipe.wrapper == "recovery"})
        self._agent = learner if is_baseline else TabularLispr(learner, actions, settings)
        self._steps = recipe.steps
        self.source_return, self.seconds = expected_return(self._mdp, actions, self._limit), 0.0

    def train_and_score(self, count: int) -> Iterator[tuple[int, float]]:
        """Trains, and yields the steps and the greedy policy's return at even intervals."""
        start_time = time.process_time()
        for steps in train_table(self._agent, self._steps, self._limit, count):
            self.seconds += time.process_time() - start_time
            yield steps, expected_return(self._mdp, self._agent.policy(), self._limit)
            start_time = time.process_time()
