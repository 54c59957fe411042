"""Sends model requests through the openai client. It never retries, because the run does."""

import asyncio
import json
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from perdure_activities.models.completions import StreamedCompletion, request_fields
from perdure_activities.models.errors import diagnose
from perdure_activities.observer import ModelCall, Observer
from perdure_protocol.errors import PermanentError, RetryAfter
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_strategies.agents.messages import Message
from perdure_strategies.agents.models import (
    Model,
    ModelFault,
    ModelRefused,
    ModelReply,
    ModelRequest,
    Prices,
)

if TYPE_CHECKING:
    from openai import AsyncOpenAI

logger = logging.getLogger("perdure.models")

OPENAI_URL = "https://api.openai.com/v1"
_FAULTS = (ModelFault, RetryAfter, PermanentError)


class ModelGateway:
    """A worker's connections to model servers, one for each server and key."""

    def __init__(self) -> None:
        self._clients: dict[_Endpoint, AsyncOpenAI] = {}
        self._opening = asyncio.Lock()
        self.observer = Observer()

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None] | None = None,
        on_usage: Callable[[Usage], None] | None = None,
        deadline: float | None = None,
    ) -> ModelReply:
        """Asks the request's model, then each fallback in turn until one succeeds.

        With `on_text`, the reply is streamed to it. `on_usage` is called for every request that a
        server responded to, even one that ends in an exception.

        Raises:
            ModelFault: Another attempt may succeed.
            RetryAfter: The server asked for a wait.
            PermanentError: No attempt will succeed until someone fixes the cause.
        """
        faults: list[Exception] = []
        for model in _with_fallbacks(request.model):
            if faults:
                logger.warning("%s Asking '%s' instead.", faults[-1], model.name)
            exchange = _Exchange(request, model, on_text)
            try:
                return await self._ask(exchange)
            except ModelRefused:
                raise  # A refusal is not an outage, so no fallback is asked.
            except _FAULTS as fault:
                faults.append(fault)
                if exchange.text_was_shown:
                    break  # Watchers discard half a reply only when a new attempt starts.
            finally:
                if on_usage:
                    on_usage(exchange.usage)
        # Prefer a retryable error: the run blocks only if every model failed permanently.
        fault_to_raise = min(faults, key=lambda fault: isinstance(fault, PermanentError))
        fault_to_raise.args = (" ".join(map(str, faults)),)
        raise fault_to_raise

    async def _ask(self, exchange: "_Exchange") -> ModelReply:
        model, endpoint = exchange.model, exchange.endpoint
        client = await self._client(endpoint, model)
        call = ModelCall(exchange.request, model, endpoint.url, stream=bool(exchange.on_text))
        with self.observer.model(call):
            try:
                call.reply = await exchange.run(client)
            finally:
                call.usage, call.completion = exchange.usage, exchange.completion
        return call.reply

    async def aclose(self) -> None:
        while self._clients:
            await self._clients.popitem()[1].close()

    async def _client(self, endpoint: "_Endpoint", model: Model) -> "AsyncOpenAI":
        endpoint.check(model)
        async with self._opening:
            if endpoint not in self._clients:
                # Importing openai takes seconds, and must not block the event loop.
                self._clients[endpoint] = await asyncio.to_thread(endpoint.open)
        return self._clients[endpoint]


