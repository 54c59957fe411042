"""Turns the finished calls of a reply into the request that tells the model of them."""

import json
from collections.abc import Iterator, Sequence

from pydantic_ai.messages import (
    ModelMessage,
    ModelRequest,
    ModelRequestPart,
    ModelResponse,
    ToolAvailabilityDeltaPart,
    ToolCallPart,
    ToolReturnPart,
    UserPromptPart,
)

from perdure.adapters.pydantic_ai import stored
from perdure.adapters.pydantic_ai.state import Progress, ReplyCall

_DROPPED = "This output was not used, since a call did not go as asked. Read the other results."
_OF_A_CALL = ToolReturnPart | ToolAvailabilityDeltaPart


def request_for(calls: Sequence[ReplyCall], dropped: Sequence[ToolCallPart]) -> ModelRequest:
    """`dropped` are the reply's outputs that are not to be used."""
    parts = [part for call in calls for part in _parts(call)]
    parts += [
        ToolReturnPart(part.tool_name, _DROPPED, part.tool_call_id, outcome="skipped")
        for part in dropped
    ]
    return _results_first(parts)


def followed_by(messages: list[ModelMessage], request: ModelRequest) -> list[ModelMessage]:
    """If an output was refused after the calls had run, one request tells of both."""
    if messages and isinstance(last := messages[-1], ModelRequest):
        return [*messages[:-1], _results_first([*last.parts, *request.parts])]
    return [*messages, request]


def outputs_of(reply: ModelResponse, calls: Sequence[ReplyCall]) -> list[ToolCallPart]:
    ids = {call.id for call in calls}
    return [part for part in reply.tool_calls if part.tool_call_id not in ids]


def went_as_asked(calls: Sequence[ReplyCall]) -> bool:
    """An output in the same reply was written before the model knew."""
    results = (p for call in calls for p in _parts(call) if isinstance(p, ToolReturnPart))
    return all(part.outcome == "success" for part in results) and not any(c.edited for c in calls)


def collect(progress: Progress) -> None:
    """Moves what the calls used and enqueued into the run's own account, and forgets the calls."""
    usage = stored.load_usage(progress.usage)
    for call in progress.calls:
        if call.outcome is not None:
            usage.incr(stored.load_usage(call.outcome.usage))
            progress.queued += call.outcome.queued
        elif call.error is None:
            usage.tool_calls += 1
    progress.usage, progress.calls = stored.dump_usage(usage), []


def count_retries(retries: dict[str, int], request: ModelRequest) -> None:
    """As in the framework, a success clears a tool's count, unless it also failed in that step."""
    results = [part for part in request.parts if isinstance(part, ToolReturnPart)]
    for part in results:
        if part.outcome == "success":
            retries.pop(part.tool_name, None)
    for part in results:
        if part.retry is not None and part.retry.attempt is not None:
            retries[part.tool_name] = part.retry.attempt


def _parts(call: ReplyCall) -> Iterator[ModelRequestPart]:
    if call.outcome is not None:
        [request] = stored.load([call.outcome.request])
        assert isinstance(request, ModelRequest)
        # The tool may have been renamed, or the outcome be kept from an earlier reply.
        for part in request.parts:
            if isinstance(part, _OF_A_CALL):
                part.tool_call_id = call.id
            if type(part) is ToolReturnPart:
                part.tool_name = call.tool
            yield part
    elif call.error is not None:
        yield ToolReturnPart(call.tool, call.error, call.id, outcome="denied")
    else:
        yield ToolReturnPart(call.tool, "Done." if call.result is None else call.result, call.id)
    if call.edited:
        arguments = json.dumps(call.arguments, ensure_ascii=False)
        yield UserPromptPart(f"A reviewer changed the arguments of call {call.id} to {arguments}.")


def _results_first(parts: list[ModelRequestPart]) -> ModelRequest:
    return ModelRequest(sorted(parts, key=lambda part: not isinstance(part, _OF_A_CALL)))
