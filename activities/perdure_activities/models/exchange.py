"""Sends one request to one model, and makes a reply of what comes back."""

import asyncio
import json
from contextlib import suppress

from pydantic import ValidationError

from perdure_activities.models import errors
from perdure_activities.models.adapter import (
    FAILURES,
    Adapter,
    Completion,
    Malformed,
    NoAnswer,
    Progress,
    Unsendable,
)
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.origins import Part
from perdure_activities.models.race import Heard
from perdure_activities.models.workarounds import Negotiation
from perdure_protocol.errors import PermanentError
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_strategies.agents.messages import ORIGIN, Message, ToolCall
from perdure_strategies.agents.models import Model, ModelFault, ModelRefused, ModelReply

_OTHER_OUTPUT = 'Give the Model `output="prompt"`, which every server takes.'


class Exchange:
    """One request to one model. `progress` holds what it cost, however it ended."""

    def __init__(
        self, model: Model, endpoint: Endpoint, negotiation: Negotiation, heard: Heard
    ) -> None:
        self.model, self.endpoint, self.prompt = model, endpoint, negotiation.prompt()
        self._who, self._negotiation, self._heard = errors.who(model, endpoint), negotiation, heard
        self._half_character = ""
        self.progress = Progress(self._advance)
        self.text_was_shown = False
        self.written_chars = 0
        """The length of as much of the reply as has come."""
        self.parts: list[Part] = []
        self.refusal = ""
        """What the server said, if it refused the request as invalid."""

    async def run(self, adapter: Adapter) -> ModelReply:
        self._heard("")
        try:
            completion = await adapter.complete(self.prompt, self.progress)
            message = _message(completion)
        except asyncio.CancelledError:
            self._count_request()  # The server may well bill it.
            raise
        except FAILURES as failure:
            unreached = isinstance(failure, NoAnswer) and not failure.reached_server
            if not (unreached or isinstance(failure, Unsendable)):
                self._count_request()
            self.refusal = errors.refusal_of_form(failure)
            mend = _OTHER_OUTPUT if self._negotiation.is_about_output(self.refusal) else ""
            raise errors.diagnose(self.model, self.endpoint, failure, mend) from None
        finally:
            # Left as a cycle, this would hold the messages, and the next step would load them anew.
            del self.progress.advance
        self.written_chars = len(message.model_dump_json(exclude_defaults=True))
        self._check_ending(completion, message)
        _drop_repeated_calls(completion, message)
        self._negotiation.way.read(completion, message)
        self.parts = completion.parts
        if self.prompt.stream and not self.text_was_shown:
            self._heard(message.text)  # The server ignored `stream`, or the answer was a call.
        return ModelReply(message, cut_off=completion.ending == "cut off")

    def _count_request(self) -> None:
        if not self.progress.usage.requests:
            self.progress.usage += Usage(requests=1)

    def _advance(self, text: str) -> None:
        self.written_chars += len(text)
        # JSON writes an emoji as two halves, and a stream may part them.
        text, self._half_character = self._half_character + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half_character = text[:-1], text[-1]
        shown = _whole_characters(text) if self.prompt.stream else ""
        self.text_was_shown |= bool(shown)
        self._heard(shown)

    def _check_ending(self, completion: Completion, message: Message) -> None:
        redact = self.endpoint.redact
        word = redact(str(self.progress.finish_reason))[:100]
        if completion.ending == "refused":
            reason = completion.reason or f"its content filter stopped the answer ({word})."
            raise ModelRefused(
                f"{self._who} refused: {redact(str(reason))} Roll back and change the prompt."
            )
        if completion.ending == "abnormal":
            raise ModelFault(
                f"{self._who} ended its reply abnormally ({completion.reason or word})."
            )
        if completion.ending == "calling" and not message.tool_calls:
            raise ModelFault(f"{self._who} ended its reply to call a tool, but sent no call.")
        if completion.ending == "cut off" and not (message.text or message.tool_calls):
            raise PermanentError(
                f"{self._who} ran out of tokens before it wrote anything. Raise the limit on "
                "output tokens in its settings."
            )


def _message(completion: Completion) -> Message:
    fields = {**_whole_characters(completion.message), "role": "assistant"}
    fields.pop(ORIGIN, None)  # Only Perdure says where a reply came from.
    completion.parts = _whole_characters(completion.parts)
    try:
        message = Message.model_validate(fields)
    except ValidationError:
        raise Malformed(json.dumps(fields, default=str)) from None
    for call in message.tool_calls:
        # Some servers encode the arguments' JSON a second time, as a string.
        with suppress(ValueError):
            once = json.loads(call.function.arguments)
            if isinstance(once, str) and isinstance(json.loads(once or "{}"), dict):
                call.function.arguments = _whole_characters(once) or "{}"
    return message


def _drop_repeated_calls(completion: Completion, reply: Message) -> None:
    """A call with the id, the name and the arguments of an earlier one is that call, sent twice."""
    firsts: dict[object, ToolCall] = {}
    wanted = []
    for place, call in enumerate(reply.tool_calls):
        arguments = call.function.arguments if call.arguments is None else call.arguments
        key = (call.id, call.name, json.dumps(arguments, sort_keys=True)) if call.id else place
        first = firsts.setdefault(key, call)
        wanted.append(first is call)
        # Only the repeat may have the signature.
        first.__pydantic_extra__ = (call.model_extra or {}) | (first.model_extra or {})
    completion.keep_calls(reply, wanted)


def _whole_characters(value: Json) -> Json:
    """Joins each pair of surrogates and replaces any that is alone, since no state can hold one."""
    if isinstance(value, dict):
        return {key: _whole_characters(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_whole_characters(inner) for inner in value]
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value
