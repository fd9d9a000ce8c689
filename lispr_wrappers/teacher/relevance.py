"""A prior that removes from the dynamics each dependence that the data cannot tell from noise.

Without it, a random price or demand seems to depend slightly on the stock or the action. Such an error is multiplied by
all the cost that no action affects, and the planner follows it.
"""

import numpy as np
import torch

PROBED_INPUTS, PROBES_PER_INPUT = 8, 8  # In one gradient step.
PROBE_SHIFT = 0.5  # In deviations of the input.
PARAMETERS_PER_DEPENDENCE = 7.0  # The effective number, by which a dependence can fit noise.
PRIOR_TRANSITIONS = 1500  # Added to their count, since true dependences would not outgrow a strong early penalty.
NEGLIGIBLE_SENSITIVITY = 0.03  # In deviations of the output's noise.
MAX_NOISE_DEVIATION = 2.0


def draw_probe_shifts(input_size: int, rng: np.random.Generator) -> np.ndarray:
    """Offsets for standardised inputs. Each run of `PROBES_PER_INPUT` rows moves one input up or down."""
    columns = np.repeat(rng.permutation(input_size)[:PROBED_INPUTS], PROBES_PER_INPUT)
    shifts = np.zeros((len(columns), input_size), np.float32)
    shifts[np.arange(len(columns)), columns] = np.copysign(PROBE_SHIFT, rng.random(len(columns)) - 0.5)
    return shifts


def compute_relevance_penalty(
    changes: torch.Tensor, deviations: torch.Tensor, input_size: int, transition_count: int
) -> torch.Tensor:
    """Automatic relevance determination (MacKay, 1994) for each pair of an input and an output.

    It is logarithmic, so it removes a weak dependence and hardly shrinks a strong one. Its units are those of
    `compute_model_loss`, so an output without noise has no penalty.

    Args:
        changes: Of the predicted means under `draw_probe_shifts`, with the shape (members, probes, outputs).
        deviations: The predicted noise, with the shape (members, transitions, outputs).
        input_size: The number of inputs, probed or not.
        transition_count: The number of stored transitions.
    """
    noise = deviations.detach().clamp(max=MAX_NOISE_DEVIATION).mean((0, 1))
    sensitivities = (changes / PROBE_SHIFT).square().unflatten(1, (-1, PROBES_PER_INPUT)).mean(2)
    costs = noise * (sensitivities + (NEGLIGIBLE_SENSITIVITY * noise).square()).log()
    return PARAMETERS_PER_DEPENDENCE * input_size / (2 * (transition_count + PRIOR_TRANSITIONS)) * costs.sum(-1).mean()
