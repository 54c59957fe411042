"""Reads a tool's signature: what the model must supply, and what the run supplies."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import docstring_parser
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PydanticUserError,
    RootModel,
    create_model,
)
from pydantic.json_schema import GenerateJsonSchema

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, digest
from perdure_strategies.agents.calls import Call
from perdure_strategies.agents.tools import ToolError
from perdure_strategies.context import Context
from perdure_strategies.state.model import StateModel
from perdure_strategies.state.unset import mark_unset, unset_in, values_of
from perdure_strategies.state.values import equal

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
        kind = self.hints.get("result", Any)
        return StateModel(RootModel[kind]).recheck(stored).root  # type: ignore[valid-type]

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
        self._tool = getattr(signature.function, "__name__", "")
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
        docstring = docstring_parser.parse(inspect.getdoc(signature.function) or "")
        self.description = (docstring.description or "").strip()
        for documented in docstring.params:
            if documented.description and documented.arg_name in self.names:
                about = self.schema["properties"][documented.arg_name]
                about.setdefault("description", documented.description)

    def values(self, call: Call) -> dict[str, Any]:
        """What the function is given. Settled arguments are not validated again."""
        with _told_to_the_model():
            return self._by_name(self._read(call))

    def settle(self, call: Call, *, shown: bool) -> dict[str, Any]:
        """Validates a call's arguments, and stores the result if it is to be `shown` or could
        come out otherwise another time. Returns what the function is given."""
        with _told_to_the_model():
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


def _field_for(name: str) -> str:
    """A tool is free to call a parameter `json` or `_id`, which a model's field cannot be."""
    return f"arg_{name}" if hasattr(BaseModel, name) or name.startswith(("_", "model_")) else name


@contextmanager
def _told_to_the_model() -> Iterator[None]:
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
