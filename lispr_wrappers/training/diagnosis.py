"""Says why a run has not replaced the source, and what to try."""

from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.safety.evidence_log import FIRST_TRIAL_EPISODES
from lispr_wrappers.safety.harm_budget import HarmBudget
from lispr_wrappers.safety.trial import Evidence
from lispr_wrappers.safety.verdict import format_number
from lispr_wrappers.training.state import TrainingState

LOW_TRUST = 0.5
RARE_SHARE, COMMON_SHARE = 0.02, 0.5  # Of the steps.


def _describe_returns(budget: HarmBudget) -> str:
    recent, source_mean = format_number(budget.recent), format_number(budget.source.mean)
    return f"the learner's latest episodes returned {recent} against the source's {source_mean}"


def _suggest_other_method(settings: Settings) -> str:
    if settings.teaches:
        return "If the observation hides part of the state, add that part, or try threshold='main_value'."
    return "Train for more steps, or raise the threshold."


def _diagnose_limits(state: TrainingState) -> str | None:
    if (share := state.metrics.outside_share) > COMMON_SHARE:
        return (
            f"{share:.0%} of the latest observations were outside the env's observation_space, where the source acts. "
            "Declare the real bounds, or pass checks_observations=False."
        )
    if state.metrics.veto_count > COMMON_SHARE * state.steps:
        return f"is_safe vetoed the action in {state.metrics.veto_count:,} of {state.steps:,} steps. Check its rule."
    return None


def _diagnose_learning(state: TrainingState, has_trained: bool) -> str | None:
    budget, settings = state.harm_budget, state.settings
    if not has_trained:
        return f"The learner has had no update in {state.steps:,} steps. Train for more, or lower its learning_starts."
    if state.steps + state.logged_steps <= settings.priming:
        return f"All {state.steps:,} steps were priming, in which the source runs alone. Train for more."
    if not budget.mixed_episodes:
        return "No episode in which the learner took part has ended. Train for more steps, or shorten the TimeLimit."
    get_share = budget.get_trust if settings.teaches else budget.get_exploration_share
    if budget.due_source is None and get_share(settings.harm_limit) == 0:
        return (
            f"The harm limit keeps the learner out: {_describe_returns(budget)}. The source may be hard to beat. "
            "If losses in training are acceptable, raise harm_limit or pass harm_limit=None."
        )
    if settings.teaches and (trust := budget.get_trust(settings.harm_limit)) < LOW_TRUST:
        return (
            f"Corrections did harm, and are scaled down to {trust:.0%}: {_describe_returns(budget)}. "
            f"The source may be hard to beat. {_suggest_other_method(settings)}"
        )
    if (share := state.metrics.learner_share) < RARE_SHARE:
        return (
            f"The gate chose the learner in only {share:.1%} of the latest steps, since it predicts no gain. "
            f"The source may be as good as this learner can get. {_suggest_other_method(settings)}"
        )
    return None


def _diagnose_evidence(state: TrainingState, evidence: Evidence | None) -> str:
    returns, log = _describe_returns(state.harm_budget), state.evidence
    if evidence is None:
        return f"No candidate is tested with evidence=None; {returns}. Call evaluate(lispr.latest_policy, make_env)."
    if log.candidate is not None:
        gains = log.candidate.gains
        so_far = f"{len(gains)} pairs and a mean gain of {format_number(gains.mean())}" if len(gains) else "no pair yet"
        return f"The learner of step {log.candidate.steps:,} is still under test, with {so_far}. Train for more steps."
    if log.unfinished_steps > max(log.verdicts, default=0):
        return "A test episode did not end. Give the env a TimeLimit, or pass Evidence(block_steps=...)."
    if not log.verdicts:
        return (
            f"No candidate was tested: that takes {FIRST_TRIAL_EPISODES[True]} to {FIRST_TRIAL_EPISODES[False]} "
            f"episodes with the learner, and {log.training_episode_count} have ended; {returns}. "
            "Train for more steps."
        )
    verdict = log.verdicts[steps := max(log.verdicts)]
    if steps in log.revoked:
        return f"The learner of step {steps:,} was promoted, but later episodes revoked that. It is {verdict}."
    if verdict.gain > 0:
        return (
            f"The latest candidate was ahead, but the test was {verdict}. Train for more steps, allow more test "
            "episodes with Evidence(share=2, max_pairs=300), or give a tolerance that suits the task."
        )
    return f"The latest candidate was not ahead, and the test was {verdict}. {_suggest_other_method(state.settings)}"


def diagnose(state: TrainingState, evidence: Evidence | None, has_trained: bool) -> str | None:
    """The first reason that applies, from training to testing, or `None` if a learner is the main policy."""
    if state.best is not None:
        return None
    return _diagnose_limits(state) or _diagnose_learning(state, has_trained) or _diagnose_evidence(state, evidence)
