"""`perdure.client.run`, blocking.

Written by `python -m tests.application.derive_sync`. Do not edit.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, cast

from perdure.client.run import Run as _Run
from perdure.client.run import S
from perdure.sync._calls import call
from perdure.sync._wrapping import Blocking, Items, wrapped
from perdure_protocol.records import Duration
from perdure_protocol.run import Verdict
from perdure_protocol.usage import Budget
from perdure_workflows.runs.inputs import Changes
from perdure_workflows.runs.views import Effect, LogEntry, RollbackPlan, Status

if TYPE_CHECKING:
    from perdure_strategies.graph.builder import Graph
    from perdure_workflows.replay.prompts import SentRequest
    from perdure_workflows.runs.streaming import StreamEvent


class Run(Blocking, Generic[S], of=_Run):
    """Reads a run and sends it commands. A command returns its verdict, and does not raise for a
    refusal. Sending one again with the same `command_id` changes nothing.
    """

    _async: _Run[S]

    @property
    def id(self) -> str:
        """The run's id, which is also its Temporal workflow id."""
        return self._async.id

    def status(self) -> Status:
        """The run's current status, including commands that no worker has seen yet."""
        return call(self._async.status())

    def wait(self, timeout: Duration | None = None) -> Status:
        """Returns once the run is not `working`. Raises TimeoutError if that takes too long."""
        return call(self._async.wait(timeout))

    def result(self, timeout: Duration | None = None) -> S:
        """Waits for the final state, even through pauses. Raises RunStopped if there is none."""
        return call(self._async.result(timeout))

    def state(self, at: int | str | None = None) -> S:
        """The state now; or after a step, at a named checkpoint, or before a node's last visit."""
        return call(self._async.state(at))

    def log(self, *, changes: bool = False, last: int | None = None) -> list[LogEntry]:
        """The run's log, in order. With `changes`, each step also says what it changed.

        With `last`, only so many entries, the newest. That reads only the end of a long run.
        """
        return call(self._async.log(changes=changes, last=last))

    def stream(self, *, after: int | None = None) -> Generator[StreamEvent, None, None]:
        """Yields live output, log entries and statuses until the run closes.

        It begins at the start, or `after` a step. With no store, only live output is missing.
        """
        return Items(self._async.stream(after=after))

    def effects(self) -> list[Effect]:
        """The ledger: each effect that the run intended, and what became of it."""
        return call(self._async.effects())

    def export(self) -> dict[str, Any]:
        """Returns a checkpoint file's content as JSON, encrypted if the client has keys."""
        return call(self._async.export())

    def recording(self) -> dict[str, Any]:
        """Returns a file's content for `testing.replay`, encrypted if the client has keys."""
        return call(self._async.recording())

    def prompt(
        self, at: int | str | None = None, *, strategy: Graph[Any, Any] | None = None
    ) -> SentRequest:
        """The request that a model got at a step, or last at a node. By default, the latest.

        Unless the run has `record_prompts`, it is rebuilt from `strategy` and the state.
        """
        return call(self._async.prompt(at, strategy=strategy))

    def approve(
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
        return call(
            self._async.approve(
                request, by=by, edit=edit, answer=answer, comment=comment, command_id=command_id
            )
        )

    def reject(
        self,
        request: str | None = None,
        *,
        by: str | None = None,
        comment: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """The run takes its `on="rejected"` edge, or else closes. `request` is as for `approve`."""
        return call(self._async.reject(request, by=by, comment=comment, command_id=command_id))

    def send(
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
        return call(self._async.send(message, interrupt=interrupt, by=by, command_id=command_id))

    def ask(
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
        return call(
            self._async.ask(
                message, interrupt=interrupt, timeout=timeout, by=by, command_id=command_id
            )
        )

    def pause(self, *, by: str | None = None, command_id: str | None = None) -> Verdict:
        """Pauses the run: steps in flight finish, and no new one starts."""
        return call(self._async.pause(by=by, command_id=command_id))

    def resume(self, *, by: str | None = None, command_id: str | None = None) -> Verdict:
        """Continues a paused run, and gives whatever is blocked a fresh set of attempts."""
        return call(self._async.resume(by=by, command_id=command_id))

    def cancel(
        self,
        *,
        undo: bool = False,
        reason: str | None = None,
        by: str | None = None,
        command_id: str | None = None,
    ) -> Verdict:
        """Cancels the run. `undo` first undoes each effect that has an undo, and names the rest."""
        return call(self._async.cancel(undo=undo, reason=reason, by=by, command_id=command_id))

    def set_budget(
        self, budget: Budget, *, by: str | None = None, command_id: str | None = None
    ) -> Verdict:
        """Replaces the limits that `budget` sets, and leaves the others."""
        return call(self._async.set_budget(budget, by=by, command_id=command_id))

    def resolve(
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
        return call(
            self._async.resolve(
                done=done, set=set, effect=effect, attempt=attempt, by=by, command_id=command_id
            )
        )

    def preview_rollback(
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
        return call(self._async.preview_rollback(to, set=set, keep=keep, repeat=repeat))

    def rollback(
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
        return call(
            self._async.rollback(
                to, set=set, keep=keep, repeat=repeat, preview=preview, by=by, command_id=command_id
            )
        )

    def fork(
        self,
        to: int | str,
        *,
        id: str,
        set: Changes | None = None,
        keep: Sequence[str] = (),
        repeat: Sequence[str] = (),
    ) -> Run[S]:
        """Starts a new, paused run from a point in this run's past. This run is unchanged."""
        result = call(self._async.fork(to, id=id, set=set, keep=keep, repeat=repeat))
        return cast("Run[S]", wrapped(result))
