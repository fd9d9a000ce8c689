"""Fits the success predictor, and any value that the threshold learns, to stored transitions (Equation 42)."""

from functools import partial

import numpy as np
import torch

from lispr_wrappers.gating.gate import select_best_source, take_own_success, take_primal
from lispr_wrappers.gating.settings import Settings
from lispr_wrappers.gating.thresholds import VALUE, ActionValues
from lispr_wrappers.predictor.buffer import TransitionBuffer
from lispr_wrappers.predictor.ensemble import EPSILON, Optimizer
from lispr_wrappers.predictor.network import SuccessPredictor
from lispr_wrappers.predictor.weights import Weights, add_prefix, select_prefix
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Leaves, Observations

BATCH_SIZE = 128
RECENT_STEPS = 1000  # Half of each batch is from these: the threshold's value is of the present learner's proposals.
LEARNING_RATE = 2e-3
AVERAGING = 0.05  # How far the published weights move towards the trained ones in one update.
VALUE_STEPS = 3  # The threshold's value sums this many steps, whoever acted.
STATISTICS_MEMORY = 200  # In updates.
RESCALE_DRIFT = 0.1  # Values are restandardised once their statistics have moved by this share of their spread.
# A constant reward has no spread of its own. It is given a share of the values' mean, and at least a few rewards, or
# G would have to travel thousands of spreads from its start at zero.
MIN_SPREAD, MIN_REWARD_MULTIPLE = 0.05, 2.0


class RunningMoments:
    """A mean and variance that forget old batches."""

    def __init__(self, size: int) -> None:
        self.moments = np.zeros((2, size))

    def add(self, batch: np.ndarray, weight: float) -> np.ndarray:
        """Mixes in a batch, and returns the mean and the variance."""
        mean, variance = self.moments
        offset = batch.mean(axis=0, dtype=np.float64) - mean
        variance += weight * (batch.var(axis=0, dtype=np.float64) - variance + (1 - weight) * offset**2)
        mean += weight * offset
        return self.moments


