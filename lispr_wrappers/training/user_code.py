"""The user's code in a run, and the fingerprint by which a later call or process detects a change to it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lispr_wrappers.predictor.buffer import TransitionBuffer
from lispr_wrappers.sources.fingerprint import (
    add_safety_fingerprint,
    check_fingerprint,
    check_safety_fingerprint,
    record_fingerprint,
)
from lispr_wrappers.sources.pool import format_source_names
from lispr_wrappers.sources.source import Source
from lispr_wrappers.spaces.actions import Actions
from lispr_wrappers.spaces.limits import SafetyCheck
from lispr_wrappers.spaces.observations import Observations

FINGERPRINT_GROWTH, MAX_PROBE_BYTES = 4, 2**25


class UserCode:
    """The sources and `is_safe`, which are probed on the observations in `buffer`.

    Attributes:
        probed_count: The transitions that had been added at the latest probe.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        is_safe: SafetyCheck | None,
        observations: Observations,
        actions: Actions,
        buffer: TransitionBuffer,
    ) -> None:
        self.sources, self.is_safe = sources, is_safe
        self._observations, self._actions, self._buffer = observations, actions, buffer
        self._fingerprint: Any = None
        self.probed_count = 0

    def get_fingerprint(self) -> Any:
        """Return the fingerprint, or `None` before the first step. It is renewed as the run covers more states."""
        buffer, spaces = self._buffer, (self._observations, self._actions)
        if buffer.added > FINGERPRINT_GROWTH * self.probed_count:
            rows = np.arange(0, len(buffer), -(-len(buffer) * buffer.rows.itemsize // MAX_PROBE_BYTES))
            probes = self._observations.gather(buffer.rows["observation"], rows)
            self._fingerprint, self.probed_count = record_fingerprint(self.sources, *spaces, probes), buffer.added
        add_safety_fingerprint(self._fingerprint, self.is_safe, *spaces)
        return self._fingerprint

    def has_sources(self, fingerprint: Any) -> bool:
        """Whether the sources behave as `fingerprint` records. Format 1 has none."""
        return not fingerprint or check_fingerprint(fingerprint, self.sources, self._observations, self._actions)

    def check_sources(self, fingerprint: Any) -> None:
        """Raise unless `has_sources`."""
        if not self.has_sources(fingerprint):
            raise ValueError(
                f"The source {format_source_names(self.sources)} does not behave as the controller that this run "
                "began with, so G and the verdicts would not hold for it. Restore that controller, or start a new run."
            )

    def adopt_fingerprint(self, fingerprint: Any, probed_count: int) -> bool:
        """Continue the run that recorded `fingerprint`, and return whether `is_safe` is unchanged."""
        is_same = check_safety_fingerprint(fingerprint, self.is_safe, self._observations, self._actions)
        self._fingerprint = (
            fingerprint if is_same else {key: fingerprint[key] for key in fingerprint if key != "is_safe"}
        )
        self.probed_count = probed_count if fingerprint else 0
        return is_same
