"""Waits until a run has read a message, and has done all that it can do after it."""

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_workflows.runs.log_and_state import state_at
from perdure_workflows.runs.reading import Reader
from perdure_workflows.runs.views import Status


async def state_after(reader: Reader, message: str, every: float) -> Json | Status:
    """The state at the run's first rest after it, or the status of a run that stopped short.

    Raises InvalidValue if the run refuses the message, or ends without reading it.
    """
    seen = False
    async for view in reader.rests(every):
        status, verdict = view.status(), view.verdict(message)
        seen |= verdict is not None  # A busy run forgets old verdicts.
        if status.status == "blocked" or (status.closed and status.status != "completed"):
            return status
        if verdict and verdict.outcome == "refused":
            raise InvalidValue(verdict.reason)
        if status.closed and not seen:
            raise InvalidValue(f"Run {status.id} ended before it read the message.")
        unread = any(queued.id == message for queued in view.run.inbox)
        if seen and not unread and status.status != "paused":
            break
    return await state_at(view, None)
