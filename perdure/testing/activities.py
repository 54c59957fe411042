"""Stands in for the workers of someone else's activities, with functions that a test gives."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from temporalio.exceptions import ApplicationError

from perdure.testing.execution import Activity
from perdure.testing.worker import Moment
from perdure_protocol.jobs import Call

Activities = Mapping[str, Callable[..., Any]]


async def serve_call(
    activity: Activity, call: Call, function: Callable[..., Any], crash: Moment | None = None
) -> None:
    """The function gets its arguments as JSON. After a crash, Temporal's timeout ends the call."""
    execution, result, error = activity.execution, None, None
    activity.tries += 1
    if crash in (None, "after"):
        try:
            result = function(*call.arguments)
            result = await result if inspect.isawaitable(result) else result
        except ApplicationError as raised:
            error = raised
        except Exception as raised:
            error = ApplicationError(str(raised), type=type(raised).__name__)
    if crash is not None:
        execution.time_out(activity)
    else:
        execution.end_call(activity, result, error)
