"""Decodes the payloads of one execution's history, each in the context in which it was written."""

import copy
from collections.abc import Sequence

from temporalio.api.common.v1 import Payload
from temporalio.api.failure.v1 import Failure
from temporalio.api.history.v1 import HistoryEvent
from temporalio.converter import (
    ActivitySerializationContext,
    DataConverter,
    SerializationContext,
    WorkflowSerializationContext,
)

from perdure_workflows.temporal.payloads import decoding, unconverted


class Decoder:
    """An activity is named by the id of the event that scheduled it. 0 means the workflow."""

    def __init__(self, converter: DataConverter, namespace: str, run_id: str) -> None:
        self._converter, self._unconverted = converter, unconverted(converter)
        self._namespace, self._run_id, self._workflow_type = namespace, run_id, ""
        self._contexts: dict[int, SerializationContext] = {
            0: WorkflowSerializationContext(namespace=namespace, workflow_id=run_id)
        }

    def copy(self) -> "Decoder":
        other = copy.copy(self)
        other._contexts = dict(self._contexts)
        return other

    def note(self, event: HistoryEvent) -> None:
        """Learns the contexts from the events. Call it for each, before decoding that one."""
        if event.HasField("workflow_execution_started_event_attributes"):
            started = event.workflow_execution_started_event_attributes
            self._workflow_type = started.workflow_type.name
        elif event.HasField("activity_task_scheduled_event_attributes"):
            scheduled = event.activity_task_scheduled_event_attributes
            self._contexts[event.event_id] = ActivitySerializationContext(
                namespace=self._namespace,
                workflow_id=self._run_id,
                workflow_type=self._workflow_type,
                activity_id=scheduled.activity_id,
                activity_type=scheduled.activity_type.name,
                activity_task_queue=scheduled.task_queue.name,
                is_local=False,
            )

    async def payloads(self, payloads: Sequence[Payload], activity: int = 0) -> list[Payload]:
        with decoding(self._run_id):
            return await self._unconverted.with_context(self._context(activity)).decode(payloads)

    async def failure(self, failure: Failure, activity: int) -> BaseException:
        with decoding(self._run_id):
            converter = self._converter.with_context(self._context(activity))
            return await converter.decode_failure(failure)

    def _context(self, activity: int) -> SerializationContext:
        return self._contexts.get(activity, self._contexts[0])
