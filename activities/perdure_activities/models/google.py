"""The adapter for Google's Gemini API."""

import asyncio
from collections.abc import Sequence
from typing import Any

import httpx2
from google import genai
from pydantic_ai import messages as ai
from pydantic_ai.models.google import GoogleModel, GoogleModelSettings
from pydantic_ai.providers.google import GoogleProvider

from perdure_activities.models import transport
from perdure_activities.models.adapter import (
    Listing,
    Malformed,
    NoAnswer,
    Prompt,
    ServerError,
    Unsendable,
)
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.native import NativeAdapter, count_request, root_cause

# Pydantic AI leaves these out too, though it does not list them.
_LACKS = {"presence_penalty", "frequency_penalty", "citations", "cache"}


class _Gemini(GoogleModel):
    """Sets two options of the SDK for which Pydantic AI has no setting."""

    async def _build_content_and_config(self, *args: Any, **kwargs: Any) -> Any:
        contents, config = await super()._build_content_and_config(*args, **kwargs)
        # The SDK would continue a long reply with request after request, past any budget.
        config["automatic_continuation"] = False
        # It converts contents on the event loop, slowly. Given as JSON, they replace the stub.
        body = {"contents": await asyncio.to_thread(_as_json, contents)}
        config["http_options"] = {**(config.get("http_options") or {}), "extra_body": body}
        return ["stub"], config


def _as_json(contents: Sequence[object]) -> list[dict[str, Any]]:
    parsed = map(genai.types.Content.model_validate, contents)
    return [each.model_dump(mode="json", by_alias=True, exclude_none=True) for each in parsed]


class GoogleAdapter(NativeAdapter):
    strictness = (False,)
    known_settings = (
        frozenset(GoogleModelSettings.__annotations__) - GoogleModel.unsupported_settings - _LACKS
    )

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        # Given no HTTP client, the SDK may pick aiohttp, with which it retries whatever it is told.
        self._http = httpx2.AsyncClient(
            verify=transport.certificates(),
            event_hooks=transport.hooks(self._complete_request, count_request),
            follow_redirects=True,
        )
        options = genai.types.HttpOptions(
            base_url=endpoint.base,
            api_version="v1beta",
            httpx_async_client=self._http,
            retry_options=genai.types.HttpRetryOptions(attempts=1),
        )
        self._client = genai.Client(
            vertexai=False, api_key=endpoint.key or "none", http_options=options
        )

    async def _complete_request(self, request: httpx2.Request) -> None:
        request.url = request.url.copy_merge_params(self.endpoint.query)
        request.headers.update(dict(self.endpoint.headers))

    def make_model(self, name: str) -> GoogleModel:
        return _Gemini(name, provider=GoogleProvider(client=self._client))

    def link(self, url: str, media_type: str) -> ai.UserContent:
        """Gemini fetches the link. As an `ImageUrl`, the worker would do so for every request."""
        if not url.startswith("https://"):
            raise Unsendable("an image's link must begin with https://. Use one, or a data URL")
        return ai.UploadedFile(url, "google", media_type=media_type)

    def adjust(self, prompt: Prompt, settings: dict[str, Any], unknown: dict[str, Any]) -> Prompt:
        if unknown:
            raise Unsendable(f"the Gemini API has no setting {', '.join(map(repr, unknown))}")
        return prompt

    async def look_up(self, model: str) -> Listing | None:
        try:
            await self._client.aio.models.get(model=model)
        except genai.errors.APIError as error:
            if error.code == 404 and model in str(error.details):
                return None
            raise ServerError(error.code, error.details) from None
        except httpx2.RequestError as error:
            raise NoAnswer(root_cause(error)) from None
        except ValueError:
            raise Malformed("something other than a model") from None
        # This API gives no dates, but Pydantic AI keeps those that Google has announced.
        notice = self.model(model).profile.get("deprecation")
        return Listing(deprecated=True, shutdown=notice.retirement_date) if notice else Listing()

    async def aclose(self) -> None:
        self._client.close()
        await self._http.aclose()
