"""Which candidates are tested, promoted and revoked, under one error rate for the whole run.

The run has one wealth, which starts at α. A candidate is given a share of it, and passes when that has grown to 1. A
pass restores the wealth to what it was before the trial; any other trial keeps its losses but not its winnings. So the
wealth is a supermartingale until a worse candidate passes, and that has probability at most α.
"""

import math
from typing import NamedTuple

from pydantic import BaseModel

from lispr_wrappers.safety.betting import estimate_pair_count
from lispr_wrappers.safety.risks import RiskLog, Risks
from lispr_wrappers.safety.trial import Evidence, Trial, has_recent_losses, is_behind, is_futile
from lispr_wrappers.safety.verdict import Outcome, Pairs, Verdict

TRAINING_HISTORY = 5  # In episodes.
# A candidate is promising if the latest training returns beat the source's by this factor on the main policy's gain.
PROMISING_GAIN_FACTOR = 1.15
# For a promising candidate and for any other: the training episodes before the first trial, and the factor by which
# the run must have grown since the previous one. Exploration can hide a gain, so no candidate is ruled out.
FIRST_TRIAL_EPISODES, TRIAL_SPACING = {True: 4, False: 12}, {True: 1.3, False: 2.0}
EPISODES_BETWEEN_TRIALS = 3
# The learner improves fastest in its first steps, and a weak candidate needs many pairs. Short episodes cost little.
FIRST_TRIAL_STEPS, FIRST_TRIAL_STEPS_WITH_LOGS, SHORT_EPISODE_COUNT = 2000, 1200, 50
SHARE_ALLOWANCE = 10  # Test episodes on top of `Evidence.share`, so that a short run can promote a policy.
# The range of the pairs that a trial is expected to take. It may take twice as many, or as the run has episodes.
MIN_EXPECTED_PAIRS, MAX_EXPECTED_PAIRS = 8, 24
# A promotion holds while this share of its threshold is met. Less than 1, or any slightly larger loss would revoke it.
RETENTION_SHARE = 0.5
# Episodes between two pairs that test the main policy, when training gives no cause for doubt and when it does.
MONITORING_PERIOD = {True: 16, False: 4}
MAX_PROMOTED = 3
# The standard errors behind the main policy at which a candidate is not promoted. A few pairs cannot rank two good
# policies, and the later one is usually the better.
PROMOTION_ERRORS = 0.5
# A weak candidate's trial can exceed `Evidence.share` by far. Repaying that in full would keep it the main policy, so a
# promising one waits only until the run has grown by this many times its length then, divided by the share.
OVERDUE_GROWTH = 2.0


class Event(NamedTuple):
    """The end of a trial or of a promotion, for the candidate of that many steps."""

    steps: int
    verdict: Verdict | None
    change: str
    is_revocation: bool = False

    def __str__(self) -> str:
        status = "is revoked" if self.is_revocation else "was tested"
        return f"The learner of step {self.steps:,} {status}. {self.change}" + (
            f" It is {self.verdict}." * bool(self.verdict)
        )


