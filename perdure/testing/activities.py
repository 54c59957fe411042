"""Stands in for the workers of someone else's activities, with functions that a test gives."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from itertools import chain, repeat
from typing import Any

from temporalio.contrib.pydantic import pydantic_data_converter
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from perdure.testing.execution import Activity
from perdure.testing.worker import Moment
from perdure_protocol.jobs import Call

Activities = Mapping[str, Callable[..., Any]]
_CONVERTER = pydantic_data_converter.payload_converter


async def serve_call(
    activity: Activity, call: Call, function: Callable[..., Any], crash: Moment | None = None
) -> None:
    """After a crash, Temporal's timeout ends the call."""
    execution, result, error = activity.execution, None, None
    activity.tries += 1
    if crash in (None, "after"):
        try:
            result = await _run(function, call, execution.run_id)
        except ApplicationError as raised:
            error = raised
        except Exception as raised:
            error = ApplicationError(str(raised), type=type(raised).__name__)
    if crash is not None:
        execution.time_out(activity)
    else:
        execution.end_call(activity, result, error)


async def _run(function: Callable[..., Any], call: Call, run_id: str) -> object:
    """As a worker would: in an activity's context, with arguments of the function's own types."""
    environment = ActivityEnvironment()
    environment.info = dataclasses.replace(
        environment.info,
        activity_type=call.activity.name,
        task_queue=call.activity.task_queue,
        workflow_id=run_id,
    )
    types = chain(_types_of(function), repeat(Any))
    arguments = [_passed(value, next(types)) for value in call.arguments]
    result = environment.run(function, *arguments)
    result = await result if inspect.isawaitable(result) else result
    return _passed(result, Any)


def _passed(value: object, type: Any) -> Any:
    return _CONVERTER.from_payload(_CONVERTER.to_payload(value), type)


def _types_of(function: Callable[..., Any]) -> list[Any]:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    return [Any if each.annotation is each.empty else each.annotation for each in parameters]
