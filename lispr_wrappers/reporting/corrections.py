"""Finds the observations that explain an agent's corrections to its source's actions.

A correction is the agent's action minus the first source's. The report plots each of the eight largest against:

1. The source's input if a PI law fits the source. Otherwise the observation, or the difference of two with the same
   unit or bounds, that explains most of its variance.
2. The best other such variable.
3. The source's action. A positive slope amplifies the source, and a negative slope damps it.

For categorical actions, the plots show which action replaced which. `loops` compares the gains of the PI laws.
"""

from collections.abc import Sequence
from itertools import combinations, islice
from typing import NamedTuple

import numpy as np

from lispr_wrappers.reporting.regression import (
    assign_bins,
    compute_bin_means,
    compute_explained_variance,
    fit_line,
    fit_plane,
)
from lispr_wrappers.reporting.traces import Trace, concatenate_field
from lispr_wrappers.reporting.variables import Variable

MIN_SAMPLES, MAX_SAMPLES, MAX_DIFFERENCES = 30, 5000, 300
# A difference is harder to read than one observation, so it must explain this many times as much as either term.
DIFFERENCE_PENALTY = 1.25
# The source's gain is reported if a PI law fits this well, with this large a proportional term.
MIN_GAIN_R_SQUARED, MIN_PROPORTIONAL_SHARE = 0.9, 0.1
STEP = Variable("step of the episode")


class Regressor(NamedTuple):
    """The observation element `column`, less the element `subtracted_column` if any. `column=None` is the step."""

    variable: Variable
    column: int | None
    subtracted_column: int | None = None

    def compute_values(self, traces: Sequence[Trace]) -> np.ndarray:
        """Its value at each step."""
        if self.column is None:
            return np.concatenate([np.arange(len(trace.states), dtype=float) for trace in traces])
        values = np.concatenate([trace.states[:, self.column] for trace in traces])
        if self.subtracted_column is None:
            return values
        return values - np.concatenate([trace.states[:, self.subtracted_column] for trace in traces])


class Explanation(NamedTuple):
    """The slope of a correction against a regressor, and the share of its variance explained, linearly or not."""

    regressor: Regressor
    slope: float
    explained_variance: float


class Correction(NamedTuple):
    """What the agent changed in one action element.

    Attributes:
        values: At each step, the agent's action less the source's. For a categorical action, 1 where they differ.
        is_fitted: The steps that `explanations` describe.
        explanations: For two regressors, of which the first is the source's input if there is a `source_gain`. Empty
            if `values` is zero throughout.
        source_gain: The source's proportional gain, or 0 if no PI law fits the source.
    """

    column: int
    action: Variable
    values: np.ndarray
    is_fitted: np.ndarray
    explanations: list[Explanation]
    source_gain: float

    @property
    def relative_size(self) -> float:
        """The root mean square of `values`, as a share of the action's range."""
        low, high = self.action.bounds or (0, 1)
        return float(np.sqrt(np.mean(self.values**2)) / (high - low or 1))


def _make_difference(variables: Sequence[Variable], column: int, subtracted_column: int) -> Regressor:
    first, second = variables[column], variables[subtracted_column]
    return Regressor(Variable(f"{first.name} − {second.name}", first.unit), column, subtracted_column)


def _are_commensurable(first: Variable, second: Variable) -> bool:
    """Whether both have the same unit, or with no units the same bounds."""
    if not (first.bounds and second.bounds):
        return False
    return first.unit == second.unit and (bool(first.unit) or first.bounds == second.bounds)


def list_regressors(variables: Sequence[Variable]) -> list[Regressor]:
    """Each observation element, or the step if the observation is only images."""
    return [Regressor(variable, index) for index, variable in enumerate(variables)] or [Regressor(STEP, None)]


def _list_differences(variables: Sequence[Variable]) -> list[Regressor]:
    """A feedback loop acts on a setpoint less a measurement, which neither of them explains alone."""
    pairs = (
        pair for pair in combinations(range(len(variables)), 2) if _are_commensurable(*(variables[i] for i in pair))
    )
    return [_make_difference(variables, *pair) for pair in islice(pairs, MAX_DIFFERENCES)]


