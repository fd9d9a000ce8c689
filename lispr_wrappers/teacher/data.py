"""Stored transitions as the teacher reads them, and their statistics."""

from typing import NamedTuple

import numpy as np

from lispr_wrappers.gating.gate import Gate
from lispr_wrappers.predictor.buffer import TransitionBuffer
from lispr_wrappers.predictor.weights import Weights
from lispr_wrappers.spaces.observations import Leaves
from lispr_wrappers.spaces.states import StateEncoder

RANGE_MARGIN = 0.1  # Imagined states may leave the range of the data by this share of it.
MIN_DEVIATION = 0.1  # As a share of the range, so that no standardised state of the data is clipped.
MIN_CHANGE = 1e-3  # In deviations of the state.


class Transitions(NamedTuple):
    """A batch, with states as `StateEncoder.encode` gives them and actions as `Actions.to_features` does."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    next_states: np.ndarray
    terminated: np.ndarray


class TransitionReader:
    """Encodes rows of the buffer. Of several sources, the state holds the action of the one that the gate selects."""

    def __init__(self, buffer: TransitionBuffer, encoder: StateEncoder, gate: Gate) -> None:
        self.buffer, self._encoder, self._gate = buffer, encoder, gate

    def encode_states(self, records: np.ndarray, rows: np.ndarray, prefix: str = "") -> tuple[np.ndarray, Leaves]:
        """The states and observations of some transition records, or with the prefix `next_` those that follow."""
        leaves = self._encoder.observations.gather(records[f"{prefix}observation"], rows)
        pool_actions = records[f"{prefix}source_actions"][rows]
        return self._encoder.encode(
            leaves, pool_actions[np.arange(len(rows)), self._gate.select_primal(leaves, pool_actions)]
        ), leaves

    def read(self, rows: np.ndarray) -> Transitions:
        """The transitions of the rows."""
        columns = self.buffer.rows
        return Transitions(
            self.encode_states(columns, rows)[0],
            self._encoder.actions.to_features(columns["action"][rows]),
            columns["reward"][rows],
            self.encode_states(columns, rows, "next_")[0],
            columns["terminated"][rows],
        )


def _compute_deviation(values: np.ndarray) -> np.ndarray:
    """The standard deviation of each column. A constant column gets its magnitude, which has the same units."""
    size, span = np.abs(values).max(0), np.ptp(values, axis=0)
    precision = np.where((values != values.astype(np.float32)).any(0), 1e-12, 1e-6)
    return np.where(span > precision * size, np.maximum(values.std(0), MIN_DEVIATION * span), size + (size == 0))


def compute_scales(sample: Transitions, terminal_rewards: np.ndarray) -> Weights:
    """The scales of a `WorldModel` that depend on the data alone."""
    states = np.concatenate([sample.states, sample.next_states], dtype=np.float64)
    mean, deviation, margin = states.mean(0), _compute_deviation(states), RANGE_MARGIN * np.ptp(states, axis=0)
    continues = ~sample.terminated | sample.terminated.all()
    changes, rewards = (sample.next_states - sample.states)[continues] / deviation, sample.rewards[continues]
    terminal = terminal_rewards if len(terminal_rewards) else rewards
    # Constant rewards take their unit from the terminal ones, or else from their own size.
    reward_deviation = rewards.std() if np.ptp(rewards) else 1e-3 * max(abs(rewards[0]), np.abs(terminal).max())
    return {
        "state_mean": mean,
        "state_deviation": deviation,
        "low": (states.min(0) - margin - mean) / deviation,
        "high": (states.max(0) + margin - mean) / deviation,
        "change_mean": changes.mean(0),
        "change_deviation": changes.std(0) + MIN_CHANGE,
        "action_mean": sample.actions.mean(0),
        "action_deviation": _compute_deviation(sample.actions),
        "reward": np.array([rewards.mean(), reward_deviation]),
        "terminal_reward": np.array([terminal.mean(), terminal.std() + reward_deviation]),
        "can_terminate": np.array([len(terminal_rewards) > 0]),
    }
