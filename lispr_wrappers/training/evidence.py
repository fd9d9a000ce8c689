"""Assigns test episodes to the envs, and keeps the frozen policies that are tested or promoted."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from lispr_wrappers.policies.agent import Agent
from lispr_wrappers.safety.evidence_log import Event, EvidenceLog
from lispr_wrappers.safety.trial import Evidence, Trial
from lispr_wrappers.safety.verdict import Outcome
from lispr_wrappers.wrappers.messages import Period, Slot

SEED_COUNT = 2**31
QUEUE_LENGTH = 2  # An env is reset before the callback sees its episode end, so it must know the next slot already.


@dataclass
class Round:
    """One episode of the policy under test and one of each of some sources, on one seed, in one env."""

    index: int
    slot_count: int
    outcomes: dict[int | None, Outcome] = field(default_factory=dict)


class TrialCoordinator:
    """Runs the rounds that an `EvidenceLog` asks for.

    Attributes:
        policies: The candidate and the promoted policies, by their steps.
        slots: For each env, the tests that it has yet to finish.
        target: The trial that those belong to.
    """

    def __init__(self, log: EvidenceLog, source_count: int, env_count: int) -> None:
        self.log, self._source_count = log, source_count
        self.policies: dict[int, Agent] = {}
        self.slots: list[list[Slot]] = [[] for _ in range(env_count)]
        self.target: Trial | None = None
        self._rounds: deque[Round] = deque()
        self._can_refreeze = False

    @property
    def main_agent(self) -> Agent | None:
        """The promoted policy with its verdict, if there is one."""
        if not self.log.promoted:
            return None
        agent = self.policies[steps := self.log.promoted[-1].steps]
        return agent._replace(info=agent.info.model_copy(update={"evidence": self.log.verdicts[steps]}))

    def record_period(self, evidence: Evidence, env_index: int, period: Period) -> list[Event]:
        """Add an episode or block, which the log has seen. Returns the promotions and revocations that follow."""
        slot, events = period.slot, list[Event]()
        if slot is None or slot not in self.slots[env_index]:
            if self.log.promoted and self.log.risk_log.is_outlier(period.outcome.total):
                events = self.log.review_promotions(evidence)
        elif not period.is_finished:
            events = self.log.abandon_trial(evidence)
            self.cancel_rounds()
        else:
            self.slots[env_index].remove(slot)
            self._rounds[slot.round_index - self._rounds[0].index].outcomes[slot.source_index] = period.outcome
        # Rounds count in the order of their scheduling. In that of their ends, short episodes would come first.
        while self._is_target_current() and len(self._rounds[0].outcomes) == self._rounds[0].slot_count:
            assert self.target is not None
            outcomes = self._rounds.popleft().outcomes
            sources = {index: outcome for index, outcome in outcomes.items() if index is not None}
            was_candidate = self.target is self.log.candidate
            events += self.log.record_round(evidence, self.target, outcomes[None], sources)
            if was_candidate and self.log.candidate is None:
                self.cancel_rounds()
        return events

    def _is_target_current(self) -> bool:
        current = [self.log.candidate, *self.log.promoted[-1:]]
        return bool(self._rounds) and any(self.target is trial for trial in current)

    def cancel_rounds(self) -> None:
        """Withdraw every outstanding slot, and drop the policies that the log no longer needs."""
        self.target, self._can_refreeze = None, False
        self._rounds.clear()
        self.slots = [[] for _ in self.slots]
        trials = [trial for trial in (self.log.candidate, *self.log.promoted) if trial is not None]
        self.policies = {trial.steps: self.policies[trial.steps] for trial in trials}

    def schedule(self, evidence: Evidence, steps: int, freeze: Callable[[], Agent] | None, is_fresh: bool) -> None:
        """Start any trial that is due, and fill the envs' queues. Call it after a period has ended.

        Args:
            evidence: The settings of the trials.
            steps: The environment steps so far.
            freeze: Returns a copy of the current learner. `None` if that is not worth testing.
            is_fresh: Whether no env can have begun a test since the previous call.
        """
        log = self.log
        if not self._is_target_current():
            self.cancel_rounds()
        if self._can_refreeze and is_fresh and freeze and log.candidate is not None:
            # A trial is announced one episode ahead, and the learner has improved since.
            del self.policies[log.candidate.steps]
            log.candidate.steps, self.policies[steps] = steps, freeze()
        self._can_refreeze = False
        is_idle = self.target is None
        if is_idle and freeze and not log.has_main_lost and log.is_trial_due(evidence, steps, self._source_count):
            log.start_trial(evidence, steps, self._source_count)
            self.policies[steps], self._can_refreeze = freeze(), True
        elif is_idle and log.is_monitoring_due(evidence, steps):
            self.target = log.promoted[-1]
            self._add_round(evidence, self.target, 0)
        if log.candidate is not None:
            self.target = log.candidate
            for env_index, slots in enumerate(self.slots[: evidence.min_pairs]):
                if len(slots) < QUEUE_LENGTH:
                    self._add_round(evidence, log.candidate, env_index)

    def _add_round(self, evidence: Evidence, trial: Trial, env_index: int) -> None:
        index, players = self.log.round_count, [None, *self.log.get_undecided_sources(evidence, trial)]
        self.log.round_count += 1
        seed = (self.log.first_seed + index) % SEED_COUNT
        order = np.random.default_rng([seed, 4]).permutation(len(players))
        self.slots[env_index] += [Slot(index, seed, players[position]) for position in order]
        self._rounds.append(Round(index, len(players)))
