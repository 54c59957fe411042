"""Fakes the few Temporal calls that Perdure makes, in memory and under a virtual clock.

Nothing advances by itself. A read of history that does not exist yet calls `idle`, whose owner
decides what happens next.
"""

import re
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from itertools import count
from typing import Any, cast

from temporalio.api.common.v1 import Payload, Priority
from temporalio.api.enums.v1 import (
    PendingActivityState,
    WorkflowExecutionStatus,
    WorkflowIdConflictPolicy,
    WorkflowIdReusePolicy,
)
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from perdure.testing.execution import Execution, Watcher
from perdure.testing.histories import Workflow
from perdure.testing.schedules import Scheduler
from perdure.testing.waitlists import WaitlistWorkflow
from perdure_protocol import calls, stored_names, wire
from perdure_protocol.formats import FORMAT, worker_identity
from perdure_protocol.records import digest

_TERM = re.compile(r"(\w+) (!?= |IN \()'((?:[^'\\]|\\.)*)'")
_ONCE = WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_REJECT_DUPLICATE
_REPLACE = WorkflowIdConflictPolicy.WORKFLOW_ID_CONFLICT_POLICY_TERMINATE_EXISTING
_SCHEDULED = PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
_Start = api.StartWorkflowExecutionRequest | api.SignalWithStartWorkflowExecutionRequest


