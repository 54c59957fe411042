"""Fakes the few Temporal calls that Perdure makes, in memory and under a virtual clock.

Nothing advances by itself. A read of history that does not exist yet calls `idle`, whose owner
decides what happens next.
"""

import re
from collections.abc import Awaitable, Callable, Container, Iterator, Sequence
from itertools import count
from typing import Any, cast

from temporalio.api.common.v1 import Payload, Priority
from temporalio.api.enums.v1 import WorkflowExecutionStatus, WorkflowIdReusePolicy
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client
from temporalio.converter import DataConverter
from temporalio.service import RPCError, RPCStatusCode

from perdure.testing.execution import Execution, Watcher
from perdure.testing.schedules import Scheduler
from perdure_protocol import wire
from perdure_protocol.formats import FORMAT, worker_identity
from perdure_protocol.records import digest

_TERM = re.compile(r"(\w+) (!?= |IN \()'((?:[^'\\]|\\.)*)'")
_REOPEN = WorkflowIdReusePolicy.WORKFLOW_ID_REUSE_POLICY_ALLOW_DUPLICATE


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
        self.writes = FORMAT
        """The format to which the workers upgrade runs."""
        self.served: Container[str] | None = None
        """The task queues that a worker polls. None means all."""
        self.workflow_service = self
        self._seed, self._idle = seed, idle
        self._memos: dict[str, dict[str, Payload]] = {}
        self._started_ms: dict[str, int] = {}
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
        for execution in self.latest.values():
            yield from execution.timers
        yield from self.scheduler.timers()

    def pass_time(self, until_ms: int) -> None:
        self.now_ms = max(self.now_ms, until_ms)
        for execution in self.latest.values():
            execution.fire_timers()

    def _begin(self, run_id: str, strategy: str, arguments: Sequence[Payload]) -> Execution:
        id = digest(self._seed, next(self._numbers))
        execution = Execution(id, run_id, strategy, arguments, lambda: self.now_ms)
        if run_id not in self.latest:
            self._started_ms[run_id] = self.now_ms
        self.executions[id] = self.latest[run_id] = execution
        return execution

    def _find(self, run_id: str, id: str = "") -> Execution:
        found = self.executions.get(id) if id else self.latest.get(run_id)
        if found is None:
            raise RPCError("not found", RPCStatusCode.NOT_FOUND, b"")
        return found

    def _info(self, execution: Execution) -> WorkflowExecutionInfo:
        memo = {wire.MEMO: wire.encode(execution.summary.to_json()).payload}
        memo[wire.STARTED] = wire.encode(self._started_ms[execution.run_id]).payload
        fields: dict[str, Any] = {
            "execution": {"workflow_id": execution.run_id, "run_id": execution.id},
            "type": {"name": execution.strategy},
            "memo": {"fields": self._memos.get(execution.id, memo)},
        }
        status = "RUNNING" if execution.open else "COMPLETED"
        return WorkflowExecutionInfo(
            task_queue=execution.strategy,
            start_time=execution.history[0].event_time,
            close_time=None if execution.open else execution.history[-1].event_time,
            priority=self._priorities.get(execution.run_id),
            history_length=len(execution.history),
            status=WorkflowExecutionStatus.Value(f"WORKFLOW_EXECUTION_STATUS_{status}"),
            **fields,
        )

    # Temporal's calls

    async def start_workflow_execution(
        self, request: api.StartWorkflowExecutionRequest, **_: Any
    ) -> None:
        if request.request_id in self._requests:
            return
        last = self.latest.get(request.workflow_id)
        if last is not None and (last.open or request.workflow_id_reuse_policy != _REOPEN):
            raise RPCError("already started", RPCStatusCode.ALREADY_EXISTS, b"")
        self._requests.add(request.request_id)
        self._priorities[request.workflow_id] = request.priority
        begun = self._begin(request.workflow_id, request.workflow_type.name, request.input.payloads)
        if (
            wire.MEMO not in request.memo.fields
        ):  # This workflow only claims a name, and is not a run.
            self._memos[begun.id], begun.arrived = dict(request.memo.fields), []
            begun.close("workflow_execution_timed_out")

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
        execution = self._find(named.workflow_id, named.run_id)
        del self.executions[execution.id]
        if self.latest.get(execution.run_id) is execution:
            del self.latest[execution.run_id]

    async def describe_workflow_execution(
        self, request: api.DescribeWorkflowExecutionRequest, **_: Any
    ) -> api.DescribeWorkflowExecutionResponse:
        execution = self._find(request.execution.workflow_id, request.execution.run_id)
        return api.DescribeWorkflowExecutionResponse(workflow_execution_info=self._info(execution))

    async def get_workflow_execution_history(
        self, request: api.GetWorkflowExecutionHistoryRequest, **_: Any
    ) -> api.GetWorkflowExecutionHistoryResponse:
        execution = self._find(request.execution.workflow_id, request.execution.run_id)
        read = int(request.next_page_token or 0)
        while len(execution.history) == read:
            await self._idle(execution)
        page = api.GetWorkflowExecutionHistoryResponse(
            next_page_token=b"%d" % len(execution.history)
        )
        page.history.events.extend(execution.history[read:])
        return page

    async def list_workflow_executions(
        self, request: api.ListWorkflowExecutionsRequest, **_: Any
    ) -> api.ListWorkflowExecutionsResponse:
        def matches(execution: Execution) -> bool:
            ended = "ContinuedAsNew" if execution.machine.continued else "Completed"
            values = {
                "WorkflowId": execution.run_id,
                "WorkflowType": execution.strategy,
                "TaskQueue": execution.strategy,
                "ExecutionStatus": "Running" if execution.open else ended,
            }
            return all(
                (values[name] == re.sub(r"\\(.)", r"\1", text)) == (test != "!= ")
                for name, test, text in _TERM.findall(request.query)
                if test != "IN (" or name == "TaskQueue"
            )

        found = filter(matches, reversed(self.executions.values()))
        return api.ListWorkflowExecutionsResponse(executions=map(self._info, found))

    async def describe_task_queue(
        self, request: api.DescribeTaskQueueRequest, **_: Any
    ) -> api.DescribeTaskQueueResponse:
        queue = api.DescribeTaskQueueResponse()
        if self.served is None or request.task_queue.name in self.served:
            poller = queue.pollers.add(identity=worker_identity(self.identity))
            poller.last_access_time.GetCurrentTime()
        return queue

    async def describe_namespace(self, *_: Any, **__: Any) -> api.DescribeNamespaceResponse:
        return api.DescribeNamespaceResponse()

    async def count_workflows(self, *_: Any, **__: Any) -> None:
        raise RPCError("no search attributes", RPCStatusCode.INVALID_ARGUMENT, b"")
