"""Locks that a forked child process can use, whatever the other threads of its parent held."""

import os
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property

_held_locks: dict[Hashable, threading.Lock] = {}


@contextmanager
def lock_key(*key: Hashable) -> Iterator[None]:
    """Exclude the other threads that use an equal `key`. It is not reentrant."""
    lock = threading.Lock()
    with lock:
        try:
            while (held_lock := _held_locks.setdefault(key, lock)) is not lock:
                with held_lock:
                    pass
            yield
        finally:
            if _held_locks.get(key) is lock:
                del _held_locks[key]


def _reset_cached_property_locks() -> None:
    """Replace the lock that each `cached_property` of this package has in Python 3.11."""
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("layerserve.")]
    for class_ in {member for module in modules for member in vars(module).values() if isinstance(member, type)}:
        for attribute in vars(class_).values():
            if type(attribute) is cached_property:
                vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_held_locks.clear)
    if sys.version_info < (3, 12):
        os.register_at_fork(after_in_child=_reset_cached_property_locks)
