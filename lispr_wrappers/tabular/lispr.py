"""LISPR with tables (Algorithms 1 and 2), behind the same gate as the wrappers."""

from collections.abc import Iterator, Sequence

import numpy as np

from lispr_wrappers.gating.exploration import NO_PERTURBATION
from lispr_wrappers.gating.gate import picks_source
from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.gating.thresholds import ActionValues, Estimates, GateContext
from lispr_wrappers.tabular.q_lambda import QLambda, TracedTable

SPREAD_PERIOD = 10_000  # Steps between two measurements of the values' spread.
TIE_BREAK = 1e-12  # In units of that spread.


class TabularLispr:
    """A Q(λ) learner as the student or the recovery option. G learns with the learner's rate and λ.

    Of the settings it reads `recovers`, `threshold`, `tolerance`, `priming` and `exploration`. It has no teacher.
    A table does not generalise, so training runs the source once in each new state, and after that gives ties to the
    learner: most are between two values that are still zero.

    Attributes:
        success: G(s, a).
    """

    def __init__(self, learner: QLambda, source: Sequence[int], settings: Settings) -> None:
        self.learner, self.settings, self.mdp, self.rng = learner, settings.without_teacher(), learner.mdp, learner.rng
        self.source = [int(action) for action in source]
        if len(self.source) != self.mdp.states or not set(self.source) <= set(range(self.mdp.actions)):
            raise ValueError(f"Expected a source with one of {self.mdp.actions} actions for {self.mdp.states} states.")
        self.success = TracedTable(self.mdp, learner.decay)
        self._values = TracedTable(self.mdp, learner.decay)  # The threshold's action values; its state values follow.
        self._state_values = [0.0] * self.mdp.states
        self._noise, self._perturbation = np.random.default_rng(self.rng.getrandbits(32)), NO_PERTURBATION
        self._gate_context, self._steps = GateContext(), 0
        self._is_unvisited = [True] * self.mdp.states

    def _get_action_values(self, state: int, proposal: int) -> ActionValues:
        values = self._values.values[state]
        return ActionValues(self.success.values[state][proposal], values[self.source[state]], values[proposal])

    def _get_greedy_action(self, state: int) -> int:
        values = self.learner.q.values[state]
        return values.index(max(values))

    def picks_source(self, state: int, proposal: int | None = None, perturbation: float = NO_PERTURBATION) -> bool:
        """The gate's choice. With no proposal, whether the state is in the initiation set."""
        action_values = (
            None
            if proposal is None or not self.settings.threshold.reads_proposal
            else self._get_action_values(state, proposal)
        )
        value = (
            self._state_values[state]
            if action_values is None or self.settings.recovers
            else action_values.proposal_value
        )
        estimates = Estimates(self.success.values[state][self.source[state]], value, action_values)
        return picks_source(self.settings, estimates, self._gate_context, perturbation)

    def act(self, state: int) -> int:
        """An action for training."""
        if self.settings.exploration is not None:
            self._perturbation = self.settings.exploration.draw_perturbation(self._perturbation, self._noise)
        if self._is_unvisited[state] or self._steps < self.settings.priming:
            return self.source[state]
        proposal, perturbation = self.learner.act(state), self._perturbation + TIE_BREAK
        return self.source[state] if self.picks_source(state, proposal, perturbation) else proposal

    def update(self, state: int, action: int, reward: float, next_state: int, terminated: bool) -> None:
        """Learns G, the threshold's value and the learner's from one step."""
        learner, threshold = self.learner, self.settings.threshold
        discount = 0.0 if terminated else learner.gamma
        source_target = reward + discount * self.success.values[next_state][self.source[next_state]]
        if action != self.source[state]:
            self.success.clear_traces()
        self.success.learn(state, action, source_target, learner.rate)
        self._is_unvisited[state] = False
        if threshold.follows == "action":
            target = reward + discount * self._state_values[next_state]
            self._state_values[state] += learner.rate * (target - self._state_values[state])
        elif threshold.follows == "proposal":
            self._learn_value(state, action, reward, next_state, discount)
        if self.settings.recovers and self.picks_source(next_state):
            reward, terminated = source_target, True
        learner.update(state, action, reward, next_state, terminated)
        self._steps += 1
        if self._steps % SPREAD_PERIOD == 0:
            self._gate_context = GateContext(self._steps, float(np.std(self.success.values)) or 1.0)

    def _get_state_value(self, state: int) -> float:
        return self.settings.threshold.compute_state_value(
            self._get_action_values(state, self._get_greedy_action(state))
        )

    def _learn_value(self, state: int, action: int, reward: float, next_state: int, discount: float) -> None:
        if self._values.values[state][action] != self._get_state_value(state):
            self._values.clear_traces()
        self._values.learn(state, action, reward + discount * self._get_state_value(next_state), self.learner.rate)
        self._state_values[state] = self._get_state_value(state)

    def end_episode(self) -> None:
        """Clears the eligibility traces."""
        for table in (self.success, self._values, self.learner.q):
            table.clear_traces()

    def anneal(self, progress: float) -> None:
        """Anneals the learner's ε and learning rate."""
        self.learner.anneal(progress)

    def policy(self) -> np.ndarray:
        """The main policy's action in each state."""
        action_pairs = enumerate(zip(self.source, self.learner.policy().tolist(), strict=True))
        return np.array(
            [
                source if self.picks_source(state, learner_action) else learner_action
                for state, (source, learner_action) in action_pairs
            ]
        )


def train_table(agent: QLambda | TabularLispr, steps: int, time_limit: int, reports: int = 1) -> Iterator[int]:
    """Trains an agent in its MDP, and yields the steps so far at `reports` even intervals."""
    mdp, draw = agent.mdp, agent.rng.random
    state, time = mdp.first_state(draw()), 0
    for report in range(reports):
        first, last = steps * report // reports, steps * (report + 1) // reports
        for step in range(first, last):
            action = agent.act(state)
            next_state, reward, terminated = mdp.step(state, action, draw())
            agent.update(state, action, reward, next_state, terminated)
            state, time = next_state, time + 1
            if terminated or time == time_limit:
                agent.end_episode()
                agent.anneal(step / steps)
                state, time = mdp.first_state(draw()), 0
        yield last
