"""The raw transitions that G learns from, whoever acted."""

from typing import NamedTuple

import numpy as np
import psutil

from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.observations import Observations

DEFAULT_ROWS = 200_000
DEFAULT_BYTES = 2**30
NO_ROW = -1


def make_transition_dtype(observations: Observations, actions: Actions, sources: int = 1) -> np.dtype:
    """One transition as a numpy record, which crosses `info` and process boundaries as plain bytes."""
    action = (actions.space.dtype, actions.space.shape)
    per_source = (actions.space.dtype, (sources, *actions.space.shape))
    return np.dtype(
        [
            ("observation", observations.dtype),
            ("next_observation", observations.dtype),
            ("action", *action),
            ("source_actions", *per_source),
            ("proposal", *action),  # The source's action where the learner was not asked.
            ("next_source_actions", *per_source),
            ("reward", np.float64),
            ("terminated", np.bool_),
            ("ended", np.bool_),  # Terminated or truncated.
            ("continues", np.bool_),  # It starts where the same env's previous transition ended.
            ("as_source", np.bool_, (sources,)),  # The action was that source's, whoever chose it.
            ("source_acted", np.bool_),
        ],
        align=True,
    )


class Returns(NamedTuple):
    """Multi-step returns: `rewards + discounts * value(next state of the row last)` is a target."""

    rewards: np.ndarray
    discounts: np.ndarray
    last: np.ndarray


class TransitionBuffer:
    """A ring of transitions from any number of envs, each linked to the one that followed it.

    Args:
        dtype: From `make_transition_dtype`.
        size: How many transitions to keep. By default 200,000, or as many as fit in 1 GiB if that is fewer.

    Raises:
        MemoryError: If a full buffer would not fit in the memory that is free now.
    """

    def __init__(self, dtype: np.dtype, size: int | None = None) -> None:
        self.size = size or min(DEFAULT_ROWS, max(DEFAULT_BYTES // dtype.itemsize, 1))
        required_bytes, free_bytes = self.size * dtype.itemsize, psutil.virtual_memory().available
        if required_bytes > free_bytes:
            raise MemoryError(
                f"A buffer of {self.size:,} transitions needs {required_bytes / 2**30:.1f} GiB, but "
                f"{free_bytes / 2**30:.1f} GiB is free. "
                f"Pass SuccessPredictorCallback(store_size=...) well below {free_bytes // dtype.itemsize:,}."
            )
        self.rows = np.zeros(self.size, dtype)
        self.successors = np.full(self.size, NO_ROW)
        self.added = self.training_count = 0  # The second excludes logged transitions.
        self._latest: dict[int, int] = {}
        self._terminal_rows = 0, np.zeros(0, int)  # And how many rows had been added when they were found.

    def __len__(self) -> int:
        return min(self.added, self.size)

    def add(self, env: int, transition: np.void) -> None:
        """Add the next transition of the env with that index."""
        row = self.added % self.size
        self.rows[row] = transition
        self.successors[row] = NO_ROW
        previous = self._latest.get(env)
        if transition["continues"] and previous is not None and self.added - previous < self.size:
            self.successors[previous % self.size] = row
        self._latest[env] = self.added
        self.added, self.training_count = self.added + 1, self.training_count + 1

    def add_logged(self, transitions: np.ndarray) -> None:
        """Start an empty buffer with consecutive records, at most `size` of them."""
        self.added = count = len(transitions)
        self.rows[:count] = transitions
        self.successors[: count - 1] = np.where(transitions["continues"][1:], np.arange(1, count), NO_ROW)

    def sample(self, rng: np.random.Generator, count: int, recent_count: float = np.inf) -> np.ndarray:
        """Random rows: every other one from the run's latest `recent_count` steps, if any, and the rest from all.

        Logs do not show what other actions do, so they would otherwise displace the few steps that do.
        """
        spans = np.full(count, len(self))
        spans[1::2] = min(recent_count, self.training_count, len(self)) or len(self)
        return (self.added - 1 - (rng.random(count) * spans).astype(int)) % self.size

    def compute_returns(self, rows: np.ndarray, gamma: float, steps: int, source_index: int | None = None) -> Returns:
        """Sums up to `steps` rewards from each row, within its episode.

        With `source_index`, the sum stops before any later action that was not that source's, which keeps it
        an unbiased sample of its G however the data was collected.
        """
        reward, as_source = self.rows["reward"], self.rows["as_source"]
        last, total, discounts = rows, reward[rows], np.full(len(rows), gamma)
        for _ in range(steps - 1):
            successors = self.successors[last]
            continues = successors != NO_ROW
            if source_index is not None:
                continues &= as_source[successors, source_index]
            if not continues.any():
                break
            last = np.where(continues, successors, last)
            total = total + discounts * reward[last] * continues
            discounts = np.where(continues, discounts * gamma, discounts)
        return Returns(total, discounts * ~self.rows["terminated"][last], last)

    def get_terminal_rows(self) -> np.ndarray:
        """The rows that terminate an episode."""
        if self._terminal_rows[0] != self.added:
            self._terminal_rows = self.added, np.flatnonzero(self.rows["terminated"][: len(self)])
        return self._terminal_rows[1]

    def get_windows(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """Consecutive rows from each of `rows` on, and which are valid: past the end, a window repeats its last row."""
        windows, is_valid = [rows], [np.ones(len(rows), bool)]
        for _ in range(length - 1):
            successors = self.successors[windows[-1]]
            is_valid.append(successors != NO_ROW)
            windows.append(np.where(is_valid[-1], successors, windows[-1]))
        return np.stack(windows, 1), np.stack(is_valid, 1)

    def get_next_actions(self, field: str, rows: np.ndarray) -> np.ndarray:
        """An action field of each row's successor, or a source's next action where there is no successor."""
        successors = self.successors[rows]
        actions = self.rows[field][successors]
        unknown = successors == NO_ROW
        actions[unknown] = self.rows["next_source_actions"][rows[unknown], 0]
        return actions

    def get_state(self, max_rows: int | None = None) -> dict[str, np.ndarray]:
        """Everything that `set_state` needs, as plain arrays. With `max_rows`, as if only the latest had been added."""
        rows, successors = self.rows[: len(self)], self.successors[: len(self)]
        counts = {"added": np.array(self.added), "training_count": np.array(self.training_count)}
        if max_rows is not None and max_rows < len(self):
            first, counts["added"] = self.added - max_rows, np.array(max_rows)
            kept = np.arange(first, self.added) % self.size
            rows, successors = (
                rows[kept],
                np.where(successors == NO_ROW, NO_ROW, (successors - first) % self.size)[kept],
            )
        return {"rows": rows.view(np.uint8), "successors": successors, **counts}

    def set_state(self, state: dict[str, np.ndarray]) -> None:
        """Refill a buffer of the same size."""
        self.added, self.training_count = int(state["added"]), int(state["training_count"])
        self.rows[: len(self)] = state["rows"].view(self.rows.dtype)
        self.successors[: len(self)] = state["successors"]
