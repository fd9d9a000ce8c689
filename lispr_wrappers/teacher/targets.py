"""The teacher's targets and losses, as pure functions."""

import torch

from lispr_wrappers.teacher.model import HIGHEST_LOG_DEVIATION, TERMINATION_LOGIT, Prediction


def compute_lambda_returns(
    rewards: torch.Tensor, discounts: torch.Tensor, next_values: torch.Tensor, trace_decays: torch.Tensor | float
) -> torch.Tensor:
    """The λ-return from each step (Sutton and Barto, Equation 12.20). Time is the last axis.

    The last step bootstraps wholly, and so does any whose trace decay is 0.
    """
    carried = discounts * trace_decays
    increments, carried_steps = (rewards + (discounts - carried) * next_values).unbind(-1), carried.unbind(-1)
    returns = [next_values[..., -1]]
    for increment, carry in zip(reversed(increments), reversed(carried_steps), strict=True):
        returns.append(torch.addcmul(increment, carry, returns[-1]))
    return torch.stack(returns[:0:-1], -1)


def compute_survival(discounts: torch.Tensor) -> torch.Tensor:
    """The product of the discounts before each step. Time is the last axis."""
    return torch.cat([torch.ones_like(discounts[..., :1]), discounts[..., :-1].cumprod(-1)], -1)


def compute_model_loss(
    prediction: Prediction, targets: torch.Tensor, terminal_rewards: torch.Tensor, terminated: torch.Tensor, size: int
) -> torch.Tensor:
    """The loss of the dynamics network on `size` random transitions, followed by any number of terminal ones.

    The likelihood has heavy tails and a learned width, so that a contact does not degrade the fit to free motion. It is
    weighted by that width (β-NLL, Seitzer et al., 2022), or the hard parts would be treated as noise.

    Args:
        prediction: For all the transitions.
        targets: Their standardised changes of state and rewards.
        terminal_rewards: Their rewards, standardised as those of terminal steps are.
        terminated: 1 where a transition terminates, and 0 elsewhere.
        size: How many of them are random.
    """
    log_deviations, is_terminal = prediction.log_deviations, terminated[:size]
    errors = (prediction.means - targets) * (-log_deviations).exp()
    weights = log_deviations.detach().clamp(max=HIGHEST_LOG_DEVIATION).exp()
    likelihoods = (weights * ((errors.square() + 1).sqrt() + 0.5 * log_deviations)).sum(-1)[:, :size]
    loss = (likelihoods * (1 - is_terminal)).mean()
    if size == len(terminated):
        return loss
    logits = prediction.termination_logit[:, :size, 0] + TERMINATION_LOGIT
    loss = loss + torch.nn.functional.binary_cross_entropy_with_logits(logits, is_terminal.expand_as(logits))
    return loss + 0.1 * (prediction.terminal_reward[:, size:, 0] - terminal_rewards[size:]).square().mean()
