"""Validates a caller's run ids and inputs, and converts values to JSON."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_protocol.unicode_text import check_text, not_unicode

if TYPE_CHECKING:
    from perdure_strategies.graph.program import Program

Changes = Mapping[str, Any]


def checked_id(run_id: str) -> str:
    if not (0 < len(run_id) <= limits.ID_CHARS and run_id.isprintable()):
        raise InvalidValue(f"A run's id has 1 to {limits.ID_CHARS} printable characters.")
    return run_id


def as_json(value: Any) -> Json:
    try:
        plain = to_jsonable_python(dict(value) if isinstance(value, Mapping) else value)
    except UnicodeEncodeError as error:
        raise not_unicode(error, "A key of that value") from None
    except ValueError as error:
        if "depth exceeded" in str(error):
            raise InvalidValue(f"A value may be nested at most {limits.JSON_DEPTH} deep.") from None
        raise InvalidValue(f"That cannot be sent, as it is not JSON: {error}.") from None
    check_text(plain, "That value")
    return plain


def validated(program: "Program", input: BaseModel | Mapping[str, Any]) -> Json:
    model = program.models[""]
    given = None if isinstance(input, model.cls) or model.takes_objects else as_json(input)
    try:
        return model.enter(input) if given is None else model.accept(given)
    except InvalidValue as error:
        raise InvalidValue(f"The input is not a valid {model.cls.__name__}: {error}.") from None


def can_recheck(program: "Program", value: Json) -> bool:
    """Whether the state's validators accept an input that they have made."""
    try:
        if program.models[""].has_validators:
            program.models[""].recheck(value)
    except InvalidValue:
        return False
    return True
