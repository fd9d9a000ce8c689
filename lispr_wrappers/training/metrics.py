"""What the callback logs."""

from collections import deque

import numpy as np

from lispr_wrappers.predictor.buffer import TransitionBuffer
from lispr_wrappers.predictor.network import SuccessPredictor
from lispr_wrappers.wrappers.messages import Report

EPISODE_WINDOW = 100  # As for SB3's own rollout statistics.
STEP_WINDOW = 1000
ERROR_WINDOW = 20  # In episodes.
ERROR_SAMPLES = 32  # States of one episode at which G is checked.
LONGEST_RUN = 1000


def _compute_mean(values: deque) -> float:
    return sum(values) / max(len(values), 1)


class Metrics:
    """Running statistics of the true episodes."""

    def __init__(self, env_count: int) -> None:
        self._returns: deque[float] = deque(maxlen=EPISODE_WINDOW)
        self._lengths: deque[int] = deque(maxlen=EPISODE_WINDOW)
        self._source_acted: deque[bool] = deque(maxlen=STEP_WINDOW)
        self._gate_chose_learner: deque[bool] = deque(maxlen=STEP_WINDOW)
        self._is_outside: deque[bool] = deque(maxlen=STEP_WINDOW)
        self.veto_count = 0
        self._errors: deque[float] = deque(maxlen=ERROR_WINDOW)
        # For each env, the latest transitions after which only the source has acted, by their number in the buffer.
        self._runs: list[deque[int]] = [deque(maxlen=LONGEST_RUN) for _ in range(env_count)]
        self._ended: list[np.ndarray] = []

    def add_step(self, env: int, number: int, transition: np.void) -> None:
        """Record the transition that was just added to the buffer."""
        self._source_acted.append(bool(transition["source_acted"]))
        run = self._runs[env]
        if not (transition["continues"] and transition["as_source"][0]):
            run.clear()
        run.append(number)
        if transition["ended"]:
            self._ended = [*self._ended[1 - ERROR_WINDOW :], np.array(run)]

    @property
    def learner_share(self) -> float:
        """The share of the gate's latest choices that went to the learner, or 0 before any."""
        return _compute_mean(self._gate_chose_learner)

    @property
    def outside_share(self) -> float:
        """The share of the latest observations that were outside the declared space."""
        return _compute_mean(self._is_outside)

    def add_report(self, report: Report) -> None:
        """Note the gate's choice, the limits that applied and any whole episodes."""
        if report.prefers_learner is not None:
            self._gate_chose_learner.append(report.prefers_learner)
        self._is_outside.append(report.is_outside)
        self.veto_count += report.is_vetoed
        for episode in report.episodes:
            self._returns.append(episode.total)
            self._lengths.append(episode.length)

    def _measure_error(
        self, numbers: np.ndarray, buffer: TransitionBuffer, predictor: SuccessPredictor, gamma: float
    ) -> None:
        """Compares the first source's G with the returns of an episode's last stretch, in which only it followed."""
        rows = numbers[numbers >= buffer.added - buffer.size] % buffer.size
        if len(rows) == 0:
            return
        gather, last = predictor.observations.gather, rows[-1:]
        value = 0.0
        if not buffer.rows["terminated"][rows[-1]]:
            leaves = gather(buffer.rows["next_observation"], last)
            value = float(predictor.estimate(leaves, [buffer.rows["next_source_actions"][last, 0]])[0].mean())
        realised = np.array([value := reward + gamma * value for reward in buffer.rows["reward"][rows[::-1]].tolist()])
        chosen = slice(None, None, len(rows) // ERROR_SAMPLES + 1)
        rows, realised = rows[::-1][chosen], realised[chosen]
        predicted = predictor.estimate(gather(buffer.rows["observation"], rows), [buffer.rows["action"][rows]])
        self._errors.append(float(np.abs(predicted[0, 0].mean(axis=0) - realised).mean()))

    def summarize(self, buffer: TransitionBuffer, predictor: SuccessPredictor, gamma: float) -> dict[str, float]:
        """The figures for which there is data, by their name in the log."""
        while self._ended:
            self._measure_error(self._ended.pop(0), buffer, predictor, gamma)
        series: dict[str, deque] = {
            "source_action_share": self._source_acted,
            "outside_space_share": self._is_outside,
            "success_error": self._errors,
            "ep_rew_mean": self._returns,
            "ep_len_mean": self._lengths,
        }
        figures = {"source_share": 1 - self.learner_share, "vetoes": self.veto_count}
        return figures | {name: _compute_mean(values) for name, values in series.items() if values}