class EvidenceLog(BaseModel):
    """The state of all trials. It sees returns and step counts only.

    Attributes:
        first_seed: Round n of test episodes has this seed plus n.
        round_count: The rounds that have been scheduled. A round is one episode of a policy and one of each source.
        verdicts: The latest of each candidate, by its steps.
        revoked: The steps of the candidates whose promotion was revoked.
        steps: The environment steps of test episodes.
        wealth_share: The share of α that is left.
        failure_count: The trials that lost some of it.
        candidate: The trial under way.
        promoted: The main policy's trial, after those of the policies that it can fall back to.
        training_returns: The latest since the previous trial, of training episodes in which the learner took part.
        monitored_at: `episode_count` at the main policy's latest round.
        unfinished_steps: Those of the latest candidate with a test episode that did not end.
        first_trial_steps: No trial starts earlier, unless episodes are short.
    """

    first_seed: int
    round_count: int = 0
    verdicts: dict[int, Verdict] = {}
    revoked: list[int] = []
    steps: int = 0
    wealth_share: float = 1.0
    failure_count: int = 0
    candidate: Trial | None = None
    promoted: list[Trial] = []
    risk_log: RiskLog = RiskLog()
    training_returns: list[float] = []
    episode_count: int = 0
    training_episode_count: int = 0
    monitored_at: int = 0
    unfinished_steps: int = 0
    first_trial_steps: int = FIRST_TRIAL_STEPS

    def record_episode(self, outcome: Outcome, is_source: bool, is_test: bool) -> None:
        """Add any episode of the run. `is_source` is whether the best source played it alone."""
        self.episode_count += 1
        if is_source:
            self.risk_log.record_source(*outcome)
        else:
            self.risk_log.record_learner(*outcome)
        if not (is_source or is_test):
            self.training_episode_count += 1
            self.training_returns = [*self.training_returns[1 - TRAINING_HISTORY :], outcome.total]

    def _get_risks(self, evidence: Evidence, trial: Trial) -> Risks:
        gain = float(trial.gains.mean()) + (evidence.tolerance or 0.0) if len(trial.gains) else 0.0
        risks = self.risk_log.get_risks(gain, evidence.success_tolerance, trial.source_loss)
        return risks if trial.can_fail is None else risks._replace(can_fail=trial.can_fail)

    def _get_training_gain(self) -> float:
        source_returns, returns = self.risk_log.source_returns, self.training_returns
        return (
            sum(returns) / len(returns) - sum(source_returns) / len(source_returns)
            if source_returns and returns
            else 0.0
        )

    def _can_afford(self, evidence: Evidence, steps: int, episode_count: int) -> bool:
        expected_steps = (episode_count - SHARE_ALLOWANCE) * steps / self.episode_count
        return self.steps + expected_steps <= evidence.share * (steps - self.steps)

    def _estimate_pair_count(self, evidence: Evidence) -> int:
        """For a trial that starts now. A source that fails now and then takes many, since most pairs are ties."""
        gain = self._get_training_gain()
        loss = evidence.get_known_loss(self.risk_log.get_risks(gain, evidence.success_tolerance))
        count = estimate_pair_count(gain, loss, -math.log(evidence.alpha)) if loss else 0
        return int(max(min(count, MAX_EXPECTED_PAIRS), MIN_EXPECTED_PAIRS, evidence.min_pairs))

    def is_trial_due(self, evidence: Evidence, steps: int, source_count: int) -> bool:
        """Whether to test a new candidate after `steps` environment steps."""
        if self.candidate is not None or len(self.training_returns) < EPISODES_BETWEEN_TRIALS:
            return False
        if steps < self.first_trial_steps and self.episode_count < SHORT_EPISODE_COUNT:
            return False
        if steps < TRIAL_SPACING[True] * (previous_steps := max([self.unfinished_steps, *self.verdicts])):
            return False
        main_gain = max(float(self.promoted[-1].gains.mean()), 0.0) if self.promoted else 0.0
        is_promising = self._get_training_gain() > PROMISING_GAIN_FACTOR * main_gain
        test_count = min(self._estimate_pair_count(evidence), evidence.max_pairs) * (source_count + 1)
        is_overdue = bool(self.promoted) and steps >= (1 + OVERDUE_GROWTH / evidence.share) * previous_steps
        return (
            self.training_episode_count >= FIRST_TRIAL_EPISODES[is_promising]
            and steps >= TRIAL_SPACING[is_promising] * previous_steps
            and ((is_promising and is_overdue) or self._can_afford(evidence, steps, test_count))
        )

    @property
    def has_main_lost(self) -> bool:
        """Whether the main policy lost its latest pair, so that it should play another at once."""
        return bool(self.promoted) and self.candidate is None and self.promoted[-1].gains[-1] < 0

    def is_monitoring_due(self, evidence: Evidence, steps: int) -> bool:
        """Whether the main policy should play another round."""
        if self.candidate is not None or not self.promoted:
            return False
        main = self.promoted[-1]
        has_new_failure = not main.can_fail and self.risk_log.can_fail(evidence.success_tolerance)
        period = MONITORING_PERIOD[self._get_training_gain() >= 0 and not has_new_failure]
        is_due = self.episode_count - self.monitored_at >= period and self._can_afford(evidence, steps, 2)
        return is_due or self.has_main_lost

    def request_monitoring(self) -> None:
        """Make a round of the main policy due, as after a pause in which the plant may have changed."""
        self.monitored_at = self.episode_count - max(MONITORING_PERIOD.values())

    @property
    def _staked_share(self) -> float:
        """Of the wealth. It falls so that k lost trials cost a factor of about k², and not 2 to the power of k."""
        return 3 / (self.failure_count + 4)

    def start_trial(self, evidence: Evidence, steps: int, source_count: int) -> None:
        """Start to test the candidate of `steps`."""
        self.candidate = Trial(
            steps=steps,
            pairs=[Pairs() for _ in range(source_count)],
            log_threshold=-math.log(evidence.alpha * self.wealth_share * self._staked_share),
            pair_limit=min(max(self.episode_count, 2 * self._estimate_pair_count(evidence)), evidence.max_pairs),
        )

    def get_undecided_sources(self, evidence: Evidence, trial: Trial) -> list[int]:
        """The indices of the sources that the next round needs: the hardest, and those that are not yet beaten."""
        if len(trial.pairs) == 1:
            return [0]
        risks, hardest = self._get_risks(evidence, trial), trial.hardest_source
        return [
            index
            for index, pairs in enumerate(trial.pairs)
            if index == hardest or evidence.measure_evidence(pairs, risks) < trial.log_threshold
        ]

    def record_round(
        self, evidence: Evidence, trial: Trial, policy: Outcome, sources: dict[int, Outcome]
    ) -> list[Event]:
        """Add a round of the candidate or of the main policy. Rounds must come in the order of their scheduling."""
        for index, source in sources.items():
            trial.pairs[index].policy.append(policy)
            trial.pairs[index].source.append(source)
            self.risk_log.record_pair(source.total - policy.total)
        if trial is self.candidate:
            return [*self.review_promotions(evidence), *self._review_candidate(evidence, trial)]
        self.monitored_at, failing_risks = self.episode_count, self._get_risks(evidence, trial)._replace(can_fail=True)
        trial.can_fail = trial.can_fail or self._measure_evidence(evidence, trial, failing_risks) >= trial.log_threshold
        self._judge(evidence, trial)
        return self.review_promotions(evidence)

    def _measure_evidence(self, evidence: Evidence, trial: Trial, risks: Risks) -> float:
        return min(evidence.measure_evidence(pairs, risks) for pairs in trial.pairs)

    def _judge(self, evidence: Evidence, trial: Trial, has_passed: bool = True) -> Verdict:
        """Store the trial's verdict. One that has passed stays as it is while it holds only by `RETENTION_SHARE`."""
        verdict = evidence.judge_pairs(
            trial.pairs[trial.hardest_source], self._get_risks(evidence, trial), trial.log_threshold
        )
        if verdict.passed and not has_passed:
            verdict = verdict.model_copy(update={"answer": "undecided"})
        if verdict.passed or not has_passed:
            self.verdicts[trial.steps] = verdict
        return verdict

    def _review_candidate(self, evidence: Evidence, trial: Trial) -> list[Event]:
        risks, gains = self._get_risks(evidence, trial), trial.gains
        log_wealth = self._measure_evidence(evidence, trial, risks)
        if log_wealth >= trial.log_threshold and len(gains) >= evidence.min_pairs:
            verdict, trial.can_fail = self._judge(evidence, trial), risks.can_fail
            trial.source_loss = self.risk_log.source_loss
            self.candidate, self.training_returns = None, []
            if self.promoted and is_behind(trial, self.promoted[-1], PROMOTION_ERRORS):
                return [Event(trial.steps, verdict, "It gains less than the main policy, which stays.")]
            self.promoted, self.monitored_at = [*self.promoted[1 - MAX_PROMOTED :], trial], self.episode_count
            return [Event(trial.steps, verdict, "It is the new main policy.")]
        if is_futile(evidence, trial, self.promoted[-1] if self.promoted else None, risks, log_wealth):
            self._abandon_candidate(log_wealth)
            return [Event(trial.steps, self._judge(evidence, trial, has_passed=False), "The main policy stays.")]
        return []

    def _abandon_candidate(self, log_wealth: float) -> None:
        self.wealth_share *= 1 - self._staked_share * (1 - math.exp(min(log_wealth, 0.0)))
        self.failure_count += log_wealth < 0
        self.candidate, self.training_returns = None, []

    def review_promotions(self, evidence: Evidence) -> list[Event]:
        """Revoke the main policy, and then each that it falls back to, if the episodes so far contradict it."""
        events: list[Event] = []
        while self.promoted:
            trial = self.promoted[-1]
            if has_changed := has_recent_losses(evidence, trial):
                self.revoked += [earlier.steps for earlier in self.promoted[:-1]]
                self.promoted = [trial]  # The earlier ones were tested before the change too.
            log_wealth = self._measure_evidence(evidence, trial, self._get_risks(evidence, trial))
            if not has_changed and log_wealth >= RETENTION_SHARE * trial.log_threshold:
                break
            self._judge(evidence, trial, has_passed=False)
            events.append(self._revoke("It has been losing lately" if has_changed else "Its evidence no longer holds"))
        return events

    def _revoke(self, cause: str) -> Event:
        self.revoked.append(steps := self.promoted.pop().steps)
        fallback = f"the learner of step {self.promoted[-1].steps:,}" if self.promoted else "the source"
        return Event(steps, self.verdicts.get(steps), f"{cause}, so the main policy falls back to {fallback}.", True)

    def abandon_trial(self, evidence: Evidence) -> list[Event]:
        """End the test under way because an episode of it did not end, and so could have lost anything."""
        if (trial := self.candidate) is None:
            self._judge(evidence, self.promoted[-1], has_passed=False)
            return [self._revoke("A test episode did not end")]
        self._abandon_candidate(-math.inf)
        self.unfinished_steps = trial.steps
        return [Event(trial.steps, None, "A test episode did not end, so the main policy stays.")]

    def discard_verdicts(self, cause: str) -> list[Event]:
        """Drop every promotion and all that is known of the returns, since they are of another env."""
        if self.candidate is not None:
            self._abandon_candidate(-math.inf)
        self.revoked += [trial.steps for trial in self.promoted[:-1]]
        self.verdicts, self.promoted, self.risk_log, self.training_returns = {}, self.promoted[-1:], RiskLog(), []
        return [self._revoke(cause)] if self.promoted else []
