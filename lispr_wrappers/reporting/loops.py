"""Compares the proportional gains of an agent and its source, for each action element that follows a PI law."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lispr_wrappers.reporting.corrections import MIN_SAMPLES, STEP, Correction, Regressor
from lispr_wrappers.reporting.regression import fit_plane
from lispr_wrappers.reporting.traces import Trace, concatenate_field
from lispr_wrappers.reporting.variables import Variable

# A change of gain is reported if a PI law fits the correction this well, and the gain changes by this share.
MIN_R_SQUARED, MIN_GAIN_CHANGE = 0.25, 0.2


class Loop(NamedTuple):
    """One feedback loop of the source, and the agent's change to it.

    Attributes:
        error: The source's input.
        policy_gain: The agent's proportional gain, or `None` if it does not consistently differ from `source_gain`.
        offset: The mean correction that the change of gain leaves unexplained, over the changed steps.
        rms_errors: The root mean square of `error` under the source and under the agent, if `error` is a difference.
        increments: Columns of the increments of `error`, and of the source's and the agent's action less their fitted
            integral terms, between consecutive changed steps.
    """

    action: Variable
    error: Variable
    source_gain: float
    policy_gain: float | None
    offset: float
    rms_errors: tuple[float, ...]
    increments: np.ndarray


def _fit_loop(
    correction: Correction, regressor: Regressor, policy_traces: Sequence[Trace], source_traces: Sequence[Trace]
) -> Loop | None:
    errors, values, source_gain = regressor.compute_values(policy_traces), correction.values, correction.source_gain
    is_changed, is_first = values != 0, Regressor(STEP, None).compute_values(policy_traces) == 0
    # Increments cancel a slowly varying offset, which hides the gain. A switch of option is no response to `errors`.
    rows = np.flatnonzero(is_changed & np.roll(is_changed, 1) & ~is_first)
    if len(rows) < MIN_SAMPLES:
        return None
    inputs = np.column_stack([errors[rows] - errors[rows - 1], errors[rows]])
    (gain_change, _), r_squared = fit_plane(inputs, values[rows] - values[rows - 1])
    is_significant = r_squared >= MIN_R_SQUARED and abs(gain_change) >= MIN_GAIN_CHANGE * abs(source_gain)
    increments = [inputs[:, 0]]
    for field in ("source_actions", "actions"):
        actions = concatenate_field(policy_traces, field)[:, correction.column]
        changes = actions[rows] - actions[rows - 1]
        increments.append(changes - fit_plane(inputs, changes)[0][1] * errors[rows])
    compared = (source_traces, policy_traces) if regressor.subtracted_column is not None else ()
    return Loop(
        correction.action,
        regressor.variable,
        source_gain,
        policy_gain=source_gain + gain_change if is_significant else None,
        offset=float((values - is_significant * gain_change * errors)[is_changed].mean()),
        rms_errors=tuple(float(np.sqrt(np.mean(regressor.compute_values(traces) ** 2))) for traces in compared),
        increments=np.column_stack(increments),
    )


def fit_loops(
    corrections: Sequence[Correction], policy_traces: Sequence[Trace], source_traces: Sequence[Trace]
) -> list[Loop]:
    """The loops that the agent changed in enough steps, starting with the largest correction."""
    loops = [
        _fit_loop(correction, correction.explanations[0].regressor, policy_traces, source_traces)
        for correction in sorted(corrections, key=lambda item: -item.relative_size)
        if correction.source_gain and correction.explanations
    ]
    return [loop for loop in loops if loop is not None]
