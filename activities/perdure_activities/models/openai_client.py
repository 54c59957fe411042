"""What OpenAI's two APIs share: the openai client, its errors, and its list of models."""

import json
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from typing import Any

import httpx2
import openai

from perdure_activities.models import transport
from perdure_activities.models.adapter import (
    Adapter,
    Completion,
    Listing,
    Malformed,
    NoAnswer,
    Progress,
    Prompt,
    ServerError,
    Unsendable,
)
from perdure_activities.models.endpoints import Endpoint
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage

_WRONG_SHAPE = (ValueError, TypeError, AttributeError, LookupError)


class OpenAIAdapter(Adapter):
    """Bodies are plain JSON, because the client's types are slow and servers stray from them."""

    path: str

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        key = endpoint.key or "none"  # The client insists on a key, though local servers want none.
        headers: dict[str, Any] = {}
        if stray := endpoint.stray_headers("OPENAI_CUSTOM_HEADERS"):
            headers = dict.fromkeys(stray, openai.omit) | {"Authorization": f"Bearer {key}"}
        if endpoint.key and "api-version" in endpoint.query:
            headers["api-key"] = key  # Where Azure's versioned API looks for it.
        self._client = openai.AsyncOpenAI(
            base_url=endpoint.base,
            api_key=key,
            max_retries=0,
            default_query=endpoint.query,
            default_headers=headers | dict(endpoint.headers),
            http_client=openai.DefaultAsyncHttpxClient(
                verify=transport.certificates(), event_hooks=transport.hooks()
            ),
        )
        if not endpoint.is_providers_own:
            self._client.organization = self._client.project = None

    @abstractmethod
    def body(self, prompt: Prompt) -> dict[str, Any]: ...

    @abstractmethod
    async def join(self, events: AsyncIterator[Json], progress: Progress) -> Json:
        """Joins a stream into the response that would have come in one piece."""

    @abstractmethod
    def read(self, response: Json, progress: Progress) -> Completion: ...

    async def complete(self, prompt: Prompt, progress: Progress) -> Completion:
        body = {**self.body(prompt), "model": prompt.model, "stream": prompt.stream}
        with _failures():
            try:
                stream = await self._client.post(
                    self.path,
                    body=body,
                    cast_to=object,
                    stream=True,  # Leaves the body unread, until its type is known.
                    stream_cls=openai.AsyncStream[object],
                )
            except (TypeError, ValueError) as error:
                raise Unsendable(f"it is not JSON ({error})") from None
            progress.usage = Usage(requests=1)
            async with stream:
                response = await self._receive(stream, progress)
        try:
            for name in ("id", "model"):
                if isinstance(value := response.get(name), str):
                    setattr(progress, f"response_{name}", value)
            return self.read(response, progress)
        except _WRONG_SHAPE:
            raise Malformed(json.dumps(response)) from None

    async def _receive(self, stream: openai.AsyncStream[object], progress: Progress) -> Json:
        if "text/event-stream" in stream.response.headers.get("content-type", ""):
            try:
                return await self.join(aiter(stream), progress)
            except _WRONG_SHAPE:
                raise Malformed("a stream with a broken chunk") from None
        text = (await stream.response.aread()).decode(errors="replace")
        try:
            return json.loads(text)
        except ValueError:
            raise Malformed(text) from None

    async def look_up(self, model: str) -> Listing | None:
        try:
            with _failures():
                found: Json = (await self._client.models.retrieve(model)).to_dict(warnings=False)
        except ServerError as error:
            if "model_not_found" in str(error.body):
                return None
            if error.status not in (400, 404, 405):
                raise
            # Many servers can only list their models.
            with _failures():
                listed: Json = await self._client.get("/models", cast_to=object)
            try:
                listed = listed if isinstance(listed, list) else listed["data"]
                found = next((each for each in listed if each["id"] == model), None)
            except _WRONG_SHAPE:
                raise Malformed(str(listed)) from None
        except _WRONG_SHAPE:
            raise Malformed("something other than a model") from None
        with suppress(*_WRONG_SHAPE):
            return Listing(shutdown=date.fromisoformat(found["shutdown_date"][:10]))
        return None if found is None else Listing()

    async def aclose(self) -> None:
        await self._client.close()


@contextmanager
def _failures() -> Iterator[None]:
    try:
        yield
    except openai.APIStatusError as error:
        raise ServerError(error.status_code, error.body, error.response.headers) from None
    except openai.APIConnectionError as error:
        raise NoAnswer(type(error.__cause__ or error).__name__) from None
    except openai.APIError as error:  # An error event in a stream.
        raise ServerError(200, error.body) from None
    except httpx2.RequestError as error:  # The connection broke while the body was being read.
        raise NoAnswer(type(error).__name__) from None


def set_tool_choice(fields: dict[str, Any], prompt: Prompt) -> None:
    """Both of OpenAI's APIs name these settings alike."""
    if not prompt.tools:
        # The same Model also serves requests with no tools, where OpenAI refuses these.
        fields.pop("tool_choice", None)
        fields.pop("parallel_tool_calls", None)
    if prompt.must_call:
        fields.setdefault("tool_choice", "required")
