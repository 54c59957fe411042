"""Reads a tool's signature: what the model must supply, and what the run supplies."""

import inspect
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, cast, get_args, get_origin, get_type_hints

from pydantic import BaseModel, RootModel

from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_strategies.agents.tools import defining_function
from perdure_strategies.context import Context
from perdure_strategies.state.model import StateModel

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Signature:
    """A function's parameters, sorted by who fills them in.

    With `any_names`, it may take `**arguments`, as a tool with a JSON Schema of its own may.
    """

    def __init__(
        self, function: Callable[..., Any], state: type[BaseModel], *, any_names: bool = False
    ) -> None:
        self.function, self.defined = function, defining_function(function)
        self.is_async = inspect.iscoroutinefunction(self.defined)
        # A partial's keywords look like defaults, but a model must not override them.
        self._fixed = set(function.keywords if isinstance(function, partial) else ())
        parameters = {n: p for n, p in _parameters(function).items() if n not in self._fixed}
        self.hints = _hints(self.defined, parameters)
        self.context: str | None = None
        self.state: str | None = None
        self.others: dict[str, inspect.Parameter] = {}
        self.takes_rest = False
        for name, parameter in parameters.items():
            hint = self.hints.get(name)
            if parameter.kind is parameter.VAR_KEYWORD and any_names:
                self.takes_rest = True
            elif parameter.kind not in _BY_NAME:
                raise InvalidValue(
                    f"'{parameter}' cannot be passed by name. Name each parameter, or give the "
                    "tool a JSON Schema as parameters="
                )
            elif (get_origin(hint) or hint) is Context or (name == "ctx" and hint is None):
                self.context = name
            elif hint is state:
                self.state = name
            else:
                self.others[name] = parameter

    def takes(self, name: str) -> bool:
        """Whether the model may give an argument of that name."""
        if name in self.others or not self.takes_rest:
            return name in self.others
        return name not in (*self._fixed, *inspect.signature(self.defined).parameters.keys())

    def lacks(self, values: Mapping[str, Any] | set[str]) -> list[str]:
        """The parameters that have no default, and are not among `values`."""
        needed = (name for name, each in self.others.items() if each.default is each.empty)
        return [name for name in needed if name not in values]

    def call(self, values: Mapping[str, Any], ctx: Context[Any] | None, state: Any) -> Any:
        given = {name: value for name, value in values.items() if self.takes(name)}
        if self.context:
            given[self.context] = ctx
        if self.state:
            given[self.state] = state
        return self.function(**given)

    def result(self, stored: Json) -> Any:
        """Loads a tool's stored result as the type of this function's `result` parameter."""
        try:
            return loaded_as(self.hints.get("result", Any), stored)
        except InvalidValue as error:
            raise InvalidValue(f"the call's result does not fit `result`: {error}") from None

    def problems(self, known: set[str], deps: type | None) -> Iterator[str]:
        if inspect.isgeneratorfunction(self.defined) or inspect.isasyncgenfunction(self.defined):
            yield "it yields, so its body would not run as a part of the call. Return a value"
        for name in self.lacks(known):
            yield f"'{name}' is not one of the tool's arguments, or may be left out"
        if "self" in self.others and "self" not in self.hints:
            yield "it is a method with no instance. Take it from one, as in Shop().refund"
        wanted = next(iter(get_args(self.hints.get(self.context or ""))), Any)
        is_class = isinstance(wanted, type) and not getattr(wanted, "_is_protocol", wanted is Any)
        if is_class and isinstance(deps, type) and not issubclass(deps, wanted):
            yield f"it takes Context[{wanted.__name__}], but the deps are {deps.__name__}"


def loaded_as(kind: Any, result: Json) -> Any:
    """A tool's stored result as a value of that type. Raises InvalidValue."""
    return StateModel(RootModel[kind]).recheck(result).root


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if isinstance(function, partial):  # `update_wrapper` would hide what it has filled in.
        function = partial(function.func, *function.args, **function.keywords)
    try:
        return inspect.signature(function).parameters
    except ValueError as error:
        raise InvalidValue(f"its signature cannot be read ({error})") from None


def _hints(function: Callable[..., Any], names: Container[str]) -> dict[str, Any]:
    """Reads only those annotations. The class of a fixed `db` is often imported only for mypy."""
    inner, holder = inspect.unwrap(function), cast(Any, function)
    try:
        if not inspect.isclass(inner):
            written = {
                n: hint for n, hint in inspect.get_annotations(function).items() if n in names
            }
            holder = SimpleNamespace(__annotations__=written, __wrapped__=inner)
        return get_type_hints(holder, include_extras=True)
    except (NameError, TypeError) as error:
        raise InvalidValue(f"its annotations cannot be read ({error})") from None
