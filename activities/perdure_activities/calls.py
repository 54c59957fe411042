"""Runs the user's code around a call of someone else's activity: its `input` and its `output`."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json, to_jsonable_python

from perdure_activities.error_text import Foreign
from perdure_activities.user_code import call
from perdure_activities.work import Work
from perdure_protocol import limits, stored_names
from perdure_protocol.errors import Fail, InvalidValue, NotDone, PermanentError
from perdure_protocol.position import CallEnd, NodeError
from perdure_protocol.records import deeper_than, explain
from perdure_protocol.results import Prepared, Result
from perdure_strategies.graph import nodes

_UNDECODED = "Failed decoding arguments"


class _Failed(Foreign):
    pass


class _FailedForGood(Foreign, PermanentError):
    pass


async def run(work: Work[Any], node: nodes.Activity, end: CallEnd | None) -> Result:
    if end is None or end.activity != node.activity:  # A deploy may have changed it since.
        return await prepared(work, node.input, work.state())
    if end.error is not None:
        raise _failure(work, end, end.error)
    return work.finished(with_output(work, node, end))


async def prepared(work: Work[Any], input: nodes.Function | None, state: Any) -> Prepared:
    given = () if input is None else await call(input, state, ctx=work.ctx)
    try:
        arguments = to_jsonable_python(given if isinstance(given, tuple) else [given])
        size = len(to_json(arguments))
    except ValueError as error:
        raise InvalidValue(f"its input is not JSON: {error}") from None
    if size > limits.PAYLOAD_BYTES or deeper_than(arguments, limits.JSON_DEPTH):
        raise InvalidValue(
            f"its input is over {limits.PAYLOAD_BYTES // limits.MB} MB, or is nested over "
            f"{limits.JSON_DEPTH} deep"
        )
    return Prepared(arguments=arguments, fate=work.fate)


def effect_ended(work: Work[Any], end: CallEnd) -> Result:
    node = work.node
    if end.error is not None:
        raise failure_of_effect(work, end)
    if not isinstance(node, nodes.Activity) or node.activity != end.activity:
        raise InvalidValue(f"the result is of '{end.activity}', which the node no longer calls")
    try:
        return work.finished(with_output(work, node, end), fate="done")
    except Fail as fail:  # From an effect, that would say that it did not happen.
        raise InvalidValue(f"it raised Fail({fail.reason!r}). Use an edge with when=") from None


def failure_of_effect(work: Work[Any], end: CallEnd) -> Foreign:
    """As with any effect or undo, an error leaves a doubt unless it says that nothing was done."""
    node, error = work.node, end.error
    assert error is not None
    same = isinstance(node, nodes.EffectActivity) and end.activity in (
        node.activity,
        node.undo_activity,
    )
    declared = error.type in (NotDone.__name__, *(node.not_done if same else ()))
    if declared or _never_began(end, error):
        work.fate = None if end.doubted else "not_done"
    else:
        work.fate = "unknown"
    return _failure(work, end, error)


def was_raised(failure: Foreign) -> bool:
    """False if the call was only cut off, and so may still be at work."""
    return failure.error.type not in ("TimeoutError", "CancelledError")


def _never_began(end: CallEnd, error: NodeError) -> bool:
    """How Temporal's Python SDK says that a worker lacks the activity, or cannot read its input."""
    if error.type == "NotFoundError":
        named = error.message.startswith(f"Activity function {end.activity} for workflow ")
        return named and "is not registered on this worker" in error.message
    return error.type == "ApplicationError" and error.message.startswith(_UNDECODED)


def _failure(work: Work[Any], end: CallEnd, error: NodeError) -> Foreign:
    if stored_names.ENCRYPTED_ENCODING.decode() in error.message:
        message = (
            f"the worker of '{end.activity}' cannot read encrypted arguments. Give "
            f"'{work.ctx.node}' encrypt=False, or give that worker Perdure's codec and keys"
        )
        return _FailedForGood(error.model_copy(update={"message": message}))
    return (_FailedForGood if end.final else _Failed)(error)


def with_output(work: Work[Any], node: nodes.Activity, end: CallEnd) -> Any:
    state, result = work.state(), end.value
    if node.output is None:
        return state
    if end.unreadable:
        raise InvalidValue(f"its result cannot be read: {end.unreadable}")
    if node.returns is not None:
        try:
            result = TypeAdapter(node.returns).validate_json(to_json(result))
        except ValidationError as error:
            raise InvalidValue(f"its result does not fit returns=: {explain(error)}") from None
    node.output(state, result)
    return state
