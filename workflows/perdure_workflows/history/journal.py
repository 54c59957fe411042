"""Fetches a run's history from Temporal, and its archived segments from the store."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from typing import Self, TypeVar

from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryRequest
from temporalio.client import Client
from temporalio.service import RPCError

from perdure_protocol.errors import Unavailable
from perdure_protocol.records import Json
from perdure_protocol.results import Link
from perdure_protocol.values import StoredValue
from perdure_store.blob_store import BlobStore
from perdure_store.stored_values import unpack
from perdure_workflows.history.archives import fold_archive
from perdure_workflows.history.execution import Content, History
from perdure_workflows.history.fold import Fold
from perdure_workflows.history.timeline import Timeline
from perdure_workflows.temporal.requests import RunNotFound, describe, history_error, now_ms

T = TypeVar("T")

_PAUSED_LOOKS_EVERY = 0.5


class Journal:
    """Follows one execution of a run. Each read goes on from where the last one stopped."""

    def __init__(
        self, temporal: Client, blobs: BlobStore | None, run_id: str, execution: str
    ) -> None:
        self.run_id, self.execution = run_id, execution
        self.history = History(run_id, temporal.data_converter, temporal.namespace)
        self._timeline: Timeline | None = None
        self._temporal, self._blobs = temporal, blobs
        self._token = b""
        self._read_twice: set[tuple[int, int]] = set()
        """The id and type of each event that was taken, and that `_token` will bring again."""
        self._fault: Unavailable | None = None

    def copy(self) -> Self:
        """A journal that can read on, and leave this one as it is."""
        other = copy.copy(self)
        other.history, other._timeline = self.history.copy(), None
        other._read_twice = set(self._read_twice)
        return other

    @property
    def timeline(self) -> Timeline:
        """Of what workers have seen. It keeps the earlier segments that it has read."""
        self._timeline = self._timeline or self.timeline_of(self.history.fold)
        return self._timeline

    def timeline_of(self, fold: Fold) -> Timeline:
        return Timeline(
            fold, fetch=self.segment, unpack=self._value, of_run=self._of_run, compute=self.compute
        )

    async def compute(self, work: Callable[[], T]) -> T:
        """Does work that may take long. It does no I/O, so a subclass may use a thread."""
        return work()

    @property
    def ended(self) -> bool:
        return self.history.closed or self.history.successor is not None

    async def read(self, until: Callable[[History], bool] | None = None) -> None:
        """Reads until the condition holds or the execution ends, waiting for new events."""
        if self._fault is not None:
            raise self._fault
        while not (self.ended or (until and until(self.history))):
            await self.read_page()

    async def read_page(self) -> None:
        """Makes one request, which Temporal holds for a while if it has no new events."""
        request = GetWorkflowExecutionHistoryRequest(
            namespace=self._temporal.namespace,
            execution=WorkflowExecution(workflow_id=self.run_id, run_id=self.execution),
            next_page_token=self._token,
            wait_new_event=True,
        )
        try:
            page = await self._temporal.workflow_service.get_workflow_execution_history(
                request, retry=True
            )
        except RPCError as error:
            raise history_error(error, self.run_id) from error
        new = [e for e in page.history.events if _name(e) not in self._read_twice]
        # Decoding may fail and be retried, so do it first: a page is applied whole or not at all.
        parsers = [await self._parser(event) for event in new]
        await self.compute(lambda: self._take(new, [p() for p in parsers], page.next_page_token))
        if page.archived and not (page.next_page_token or self.ended):
            raise Unavailable(
                f"Temporal's archive has only a part of the history of run {self.run_id}."
            )
        if not (new or page.next_page_token):
            await asyncio.sleep(_PAUSED_LOOKS_EVERY)

    async def _parser(self, event: HistoryEvent) -> Callable[[], Content]:
        return await self.history.parser(event)

    def _take(self, events: Sequence[HistoryEvent], contents: list[Content], token: bytes) -> None:
        try:
            for event, content in zip(events, contents, strict=True):
                self.history.take(event, content)
        except Unavailable as error:  # The fold is now wrong, so every later read must fail too.
            self._fault = error
            raise
        if self._timeline is not None:
            self._timeline.latest = self.history.fold
        if token:
            self._token = token
        elif not self.ended:  # Temporal ends a paused history as if closed, so ask for it again.
            self._read_twice.update(map(_name, events))

    async def segment(self, link: Link) -> Fold:
        """An earlier segment: from the store if it is there, or else from Temporal."""
        if link.archive is not None and self._blobs is not None:
            stored = await self._unpack(link.archive)
            return await self.compute(lambda: fold_archive(self.run_id, stored))
        earlier = self._another(self.run_id, link.execution)
        try:
            await earlier.read()
        except RunNotFound:
            raise Unavailable(
                f"The early history of run {self.run_id} is past Temporal's retention. Only a "
                "store keeps it longer: set PERDURE_STORE for every worker and client."
            ) from None
        events = earlier.history.events_of(link)
        return await self.compute(lambda: Fold(self.run_id, events, silent=True))

    def _another(self, run_id: str, execution: str) -> "Journal":
        return Journal(self._temporal, self._blobs, run_id, execution)

    async def _of_run(self, run_id: str) -> Timeline | None:
        try:
            info = (await describe(self._temporal, run_id)).workflow_execution_info
            other = self._another(run_id, info.execution.run_id)
            await other.read(until=lambda history: history.length >= info.history_length)
        except RunNotFound:
            return None
        history = other.history
        if history.closed and not history.fold.run.closed:
            return None
        return other.timeline_of(history.fold.then(history.waiting(now_ms())))

    async def _value(self, address: str) -> Json:
        return await self._unpack(address)

    async def _unpack(self, address: str) -> Json:
        return await unpack(StoredValue(address=address), self.run_id, self._blobs)


def _name(event: HistoryEvent) -> tuple[int, int]:
    """The id alone will not do: a workflow task that is being retried only borrows its ids."""
    return event.event_id, event.event_type
