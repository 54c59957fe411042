"""Checks the arguments of a tool whose parameters are given as a JSON Schema."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import dotted
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.messages import ToolCall
from perdure_strategies.agents.parameters import docstring_of, told_to_the_model
from perdure_strategies.agents.signature import Signature

_PROBLEM_CHARS = 400


class SchemaArguments:
    """Like `Arguments`, but the function gets the model's JSON as it is, with no defaults."""

    model = None

    def __init__(self, signature: Signature, schema: object) -> None:
        # These are slow to import, and most tools need neither.
        from jsonschema import Draft202012Validator, SchemaError, validators
        from referencing import Registry

        if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
            raise InvalidValue('parameters= must be a JSON Schema with "type": "object"')
        self.schema: dict[str, Any] = {"type": "object", "properties": {}, **schema}
        checker = validators.validator_for(self.schema, default=Draft202012Validator)
        try:
            checker.check_schema(self.schema)
        except SchemaError as error:
            raise InvalidValue(f"parameters= is not a JSON Schema: {error.message}") from None
        # With an empty registry, a schema cannot make the worker fetch a URL.
        self._checker = checker(self.schema, registry=Registry())
        self._signature = signature
        self.names = list(self.schema["properties"])
        self.always_given = {*self.schema.get("required", ()), *signature.lacks(set())}
        self.description = (docstring_of(signature).description or "").strip()
        if strays := [name for name in self.names if not signature.takes(name)]:
            raise InvalidValue(
                f"parameters= has {', '.join(strays)}, which its function does not take. Add "
                "that, or **arguments"
            )

    def read(self, wanted: ToolCall) -> dict[str, Any] | None:
        return wanted.arguments

    def values(self, call: Call) -> dict[str, Any]:
        with told_to_the_model():
            self._check(call.arguments)
        return copy.deepcopy(call.arguments)

    def settle(self, call: Call, *, shown: bool) -> dict[str, Any]:
        return self.values(call)

    def are_as_shown(self, call: Call) -> bool:
        return True

    def amend(self, before: Call, edited: Call) -> None:
        self._check(edited.arguments)

    def _check(self, arguments: dict[str, Any]) -> None:
        if problem := next(self._problems(arguments), None):
            raise InvalidValue(problem[:_PROBLEM_CHARS])

    def _problems(self, arguments: dict[str, Any]) -> Iterator[str]:
        for error in self._checker.iter_errors(arguments):
            field = dotted(list(error.absolute_path))
            yield f"field '{field}': {error.message}" if field else error.message
        # A schema may allow what the function cannot take, and a TypeError would be a doubt.
        yield from (f"field '{name}' is missing" for name in self._signature.lacks(arguments))
        yield from (f"there is no field '{n}'" for n in arguments if not self._signature.takes(n))
