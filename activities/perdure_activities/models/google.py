"""The adapter for Google's Gemini API."""

from typing import Any

import httpx2
from google import genai
from pydantic_ai.models.google import GoogleModel, GoogleModelSettings
from pydantic_ai.providers.google import GoogleProvider

from perdure_activities.models.adapter import (
    Listing,
    Malformed,
    NoAnswer,
    Prompt,
    ServerError,
    Unsendable,
)
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.native import NativeAdapter, root_cause

_TIMEOUT_SECONDS = 600  # As the other providers' clients have it.
_CONNECT_SECONDS = 5


class GoogleAdapter(NativeAdapter):
    strictness = (False,)
    takes_links = False
    known_settings = frozenset(GoogleModelSettings.__annotations__) - {"extra_body"}

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        # Given no HTTP client, the SDK may pick aiohttp, with which it retries whatever it is told.
        self._http = httpx2.AsyncClient(event_hooks={"request": [self._complete_request]})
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
        timeout = httpx2.Timeout(_TIMEOUT_SECONDS, connect=_CONNECT_SECONDS)
        request.extensions["timeout"] = timeout.as_dict()

    def make_model(self, name: str) -> GoogleModel:
        return GoogleModel(name, provider=GoogleProvider(client=self._client))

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
