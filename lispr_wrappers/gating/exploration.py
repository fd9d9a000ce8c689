"""Exploration in training: noise on the action, or perturbations of the threshold.

A perturbation raises τ for one step, in units of the values' spread. An infinite one settles the choice.
"""

import math
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

NO_PERTURBATION, SOURCE_ONLY, LEARNER_ONLY = 0.0, -math.inf, math.inf


class Exploration(BaseModel):
    """A random process."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class EpsilonGreedy(Exploration):
    """With probability `epsilon`, the option for one step is chosen uniformly at random."""

    kind: Literal["epsilon_greedy"] = "epsilon_greedy"
    epsilon: float = Field(default=0.2, ge=0, le=1)

    def draw_perturbation(self, previous: float, rng: np.random.Generator) -> float:
        """The next perturbation."""
        draw = rng.random()
        return NO_PERTURBATION if draw >= self.epsilon else math.copysign(math.inf, draw - self.epsilon / 2)


class OrnsteinUhlenbeck(Exploration):
    """Noise on τ that drifts, so that an option keeps control for about `1 / theta` steps at a time.

    Attributes:
        sigma: The noise's long-run standard deviation, as a share of the values' spread.
        theta: The share of it that is forgotten at each step.
    """

    kind: Literal["ornstein_uhlenbeck"] = "ornstein_uhlenbeck"
    sigma: float = Field(default=0.2, ge=0)
    theta: float = Field(default=0.15, gt=0, le=1)

    def draw_perturbation(self, previous: float, rng: np.random.Generator) -> float:
        """The next perturbation."""
        decay = 1 - self.theta
        return decay * previous + self.sigma * math.sqrt(1 - decay**2) * rng.standard_normal()


class ActionNoise(Exploration):
    """Noise on the action that runs, from which the teacher learns what actions do. It does not perturb the threshold.

    It shrinks with the trust in the learner, and under the harm limit.

    Attributes:
        scale: For `Box` actions, the noise's standard deviation as a share of the corrections' reach. For categories,
            the probability of a random one.
        share: The share of steps that have noise, in stretches of about 100.
    """

    kind: Literal["action_noise"] = "action_noise"
    scale: float = Field(default=0.3, gt=0, le=1)
    share: float = Field(default=0.5, gt=0, le=1)

    def draw_perturbation(self, previous: float, rng: np.random.Generator) -> float:
        """No perturbation."""
        return NO_PERTURBATION


AnyExploration = Annotated[ActionNoise | EpsilonGreedy | OrnsteinUhlenbeck, Field(discriminator="kind")]
