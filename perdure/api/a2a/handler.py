"""Implements A2A's methods on the client.

Unlike the SDK's own handler, which keeps tasks and queues in memory, this one is stateless. So any
process can serve any task, and a restart loses none.
"""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from datetime import UTC, datetime
from itertools import starmap
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.events import Event
from a2a.server.request_handlers import RequestHandler
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from a2a.utils.task import apply_history_length, validate_history_length, validate_page_size

from perdure.api import pages
from perdure.api.a2a.cards import card
from perdure.api.a2a.messages import Content, Ruling
from perdure.api.a2a.tasks import STATES, context_of, status_of, task_id, task_of, unknown_task
from perdure.api.access import Caller
from perdure.api.backend import Backend, within
from perdure.api.commands import command_id
from perdure.api.overview import Overview, overview
from perdure.client.many import read_each
from perdure.client.run import Run
from perdure_protocol import limits
from perdure_protocol.errors import PerdureError, Unavailable
from perdure_protocol.run import Verdict
from perdure_strategies.graph.program import Program
from perdure_workflows.runs.listing import Filter
from perdure_workflows.runs.streaming import ResetEvent, StatusEvent, TextEvent
from perdure_workflows.runs.views import Status
from perdure_workflows.temporal.requests import RunNotFound

BLOCKING_SECONDS = 120
CONTEXT_CHARS = 200
_PAGE = 50


@contextmanager
def _in_a2a_terms() -> Iterator[None]:
    try:
        yield
    except RunNotFound as error:
        raise errors.TaskNotFoundError(str(error)) from None
    except Unavailable as error:
        raise errors.InternalError(str(error)) from None
    except PerdureError as error:
        raise errors.InvalidParamsError(str(error)) from None


class Agent(RequestHandler):
    """One strategy, as one caller sees it. It is made anew for each request."""

    def __init__(self, backend: Backend, program: Program, caller: Caller, base_url: str) -> None:
        self._backend, self._client, self._caller = backend, backend.client, caller
        self._program, self._name, self._base_url = program, program.manifest.name, base_url

    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with _in_a2a_terms(), self._backend.streaming(self._caller) as seconds:
            run = await self._take(params)
            if not params.configuration.return_immediately:
                with suppress(TimeoutError):
                    await run.wait(min(seconds, BLOCKING_SECONDS))
            return apply_history_length(task_of(await overview(run)), params.configuration)

    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _in_a2a_terms(), self._backend.streaming(self._caller) as seconds:
            seen = await overview(run := await self._take(params))
            yield apply_history_length(task_of(seen), params.configuration)
            if seen.status.status == "working":
                async with aclosing(
                    _updates(run, seen.status, seconds, to_the_end=False)
                ) as events:
                    async for event in events:
                        yield event

    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with _in_a2a_terms(), self._backend.streaming(self._caller) as seconds:
            run, seen = await self._find(params.id)
            if seen.status.closed:
                raise errors.UnsupportedOperationError(f"Task {run.id} is {seen.status.status}.")
            yield task_of(seen)
            async with aclosing(_updates(run, seen.status, seconds, to_the_end=True)) as events:
                async for event in events:
                    yield event

    async def on_get_task(
        self, params: types.GetTaskRequest, context: ServerCallContext
    ) -> types.Task:
        validate_history_length(params)
        with _in_a2a_terms():
            return apply_history_length(task_of((await self._find(params.id))[1]), params)

    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        validate_history_length(params)
        validate_page_size(size := params.page_size if params.HasField("page_size") else _PAGE)
        statuses = [name for name, state in STATES.items() if state == params.status]
        manifest = self._program.manifest
        if statuses == ["working"] and (
            manifest.has_keys or any(spec.child for spec in manifest.nodes.values())
        ):
            statuses.append("waiting")  # So Temporal lists a run that waits for one at work.
        wanted = Filter(
            strategy=self._name,
            status=statuses[0] if len(statuses) == 1 else None,
            only_open=len(statuses) > 1,
            prefix=_checked_context(params.context_id, limits.ID_CHARS) or None,
        )
        with _in_a2a_terms():
            page = await pages.runs(self._client.temporal, wanted, size, params.page_token or None)
            ids = [run.id for run in page.items if params.context_id in ("", context_of(run.id))]
            found, unreadable = await read_each(map(self._client.run, ids), overview)
        after = params.status_timestamp_after.ToNanoseconds()
        tasks = [
            apply_history_length(task, params)
            for task in [*map(task_of, found), *starmap(unknown_task, unreadable.items())]
            if params.status in (types.TaskState.TASK_STATE_UNSPECIFIED, task.status.state)
            and task.status.timestamp.ToNanoseconds() >= after
        ]
        return types.ListTasksResponse(
            tasks=tasks, next_page_token=page.next or "", page_size=size, total_size=page.total
        )

    async def on_cancel_task(
        self, params: types.CancelTaskRequest, context: ServerCallContext
    ) -> types.Task:
        self._caller.require("operate")
        with _in_a2a_terms():
            run, _ = await self._find(params.id)
            if (verdict := await run.cancel(by=self._caller.name)).outcome == "refused":
                raise errors.TaskNotCancelableError(verdict.reason)
            with suppress(TimeoutError):  # Steps in flight finish first, and a worker closes it.
                await run.wait(10)
            return task_of(await overview(run))

    async def on_get_extended_agent_card(
        self, params: types.GetExtendedAgentCardRequest, context: ServerCallContext
    ) -> types.AgentCard:
        return card(self._program.manifest, self._base_url, extended=True)

    async def _no_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def _find(self, id: str) -> tuple[Run[Any], Overview]:
        seen = await overview(run := self._client.run(id))
        if seen.status.strategy != self._name:
            raise errors.TaskNotFoundError(f"Run {id} is not a task of '{self._name}'.")
        return run, seen

    async def _take(self, params: types.SendMessageRequest) -> Run[Any]:
        """Starts a run, or passes the message to one. Sending it again changes nothing."""
        validate_proto_required_fields(params)
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        message, content = params.message, Content.of(params.message)
        key = command_id(self._caller, message.message_id, self._name) or ""
        if not message.task_id:
            return await self._start(content, _checked_context(message.context_id), key)
        run, seen = await self._find(message.task_id)
        if message.context_id not in ("", context_of(run.id)):
            raise errors.InvalidParamsError(f"Task {run.id} is not of that context.")
        await self._answer(run, seen, content, key)
        return run

    async def _start(self, content: Content, context: str, key: str) -> Run[Any]:
        self._caller.require("operate")
        manifest = self._program.manifest
        input, first = content.opening(manifest)
        run_id = task_id(self._name, context, key)
        run = await self._client.start(self._program.graphs[""], input, id=run_id)
        if first is not None:
            schemas = [node.accepts for node in manifest.nodes.values() if node.kind == "receive"]
            _require(await run.send(first.message(schemas), by=self._caller.name, command_id=key))
        return run

    async def _answer(self, run: Run[Any], seen: Overview, content: Content, key: str) -> None:
        status, nodes = seen.status, seen.graph.nodes
        schemas = [node.accepts for node in nodes if node.kind == "receive"]
        listens = bool(schemas) or not nodes
        if not nodes:  # No worker has taken the run, so go by the graph that the API has.
            specs = self._program.manifest.nodes.values()
            schemas = [spec.accepts for spec in specs if spec.kind == "receive"]
        if ruling := content.ruling(asked=bool(status.approvals) or not listens):
            _require(await self._decide(run, ruling, key), closed=status.closed)
        elif listens or status.closed:
            self._caller.require("operate")
            verdict = await run.send(content.message(schemas), by=self._caller.name, command_id=key)
            _require(verdict, closed=status.closed)
        else:
            raise errors.InvalidParamsError(
                f"Task {run.id} takes only decisions. Answer with the one word 'approve' or "
                "'reject', or with a data part that has decision, request, edit and comment."
            )

    async def _decide(self, run: Run[Any], ruling: Ruling, key: str) -> Verdict:
        self._caller.require("approve")
        given: dict[str, Any] = {
            "by": self._caller.name,
            "comment": ruling.comment,
            "command_id": key,
        }
        if ruling.decision == "reject":
            return await run.reject(ruling.request, **given)
        return await run.approve(ruling.request, edit=ruling.edit, answer=ruling.answer, **given)


