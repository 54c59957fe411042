"""Keeps every digit of a number that a model wrote for a `Decimal`.

Pydantic reads a JSON number as a float first. It reads a string exactly, so the number is quoted.
"""

import json
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema

from perdure_protocol.records import Json

_DECIMAL = "perdure-decimal"


class _Marking(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> dict[str, Any]:
        return {"type": _DECIMAL}


class Decimals:
    """Knows where a class has its decimals."""

    def __init__(self, model: type[BaseModel]) -> None:
        self._schema = model.model_json_schema(schema_generator=_Marking)
        self._has_any = _DECIMAL in str(self._schema)

    def quoted(self, text: str) -> str:
        """The same JSON, with those numbers as strings. Text that is not JSON stays as it is."""
        if not self._has_any:
            return text
        try:
            return json.dumps(self._quoted(json.loads(text, parse_float=Decimal), [self._schema]))
        except (ValueError, ArithmeticError, RecursionError):
            return text

    def _quoted(self, value: Json, schemas: list[Json]) -> Json:
        options = [option for schema in schemas for option in self._options(schema)]
        if isinstance(value, Decimal):
            kinds = {str(option.get("type")) for option in options}
            # Where a float or a string would do as well, quotes would change which it becomes.
            is_decimal = _DECIMAL in kinds and not kinds & {"number", "string"}
            return str(value) if is_decimal else float(value)
        if isinstance(value, dict):
            return {k: self._quoted(v, [_field(o, k) for o in options]) for k, v in value.items()}
        if isinstance(value, list):
            return [self._quoted(v, [_item(o, n) for o in options]) for n, v in enumerate(value)]
        return value

    def _options(self, schema: Json) -> Iterator[dict[str, Any]]:
        if not isinstance(schema, dict):
            return
        if "$ref" in schema:
            yield from self._options(self._schema["$defs"].get(schema["$ref"].rpartition("/")[2]))
        for option in (*schema.get("anyOf", ()), *schema.get("oneOf", ())):
            yield from self._options(option)
        yield schema


def _field(schema: dict[str, Any], name: str) -> Json:
    others = next(iter(schema.get("patternProperties", {}).values()), None)
    return schema.get("properties", {}).get(name, others or schema.get("additionalProperties"))


def _item(schema: dict[str, Any], index: int) -> Json:
    fixed = schema.get("prefixItems", ())
    return fixed[index] if index < len(fixed) else schema.get("items")