class PredictorTrainer:
    """Owns the trainable G.

    Attributes:
        predictor: A running average of the trained network. It gives the bootstrap targets, and all estimates.
    """

    def __init__(
        self,
        observations: Observations,
        actions: Actions,
        sources: int,
        settings: Settings,
        gamma: float,
        device: torch.device,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.gamma, self.rng = settings, gamma, rng
        seed = int(rng.integers(2**31))
        self.predictor = SuccessPredictor(observations, actions, settings.members, sources, seed).move_to(device)
        self._trained = SuccessPredictor(observations, actions, settings.members, sources, seed).move_to(device)
        self._trained.scales = self.predictor.scales
        self._averages = list(self.predictor.requires_grad_(False).parameters())
        self._optimizer = Optimizer(list(self._trained.parameters()), LEARNING_RATE)
        self._inputs, self._values = RunningMoments(len(self.predictor.is_continuous)), RunningMoments(1)
        self.updates = 0

    def update(self, buffer: TransitionBuffer, recent_count: int = RECENT_STEPS) -> None:
        """One gradient step on a random minibatch."""
        rows = buffer.sample(self.rng, BATCH_SIZE, recent_count)
        leaves = self.predictor.observations.gather(buffer.rows["observation"], rows)
        self.updates += 1
        weight = 1 / min(self.updates, STATISTICS_MEMORY)
        self._standardize_inputs(leaves, weight)
        targets = self._compute_targets(buffer, rows)
        self._standardize_values(targets, buffer.rows["reward"][rows].mean(), weight)
        actions: list[np.ndarray | None] = [buffer.rows["action"][rows]]
        if self.settings.by_state:
            targets = np.concatenate([self._compute_state_targets(buffer, rows, leaves), targets], axis=1)
            actions.insert(0, None)
        mean, deviation = self.predictor.scales["value"]
        standardized = torch.as_tensor((targets - mean) / deviation, dtype=torch.float32, device=self.predictor.device)
        self._optimizer.minimize(
            torch.nn.functional.mse_loss(self._trained(self._trained.encode_inputs(leaves, actions)), standardized)
        )
        self._optimizer.update_average(self._averages, AVERAGING)

    def _estimate_options(
        self, leaves: Leaves, pool_actions: np.ndarray, followed: np.ndarray
    ) -> tuple[np.ndarray, ActionValues]:
        """Each source's G in some states, and the values of the primal's action and the followed one."""
        values = self.predictor.estimate(leaves, [*pool_actions.swapaxes(0, 1), followed])
        success = take_own_success(values)
        primal = select_best_source(success, self.predictor.head_starts)
        proposal_success = take_primal(values[:VALUE, -1], primal)
        return success, ActionValues(proposal_success, take_primal(values[VALUE, :-1], primal), values[VALUE, -1])

    def _compute_targets(self, buffer: TransitionBuffer, rows: np.ndarray) -> np.ndarray:
        """All outputs' targets for the stored actions, of shape (members, rows, outputs)."""
        threshold, steps = self.settings.threshold, self.settings.return_steps
        gather_next_states = partial(self.predictor.observations.gather, buffer.rows["next_observation"])
        pool_actions, targets = buffer.rows["next_source_actions"], []
        for source in range(self.predictor.sources):
            rewards, discounts, last = buffer.compute_returns(rows, self.gamma, steps, source_index=source)
            success = self.predictor.estimate(gather_next_states(last), [pool_actions[last, source]])[source, 0]
            targets.append(rewards + discounts * success)
        if not threshold.follows:
            return np.stack([*targets, targets[0]], axis=-1)
        rewards, discounts, last = buffer.compute_returns(rows, self.gamma, min(steps, VALUE_STEPS))
        _, actions = self._estimate_options(
            gather_next_states(last), pool_actions[last], buffer.get_next_actions(threshold.follows, last)
        )
        return np.stack([*targets, rewards + discounts * threshold.compute_state_value(actions)], axis=-1)

    def _compute_state_targets(self, buffer: TransitionBuffer, rows: np.ndarray, leaves: Leaves) -> np.ndarray:
        """A state's values are those of the sources' actions and of the followed one, averaged over their draws."""
        threshold = self.settings.threshold
        followed = buffer.rows[threshold.follows or "action"][rows]
        success, actions = self._estimate_options(leaves, buffer.rows["source_actions"][rows], followed)
        return np.stack([*success, threshold.compute_state_value(actions)], axis=-1)

    def _standardize_inputs(self, leaves: Leaves, weight: float) -> None:
        mean, variance = self._inputs.add(self.predictor.flatten_vectors(leaves), weight)
        scales, continuous = self.predictor.scales, self.predictor.is_continuous
        # An input that has not varied beyond rounding is left at its own size.
        varies = continuous & (variance > (1e-6 * mean) ** 2 + EPSILON)
        scales["input_mean"] = (mean * continuous).astype(np.float32)
        scales["input_deviation"] = np.sqrt(np.where(varies, variance, 1.0)).astype(np.float32)

    def _standardize_values(self, targets: np.ndarray, reward: float, weight: float) -> None:
        """Follows the targets' scale without changing any prediction (Pop-Art, van Hasselt et al., 2016)."""
        (mean,), (variance,) = self._values.add(targets.reshape(-1, 1), weight)
        deviation = max(np.sqrt(variance + (MIN_SPREAD * mean) ** 2), MIN_REWARD_MULTIPLE * abs(reward), EPSILON)
        old_mean, old_deviation = self.predictor.scales["value"]
        if max(abs(mean - old_mean), abs(deviation - old_deviation)) > RESCALE_DRIFT * old_deviation:
            for network in (self._trained, self.predictor):
                network.layers.restandardize((old_mean, old_deviation), (mean, deviation))
            self.predictor.scales["value"] = np.array([mean, deviation])

    def get_state(self) -> Weights:
        """Everything that `set_state` needs, as plain arrays."""
        state = add_prefix("predictor", self.predictor.read()) | add_prefix("trained", self._trained.read())
        counts = {"inputs": self._inputs.moments, "values": self._values.moments, "updates": np.array(self.updates)}
        return state | counts | self._optimizer.get_state()

    def set_state(self, state: Weights) -> None:
        """Continues from a saved state."""
        self.predictor.write(select_prefix("predictor", state))
        self._trained.write(select_prefix("trained", state)).scales = self.predictor.scales
        self._optimizer.set_state(state)
        self._inputs.moments, self._values.moments = state["inputs"].copy(), state["values"].copy()
        self.updates = int(state["updates"])
