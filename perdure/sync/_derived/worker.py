"""`perdure.worker`, blocking.

Written by `python -m tests.application.derive_sync`. Do not edit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self, Unpack

from perdure.sync._calls import call
from perdure.sync._derived.client import Client
from perdure.sync._wrapping import Blocking, Entered, unwrapped
from perdure.worker import Worker as _Worker
from perdure_strategies.graph.builder import Graph
from perdure_worker.service import WorkerOptions


class Worker(Blocking, of=_Worker):
    """Serves strategies for as long as its `with` lasts. Nodes run in this process.

    Several versions of one strategy may be given: the older ones serve pinned runs.
    """

    _async: _Worker

    def __init__(
        self,
        client: Client,
        strategies: Sequence[Graph[Any, Any]],
        **options: Unpack[WorkerOptions],
    ) -> None:
        self._async = _Worker(unwrapped(client), strategies, **options)

    def __enter__(self) -> Self:
        self._entered = Entered(self._async)
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.leave(*exception)

    def run(self) -> None:
        """Serves until it is canceled, and then lets running steps finish."""
        call(self._async.run())
