"""Which env may use state that exists only once: closure variables, globals, and objects that cannot be copied."""

import weakref
from collections.abc import Hashable

import gymnasium as gym

# The lease that holds each key. A key is released when its lease is garbage-collected.
LEASES: weakref.WeakValueDictionary[Hashable, "StateLease"] = weakref.WeakValueDictionary()


class StateLease:
    """One env's claim on the state that `keys` identify.

    Attributes:
        has_stepped: Whether the env has taken a step with it.
    """

    def __init__(self, keys: set[Hashable], env: gym.Env | None) -> None:
        self._keys, self._env_id = keys, None if env is None else id(env.unwrapped)
        self.has_stepped = False

    def _list_rivals(self) -> list["StateLease"]:
        return [lease for key in self._keys if (lease := LEASES.get(key)) not in (None, self)]

    def is_available(self) -> bool:
        """Whether no other lease holds any of the keys."""
        return not self._list_rivals()

    def is_concurrent(self) -> bool:
        """Whether the state is held for another env that has not yet run, so that both were built to run together."""
        other_leases = [lease for lease in self._list_rivals() if not lease.has_stepped]
        return self._env_id is not None and any(lease._env_id not in (None, self._env_id) for lease in other_leases)

    def acquire(self) -> None:
        """Takes the keys, from another lease if necessary."""
        LEASES.update(dict.fromkeys(self._keys, self))
