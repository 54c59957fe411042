"""The interface that each API implements: what an adapter is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from itertools import compress
from typing import Any, ClassVar, Literal, TypeAlias

from perdure_activities.models.endpoints import Endpoint
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import Schema

Ending: TypeAlias = Literal["finished", "calling", "cut off", "refused", "abnormal"]
"""From best to worst. With "calling", the server says that the reply holds tool calls."""


@dataclass(frozen=True)
class Prompt:
    """One request, already rid of other providers' fields."""

    model: str
    settings: Mapping[str, Any]
    messages: Sequence[Message]
    tools: Sequence[Schema] = ()
    must_call: bool = False
    """The reply must call one of the tools."""
    schema: Schema | None = None
    """The form to which the server is to hold the reply's text."""
    strict: bool = False
    stream: bool = False
    ask_for_reasoning: bool = True
    """Whether to ask for encrypted reasoning, where an API sends it only on request."""
    ask_for_usage: bool = True
    """Whether to ask for a stream's usage, likewise."""


@dataclass
class Progress:
    """What an adapter learns as a reply comes in. It is of use even if the request then fails."""

    advance: Callable[[str], None]
    """Called for each piece of a stream, with the text that it adds, which may be none."""
    usage: Usage = field(default_factory=Usage)
    response_id: str | None = None
    response_model: str | None = None
    finish_reason: str | None = None


@dataclass
class Completion:
    """A whole reply."""

    message: dict[str, Any]
    """In the shape of Chat Completions."""
    ending: Ending
    reason: str | None = None
    """Why it was refused or is abnormal, if there is more to say than the finish reason."""
    parts: list[dict[str, Any]] = field(default_factory=list)
    """The reply's layout, if that shape cannot hold all of it. See `origins`."""

    def keep_calls(self, reply: Message, wanted: Sequence[bool]) -> None:
        """Drops the other calls, from the reply and from its layout."""
        reply.tool_calls, each = list(compress(reply.tool_calls, wanted)), iter(wanted)
        self.parts = [part for part in self.parts if "call" not in part or next(each)]


@dataclass(frozen=True)
class Listing:
    """What a server says of one of its models."""

    retired: bool = False
    deprecated: bool = False
    shutdown: date | None = None


class ServerError(Exception):
    """The server sent an error. The status is 200 if that came in a reply's place or within one."""

    def __init__(self, status: int, body: Json, headers: Mapping[str, str] | None = None) -> None:
        self.status, self.body, self.headers = status, body, headers or {}


class NoAnswer(Exception):
    """The connection could not be made, or broke. The argument names the kind of failure."""

    @property
    def reached_server(self) -> bool:
        return not str(self).startswith(("Connect", "Pool", "Proxy"))


class Malformed(Exception):
    """The server answered 200, but not in its API's terms. The argument is what it sent."""


class Unfinished(Exception):
    """A stream ended before the reply did."""


class Unsendable(Exception):
    """The request cannot be put in the API's terms, so nothing was sent. The argument says why."""


FAILURES = (ServerError, NoAnswer, Malformed, Unfinished, Unsendable)


class Adapter(ABC):
    """One connection to one server. It raises only `FAILURES`, and never retries."""

    strictness: ClassVar[tuple[bool, ...]] = (True, False)
    """The values of `Prompt.strict` that the API has."""
    schema_beside_tools: ClassVar[bool] = True
    """Whether a model still calls tools when its text is held to a schema."""

    def __init__(self, endpoint: Endpoint) -> None:
        """Runs in a thread, so a subclass does all its slow imports here."""
        self.endpoint = endpoint

    @abstractmethod
    async def complete(self, prompt: Prompt, progress: Progress) -> Completion: ...

    @abstractmethod
    async def look_up(self, model: str) -> Listing | None:
        """Asks about a model, which spends no tokens. None if the server has no such model."""

    @abstractmethod
    async def aclose(self) -> None: ...