@dataclass(frozen=True)
class _Endpoint:
    """A server and its key, from a `Model` and the worker's environment."""

    url: str = field(repr=False)
    key_env: str | None
    key: str = field(repr=False)

    @classmethod
    def of(cls, model: Model) -> "_Endpoint":
        url = model.base_url or os.environ.get("OPENAI_BASE_URL") or OPENAI_URL
        key_env = model.api_key_env or (None if model.base_url else "OPENAI_API_KEY")
        return cls(url, key_env, os.environ.get(key_env, "").strip() if key_env else "")

    @property
    def host(self) -> str:
        """The only part of the URL that is safe to record: the rest may hold a password."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def check(self, model: Model) -> None:
        if not self.url.startswith(("http://", "https://")):
            raise PermanentError(
                f"The base URL of model '{model.name}' must begin with http:// or https://. "
                "Correct its `base_url` or OPENAI_BASE_URL, and restart the worker."
            )
        if self.key_env and not self.key and (model.api_key_env or self.url == OPENAI_URL):
            raise PermanentError(
                f"Model '{model.name}' needs an API key. Set {self.key_env} in the worker's "
                "environment, and restart the worker."
            )

    def open(self) -> "AsyncOpenAI":
        from openai import AsyncOpenAI

        # The client insists on a key, though local servers want none.
        client = AsyncOpenAI(base_url=self.url, api_key=self.key or "none", max_retries=0)
        _ = client.chat.completions.with_raw_response  # Triggers the client's slow lazy imports.
        return client

    def redact(self, text: str) -> str:
        # A shorter key is a placeholder such as "x", and replacing it would garble the text.
        return text.replace(self.key, "[key]") if len(self.key) >= 8 else text


class _Exchange:
    """One request to one model. `usage` holds what it cost, however it ended."""

    def __init__(
        self, request: ModelRequest, model: Model, on_text: Callable[[str], None] | None
    ) -> None:
        self.request, self.model, self.on_text = request, model, on_text
        self.endpoint = _Endpoint.of(model)
        self.who = f"Model '{model.name}' at {self.endpoint.host}"
        self.usage = Usage()
        self.completion: Json = None
        self.text_was_shown = False

    async def run(self, client: "AsyncOpenAI") -> ModelReply:
        import openai

        try:
            self.completion = await self._send(client)
            return self._read(self.completion)
        except openai.APIStatusError as error:
            self.usage = _usage(self.model)
            raise self._diagnose(error.status_code, error.body, error.response.headers) from None
        except openai.APIConnectionError as error:
            cause = type(error.__cause__ or error).__name__
            raise ModelFault(
                f"{self.who} did not answer ({cause}). Check that the server is up and in reach."
            ) from None
        except openai.APIError as error:  # An error event in a stream.
            raise self._diagnose(200, error.body, {}) from None

    async def _send(self, client: "AsyncOpenAI") -> Json:
        from openai import AsyncStream

        fields = request_fields(self.request, self.model)
        if self.on_text:
            fields.setdefault("stream_options", {"include_usage": True})
        # Messages go in `extra_body`, which skips the client's type conversion.
        fields["messages"] = [message.to_openai() for message in self.request.messages]
        raw = await client.chat.completions.with_raw_response.create(
            model=self.model.name, messages=[], stream=bool(self.on_text), extra_body=fields
        )
        self.usage = _usage(self.model)
        if self.on_text and "text/event-stream" in raw.headers.get("content-type", ""):
            async with raw.parse(to=AsyncStream[object]) as chunks:
                return await self._join(chunks, self.on_text)
        text = (await raw.http_response.aread()).decode(errors="replace")
        try:
            return json.loads(text)
        except ValueError:
            raise self._malformed(text) from None

    async def _join(self, chunks: Any, on_text: Callable[[str], None]) -> Json:
        completion = StreamedCompletion()
        try:
            async for chunk in chunks:
                if text := completion.add(chunk):
                    self.text_was_shown = True
                    on_text(text)
        except (ValueError, TypeError, AttributeError, LookupError):
            raise self._malformed("a stream with a broken chunk") from None
        finally:
            self._count(completion.usage)
        if not completion.finish_reason:
            raise ModelFault(f"{self.who} ended its stream before the answer was finished.")
        return completion.whole()

    def _read(self, completion: Json) -> ModelReply:
        try:
            self._count(completion.get("usage"))
            if error := completion.get("error"):
                raise self._diagnose(200, error, {})
            choice = completion["choices"][0]
            fields = {key: value for key, value in choice["message"].items() if value is not None}
            message = Message.model_validate({**fields, "role": "assistant"})
        except (ValueError, TypeError, AttributeError, LookupError):
            raise self._malformed(json.dumps(completion)) from None

        finish = choice.get("finish_reason")
        if finish == "error":
            raise self._diagnose(200, choice.get("error"), {})
        if finish == "content_filter" or fields.get("refusal"):
            reason = fields.get("refusal") or "its content filter stopped the answer."
            raise ModelRefused(f"{self.who} refused: {reason} Roll back and change the prompt.")
        if finish == "length" and not (message.text or message.tool_calls):
            raise PermanentError(
                f"{self.who} ran out of tokens before it wrote anything. Raise the limit on "
                "output tokens in its settings."
            )
        if self.on_text and message.text and not self.text_was_shown:
            self.on_text(message.text)  # The server ignored `stream`.
        return ModelReply(message, cut_off=finish == "length")

    def _count(self, usage: Json) -> None:
        if isinstance(usage, dict):
            counts = (usage.get("prompt_tokens"), usage.get("completion_tokens"))
            self.usage = _usage(self.model, *(n if isinstance(n, int) else 0 for n in counts))

    def _diagnose(self, status: int, error: Json, headers: Any) -> Exception:
        error = json.loads(self.endpoint.redact(json.dumps(error)))
        return diagnose(self.who, self.endpoint.key_env, status, error, headers)

    def _malformed(self, text: str) -> ModelFault:
        return ModelFault(
            f"{self.who} answered 200, but not with a completion: "
            f"{self.endpoint.redact(text)[:200]!r}. If it goes on, check the base URL."
        )


def _with_fallbacks(model: Model) -> list[Model]:
    return [model, *(_with_fallbacks(Model.of(model.fallback)) if model.fallback else [])]


def _usage(model: Model, input_tokens: int = 0, output_tokens: int = 0) -> Usage:
    prices = model.prices or Prices(input=0, output=0)
    cost = (input_tokens * prices.input + output_tokens * prices.output) / 1e6
    return Usage(requests=1, input_tokens=input_tokens, output_tokens=output_tokens, cost=cost)