def _require(verdict: Verdict, *, closed: bool = False) -> None:
    if verdict.outcome == "refused":
        kind = errors.UnsupportedOperationError if closed else errors.InvalidParamsError
        raise kind(verdict.reason)


def _checked_context(context: str, most: int = CONTEXT_CHARS) -> str:
    if len(context) > most or not context.isprintable():
        raise errors.InvalidParamsError(f"A context's id has at most {most} printable characters.")
    return context


async def _updates(
    run: Run[Any], last: Status, seconds: float, *, to_the_end: bool
) -> AsyncGenerator[Event]:
    """Yields live text and status changes until the task needs input, or `to_the_end`."""
    ids: dict[str, Any] = {"task_id": run.id, "context_id": context_of(run.id)}
    begun: set[str] = set()
    # Replay the output of the step in progress from its start.
    async with aclosing(run.stream(after=last.step)) as events:
        async for event in within(events, seconds):
            if isinstance(event, TextEvent | ResetEvent):
                # A chunk that does not append replaces the artifact, dropping a failed attempt.
                text = event.text if isinstance(event, TextEvent) else ""
                live = types.Artifact(
                    artifact_id=f"live-{event.id}", name=event.node, parts=[types.Part(text=text)]
                )
                append = isinstance(event, TextEvent) and event.id in begun
                yield types.TaskArtifactUpdateEvent(**ids, artifact=live, append=append)
                begun.add(event.id)
            elif isinstance(event, StatusEvent) and event.status != last:
                if (last := event.status).status == "working":
                    now = datetime.now(UTC)
                    yield types.TaskStatusUpdateEvent(**ids, status=status_of(last, now))
                    continue
                task = task_of(seen := await overview(run))
                for artifact in task.artifacts:
                    yield types.TaskArtifactUpdateEvent(**ids, artifact=artifact, last_chunk=True)
                yield types.TaskStatusUpdateEvent(**ids, status=task.status)
                if (last := seen.status).closed or not (to_the_end or last.status == "working"):
                    return
