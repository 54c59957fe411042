"""Defines models, requests, replies and their errors, as plain data."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from perdure_protocol.errors import InvalidValue, PermanentError
from perdure_strategies.agents.messages import Message

_SET_BY_PERDURE = {"model", "messages", "tools", "stream", "n"}


@dataclass(frozen=True, kw_only=True)
class Prices:
    """What a million tokens cost, in the currency of your budgets."""

    input: float
    output: float


@dataclass(frozen=True)
class Model:
    """A model on any server that speaks Chat Completions. Where one is wanted, a name will do.

    Args:
        name: The server's name for the model.
        base_url: The server. By default the worker's `OPENAI_BASE_URL`, or else OpenAI.
        api_key_env: The name of the worker's environment variable that holds the key. The default
            is `OPENAI_API_KEY`, but that key is never sent to a `base_url` given here.
        settings: More fields for each request, such as `temperature`.
        prices: Needed for a run's cost, and so for a budget of cost.
        fallback: The model to ask when this one fails.
    """

    name: str
    _: KW_ONLY
    base_url: str | None = None
    api_key_env: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    prices: Prices | None = None
    fallback: "Model | str | None" = None

    def __post_init__(self) -> None:
        if self.api_key_env is not None and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.api_key_env):
            raise InvalidValue(
                f"Model '{self.name}': api_key_env takes the name of an environment variable, in "
                "capitals, such as 'GROQ_API_KEY'. Put the key itself in that variable."
            )
        if reserved := sorted(_SET_BY_PERDURE & self.settings.keys()):
            raise InvalidValue(
                f"Model '{self.name}': Perdure sets {', '.join(reserved)} in each request. "
                "Remove it from `settings`."
            )

    @classmethod
    def of(cls, model: "Model | str") -> "Model":
        if not isinstance(model, Model | str):
            raise InvalidValue("model must be a name or a Model")
        return cls(model) if isinstance(model, str) else model


@dataclass(frozen=True)
class Schema:
    """A named JSON Schema: a tool's parameters, or the form of an answer."""

    name: str
    json: dict[str, Any]
    description: str = ""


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


class ModelFault(Exception):
    """A request failed, and another attempt may succeed."""


class ContextOverflow(PermanentError):
    """The prompt is longer than the model can read."""


class ModelRefused(PermanentError):
    """The model, or its provider's filter, declined to answer."""
