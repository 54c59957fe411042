"""Keeps short the pauses that Python imposes on the event loop: the GIL's and the collector's."""

import gc
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

THAW_SECONDS = 3_600
_SWITCH_SECONDS = 0.001  # While a thread folds, the loop waits this long after each system call.
_OLDEST_GENERATION = 2


@contextmanager
def short_pauses() -> Iterator[None]:
    """A full collection stops every thread while it visits each object, and the cache of runs holds
    millions. So whatever survives one is frozen, and later ones pass it by.

    A frozen object is still freed with its last reference, unless it is part of a cycle. For the
    sake of those, one collection in every THAW_SECONDS visits everything.
    """
    thawed_at, interval = time.monotonic(), sys.getswitchinterval()

    def freeze_survivors(phase: str, info: dict[str, int]) -> None:
        nonlocal thawed_at
        if phase == "stop" and info["generation"] == _OLDEST_GENERATION:
            if time.monotonic() - thawed_at < THAW_SECONDS:
                gc.freeze()
            else:
                gc.unfreeze()
                thawed_at = time.monotonic()

    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()
    gc.callbacks.append(freeze_survivors)
    try:
        yield
    finally:
        gc.callbacks.remove(freeze_survivors)
        gc.unfreeze()
        sys.setswitchinterval(interval)