class Server:
    """Stands in for a Temporal client and its `workflow_service` at once."""

    namespace = identity = "harness"
    data_converter = DataConverter.default

    def __init__(
        self, seed: str, now_ms: int, idle: Callable[[Execution], Awaitable[None]]
    ) -> None:
        self.now_ms = now_ms
        self.executions: dict[str, Execution] = {}
        self.latest: dict[str, Execution] = {}
        """By the id of the run."""
        self.others: dict[str, Workflow] = {}
        """The workflows that are not runs, by their workflow ids: waitlists, records and claims."""
        self.writes = FORMAT
        """The format to which the workers upgrade runs."""
        self.served: Container[str] | None = None
        """The task queues that a worker polls. None means all."""
        self.before_describing: Callable[[], Awaitable[None]] | None = None
        self.workflow_service = self
        self.seed, self._idle = seed, idle
        self._started_ms: dict[str, int] = {}
        self._order: dict[str, int] = {}
        self._priorities: dict[str, Priority] = {}
        self._requests: set[str] = set()
        self._numbers = count()
        self.scheduler = Scheduler(self.latest, self.start_workflow_execution, lambda: self.now_ms)
        self.create_schedule = self.scheduler.create_schedule
        self.describe_schedule = self.scheduler.describe_schedule
        self.update_schedule = self.scheduler.update_schedule
        self.patch_schedule = self.scheduler.patch_schedule
        self.delete_schedule = self.scheduler.delete_schedule
        self.list_schedules = self.scheduler.list_schedules

    @property
    def client(self) -> Client:
        return cast(Client, self)

    def work(self, execution: Execution, watch: Watcher | None = None) -> None:
        if (opening := execution.work(self.writes, watch)) is not None:
            arguments = [wire.encode(value).payload for value in (None, opening.to_json())]
            following = self._begin(execution.run_id, execution.strategy, arguments)
            following.summary = execution.summary
            execution.close(
                "workflow_execution_continued_as_new", new_execution_run_id=following.id
            )

    def timers(self) -> Iterator[int]:
        """Each time, in milliseconds, at which something is due."""
        for workflow in (*self.latest.values(), *self.others.values()):
            yield from workflow.timers
        yield from self.scheduler.timers()

    def pass_time(self, until_ms: int) -> None:
        self.now_ms = max(self.now_ms, until_ms)
        for workflow in (*self.latest.values(), *self.others.values()):
            workflow.fire_timers()

    async def idle_once(self, run_id: str) -> None:
        await self._idle(self.latest[run_id])

    def waitlists(self) -> Iterator[WaitlistWorkflow]:
        return (each for each in self.others.values() if isinstance(each, WaitlistWorkflow))

    def _begin(self, run_id: str, strategy: str, arguments: Sequence[Payload]) -> Execution:
        id = digest(self.seed, number := next(self._numbers))
        self._order[id] = number
        execution = Execution(id, run_id, strategy, arguments, lambda: self.now_ms)
        if run_id not in self.latest:
            self._started_ms[run_id] = self.now_ms
        self.executions[id] = self.latest[run_id] = execution
        return execution

    def _find(self, workflow_id: str, id: str = "") -> Workflow:
        found = self.others.get(workflow_id)
        found = found or (self.executions.get(id) if id else self.latest.get(workflow_id))
        if found is None:
            raise RPCError("not found", RPCStatusCode.NOT_FOUND, b"")
        return found

    def _info(self, workflow: Workflow) -> WorkflowExecutionInfo:
        memo = workflow.memo
        if isinstance(workflow, Execution):
            memo = {wire.MEMO: wire.encode(workflow.summary.to_json()).payload}
            memo[wire.STARTED] = wire.encode(self._started_ms[workflow.run_id]).payload
        fields: dict[str, Any] = {
            "execution": {"workflow_id": workflow.workflow_id, "run_id": workflow.id},
            "type": {"name": workflow.kind},
            "memo": {"fields": memo},
        }
        info = WorkflowExecutionInfo(
            task_queue=workflow.kind,
            start_time=workflow.history[0].event_time,
            close_time=None if workflow.open else workflow.history[-1].event_time,
            priority=self._priorities.get(workflow.workflow_id),
            history_length=len(workflow.history),
            status=WorkflowExecutionStatus.Value(f"WORKFLOW_EXECUTION_STATUS_{workflow.status}"),
            **fields,
        )
        info.start_time.nanos += self._order.get(workflow.id, 0)  # The clock may stand still.
        return info

    # Temporal's calls

    async def start_workflow_execution(self, request: _Start, **_: Any) -> None:
        id, kind = request.workflow_id, request.workflow_type.name
        if request.request_id in self._requests:
            return
        last = self.latest.get(id) or self.others.get(id)
        replaces = request.workflow_id_conflict_policy == _REPLACE
        reuses = request.workflow_id_reuse_policy != _ONCE
        if last is not None and not (replaces if last.open else reuses):
            raise RPCError("already started", RPCStatusCode.ALREADY_EXISTS, b"")
        self._requests.add(request.request_id)
        self._priorities[id] = request.priority
        if wire.MEMO in request.memo.fields:
            self._begin(id, kind, request.input.payloads)
        elif kind == stored_names.WAITLIST_TYPE:
            self.others[id] = WaitlistWorkflow(request.request_id, id, lambda: self.now_ms)
        else:  # No worker runs a record or a claim.
            kept = Workflow(
                request.request_id, id, kind, request.input.payloads, lambda: self.now_ms
            )
            self.others[id], kept.memo = kept, dict(request.memo.fields)
            if request.HasField("workflow_execution_timeout"):
                kept.timers = [self.now_ms + request.workflow_start_delay.ToMilliseconds()]
                kept.fire_timers()

    async def signal_with_start_workflow_execution(
        self, request: api.SignalWithStartWorkflowExecutionRequest, **_: Any
    ) -> api.SignalWithStartWorkflowExecutionResponse:
        last = self.latest.get(request.workflow_id) or self.others.get(request.workflow_id)
        if started := last is None or not last.open:
            await self.start_workflow_execution(request)
        self._find(request.workflow_id).signal(request.signal_name, request.signal_input.payloads)
        return api.SignalWithStartWorkflowExecutionResponse(started=started)

    async def signal_workflow_execution(
        self, request: api.SignalWorkflowExecutionRequest, **_: Any
    ) -> None:
        execution = self._find(request.workflow_execution.workflow_id)
        if not execution.open:
            raise RPCError("already completed", RPCStatusCode.NOT_FOUND, b"")
        execution.signal(request.signal_name, request.input.payloads)

    async def terminate_workflow_execution(
        self, request: api.TerminateWorkflowExecutionRequest, **_: Any
    ) -> None:
        if (execution := self._find(request.workflow_execution.workflow_id)).open:
            execution.close("workflow_execution_terminated", reason=request.reason)

    async def delete_workflow_execution(
        self, request: api.DeleteWorkflowExecutionRequest, **_: Any
    ) -> None:
        named = request.workflow_execution
        found = self._find(named.workflow_id, named.run_id)
        self.executions.pop(found.id, None)
        for by_id in (self.latest, self.others):
            if by_id.get(found.workflow_id) is found:
                del by_id[found.workflow_id]

    async def describe_workflow_execution(
        self, request: api.DescribeWorkflowExecutionRequest, **_: Any
    ) -> api.DescribeWorkflowExecutionResponse:
        if self.before_describing is not None:
            await self.before_describing()
        found = self._find(request.execution.workflow_id, request.execution.run_id)
        described = api.DescribeWorkflowExecutionResponse(workflow_execution_info=self._info(found))
        for each in found.activities.values() if isinstance(found, Execution) else ():
            if each.job.queue and not each.tries:
                described.pending_activities.add(
                    activity_id=calls.activity_id(each.job), state=_SCHEDULED
                )
        return described

    async def get_workflow_execution_history(
        self, request: api.GetWorkflowExecutionHistoryRequest, **_: Any
    ) -> api.GetWorkflowExecutionHistoryResponse:
        execution = self._find(request.execution.workflow_id, request.execution.run_id)
        read = int(request.next_page_token or 0)
        while len(execution.history) == read and isinstance(execution, Execution):
            await self._idle(execution)
        page = api.GetWorkflowExecutionHistoryResponse(
            next_page_token=b"%d" % len(execution.history) if request.wait_new_event else b""
        )
        page.history.events.extend(execution.history[read:])
        return page

    async def list_workflow_executions(
        self, request: api.ListWorkflowExecutionsRequest, **_: Any
    ) -> api.ListWorkflowExecutionsResponse:
        def matches(workflow: Workflow) -> bool:
            values = {
                "WorkflowId": workflow.workflow_id,
                "WorkflowType": workflow.kind,
                "TaskQueue": workflow.kind,
                "ExecutionStatus": workflow.status.title().replace("_", ""),
            }
            return all(
                (values[name] == re.sub(r"\\(.)", r"\1", text)) == (test != "!= ")
                for name, test, text in _TERM.findall(request.query)
                if test != "IN (" or name == "TaskQueue"
            )

        found = filter(matches, reversed([*self.others.values(), *self.executions.values()]))
        return api.ListWorkflowExecutionsResponse(executions=map(self._info, found))

    async def describe_task_queue(
        self, request: api.DescribeTaskQueueRequest, **_: Any
    ) -> api.DescribeTaskQueueResponse:
        queue = api.DescribeTaskQueueResponse()
        name = request.task_queue.name
        if self.served is None or name in self.served or name.startswith(stored_names.NAMED_QUEUE):
            poller = queue.pollers.add(identity=worker_identity(self.identity))
            poller.last_access_time.GetCurrentTime()
        return queue

    async def describe_namespace(self, *_: Any, **__: Any) -> api.DescribeNamespaceResponse:
        return api.DescribeNamespaceResponse()

    async def count_workflows(self, *_: Any, **__: Any) -> None:
        raise RPCError("no search attributes", RPCStatusCode.INVALID_ARGUMENT, b"")
