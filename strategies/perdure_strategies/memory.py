"""Defines long-term memory: typed facts that outlive a run, and are kept apart from its state."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar, get_args

from pydantic import RootModel, ValidationError
from pydantic_core import from_json, to_json

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Duration, Json, deeper_than, digest, explain, seconds
from perdure_protocol.store_records import Edit, Scope, Topic
from perdure_strategies.state.model import StateModel

T = TypeVar("T")


@dataclass(frozen=True)
class Concept(Generic[T]):
    """A kind of fact, such as `Concept("diet", str)`.

    Args:
        description: Tells a model what to look for.
        scope: `user` facts are about the run's subject, and every strategy sees them. Those of
            `strategy` are shared by the runs of one strategy, and those of `application` by all.
        keep: How many facts are kept for one subject, the newest. With 1, each replaces the last.
        expires: How long a fact lasts after it was last remembered. By default for ever.
    """

    name: str
    type: type[T]
    _: KW_ONLY
    description: str = ""
    scope: Scope = "user"
    keep: int = 100
    expires: Duration | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[A-Za-z][\w-]{0,63}", self.name):
            raise InvalidValue("A concept's name is a word of up to 64 letters, digits, _ and -.")
        if self.scope not in get_args(Scope):
            raise InvalidValue(f"The scope of '{self.name}' must be one of {get_args(Scope)}.")
        if not 1 <= self.keep <= limits.FACTS:
            raise InvalidValue(f"Concept '{self.name}' may keep 1 to {limits.FACTS} facts.")
        if self.expires is not None and not 0 < seconds(self.expires) <= limits.WAIT_SECONDS:
            raise InvalidValue(f"Facts of '{self.name}' must expire within a hundred years.")

    @cached_property
    def _model(self) -> StateModel[RootModel[T]]:
        return StateModel(RootModel[self.type])  # type: ignore[name-defined]

    def _dump(self, fact: T) -> Json:
        try:
            text = to_json(self._model.store(self._model.cls(fact), strict=False))
        except (ValueError, InvalidValue) as error:
            cause = explain(error) if isinstance(error, ValidationError) else "it is not JSON"
            raise InvalidValue(f"that is not a valid fact of '{self.name}': {cause}") from None
        if len(text) > limits.FACT_BYTES or deeper_than(from_json(text), limits.JSON_DEPTH):
            raise InvalidValue(
                f"a fact of '{self.name}' holds at most {limits.FACT_BYTES // limits.KB} KB, "
                f"nested at most {limits.JSON_DEPTH} deep"
            )
        return from_json(text)

    def _load(self, value: Json) -> T:
        try:
            return self._model.load(value).root
        except InvalidValue as error:
            raise InvalidValue(
                f"a stored fact of '{self.name}' does not fit its type: {error}. Widen "
                f"the type, or run `perdure memory forget --concept {self.name}`"
            ) from None


class Memory:
    """`ctx.memory`. Like changes to the state, writes are saved only if the attempt succeeds.

    `subject` is whom a fact is about. In the `user` scope it defaults to the run's subject.
    """

    def __init__(
        self, subject: str | None, read: Callable[[Topic], Awaitable[list[Json]]] | None = None
    ) -> None:
        self._subject, self._read = subject, read
        self._edits: dict[Topic, Edit] = {}

    def remember(self, concept: Concept[T], fact: T, *, subject: str | None = None) -> None:
        """Adds a fact. One that is already known is not duplicated, but becomes the newest."""
        value = concept._dump(fact)
        added = self._edit(concept, subject).added
        added.pop(digest(value), None)
        added[digest(value)] = value
        if len(added) > concept.keep:
            del added[next(iter(added))]

    def forget(self, concept: Concept[T], *facts: T, subject: str | None = None) -> None:
        """Forgets these facts or, with none given, all the concept's facts about the subject."""
        edit = self._edit(concept, subject)
        edit.removed |= {digest(concept._dump(fact)) for fact in facts}
        # One that was recalled has been through its validators already.
        recalled = (concept._model.exactly(concept._model.cls.model_construct(f)) for f in facts)
        edit.removed |= {digest(value) for value in recalled if value is not None}
        edit.cleared |= not facts
        edit.added = {k: v for k, v in edit.added.items() if facts and k not in edit.removed}

    async def recall(self, concept: Concept[T], *, subject: str | None = None) -> list[T]:
        """The facts, oldest first, including this attempt's own writes."""
        topic = self._topic(concept, subject)
        stored = await self._read(topic) if self._read else []
        edit = self._edits.get(topic) or Edit(concept.keep, concept.expires, {}, set())
        older = [v for v in stored if not edit.drops(v) and digest(v) not in edit.added]
        return [concept._load(value) for value in [*older, *edit.added.values()][-concept.keep :]]

    def recall_sync(self, concept: Concept[T], *, subject: str | None = None) -> list[T]:
        """`recall`, for a node that is a plain `def`."""
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            pass
        else:
            raise InvalidValue("in an async function, write `await ctx.memory.recall(...)`")
        return asyncio.run(self.recall(concept, subject=subject))

    def _edit(self, concept: Concept[Any], subject: str | None) -> Edit:
        return self._edits.setdefault(
            self._topic(concept, subject), Edit(concept.keep, concept.expires, {}, set())
        )

    def _topic(self, concept: Concept[Any], subject: str | None) -> Topic:
        if subject is None and concept.scope == "user" and (subject := self._subject) is None:
            raise InvalidValue(
                f"'{concept.name}' is about a user, and this run has no subject. Cancel it and "
                "start it again with --subject, or pass subject= in the node"
            )
        return Topic(checked_subject(subject), concept.scope, concept.name)


def checked_subject(subject: str | None) -> str | None:
    if subject is None or (
        isinstance(subject, str) and 0 < len(subject) <= limits.ID_CHARS and subject.isprintable()
    ):
        return subject
    raise InvalidValue(f"A subject is text of 1 to {limits.ID_CHARS} printable characters.")
