"""Stops in `pdb` at the first line of the user's code that a node runs."""

import pdb
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

from perdure_activities.observer import Observer
from perdure_activities.tracebacks import is_plumbing
from perdure_protocol.manifest import leaf
from perdure_protocol.position import node_at


class Quit(BaseException):
    """Pdb's own exception would count as the node's, and pdb itself catches KeyboardInterrupt."""


class Debugger(Observer):
    """A node may be async or have a thread of its own, so `pdb.runcall` would not reach it."""

    def __init__(self, node: str) -> None:
        self._node = node

    @contextmanager
    def node(self, path: str, state: object) -> Iterator[None]:
        if not self._is_wanted(path):
            yield
            return
        entered = False

        def trace(frame: FrameType, event: str, argument: object) -> Any:
            nonlocal entered
            if entered or is_plumbing(frame):
                return None
            entered = True
            _UsersPdb().set_trace(frame)
            return frame.f_trace

        threading.settrace(trace)
        sys.settrace(trace)
        try:
            yield
        finally:
            threading.settrace(None)
            sys.settrace(None)

    def _is_wanted(self, path: str) -> bool:
        """A step of local nodes has others too."""
        return leaf(node_at(self._node)) in node_at(path).split("/")


class _UsersPdb(pdb.Pdb):
    """Never stops in Perdure's own frames, or in the event loop's."""

    def __init__(self) -> None:
        super().__init__(nosigint=True)

    def stop_here(self, frame: FrameType) -> bool:
        return not is_plumbing(frame) and super().stop_here(frame)

    def do_quit(self, arg: str) -> NoReturn:
        raise Quit

    do_q = do_exit = do_EOF = do_quit
