"""Notices when a SQLite store's file is deleted or replaced.

An open connection goes on writing to the file that it opened, though no other process can read it.
"""

import os
import threading

from perdure_protocol.errors import Unavailable


class SqliteFile:
    def __init__(self, path: str) -> None:
        self._path = os.path.abspath(path)
        self._opened = False
        self._identity: tuple[int, int] | None = None
        self._changes = 0
        self._lock = threading.Lock()

    def opened(self) -> None:
        """From the first call on, the path must hold a file."""
        with self._lock:
            if not self._opened:
                self._opened, self._identity = True, self._look()

    def changes(self) -> int:
        """How often the path was seen to lead to another file than before, or to none."""
        with self._lock:
            if self._opened and (identity := self._look()) != self._identity:
                self._identity = identity
                self._changes += 1
            return self._changes

    def require_present(self) -> None:
        """An empty store is not made in its place, since someone may be about to put it back."""
        if self._opened and self._identity is None:
            raise Unavailable(
                f"The store at {self._path} was deleted or moved while in use. Put it back, or "
                "restart this process to begin an empty store."
            )

    def _look(self) -> tuple[int, int] | None:
        try:
            found = os.stat(self._path)
        except OSError:
            return None
        return found.st_dev, found.st_ino
