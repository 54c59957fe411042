"""Reads a tool's signature: what the model must supply, and what the run supplies."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    create_model,
)
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, explain
from perdure_strategies.agents.tools import ToolError
from perdure_strategies.context import Context

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Signature:
    """A function's parameters, sorted by who fills them in."""

    def __init__(self, function: Callable[..., Any], state: type[BaseModel]) -> None:
        self.function = function
        self.is_async = inspect.iscoroutinefunction(function)
        try:
            self.hints = get_type_hints(function, include_extras=True)
        except (NameError, TypeError) as error:
            raise InvalidValue(f"its annotations cannot be read ({error})") from None
        self.context: str | None = None
        self.state: str | None = None
        self.others: dict[str, inspect.Parameter] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            hint = self.hints.get(name)
            if parameter.kind not in _BY_NAME:
                raise InvalidValue(f"'{parameter}' cannot be passed by name. Name each parameter")
            if (get_origin(hint) or hint) is Context or (name == "ctx" and hint is None):
                self.context = name
            elif hint is state:
                self.state = name
            else:
                self.others[name] = parameter

    def call(self, values: Mapping[str, Any], ctx: Context[Any] | None, state: Any) -> Any:
        given = {name: values[name] for name in self.others if name in values}
        if self.context:
            given[self.context] = ctx
        if self.state:
            given[self.state] = state
        return self.function(**given)

    def result(self, stored: Json) -> Any:
        """Loads a tool's stored result as the type of this function's `result` parameter."""
        return TypeAdapter(self.hints.get("result", Any)).validate_json(to_json(stored))

    def problems(self, known: set[str], deps: type | None) -> Iterator[str]:
        if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
            yield "it yields, so its body would not run as a part of the call. Return a value"
        for name, parameter in self.others.items():
            if name not in known and parameter.default is parameter.empty:
                yield f"'{name}' is not one of the tool's arguments"
        wanted = next(iter(get_args(self.hints.get(self.context or ""))), Any)
        is_class = isinstance(wanted, type) and not getattr(wanted, "_is_protocol", wanted is Any)
        if is_class and isinstance(deps, type) and not issubclass(deps, wanted):
            yield f"it takes Context[{wanted.__name__}], but the deps are {deps.__name__}"


class Arguments:
    """The parameters that the model fills in: their schema, and a check of what it sent."""

    def __init__(self, signature: Signature) -> None:
        self.names = list(signature.others)
        # Numbered fields with aliases leave a tool free to call a parameter `json` or `schema`.
        fields: dict[str, Any] = {
            f"field_{number}": (
                Annotated[signature.hints.get(name, Any), Field(alias=name)],
                ... if parameter.default is parameter.empty else parameter.default,
            )
            for number, (name, parameter) in enumerate(signature.others.items())
        }
        try:
            self._model = create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
            self.schema = schema_of(self._model)
        except PydanticUserError:
            raise InvalidValue(
                "a parameter has a type that JSON cannot hold. Pass live objects in ctx.deps"
            ) from None
        docstring = docstring_parser.parse(inspect.getdoc(signature.function) or "")
        self.description = (docstring.description or "").strip()
        for documented in docstring.params:
            if documented.description and documented.arg_name in self.names:
                about = self.schema["properties"][documented.arg_name]
                about.setdefault("description", documented.description)

    def parse(self, arguments: Mapping[str, Json]) -> dict[str, Any]:
        try:
            parsed = self._model.model_validate_json(to_json(arguments))
        except ValidationError as error:
            raise ToolError(f"The arguments are not valid: {explain(error)}.") from None
        return {name: value for name, (_, value) in zip(self.names, parsed, strict=True)}

    def with_defaults(self, arguments: Mapping[str, Json]) -> dict[str, Json]:
        """The arguments with defaults filled in, so an approver sees them all and may edit them."""
        return {
            name: arguments[name] if name in arguments else about["default"]
            for name, about in self.schema["properties"].items()
            if name in arguments or "default" in about
        }


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def schema_of(model: type[BaseModel]) -> dict[str, Any]:
    """A JSON Schema without the titles, which only repeat names and cost tokens."""
    schema = model.model_json_schema(schema_generator=_WithoutTitles)
    schema.pop("title", None)
    return schema
