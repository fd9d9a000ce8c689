"""The record of a finished run. Its recipe is plain data, so it stays readable when `Recipe` changes."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from pydantic import BaseModel
from scipy.integrate import trapezoid

MARK_SHARE = 0.9  # The mark's position between the source's return and the solved return.
# LISPR's variants, as overrides of a task's recipe. Every other method is a baseline.
LISPR_METHODS: dict[str, dict[str, Any]] = {
    "lispr": {},
    "lispr-recovery": {"wrapper": "recovery"},
    "paper": {"preset": "paper", "settings": {}, "evidence": None},
    "paper-recovery": {"preset": "paper", "settings": {}, "evidence": None, "wrapper": "recovery"},
}
LISPR_KEYS = {"wrapper", "preset", "settings", "evidence", "store_size", "is_safe", "logs"}  # No baseline reads them.
PER_METHOD_KEYS = {"peers", "methods"}
UNSTORED_KEYS = {"seed", "solved", "checkpoint_every", "observation_names", "action_names"}


def select_recipe_keys(recipe: Mapping[str, Any], method: str) -> dict[str, Any]:
    """Return the part of a serialized recipe that determines the results of `method`, without the seed."""
    name = method.partition(":")[0]
    excluded = UNSTORED_KEYS | PER_METHOD_KEYS | (set() if name in LISPR_METHODS else LISPR_KEYS)
    selected = {key: value for key, value in recipe.items() if key not in excluded}
    if settings := recipe.get("peers", {}).get(name):
        selected["peers"] = {name: settings}
    if name in LISPR_METHODS and (settings := (recipe.get("methods", {}).get(method) or {}).get("settings")):
        selected["methods"] = {method: {"settings": settings}}
    return selected


class Configuration(BaseModel):
    """All inputs of a run except its seed and its code. `recipe` is the result of `select_recipe_keys`."""

    task: str
    method: str
    recipe: dict[str, Any]
    evaluations: int
    episodes: int
    fast: bool = False

    @property
    def key(self) -> str:
        """A hashable form."""
        return json.dumps(self.model_dump(), sort_keys=True)

    def drop_method_settings(self) -> "Configuration":
        """Return a copy with only the task, learner and evaluation protocol."""
        recipe = {key: value for key, value in self.recipe.items() if key not in LISPR_KEYS | PER_METHOD_KEYS}
        return self.model_copy(update={"recipe": recipe})


class Point(BaseModel):
    """One evaluation.

    Attributes:
        steps: The environment steps counted against the budget.
        all_steps: All environment steps. It exceeds `steps` in format 1, where evidence was outside the budget.
        latest: The mean return of the current deterministic policy.
        main: The mean return of `main_policy`, for a method that has one.
        main_since: The value of `all_steps` at its promotion. Only format 1 recorded it.
        evidence_steps: The part of `all_steps` spent in evidence episodes.
        source_share: The source's share of the current policy's steps.
        infos: The current policy's means of the recipe's `info_keys`.
        seconds: The processor time spent in training so far.
    """

    steps: int
    all_steps: int
    latest: float
    main: float | None = None
    main_since: int = 0
    evidence_steps: int = 0
    source_share: float | None = None
    infos: dict[str, float] = {}
    seconds: float | None = None


class Run(BaseModel):
    """A finished job.

    Attributes:
        digest: The digest of the code that produced it, or `None` if it is unknown.
        defaults: In a run with no digest, the revision of LISPR's defaults.
        solved: The recipe's solved return.
        source: The best source's mean return on the evaluation episodes.
        source_infos: That source's means of the recipe's `info_keys`.
        training_return: The mean return of all training episodes, evidence included.
        seconds: The processor time spent in training, evaluations excluded.
        until: The mark at which the run was to stop, or `None` for a full run.
    """

    configuration: Configuration
    seed: int
    digest: str | None = None
    defaults: int = 1
    solved: float | None = None
    source: float
    source_infos: dict[str, float] = {}
    training_return: float | None
    seconds: float
    until: float | None = None
    curve: list[Point]

    @property
    def version(self) -> tuple[str, str | None, int]:
        """Equal for runs that differ only in their seed, and so can share a row."""
        return self.configuration.key, self.digest, self.defaults

    @property
    def budget(self) -> int:
        """The recipe's steps."""
        return self.configuration.recipe["steps"]

    @property
    def mean_return(self) -> float:
        """The mean of the learning curve by the trapezoid rule, starting from the source's return."""
        return float(trapezoid([self.source, *(point.latest for point in self.curve)])) / len(self.curve)

    @property
    def mean_main_return(self) -> float | None:
        """The same for `main_policy`, over all environment steps."""
        if self.curve[-1].main is None:
            return None
        interval = self.budget / len(self.curve)
        steps = [index * interval + point.all_steps - point.steps for index, point in enumerate(self.curve, 1)]
        return float(trapezoid([self.source, *(point.main for point in self.curve)], [0, *steps])) / steps[-1]

    def is_valid_for(self, solved: float | None) -> bool:
        """Whether it is a full run, or was to stop at the mark that `solved` gives."""
        return self.until is None or self.until == compute_mark(self.source, solved)


def compute_mark(source: float, solved: float | None) -> float | None:
    """Return the target return, or `None` if the source already reaches `solved`."""
    return source + MARK_SHARE * (solved - source) if solved is not None and solved > source else None


def find_mark_point(curve: Sequence[Point], mark: float) -> Point | None:
    """Return the first of two consecutive evaluations at which the current policy reaches `mark`."""
    return next((first for first, second in pairwise(curve) if min(first.latest, second.latest) >= mark), None)


def find_main_mark_point(curve: Sequence[Point], mark: float) -> Point | None:
    """The same for `main_policy`. The last evaluation counts by itself, since that policy is the one returned."""
    reached = [point.main is not None and point.main >= mark for point in curve] + [True]
    return next((point for index, point in enumerate(curve) if reached[index] and reached[index + 1]), None)
