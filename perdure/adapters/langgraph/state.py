"""Makes the class that stands for a graph's state in Perdure, and the model that stores it."""

import dataclasses
import uuid
import warnings
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

from langgraph.types import Command
from pydantic import BaseModel, ConfigDict
from pydantic_core import to_jsonable_python

from perdure.adapters.langgraph.fields import ROOT, Fields, as_messages
from perdure_protocol.errors import InvalidValue
from perdure_protocol.patches import same
from perdure_protocol.records import Json
from perdure_protocol.supersteps import CONTEXT, PLAN, Plan, plan_of, values_of, with_plan
from perdure_strategies.graph.framework import SuperstepState, Values
from perdure_strategies.state import values as python_values
from perdure_strategies.state.model import Lent, StateModel
from perdure_strategies.state.paging import Spare
from perdure_strategies.state.whole import Origin


class GraphState(SuperstepState):
    """Each field that has a value is an attribute and an item. `dict(state)` gives them all.

    It is for reading. To make one is to give the graph that input.
    """

    model_config = ConfigDict(extra="allow")
    __perdure_model__: ClassVar["GraphModel"]

    def __init__(self, /, **input: Any) -> None:
        super().__init__()
        self.__perdure_model__.fill(self, self.__perdure_model__.enter(input), eagerly=True)

    def __getattr__(self, name: str) -> Any:
        private = object.__getattribute__(self, "__pydantic_private__") or {}
        if name in private:
            return private[name]
        if name in private.get("_values", ()):
            return self[name]
        raise AttributeError(f"{type(self).__name__} has no value for '{name}'")

    def __getitem__(self, name: str) -> Any:
        read = self.__pydantic_extra__
        assert read is not None
        if name not in read:
            read[name] = self.__perdure_model__.fields[name].read(self._values[name])
        return read[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GraphState) and self._values == other._values

    @classmethod
    def model_json_schema(cls, *_: Any, **__: Any) -> dict[str, Any]:
        return dict(cls.__perdure_model__.schema)


def state_class(fields: Fields) -> type[GraphState]:
    name = getattr(fields.builder.state_schema, "__name__", "State")
    cls: Any = type(name, (GraphState,), {"__module__": __name__})
    cls.__perdure_model__ = GraphModel(cls, fields)
    return cls  # type: ignore[no-any-return]


