"""Defines `Run`, a handle on one run. Rarely used imports are lazy, for a quick start."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Generic, cast

from pydantic import BaseModel
from typing_extensions import TypeVar

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Duration, Json, seconds
from perdure_protocol.run import Verdict
from perdure_protocol.usage import Budget
from perdure_strategies.state.model import StateModel
from perdure_workflows.runs import asking, commanding, errors, log_and_state, resolving, sending
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import Changes, checked_id
from perdure_workflows.runs.outgoing import classes_in, outgoing
from perdure_workflows.runs.reading import Reader
from perdure_workflows.runs.views import Effect, LogEntry, RollbackPlan, Status

if TYPE_CHECKING:
    from perdure_strategies.graph.builder import Graph
    from perdure_workflows.replay.prompts import SentRequest
    from perdure_workflows.runs.streaming import StreamEvent

S = TypeVar("S", default=dict[str, Any])

# Seconds between polls of a working run. A run that closes is noticed at once regardless.
_WAIT_LOOKS_EVERY = 0.2
_RESULT_LOOKS_EVERY = 2.0
_model_of = lru_cache(maxsize=64)(StateModel.of)  # Building one takes milliseconds.


class Run(Generic[S]):
    """Reads a run and sends it commands. A command returns its verdict, and does not raise for a
    refusal. Sending one again with the same `command_id` changes nothing."""

    def __init__(self, connection: Connection, run_id: str, state: type[BaseModel] | None) -> None:
        self._connection, self._id, self._state = connection, checked_id(run_id), state

    @property
    def id(self) -> str:
        """The run's id, which is also its Temporal workflow id."""
        return self._id

    def __repr__(self) -> str:
        return f"<Run {self.id!r}>"

    def _reader(self) -> Reader:
        return self._connection.reader(self.id)

    # Reading

    async def status(self) -> Status:
        """The run's current status, including commands that no worker has seen yet."""
        return await self._reader().status()

    async def wait(self, timeout: Duration | None = None) -> Status:
        """Returns once the run is not `working`. Raises TimeoutError if that takes too long."""
        reader = self._reader()
        async with self._within(timeout):
            return await reader.unless_unreadable(reader.wait(_WAIT_LOOKS_EVERY))

    async def result(self, timeout: Duration | None = None) -> S:
        """Waits for the final state, even through pauses. Raises RunStopped if there is none."""
        reader = self._reader()
        async with self._within(timeout):
            found = await reader.unless_unreadable(
                log_and_state.result(reader, _RESULT_LOOKS_EVERY)
            )
        return self._state_or_stop(found)

    def _state_or_stop(self, found: Json | Status) -> S:
        if isinstance(found, Status):
            raise errors.BY_STATUS[found.status](found)
        return self._typed(found)

    @asynccontextmanager
    async def _within(self, timeout: Duration | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None if timeout is None else seconds(timeout)) as limit:
                yield
        except TimeoutError:
            if not limit.expired():
                raise
            message = f"The wait for run {self.id} timed out. Its status() says what it is doing."
            raise TimeoutError(message) from None

    async def state(self, at: int | str | None = None) -> S:
        """The state now; or after a step, at a named checkpoint, or before a node's last visit."""
        return self._typed(await log_and_state.state_at(await self._reader().view(), at))

    def _typed(self, value: Json) -> S:
        if self._state is None:
            return cast(S, value)
        try:
            return cast(S, _model_of(self._state).show(value))
        except InvalidValue as error:
            raise InvalidValue(
                f"The state of run {self.id} is not a {self._state.__name__}: {error}. If it is "
                "of another version, leave out state= to get it as JSON."
            ) from None

    async def log(self, *, changes: bool = False, last: int | None = None) -> list[LogEntry]:
        """The run's log, in order. With `changes`, each step also says what it changed.

        With `last`, only so many entries, the newest. That reads only the end of a long run.
        """
        timeline = (await self._reader().view()).timeline
        return await log_and_state.log_of(timeline, changes=changes, last=last)

    def stream(self, *, after: int | None = None) -> AsyncGenerator[StreamEvent]:
        """Yields live output, log entries and statuses until the run closes.

        It begins at the start, or `after` a step. With no store, only live output is missing.
        """
        from perdure_workflows.runs import streaming

        return streaming.stream(self._reader(), self._connection.blobs, self.id, after)

    async def effects(self) -> list[Effect]:
        """The ledger: each effect that the run intended, and what became of it."""
        (view := await self._reader().view()).require_whole()
        ledger = await view.timeline.ledger()
        return await view.timeline.compute(lambda: [Effect.of(each) for each in ledger])

    async def export(self) -> dict[str, Any]:
        """Returns a checkpoint file's content as JSON, encrypted if the client has keys."""
        from perdure_workflows.runs import export

        view = await self._reader().view()
        return await export.export(view, self._connection.blobs, self._connection.keys)

    async def recording(self) -> dict[str, Any]:
        """Returns a file's content for `testing.replay`, encrypted if the client has keys."""
        from perdure_protocol.recording import FILE
        from perdure_workflows.replay.recordings import recording_of

        keys = self._connection.keys
        return FILE.write(
            await recording_of(await self._reader().view()), keys.encrypt if keys else None
        )

    async def prompt(
        self, at: int | str | None = None, *, strategy: Graph[Any, Any] | None = None
    ) -> SentRequest:
        """The request that a model got at a step, or last at a node. By default, the latest.

        Unless the run has `record_prompts`, it is rebuilt from `strategy` and the state.
        """
        from perdure_strategies.graph.compiler import newest_programs
        from perdure_workflows.replay import prompts

        programs = newest_programs([strategy] if strategy else [])
        return await prompts.prompt(await self._reader().view(), at, programs)

    # Deciding

    async def approve(
        self,
        request: str | None = None,
        *,
        by: str | None = None,
        edit: Changes | None = None,
        answer: Any = None,
        comment: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """Approves a request. Omit `request` only if one is open and none was superseded."""
        given = {"edit": outgoing(edit), "answer": outgoing(answer), "comment": comment}
        given |= {"built": classes_in(edit), "validated": bool(classes_in(answer))}
        return await commanding.decide(
            self._connection, self.id, "approve", request, by=by, id=command_id, **given
        )

    async def reject(
        self,
        request: str | None = None,
        *,
        by: str | None = None,
        comment: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """The run takes its `on="rejected"` edge, or else closes. `request` is as for `approve`."""
        return await commanding.decide(
            self._connection, self.id, "reject", request, by=by, id=command_id, comment=comment
        )

    # Steering

    async def send(
        self,
        message: Any,
        *,
        interrupt: bool = False,
        by: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """Queues a message until a receive node takes it. One that fits none is refused.

        `interrupt` stops the run's agents, so that the message is read first: a reply is cut
        short, and tool calls and their approvals are dropped. An effect that has begun finishes.
        """
        return await commanding.send(
            self._connection, self.id, message, interrupt=interrupt, by=by, id=command_id
        )

    async def ask(
        self,
        message: Any,
        *,
        interrupt: bool = False,
        timeout: Duration | None = None,
        by: str | None = None,
        command_id: str | None = None,
    ) -> S:
        """Sends a message, and returns the state once the run has read it and next waits or ends.

        Raises InvalidValue if the message is refused, and RunStopped as `result` does. After a
        timeout, ask again with the same `command_id` to wait on without sending it twice.
        """
        id, reader = command_id or sending.new_id(), self._reader()
        async with self._within(timeout):
            verdict = await self.send(message, interrupt=interrupt, by=by, command_id=id)
            if verdict.outcome == "refused":
                raise InvalidValue(verdict.reason)
            found = await reader.unless_unreadable(
                asking.state_after(reader, id, _WAIT_LOOKS_EVERY)
            )
        return self._state_or_stop(found)

    async def pause(self, *, by: str | None = None, command_id: str | None = None) -> Verdict:
        """Pauses the run: steps in flight finish, and no new one starts."""
        return await commanding.command(self._connection, self.id, "pause", command_id, by=by)

    async def resume(self, *, by: str | None = None, command_id: str | None = None) -> Verdict:
        """Continues a paused run, and gives whatever is blocked a fresh set of attempts."""
        return await resolving.resume(self._connection, self.id, by=by, id=command_id)

    async def cancel(
        self,
        *,
        undo: bool = False,
        reason: str | None = None,
        by: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """Cancels the run. `undo` first undoes each effect that has an undo, and names the rest."""
        return await commanding.cancel(
            self._connection, self.id, command_id, None, undo=undo, reason=reason, by=by
        )

    async def set_budget(
        self, budget: Budget, *, by: str | None = None, command_id: str | None = None
    ) -> Verdict:
        """Replaces the limits that `budget` sets, and leaves the others."""
        return await commanding.command(
            self._connection, self.id, "budget", command_id, budget=budget._limits(), by=by
        )

    async def resolve(
        self,
        *,
        done: bool,
        set: Changes | None = None,
        effect: str | None = None,
        attempt: str | None = None,
        by: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """Says whether an effect or undo in doubt happened. If it did not, it is tried once more.

        `attempt` is a token from `Status.unresolved`, and the command is refused unless that very
        attempt still waits. Without it, `effect` is a path or key, needed where several wait.
        """
        return await resolving.resolve(
            self._connection,
            self.id,
            done=done,
            set=set,
            effect=effect,
            attempt=attempt,
            by=by,
            id=command_id,
        )

    # Going back

    async def preview_rollback(
        self,
        to: int | str,
        *,
        set: Changes | None = None,
        keep: Sequence[str] = (),
        repeat: Sequence[str] = (),
    ) -> RollbackPlan:
        """What `rollback` would do with each effect. It changes nothing.

        Raises InvalidValue if `set` does not fit the state's schema in the run's version.
        """
        from perdure_workflows.runs import rollback

        return await rollback.preview(
            await self._reader().view(), rollback.Point(to, set, keep, repeat)
        )

    async def rollback(
        self,
        to: int | str,
        *,
        set: Changes | None = None,
        keep: Sequence[str] = (),
        repeat: Sequence[str] = (),
        preview: str | None = None,
        by: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """Goes back to a step, a named checkpoint, or just before a node's last visit.

        Effects on the way are undone, newest first. One with no undo must be named in `keep`, to
        reuse its outcome, or in `repeat`. The run then goes on from there, even if it had closed.

        `preview` is a `RollbackPlan.token`, and the command is refused if that plan is stale.
        """
        from perdure_workflows.runs import rollback

        point = rollback.Point(to, set, keep, repeat)
        return await rollback.roll_back(
            self._connection, self.id, point, preview=preview, by=by, id=command_id
        )

    async def fork(
        self,
        to: int | str,
        *,
        id: str,
        set: Changes | None = None,
        keep: Sequence[str] = (),
        repeat: Sequence[str] = (),
    ) -> Run[S]:
        """Starts a new, paused run from a point in this run's past. This run is unchanged."""
        from perdure_workflows.runs import fork_and_import, rollback

        other: Run[S] = Run(self._connection, id, self._state)
        point = rollback.Point(to, set, keep, repeat)
        await fork_and_import.fork(self._connection, await self._reader().view(), point, id)
        return other
