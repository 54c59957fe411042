"""Keeps a conversation short enough to send, without separating a tool call from its result."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from perdure_protocol.errors import InvalidValue
from perdure_strategies.agents.calls import NO_RESULT
from perdure_strategies.agents.messages import Message, result_of
from perdure_strategies.agents.models import Model

CHARS_PER_TOKEN = 4
TOKENS_PER_IMAGE = 1_000
SUMMARY_HEADING = "Summary of the conversation so far:\n"


@dataclass(frozen=True, kw_only=True)
class Limit:
    messages: int | None = None
    tokens: int | None = None
    """An estimate, at four characters a token. Instructions and tools are not counted."""

    def __post_init__(self) -> None:
        given = [limit for limit in (self.messages, self.tokens) if limit is not None]
        if not given or min(given) < 1:
            raise InvalidValue(f"{type(self).__name__} needs `messages` or `tokens`, of 1 or more.")


@dataclass(frozen=True, kw_only=True)
class Window(Limit):
    """Drops the oldest messages from the state when there are more than the limit."""


@dataclass(frozen=True, kw_only=True)
class Summary(Limit):
    """Past the limit, has a model summarize the oldest messages, keeping half the limit as is."""

    model: Model | str | None = None
    """The model that writes the summary. By default the agent's own."""
    instructions: str = (
        "Summarize this conversation for the assistant that will carry it on. Keep what the user "
        "wants, the facts, names, numbers and decisions, what tools have already done, and what "
        "is still open."
    )


@dataclass(frozen=True)
class Split:
    """A conversation, split so that no tool call is separated from its result."""

    system: list[Message]
    summary: list[Message]
    old: list[Message]
    recent: list[Message]

    @classmethod
    def of(cls, messages: Sequence[Message], keep: int) -> "Split":
        """Keeps the last `keep` messages, plus the tool call and user message that they follow."""
        system = list(takewhile(lambda m: m.role in ("system", "developer"), messages))
        summary = list(takewhile(_is_summary, messages[len(system) :]))
        rest = list(messages[len(system) + len(summary) :])
        cut = max(len(rest) - max(keep, 1), 0)
        while cut and rest[cut].role == "tool":
            cut -= 1
        old, recent = rest[:cut], rest[cut:]
        questions = [index for index, message in enumerate(old) if message.role == "user"]
        if questions and recent[0].role != "user":
            recent.insert(0, old.pop(questions[-1]))
        return cls(system, summary, old, recent)

    def without_old(self) -> list[Message]:
        return [*self.system, *self.summary, *self.recent]

    def summarized(self, summary: str) -> list[Message]:
        return [*self.system, Message.user(SUMMARY_HEADING + summary), *self.recent]

    def transcript(self) -> str:
        return "\n\n".join(as_line(message) for message in (*self.summary, *self.old))


def fitting(limit: Limit, messages: Sequence[Message], share: float = 1) -> int:
    """How many of the newest messages fit in that share of the limit."""
    tokens = 0.0
    for count, message in enumerate(reversed(messages)):
        if limit.messages and count >= limit.messages * share:
            return count
        if limit.tokens:
            tokens += len(as_line(message)) / CHARS_PER_TOKEN
            parts = message.content if isinstance(message.content, list) else ()
            tokens += TOKENS_PER_IMAGE * sum(part.get("type") == "image_url" for part in parts)
            if tokens > limit.tokens * share:
                return count
    return len(messages)


def windowed(window: Window, messages: Sequence[Message]) -> list[Message]:
    return Split.of(messages, fitting(window, messages)).without_old()


def split_for(summary: Summary, messages: Sequence[Message]) -> Split:
    return Split.of(messages, fitting(summary, messages, 0.5))


def is_due(summary: Summary, messages: Sequence[Message]) -> bool:
    return fitting(summary, messages) < len(messages) and bool(split_for(summary, messages).old)


def halved(messages: Sequence[Message]) -> list[Message] | None:
    """The newer half of a conversation, or less. None if no more can go."""
    splits = (Split.of(messages, keep) for keep in (len(messages) // 2, 1))
    return next((split.without_old() for split in splits if split.old), None)


def with_every_result(messages: Sequence[Message]) -> list[Message]:
    """Adds a result to each call that an error edge left without one, as servers require."""
    prompt = []
    for index, message in enumerate(messages):
        prompt.append(message)
        if message.tool_calls:
            answered = set()
            while (index := index + 1) < len(messages) and messages[index].role == "tool":
                answered.add(messages[index].tool_call_id)
            prompt += [
                result_of(call, NO_RESULT) for call in message.tool_calls if call.id not in answered
            ]
    return prompt


def _is_summary(message: Message) -> bool:
    return message.role == "user" and message.text.startswith(SUMMARY_HEADING)


def as_line(message: Message) -> str:
    calls = "".join(f"\ncalls {c.name}({c.function.arguments})" for c in message.tool_calls)
    return f"{message.role}: {message.text}{calls}"
