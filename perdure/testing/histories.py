"""What every workflow of the fake server has: an id, a real history, and a way to close."""

from collections.abc import Callable, Sequence
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent


class Workflow:
    def __init__(
        self,
        id: str,
        workflow_id: str,
        kind: str,
        arguments: Sequence[Payload],
        clock: Callable[[], int],
    ) -> None:
        self.id, self.workflow_id, self.kind, self._clock = id, workflow_id, kind, clock
        self.history: list[HistoryEvent] = []
        self.timers: list[int] = []
        self.memo: dict[str, Payload] = {}
        self.open = True
        self._write(
            "workflow_execution_started",
            workflow_type={"name": kind},
            input={"payloads": arguments},
        )

    @property
    def status(self) -> str:
        """As Temporal's enum has it, such as TIMED_OUT."""
        last = self.history[-1].WhichOneof("attributes") or ""
        closing = last.removeprefix("workflow_execution_").removesuffix("_event_attributes")
        return "RUNNING" if self.open else closing.upper()

    def signal(self, name: str, arguments: Sequence[Payload]) -> None:
        self._write("workflow_execution_signaled", signal_name=name, input={"payloads": arguments})

    def fire_timers(self) -> None:
        """A workflow that no worker runs has only one timer, its timeout."""
        if self.timers and min(self.timers) <= self._clock():
            self.close("workflow_execution_timed_out")

    def close(self, kind: str, **attributes: Any) -> None:
        self.open, self.timers = False, []
        self._write(kind, **attributes)

    def _write_task(self) -> None:
        self._write("workflow_task_started", identity="")
        self._write("workflow_task_completed", identity="")

    def _write(self, kind: str, **attributes: Any) -> HistoryEvent:
        seconds, ms = divmod(self._clock(), 1000)
        fields: dict[str, Any] = {
            "event_id": len(self.history) + 1,
            "event_time": {"seconds": seconds, "nanos": ms * 1_000_000},
            f"{kind}_event_attributes": attributes,
        }
        self.history.append(HistoryEvent(**fields))
        return self.history[-1]
