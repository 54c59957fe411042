"""Serves recorded histories in Temporal's place, so that the real client can read them."""

from temporalio.api.enums.v1 import WorkflowExecutionStatus
from temporalio.api.workflow.v1 import WorkflowExecutionInfo
from temporalio.api.workflowservice import v1 as api
from temporalio.client import Client, WorkflowHistory
from temporalio.service import RPCError, RPCStatusCode


def parsed(runs):
    """By run and by execution, newest first."""
    return {
        run_id: {id: WorkflowHistory.from_json(run_id, h) for id, h in run["histories"].items()}
        for run_id, run in runs.items()
    }


class Playback:
    """It gives one event a page, so that no reader can rest on how Temporal cuts them."""

    def __init__(self, histories):
        self.histories, self.workflow_service = histories, self

    def client(self):
        return Client(self)

    def _find(self, execution):
        if (found := self.histories.get(execution.workflow_id)) is None:
            raise RPCError("not found", RPCStatusCode.NOT_FOUND, b"")
        id = execution.run_id or next(iter(found))
        return id, found[id].events

    def _info(self, run_id, id, events):
        started = events[0].workflow_execution_started_event_attributes
        return WorkflowExecutionInfo(
            execution={"workflow_id": run_id, "run_id": id},
            type=started.workflow_type,
            task_queue=started.task_queue.name,
            memo=started.memo,
            history_length=len(events),
            status=WorkflowExecutionStatus.WORKFLOW_EXECUTION_STATUS_RUNNING,
        )

    async def describe_workflow_execution(self, request, **_):
        info = self._info(request.execution.workflow_id, *self._find(request.execution))
        return api.DescribeWorkflowExecutionResponse(workflow_execution_info=info)

    async def get_workflow_execution_history(self, request, **_):
        read = int(request.next_page_token or 0)
        event = self._find(request.execution)[1][read]
        return api.GetWorkflowExecutionHistoryResponse(
            history={"events": [event]}, next_page_token=b"%d" % (read + 1)
        )

    async def list_workflow_executions(self, request, **_):
        latest = ((run_id, *next(iter(each.items()))) for run_id, each in self.histories.items())
        infos = (self._info(run_id, id, history.events) for run_id, id, history in latest)
        found = [info for info in infos if f"'{info.type.name}'" in request.query]
        return api.ListWorkflowExecutionsResponse(executions=found)

    async def describe_task_queue(self, request, **_):
        return api.DescribeTaskQueueResponse()

    async def list_schedules(self, request, **_):
        return api.ListSchedulesResponse()
