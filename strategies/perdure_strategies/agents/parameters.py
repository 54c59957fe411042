"""Turns a tool's signature into a schema for its model, and validates what the model sends."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Annotated, Any

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, create_model
from pydantic.json_schema import GenerateJsonSchema

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import digest
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.decimals import Decimals
from perdure_strategies.agents.messages import Function, ToolCall
from perdure_strategies.agents.signature import Signature
from perdure_strategies.agents.tools import ToolError
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.unset import mark_unset, unset_in, values_of
from perdure_strategies.state.values import equal


class Arguments:
    """The parameters that the model fills in: their schema, and a check of what it sent."""

    def __init__(self, signature: Signature) -> None:
        self.names = list(signature.others)
        self.always_given = set(self.names)
        self._tool = getattr(signature.defined, "__name__", "")
        self._fields = {name: _field_for(name) for name in self.names}
        fields: dict[str, Any] = {
            self._fields[name]: (
                Annotated[signature.hints.get(name, Any), Field(alias=name)],
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for name, parameter in signature.others.items()
        }
        try:
            cls = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = schema_of(cls)
        except PydanticUserError:
            raise InvalidValue(
                "a parameter has a type that JSON cannot hold. Pass live objects in ctx.deps"
            ) from None
        self.model: StateModel[Any] = StateModel(cls)
        docstring = docstring_of(signature)
        self.description = (docstring.description or "").strip()
        for documented in docstring.params:
            if documented.description and documented.arg_name in self.names:
                about = self.schema["properties"][documented.arg_name]
                about.setdefault("description", documented.description)

    def read(self, wanted: ToolCall) -> dict[str, Any] | None:
        """The arguments that the model wrote, with every digit of a `Decimal`."""
        exact = Function(arguments=self._decimals.quoted(wanted.function.arguments))
        return ToolCall(function=exact).arguments

    @cached_property
    def _decimals(self) -> Decimals:
        return Decimals(self.model.cls)

    def values(self, call: Call) -> dict[str, Any]:
        """What the function is given. Settled arguments are not validated again."""
        with told_to_the_model():
            return self._by_name(self._read(call))

    def settle(self, call: Call, *, shown: bool) -> dict[str, Any]:
        """Validates a call's arguments, and stores the result if it is to be `shown` or could
        come out otherwise another time. Returns what the function is given."""
        with told_to_the_model():
            parsed = self.model.validate(call.arguments)
        if shown or self.model.has_validators or not self._reads_as(call, parsed):
            self._store(call, parsed)
        return self._by_name(parsed)

    def are_as_shown(self, call: Call) -> bool:
        """Whether the tool would get the values that an approver saw. If not, it settles them.

        They can differ if a deploy has changed the tool's types or defaults since.
        """
        now, was_edited = call.model_copy(), call.was_edited
        with suppress(InvalidValue):  # The tool's own node tells the model.
            self._store(now, self._read(call))
        if now.arguments == call.arguments:
            return True
        call.arguments, call.settled, call.unset = now.arguments, now.settled, now.unset
        call.asked = call.asked if was_edited else digest(call.arguments)
        return False

    def amend(self, before: Call, edited: Call) -> None:
        """Settles an approver's edit. Raises InvalidValue."""
        if before.settled:
            parsed = self.model.amended(before.arguments, edited.arguments)
        else:
            parsed = self.model.validate(edited.arguments)
        old = values_of(self.model.load(before.arguments), before.unset) if before.unset else {}
        new = values_of(parsed, before.unset)
        mark_unset(parsed, [name for name in new if name in old and equal(new[name], old[name])])
        self._store(edited, parsed)

    def _read(self, call: Call) -> BaseModel:
        parsed: BaseModel = (self.model.load if call.settled else self.model.validate)(
            call.arguments
        )
        mark_unset(parsed, call.unset)
        return parsed

    def _reads_as(self, call: Call, parsed: BaseModel) -> bool:
        """Whether the call's arguments, as they stand, are those values."""
        try:
            return equal(self.model.load(call.arguments), parsed)
        except InvalidValue:
            return False

    def _store(self, call: Call, parsed: BaseModel) -> None:
        if (exact := self.model.exactly(parsed)) is not None:
            call.arguments = {
                name: exact.get(name, exact.get(f)) for name, f in self._fields.items()
            }
            call.settled = self.model.has_validators
            call.unset = [name for name in unset_in(parsed) if "." in name]
            return
        # They hold a secret, or a live object that a validator must make at each attempt.
        properties = self.schema["properties"].items()
        defaults = {name: about["default"] for name, about in properties if "default" in about}
        given = defaults | call.arguments
        call.arguments = {name: given[name] for name in self.names if name in given}
        if not self._reads_as(call, parsed):
            self.model.warn(
                f"The arguments of tool '{self._tool}' cannot be stored as they were validated. An "
                "approver sees them as the model gave them, and each attempt validates them anew."
            )

    def _by_name(self, parsed: BaseModel) -> dict[str, Any]:
        return {name: getattr(parsed, field) for name, field in self._fields.items()}


def docstring_of(signature: Signature) -> docstring_parser.Docstring:
    function = signature.function
    # A partial has the docstring of `partial` itself, and a callable object that of its class.
    own = None if isinstance(function, partial) else inspect.getdoc(function)
    return docstring_parser.parse(own or inspect.getdoc(signature.defined) or "")


def _field_for(name: str) -> str:
    """A tool is free to call a parameter `json` or `_id`, which a model's field cannot be."""
    return f"arg_{name}" if hasattr(BaseModel, name) or name.startswith(("_", "model_")) else name


@contextmanager
def told_to_the_model() -> Iterator[None]:
    try:
        yield
    except InvalidValue as error:
        raise ToolError(f"The arguments are not valid: {error}.") from None


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """A JSON Schema without the titles, which only repeat names and cost tokens."""
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return schema