class GraphModel(StateModel[GraphState]):
    """The state holds its JSON, so to save it costs nothing. `Fields` reads and writes values."""

    takes_objects = True
    has_validators = False

    def __init__(self, cls: type[GraphState], fields: Fields) -> None:
        super().__init__(cls)
        self.fields, builder = fields, fields.builder
        self._inputs = [name for name in builder.schemas[builder.input_schema] if name in fields]

    @cached_property
    def schema(self) -> Json:
        return {"title": self.cls.__name__, **self.fields.schema(self.fields)}

    # Inside a run

    def fill(self, state: GraphState, value: Json, *, eagerly: bool) -> GraphState:
        state._values, state._plan = values_of(value), plan_of(value)
        for name in state._values.keys() & self.fields.keys() if eagerly else ():
            state[name]
        return state

    def load(self, value: Json) -> GraphState:
        return self.fill(self.cls.model_construct(), value, eagerly=True)

    def lend(self, value: Json, spare: Spare | None = None) -> tuple[GraphState, Lent]:
        state = self.fill(self.cls.model_construct(), value, eagerly=False)
        return state, Lent(Origin(value, {}), Spare())

    def take_back(
        self, state: GraphState, lent: Lent, *, thrifty: bool = False
    ) -> tuple[Json, GraphState, Spare]:
        return self.store(state), state, Spare()

    def store(self, state: GraphState, *, strict: bool = True) -> Json:
        plan = state._plan
        needed = plan.tasks or plan.fanned or plan.branch or plan.catch_up
        goes_on = needed or plan.last or plan.outward or plan.step == 1
        return with_plan(state._values, plan) if goes_on else dict(state._values)

    def save(self, state: GraphState, origin: Origin | None = None) -> tuple[Json, GraphState]:
        """Only the first state of a graph is saved in this way."""
        value = self.enter(state)
        return value, self.lend(value)[0]

    def show(self, value: Json) -> GraphState:
        """A field of another version is left out. No default could stand in for it."""
        return self.load(value)

    def strays(self, value: Json, state: GraphState) -> Iterator[tuple[str, Json]]:
        for name, stored in values_of(value).items():
            if name not in self.fields:
                yield name, stored
            elif self.fields[name].is_typed(stored):
                yield from python_values.strays(stored, self.fields[name].read(stored), [name])

    def _lacks(self, names: list[str], known: Collection[str] | None = None) -> str:
        listed = ", ".join(f"'{name[:100]}'" for name in map(str, names[:10]))
        return f"it has no field {listed}. Its fields are: {', '.join(known or self.fields)}"

    # An input

    def enter(self, input: Any) -> Json:
        """For an input that is given in Python. As for `invoke`, it may have more keys."""
        if isinstance(input, GraphState):
            return with_plan(input._values, Plan(context=input._plan.context))
        if isinstance(input, Command):
            raise InvalidValue("a Command cannot start a run. Give the values of its fields")
        if not isinstance(input, Mapping):
            return self.first(input)
        input = self._by_field(input)
        context = self.fields.tags.write(input.pop(CONTEXT, None))
        if unknown := self._unknown(input):
            warnings.warn(f"Part of an input is ignored: {unknown}.", stacklevel=2)
        cls = self.fields.builder.state_schema
        for name, given in input.items():
            if name in self._inputs and self.fields.tags.is_plain(given):
                parsed = self.fields[name].parse(given)
                # A model is built anew for each node, out of what was given.
                input[name] = (
                    given if isinstance(cls, type) and issubclass(cls, BaseModel) else parsed
                )
        return self.first(input.get(ROOT) if self._inputs == [ROOT] else input, context)

    def accept(self, value: Json, *, validated: bool = False) -> Json:
        if not isinstance(value, dict):
            raise InvalidValue("it must be an object")
        if not validated:
            if unknown := self._unknown(self._by_field(value)):
                raise InvalidValue(unknown)
            return self.enter(value)
        self._refuse_strays(value, state := self.load(value))
        return self.store(state)

    def first(self, input: Any, context: Json = None) -> Json:
        """The state once LangGraph's input has gone through the reducers."""
        ids = (str(uuid.uuid4()) for _ in iter(int, 1))
        try:
            updates = {
                name: [as_messages(value, ids) if self.fields[name].takes_messages else value]
                for name, value in self._updates(input).items()
            }
            values = self.fields.updated({}, updates, ends_step=False)
        except InvalidValue:
            raise
        except Exception as error:  # A reducer's own.
            raise InvalidValue(f"{type(error).__name__}: {str(error).splitlines()[0]}") from error
        self._require(values)
        if self._inputs == [ROOT] and ROOT not in values:
            raise InvalidValue("its state has no fields, so it needs a value to start with")
        return with_plan(values, Plan(context=context))

    def _updates(self, input: Any) -> dict[str, Any]:
        if self._inputs == [ROOT] or input is None:
            return {} if input is None else {ROOT: input}
        if isinstance(input, Mapping):
            return {name: value for name, value in input.items() if name in self._inputs}
        if (given := python_values.parts(input)) is None or isinstance(input, list | tuple):
            raise InvalidValue(f"it is a {type(input).__name__}, and not a dict")
        if isinstance(input, BaseModel):  # LangGraph leaves out a None that nobody has set.
            unset = type(input).model_fields.keys() - input.model_fields_set
            given = {name: v for name, v in given.items() if v is not None or name not in unset}
        return self._updates(given)

    def _by_field(self, input: Mapping[str, Any]) -> dict[str, Any]:
        """If the state has no fields, such as a plain `dict`, the input is its whole value."""
        input = dict(input)
        if self._inputs == [ROOT] and ROOT not in input and (input or self._takes_a_dict):
            return {CONTEXT: input.pop(CONTEXT, None), ROOT: input}
        return input

    @cached_property
    def _takes_a_dict(self) -> bool:
        held = self.fields[ROOT].opened({})
        return not held.is_available() or isinstance(held.get(), dict)

    def _unknown(self, input: Mapping[str, Any]) -> str | None:
        unknown = [name for name in input if name not in (*self._inputs, CONTEXT)]
        return self._lacks(unknown, self._inputs) if unknown else None

    def _require(self, values: Values) -> None:
        """A class with no default for a field could not be built for any node."""
        builder = self.fields.builder
        if (cls := builder.state_schema) is not builder.input_schema:
            return
        if isinstance(cls, type) and issubclass(cls, BaseModel):
            required = [name for name, each in cls.model_fields.items() if each.is_required()]
        else:
            declared = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
            none = dataclasses.MISSING
            required = [e.name for e in declared if e.default is none is e.default_factory]
        if missing := [name for name in required if name in self.fields and name not in values]:
            raise InvalidValue(f"field '{missing[0]}' is required")

    # A change from outside

    def recheck(self, value: Json, before: Json = None) -> GraphState:
        """A person or a converter may have written a message as a plain dict."""
        values = values_of(value)
        for name in values.keys() & self.fields.keys():
            field, ids = self.fields[name], (str(uuid.uuid4()) for _ in iter(int, 1))
            read = field.read(values[name])
            try:
                values[name] = field.write(as_messages(read, ids) if field.takes_messages else read)
            except (ValueError, NotImplementedError) as error:
                raise InvalidValue(f"field '{name}': {str(error).splitlines()[0]}") from None
        self._require(values)
        known = {name: each for name, each in values.items() if name in self.fields}
        return self.load({PLAN: value.get(PLAN, {}), **known})

    def amended(self, before: Json, value: Json, built: Collection[str] = ()) -> GraphState:
        if value.get(PLAN) != before.get(PLAN):
            raise InvalidValue(f"'{PLAN}' is Perdure's own")
        plan = plan_of(before)
        for task in (*plan.tasks, *plan.pending(plan.tasks)):
            if task.sent and not task.writes and not same(value, before):
                raise InvalidValue(
                    f"'{task.node}' has been sent its input already, so that would not reach it. "
                    "Go back to the node that sent it"
                )
        self._refuse_strays(value, state := self.recheck(value))
        return state

    def amend(self, before: Json, value: Json, built: Collection[str] = ()) -> Json:
        return self.store(self.amended(before, value, built))

    def reread(self, value: Json) -> tuple[Any, Json, bool]:
        typed, written = values_of(value), values_of(value)
        for name in (n for n in typed if n in self.fields and self.fields[n].is_typed(typed[n])):
            typed[name] = self.fields[name].read(typed[name])
            written[name] = to_jsonable_python(typed[name], by_alias=False)
        return typed, written, False
