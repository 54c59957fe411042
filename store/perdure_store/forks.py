"""What a fork needs. The child gets the parent's objects and locks, and none of its threads."""

# The first import registers hooks that lock logging and thread pools before a fork. The hooks
# registered last run first, so ours wait for other threads while those can still use both.
import concurrent.futures.thread  # noqa: F401
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Generic, TypeVar
from weakref import WeakSet

if TYPE_CHECKING:
    from sqlalchemy import Pool

T = TypeVar("T")

_WAIT_FOR_QUERIES_S = 30
_forks = 0


def this_process() -> tuple[int, int]:
    """A pid alone may be an ancestor's again. A count alone misses a fork that runs no hooks."""
    return os.getpid(), _forks


def on_fork(**hooks: Callable[[], object]) -> None:
    """`os.register_at_fork`, where there are forks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**hooks)


def never_free(inherited: object) -> None:
    """Keeps a parent's object even through exit, since freeing it could close what they share."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(inherited))


class PerProcess(Generic[T]):
    """One value for each process, made on first use. Threads that race may make a spare one."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._made: dict[tuple[int, int], T] = {}

    def get(self) -> T:
        if (process := this_process()) not in self._made:
            self._made.setdefault(process, self._make())
        return self._made[process]

    def peek(self) -> T | None:
        return self._made.get(this_process())


class Gate:
    """Makes a fork wait for the queries in flight, and then closes the idle connections.

    So no connection crosses a fork. One to SQLite must not, even unused: the child's new
    connections to that file would count its locks as their own, and could corrupt it.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._querying: set[int] = set()
        self._forking: set[int] = set()
        self._pools: WeakSet[Pool] = WeakSet()

    def close_before_fork(self, pool: "Pool") -> None:
        """It takes a pool, which may outlive its store until the garbage is collected."""
        with self._changed:
            self._pools.add(pool)

    @contextmanager
    def query(self) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: not self._forking)
            self._querying.add(threading.get_ident())
        try:
            yield
        finally:
            with self._changed:
                self._querying.discard(threading.get_ident())
                self._changed.notify_all()

    def shut(self) -> None:
        with self._changed:
            self._forking.add(me := threading.get_ident())
            self._changed.wait_for(lambda: self._querying <= {me}, _WAIT_FOR_QUERIES_S)
            for pool in list(self._pools):
                pool.dispose()

    def open(self) -> None:
        with self._changed:
            self._forking.discard(threading.get_ident())
            self._changed.notify_all()


def _count_fork() -> None:
    global _forks
    _forks += 1


gate = PerProcess(Gate)
on_fork(
    before=lambda: gate.get().shut(),
    after_in_parent=lambda: gate.get().open(),
    after_in_child=_count_fork,
)
