"""Defines models, requests, replies and their errors, as plain data."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import timedelta
from typing import Any, Literal, TypeAlias, get_args

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_protocol.records import Duration, seconds
from perdure_strategies.agents.messages import Message
from perdure_strategies.graph.queues import Queue

Api: TypeAlias = Literal["chat", "responses", "anthropic", "google"]
Output: TypeAlias = Literal["schema", "tool", "prompt"]

_SET_BY_PERDURE = {"model", "messages", "tools", "stream", "n"}
ALSO_SET: dict[Api | None, set[str]] = {
    "responses": {"input", "previous_response_id", "conversation", "background"},
    "anthropic": {"system", "max_retries", "timeout", "extra_headers"},
    "google": {"contents", "max_retries", "timeout", "extra_headers"},
}
_SECRETS_IN_URL = re.compile(r"(?<=//)[^?]*(?=@)|(?<=\?).*")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~]*")


@dataclass(frozen=True, kw_only=True)
class Prices:
    """What a million tokens cost, in the currency of your budgets."""

    input: float
    output: float
    cached_input: float | None = None
    """For input that is read from the provider's cache. By default, as for `input`."""
    cache_write: float | None = None
    """For input that is written to the provider's cache. By default, as for `input`."""


@dataclass(frozen=True)
class Model:
    """A model, and how to reach it. Where one is wanted, a name will do.

    Args:
        name: The server's name for the model.
        api: What the server speaks. By default "responses" at OpenAI, and "chat" elsewhere.
        base_url: The server. By default the one in the worker's variable for that API, such as
            `OPENAI_BASE_URL`, or else the provider's own.
        api_key_env: The name of the worker's environment variable that holds the key. Each API has
            a default, such as `OPENAI_API_KEY`, which is never sent to a `base_url` given here.
        headers: More HTTP headers for each request. They are treated as secrets.
        settings: More fields for each request, such as `temperature`.
        output: How to ask for a typed answer. By default, in the best way that the server takes.
        prices: Needed for a run's cost, and so for a budget of cost.
        fallback: The model to ask when this one fails.
        queue: Where its requests are made, as for a rate limit that all workers share.
        wait_out: How long a run that its outage has blocked goes on trying. 0 leaves it blocked.
    """

    name: str
    _: KW_ONLY
    api: Api | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    settings: Mapping[str, Any] = field(default_factory=dict)
    output: Output | None = None
    prices: Prices | None = None
    fallback: "Model | str | None" = None
    queue: Queue | str | None = None
    wait_out: Duration = limits.OUTAGE_SECONDS

    def __post_init__(self) -> None:
        if problem := next(self._problems(), None):
            raise InvalidValue(f"Model '{self.name}': {problem}")

    def __repr__(self) -> str:
        shown = {each.name: getattr(self, each.name) for each in fields(self) if each.repr}
        shown["base_url"] = self.base_url and _SECRETS_IN_URL.sub("...", self.base_url)
        return f"Model({', '.join(f'{name}={value!r}' for name, value in shown.items())})"

    def _problems(self) -> Iterator[str]:
        for option, choices in (("api", get_args(Api)), ("output", get_args(Output))):
            if getattr(self, option) not in (None, *choices):
                yield f"{option} must be one of {', '.join(map(repr, choices))}."
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            yield (
                "api_key_env takes the name of an environment variable, in capitals, such as "
                "'GROQ_API_KEY'. Put the key itself in that variable."
            )
        if reserved := (_SET_BY_PERDURE | ALSO_SET.get(self.api, set())) & self.settings.keys():
            names = ", ".join(sorted(reserved))
            yield f"Perdure sets {names} in each request. Remove it from `settings`."
        length = (
            seconds(self.wait_out) if isinstance(self.wait_out, float | int | timedelta) else -1
        )
        if not 0 <= length <= limits.LONGEST_OUTAGE_SECONDS:
            yield "wait_out takes seconds or a timedelta, from 0 to a week."
        if not isinstance(self.headers, Mapping):
            yield "headers must be a dict of names and values."
        for name, value in self.headers.items():
            # An HTTP client would quote a bad header in its error, and it may be a secret.
            if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
                yield "a name in `headers` is not valid in HTTP. Use letters, digits and hyphens."
            if not (isinstance(value, str) and _HEADER_VALUE.fullmatch(value.strip())):
                yield f"the value of header '{name}' must be one line of ASCII text."

    @classmethod
    def of(cls, model: "Model | str") -> "Model":
        if not isinstance(model, Model | str):
            raise InvalidValue("model must be a name or a Model")
        return cls(model) if isinstance(model, str) else model


def with_fallbacks(model: Model) -> list[Model]:
    return [model, *(with_fallbacks(Model.of(model.fallback)) if model.fallback else [])]


@dataclass(frozen=True)
class Schema:
    """A named JSON Schema: a tool's parameters, or the form of an answer."""

    name: str
    json: dict[str, Any]
    description: str = ""
    remote: bool = False
    """It is the tool of an MCP server."""


@dataclass(frozen=True)
class ModelRequest:
    model: Model
    messages: Sequence[Message]
    tools: Sequence[Schema] = ()
    output: Schema | None = None


@dataclass(frozen=True)
class ModelReply:
    message: Message
    cut_off: bool = False
    """The model ran out of tokens, so its text or its tool calls may be incomplete."""


class Restart(str):
    """Streamed in place of text when a reply is given up half way, and another model starts anew.

    Whoever keeps the streamed text must drop it. To any other listener this is an empty string.
    """


class ModelFault(Exception):
    """A request failed, and another attempt may succeed."""

    def __init__(self, message: str, *, down: bool = False) -> None:
        super().__init__(message)
        self.down = down
        """The server gave an error of its own, or no answer. A wait may mend that."""


class ContextOverflow(PermanentError):
    """The prompt is longer than the model can read."""


class ModelRefused(PermanentError):
    """The model, or its provider's filter, declined to answer."""
