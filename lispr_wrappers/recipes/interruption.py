"""Converts termination signals to an exception, raised only where the training state is consistent."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback

SIGNAL_NAMES = "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"


class TrainingInterrupted(KeyboardInterrupt):
    """A signal stopped training."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name}.")
        self.signal_number = signal_number


class SignalGuard:
    """Raises `TrainingInterrupted` at once while the env steps, and defers it during updates and saves.

    A step of a real plant can take long. A second SIGINT is never deferred.
    """

    def __init__(self) -> None:
        self._is_deferring = True
        self._signal_number: int | None = None

    def _handle_signal(self, signal_number: int, frame: Any) -> None:
        if signal_number == self._signal_number == signal.SIGINT:
            raise KeyboardInterrupt
        self._signal_number = signal_number
        self.set_deferring(self._is_deferring)

    def set_deferring(self, is_deferring: bool) -> None:
        """Starts or ends a critical section. A pending signal is raised at its end."""
        self._is_deferring = is_deferring
        if not is_deferring and self._signal_number is not None:
            self._is_deferring = True  # The caller saves next.
            raise TrainingInterrupted(self._signal_number)

    @contextmanager
    def install_handlers(self) -> Iterator[None]:
        """Handles the signals that have their default handler. Python delivers signals only to the main thread."""
        names = SIGNAL_NAMES if threading.current_thread() is threading.main_thread() else ()
        with ExitStack() as stack:
            for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
                if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle_signal))
            yield

    def enclose_callbacks(self, callbacks: list[BaseCallback]) -> list[BaseCallback]:
        """Adds two callbacks, which make the others and the learner's updates a critical section."""
        return [_SectionBoundary(self, is_start=True), *callbacks, _SectionBoundary(self, is_start=False)]


class _SectionBoundary(BaseCallback):
    def __init__(self, guard: SignalGuard, is_start: bool) -> None:
        super().__init__()
        self._guard, self._is_start = guard, is_start

    def _on_rollout_start(self) -> None:
        self._guard.set_deferring(self._is_start)

    def _on_step(self) -> bool:
        self._guard.set_deferring(self._is_start)
        return True

    def _on_rollout_end(self) -> None:
        self._guard.set_deferring(True)  # The learner's update follows.

    def _on_training_end(self) -> None:
        self._guard.set_deferring(True)
