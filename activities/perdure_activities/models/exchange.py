"""Sends one request to one model, watches it for silence, and makes a reply of what comes back."""

import asyncio
import json
from collections.abc import Callable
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
    Prompt,
    Unsendable,
)
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.origins import Part
from perdure_activities.models.workarounds import Negotiation
from perdure_protocol.errors import PermanentError
from perdure_protocol.records import Json
from perdure_strategies.agents.messages import ORIGIN, Message
from perdure_strategies.agents.models import Model, ModelFault, ModelRefused, ModelReply

_OTHER_OUTPUT = 'Give the Model `output="prompt"`, which every server takes.'


class Hung(ModelFault):
    """A model was silent for all the time that it could have."""


class Exchange:
    """One request to one model. `progress` holds what it cost, however it ended."""

    def __init__(
        self,
        model: Model,
        endpoint: Endpoint,
        on_text: Callable[[str], None] | None,
        patience: Callable[[], float | None],
    ) -> None:
        """`patience` gives the seconds of silence to allow from now on, if there is a limit."""
        self.model, self.endpoint = model, endpoint
        self._who, self._on_text, self._patience = errors.who(model, endpoint), on_text, patience
        self._timer: asyncio.Timeout | None = None
        self._allowed = 0.0
        self._half_character = ""
        self.progress = Progress(self._advance)
        self.text_was_shown = False
        self.parts: list[Part] = []
        self.refusal = ""
        """What the server said, if it refused the request as invalid."""

    async def run(self, adapter: Adapter, negotiation: Negotiation) -> ModelReply:
        try:
            completion = await self._send(adapter, negotiation.prompt())
            message = _message(completion)
        except FAILURES as failure:
            unreached = isinstance(failure, NoAnswer) and not failure.reached_server
            if not (unreached or isinstance(failure, Unsendable)):
                self._count_request()
            self.refusal = errors.refusal_of_form(failure)
            mend = _OTHER_OUTPUT if negotiation.is_about_output(self.refusal) else ""
            raise errors.diagnose(self.model, self.endpoint, failure, mend) from None
        self._check_ending(completion, message)
        negotiation.way.read(completion, message)
        self.parts = completion.parts
        if self._on_text and message.text and not self.text_was_shown:
            self._on_text(message.text)  # The server ignored `stream`, or the answer was a call.
        return ModelReply(message, cut_off=completion.ending == "cut off")

    async def _send(self, adapter: Adapter, prompt: Prompt) -> Completion:
        try:
            async with asyncio.timeout(None) as self._timer:
                self._advance("")
                return await adapter.complete(prompt, self.progress)
        except TimeoutError:
            self._count_request()  # The server may well bill it.
            raise Hung(f"{self._who} sent nothing for {self._allowed:.3g} s.") from None
        finally:
            self._timer = None

    def _count_request(self) -> None:
        self.progress.usage = self.progress.usage.model_copy(update={"requests": 1})

    def _advance(self, text: str) -> None:
        if self._timer and not self._timer.expired() and (seconds := self._patience()) is not None:
            self._allowed = seconds
            self._timer.reschedule(asyncio.get_running_loop().time() + seconds)
        # JSON writes an emoji as two halves, and a stream may part them.
        text, self._half_character = self._half_character + text, ""
        if "\ud800" <= text[-1:] <= "\udbff":
            text, self._half_character = text[:-1], text[-1]
        if text and self._on_text:
            self.text_was_shown = True
            self._on_text(_whole_characters(text))

    def _check_ending(self, completion: Completion, message: Message) -> None:
        redact = self.endpoint.redact
        word = redact(str(self.progress.finish_reason))[:100]
        if completion.ending == "refused":
            reason = completion.refusal or f"its content filter stopped the answer ({word})."
            raise ModelRefused(
                f"{self._who} refused: {redact(str(reason))} Roll back and change the prompt."
            )
        if completion.ending == "abnormal":
            raise ModelFault(f"{self._who} ended its reply abnormally ({word}).")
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


def _whole_characters(value: Json) -> Json:
    """Joins each pair of surrogates and replaces any that is alone, since no state can hold one."""
    if isinstance(value, dict):
        return {key: _whole_characters(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_whole_characters(inner) for inner in value]
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return value
