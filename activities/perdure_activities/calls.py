"""Runs the user's code around a call of someone else's activity: its `input` and its `output`."""

from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from perdure_activities.error_text import Foreign
from perdure_activities.user_code import call
from perdure_activities.work import Work
from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, NotDone, PermanentError
from perdure_protocol.position import CallEnd
from perdure_protocol.records import explain
from perdure_protocol.results import Prepared, Result
from perdure_strategies.graph import nodes


class _Failed(Foreign):
    pass


class _FailedForGood(Foreign, PermanentError):
    pass


async def run(work: Work[Any], node: nodes.Activity, end: CallEnd | None) -> Result:
    if end is None:
        return await prepared(work, node, work.state())
    _raise_error(end)
    return work.finished(_with_output(work, node, end))


async def prepared(work: Work[Any], node: nodes.Activity, state: Any) -> Prepared:
    given = () if node.input is None else await call(node.input, state, ctx=work.ctx)
    try:
        arguments = to_jsonable_python(given if isinstance(given, tuple) else [given])
    except PydanticSerializationError as error:
        raise InvalidValue(f"its input is not JSON: {error}") from None
    if len(to_json(arguments)) > limits.PAYLOAD_BYTES:
        raise InvalidValue(f"its input is over {limits.PAYLOAD_BYTES // limits.MB} MB")
    return Prepared(arguments=arguments, fate=work.fate)


def effect_ended(work: Work[Any], node: nodes.EffectActivity, end: CallEnd) -> Result:
    """As with any effect, an error leaves a doubt unless it says that nothing was done."""
    if end.error is not None:
        did_nothing = end.error.type in (NotDone.__name__, *node.not_done)
        work.fate = "unknown" if not did_nothing else None if end.doubted else "not_done"
        _raise_error(end)
    try:
        return work.finished(_with_output(work, node, end), fate="done")
    except Exception as error:
        raise PermanentError(
            f"it did complete, but its result was not taken ({type(error).__name__}: {error}). "
            f"Mend its output= and run `perdure resume {work.attempt.run_id}`"
        ) from error


def _raise_error(end: CallEnd) -> None:
    if end.error is not None:
        raise (_FailedForGood if end.final else _Failed)(end.error)


def _with_output(work: Work[Any], node: nodes.Activity, end: CallEnd) -> Any:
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
