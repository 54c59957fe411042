"""`Connection`: the Temporal client, store and keys that the client's operations share."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from temporalio.client import Client

from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_protocol.formats import FORMAT, SETTING, format_read_by
from perdure_store.blob_store import BlobStore
from perdure_store.forks import PerProcess
from perdure_store.keys import Keyring
from perdure_workflows.runs.reading import Reader
from perdure_workflows.temporal.requests import now_ms
from perdure_workflows.temporal.visibility import workers

if TYPE_CHECKING:
    from perdure_workflows.runs.cached_reading import RunCache

_WORKERS_ASKED_EVERY_MS = 10_000


@dataclass
class Connection:
    temporal: Client
    blobs: BlobStore | None
    keys: Keyring | None
    clock: Callable[[], int] = now_ms
    format: int = FORMAT
    """The newest format that this connection may give a new run."""
    cache: "RunCache | None" = None
    """If set, all readers share what they have read."""
    _worker_formats: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By strategy: the newest format that all its workers read, and when that entry expires."""
    _asking: PerProcess[asyncio.Lock] = field(default_factory=lambda: PerProcess(asyncio.Lock))
    """A forked child must not wait for a call of its parent's."""

    def reader(self, run_id: str) -> Reader:
        if self.cache is not None:
            return self.cache.reader(self.temporal, self.blobs, run_id, self.clock)
        return Reader(self.temporal, self.blobs, run_id, self.clock)

    async def format_for(self, strategy: str) -> int:
        """The format for a new run. Every worker must read it, since any may get the first task.

        A stopped worker stays listed for a minute. That is harmless: a newer worker upgrades the
        run.
        """
        async with self._asking.get():
            format, until_ms = self._worker_formats.get(strategy, (FORMAT, 0))
            if until_ms <= self.clock():
                try:
                    serving = await workers(self.temporal, strategy)
                except PerdureError:  # A client may have permission only to start runs.
                    serving = []
                format = min(map(format_read_by, serving), default=FORMAT)
                self._worker_formats[strategy] = format, self.clock() + _WORKERS_ASKED_EVERY_MS
        return min(format, self.format)

    def require_format(self, needed: int, what: str) -> None:
        if needed > self.format:
            raise InvalidValue(
                f"{what} needs format {needed}, and {SETTING} is {self.format}. Unset it once no "
                "older Perdure is left."
            )