def _find_best_regressor(
    candidates: Sequence[Regressor], bins: Sequence[np.ndarray], values: np.ndarray, excluded: Sequence[int] = ()
) -> int:
    scores = np.array([compute_explained_variance(item, values) for item in bins])
    for position, (_, column, subtracted_column) in enumerate(candidates):
        if column is not None and subtracted_column is not None:
            scores[position] *= scores[position] > DIFFERENCE_PENALTY * scores[[column, subtracted_column]].max()
    scores[list(excluded)] = -1
    return int(scores.argmax())


def _find_source_input(inputs: Sequence[np.ndarray], action_changes: np.ndarray) -> tuple[int | None, float]:
    """The index of the candidate for which a PI law best fits the source, if any fits, and its proportional gain.

    The law is in velocity form, Δu = Kp Δe + Ki e + c. Each item of `inputs` has the columns Δe and e.
    """
    best_position, best_gain, best_r_squared = None, 0.0, MIN_GAIN_R_SQUARED
    for position, columns in enumerate(inputs if len(action_changes) >= MIN_SAMPLES else ()):
        (gain, _), r_squared = fit_plane(columns, action_changes)
        is_proportional = abs(gain) * columns[:, 0].std() > MIN_PROPORTIONAL_SHARE * action_changes.std()
        if is_proportional and round(r_squared, 6) > best_r_squared:
            best_position, best_gain, best_r_squared = position, gain, round(r_squared, 6)
    return best_position, best_gain


def _select_fitted_steps(differences: np.ndarray, is_continuous: bool) -> np.ndarray:
    """The changed steps, since the zeros of the others would flatten every fit.

    If the changes are categorical, few or all equal, the fits take all steps, and so explain when a change occurs.
    """
    is_changed = np.count_nonzero(differences, axis=1) > 0
    changes = differences[is_changed]
    has_shape = is_continuous and len(changes) >= MIN_SAMPLES and not np.allclose(changes, changes[0], 1e-3, 0)
    return is_changed if has_shape else np.ones_like(is_changed)


def explain_corrections(
    traces: Sequence[Trace], observations: Sequence[Variable], actions: Sequence[Variable]
) -> list[Correction]:
    """One `Correction` for each action element, from the main policy's traces."""
    source_actions = concatenate_field(traces, "source_actions")
    differences = concatenate_field(traces, "actions") - source_actions
    is_fitted = _select_fitted_steps(differences, actions[0].bounds is not None)
    order = np.random.default_rng(0).permutation(len(differences))
    rows = order[is_fitted[order]][:MAX_SAMPLES]
    later_rows = order[Regressor(STEP, None).compute_values(traces)[order] > 0][:MAX_SAMPLES]
    candidates, bins, pi_inputs = [*list_regressors(observations), *_list_differences(observations)], [], []
    for candidate in candidates:
        inputs = candidate.compute_values(traces)
        bins.append(assign_bins(inputs[rows]))
        pi_inputs.append(np.column_stack([inputs[later_rows] - inputs[later_rows - 1], inputs[later_rows]]))

    def explain_values(values: np.ndarray, regressor: Regressor, source_gain: float) -> Explanation:
        inputs = regressor.compute_values(traces)[is_fitted]
        slope = fit_line(inputs, values).slope
        if (source_gain or slope) < 0 and regressor.column is not None and regressor.subtracted_column is not None:
            regressor = _make_difference(observations, regressor.subtracted_column, regressor.column)
            inputs, slope = -inputs, -slope
        return Explanation(regressor, slope, compute_explained_variance(assign_bins(inputs), values))

    corrections = []
    for index, action in enumerate(actions):
        values = differences[:, index] if action.bounds else (differences[:, index] != 0).astype(float)
        action_changes = source_actions[later_rows, index] - source_actions[later_rows - 1, index]
        source_input, gain = _find_source_input(pi_inputs if action.bounds else [], action_changes)
        first = _find_best_regressor(candidates, bins, values[rows]) if source_input is None else source_input
        residuals = values[rows] - compute_bin_means(bins[first], values[rows])[bins[first]]
        second = _find_best_regressor(candidates, bins, residuals, [first])
        explanations = [
            explain_values(values[is_fitted], candidates[position], gain * (position == first))
            for position in dict.fromkeys([first, second] if values.any() else [])
        ]
        if candidates[first].subtracted_column is not None:
            gain = abs(gain)  # `explain_values` orders the terms of the source's input for a positive gain.
        corrections.append(Correction(index, action, values, is_fitted, explanations, gain))
    return corrections
