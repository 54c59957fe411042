"""Validates values early by a manifest's schemas. Users' own validators run later, on a worker."""

from perdure_protocol.errors import InvalidValue
from perdure_protocol.patches import overlay
from perdure_protocol.records import Json, dotted


def check_value(value: Json, schema: Json, what: str) -> None:
    from jsonschema import Draft202012Validator, exceptions  # It takes 0.1 s to import.
    from referencing import Registry

    try:
        validator = Draft202012Validator(schema, registry=Registry())  # Never fetch a $ref.
        error = exceptions.best_match(validator.iter_errors(value))
        fields = [] if schema.get("additionalProperties") else list(schema.get("properties", ()))
    except Exception:  # Such as a pattern that only pydantic can read. Leave it to the worker.
        return
    if error is not None:
        place = f"field '{dotted(list(error.absolute_path))}': " if error.absolute_path else ""
        raise InvalidValue(f"{what} is not valid: {place}{error.message[:300]}.")
    if fields and isinstance(value, dict):
        for name in value.keys() - fields:
            raise InvalidValue(
                f"{what} is not valid: there is no field '{name[:100]}'. The fields are: "
                f"{', '.join(fields)}."
            )


def check_changes(state: Json, changes: dict[str, Json], schema: Json, what: str) -> Json:
    """Returns the changed state. Only the changed fields are validated."""
    changed = overlay(state, changes)
    touched = {field: changed[field] for name in changes if (field := name.partition(".")[0])}
    if "$ref" in schema:  # A model that contains itself.
        schema = schema | schema["$defs"][schema["$ref"].rpartition("/")[2]]
    check_value(touched, {k: v for k, v in schema.items() if k not in ("required", "$ref")}, what)
    return changed
