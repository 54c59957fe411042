"""Changes a request that a server refused for its form, so that the server may take it.

Servers that speak one API differ in what they accept, and none says so beforehand. A refused
request costs no tokens, so each difference is learned from the refusal's own words.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from perdure_activities.models import origins
from perdure_activities.models.adapter import Prompt
from perdure_activities.models.outputs import Way
from perdure_activities.models.turns import taking_turns
from perdure_protocol.records import digest
from perdure_strategies.agents.messages import Message

# Google documents this value for a call that another model made.
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}
_ABOUT_OUTPUT = re.compile(
    r"response.?format|text\.format|output.?(config|format)|schema|structured output|strict"
    r"|grammar|tool.?choice|json mode|mime type|NativeOutput",
    re.IGNORECASE,
)
_ABOUT_A_TOOL = re.compile(
    r"schema for function|tools[.\[]\d|function_?declarations", re.IGNORECASE
)
_REMEMBERED_WAYS = 1_000


def _each_reply(change: Callable[[Message], object]) -> Callable[[Prompt], Prompt]:
    def changed(message: Message) -> Message:
        if message.role == "assistant":
            change(message := message.model_copy(deep=True))
        return message

    return lambda prompt: replace(prompt, messages=[changed(each) for each in prompt.messages])


def _sign(reply: Message) -> None:
    if reply.tool_calls and (extra := reply.tool_calls[0].model_extra) is not None:
        extra.setdefault("extra_content", _NO_SIGNATURE)


def _add_reasoning(reply: Message) -> None:
    if (extra := reply.model_extra) is not None:
        extra["reasoning_content"] = extra.get("reasoning_content") or " "


def _with_short_ids(prompt: Prompt) -> Prompt:
    messages = [message.model_copy(deep=True) for message in prompt.messages]
    for message in messages:
        message.tool_call_id = message.tool_call_id and origins.short_id(message.tool_call_id)
        for call in message.tool_calls:
            call.id = origins.short_id(call.id)
    return replace(prompt, messages=messages)


def _taking_turns(prompt: Prompt) -> Prompt:
    messages: list[Message] = []
    for message in taking_turns(prompt.messages):
        if message.role == "user" and messages and messages[-1].role == "tool":
            messages.append(Message.assistant("Noted."))
        messages.append(message)
    return replace(prompt, messages=messages)


def _without_own_fields(prompt: Prompt) -> Prompt:
    return replace(
        prompt, messages=origins.for_provider(prompt.messages, None, owns_unmarked=False)
    )


@dataclass(frozen=True)
class Workaround:
    name: str
    refusal: str
    """A pattern that the server's refusal matches."""
    change: Callable[[Prompt], Prompt]


# A signature goes stale when the account or the model changes. And some servers refuse the very
# fields that they send.
_AFRESH = Workaround(
    "no earlier reasoning",
    r"signature|encrypted|thinking|reasoning(?!.effort)|item with id|messages[.\[]\d+.*"
    r"(unsupported|not permitted)|(unknown|unrecognized|extra|additional) (field|key|prop|inp)",
    _without_own_fields,
)
_WORKAROUNDS = (
    Workaround("placeholder signatures", r"missing a thought.?signature", _each_reply(_sign)),
    Workaround(
        "placeholder reasoning",
        r"missing .?reasoning_content|reasoning_content.{0,40}(is missing|must be passed back)",
        _each_reply(_add_reasoning),
    ),
    Workaround("short call ids", r"tool.call.id was|\.id'?: string too long", _with_short_ids),
    Workaround(
        "alternating roles",
        r"must alternate|expected last role|after role|successive user or assistant|prefill"
        r"|assistant messages at the end|end with a user",
        _taking_turns,
    ),
    Workaround(
        "no encrypted reasoning",
        r"encrypted content is not supported|\Winclude(\[\d+])?['\"]",
        lambda prompt: replace(prompt, ask_for_reasoning=False),
    ),
    Workaround(
        "no request for usage",
        "stream_options",
        lambda prompt: replace(prompt, ask_for_usage=False),
    ),
    _AFRESH,
)


@dataclass
class Lessons:
    """What a worker has learned of one model, from requests that then succeeded."""

    workarounds: set[Workaround] = field(default_factory=set)
    ways: dict[str, str] = field(default_factory=dict)
    """For each form of answer, the name of the way to ask that worked."""


class Negotiation:
    """The forms that one request takes, until a server accepts one or none is left."""

    def __init__(self, prompt: Prompt, ways: Sequence[Way], lessons: Lessons) -> None:
        self._prompt, self._lessons = prompt, lessons
        self._workarounds = set(lessons.workarounds)
        self._ways, self._first_way, self._form = list(ways), ways[0], ""
        if len(ways) > 1 and (asked := ways[0].schema or ways[0].tool):
            self._form = digest(asked.json, ways[0].name, bool(prompt.tools))
            known = lessons.ways.get(self._form)
            self._ways.sort(key=lambda way: way.name != known)

    @property
    def way(self) -> Way:
        return self._ways[0]

    @property
    def starts_afresh(self) -> bool:
        return _AFRESH in self._workarounds

    def prompt(self) -> Prompt:
        return self._with(self._workarounds)

    def concede(self, refusal: str) -> str | None:
        """Takes a form that may meet the refusal, and names the change. None if there is none."""
        for workaround in _WORKAROUNDS:
            more = self._workarounds | {workaround}
            if re.search(workaround.refusal, refusal, re.I) and self._with(more) != self.prompt():
                self._workarounds = more
                return workaround.name
        if len(self._ways) > 1 and self.is_about_output(refusal):
            del self._ways[0]
            return f"the answer asked for by {self.way.name}"
        return None

    def is_about_output(self, refusal: str) -> bool:
        asks = self.way.schema or self.way.tool
        return bool(asks and _ABOUT_OUTPUT.search(refusal) and not _ABOUT_A_TOOL.search(refusal))

    def succeeded(self) -> None:
        # Stale reasoning is this conversation's trouble. The rest are the server's ways.
        self._lessons.workarounds |= self._workarounds - {_AFRESH}
        if self.way is not self._first_way and len(self._lessons.ways) < _REMEMBERED_WAYS:
            self._lessons.ways[self._form] = self.way.name

    def _with(self, workarounds: set[Workaround]) -> Prompt:
        prompt = self.way.applied(self._prompt)
        for workaround in reversed(_WORKAROUNDS):  # Fields are removed before any is added.
            if workaround in workarounds:
                prompt = workaround.change(prompt)
        return prompt
