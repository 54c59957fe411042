"""Validates values by a manifest's schemas, which needs none of the user's code."""

from collections.abc import Iterable

from perdure_protocol.errors import InvalidValue
from perdure_protocol.normal_form import own_part
from perdure_protocol.patches import overlay
from perdure_protocol.records import Json, dotted
from perdure_protocol.supersteps import CONTEXT, GOTO

_KINDS_NAMED = 10


def check_value(value: Json, schema: Json, what: str) -> None:
    check_any(value, [schema], what)


def check_any(value: Json, schemas: Iterable[Json], what: str) -> None:
    """Raises unless the value fits one of the schemas, and then says what each kind lacks."""
    problems: dict[tuple[str, str], None] = {}
    for kind in (kind for schema in schemas for kind in kinds(schema)):
        if (problem := _problem(value, kind)) is None:
            return
        problems[kind.get("title") or kind.get("type") or "another kind", problem] = None
    if len(problems) == 1:
        [(_, problem)] = problems
        raise InvalidValue(f"{what} is not valid: {problem}.")
    if problems:
        lacks = [f"As {name}: {problem}." for name, problem in list(problems)[:_KINDS_NAMED]]
        more = len(problems) - len(lacks)
        lacks += [f"Nor is it any of {more} more."] if more else []
        raise InvalidValue(f"{what} is none of the kinds that the run takes. {' '.join(lacks)}")


def check_answer(value: Json, schema: Json) -> None:
    """Takes a union whole, since a worker lets an answer have fields that its model lacks."""
    if (problem := _problem(value, schema)) is not None:
        raise InvalidValue(f"The answer is not valid: {problem}.")


def kinds(schema: Json) -> list[Json]:
    """The schema of each member of a union. Any other schema is its own only kind."""
    if not isinstance(schema, dict):
        return [schema]
    defs, members = schema.get("$defs", {}), schema.get("anyOf") or schema.get("oneOf") or [schema]
    found = (defs.get(each.get("$ref", "").rpartition("/")[2], each) for each in members)
    return [each | {"$defs": defs} for each in found]


def _problem(value: Json, schema: Json) -> str | None:
    from jsonschema import Draft202012Validator, exceptions  # It takes 0.1 s to import.
    from referencing import Registry

    try:
        validator = Draft202012Validator(schema, registry=Registry())  # Never fetch a $ref.
        error = exceptions.best_match(validator.iter_errors(value))
        fields = None if schema.get("additionalProperties") else schema.get("properties")
    except Exception:  # Such as a pattern that only pydantic can read. Leave it to the worker.
        return None
    if error is not None:
        place = f"field '{dotted(list(error.absolute_path))}': " if error.absolute_path else ""
        return f"{place}{error.message[:300]}"
    if fields is not None and isinstance(value, dict):
        for name in value.keys() - fields - {GOTO, CONTEXT}:
            mend = f"The fields are: {', '.join(fields) or 'none'}"
            if own_part(schema)[0] == "AdaptedCall":  # Its other fields are not for people.
                mend = 'Give what the tool returned as `result`, as in {"result": "re_1"}'
            return f"there is no field '{name[:100]}'. {mend}"
    return None


def check_changes(state: Json, changes: dict[str, Json], schema: Json, what: str) -> Json:
    """Returns the changed state. Only the changed fields are validated."""
    changed = overlay(state, changes)
    touched = {field: changed[field] for name in changes if (field := name.partition(".")[0])}
    if "$ref" in schema:  # A model that contains itself.
        schema = schema | schema["$defs"][schema["$ref"].rpartition("/")[2]]
    check_value(touched, {k: v for k, v in schema.items() if k not in ("required", "$ref")}, what)
    return changed
