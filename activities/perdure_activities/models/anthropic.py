"""The adapter for Anthropic's Messages API."""

from dataclasses import replace
from typing import Any

import anthropic
from pydantic_ai.models.anthropic import AnthropicModel, AnthropicModelSettings
from pydantic_ai.providers.anthropic import AnthropicProvider

from perdure_activities.models import transport
from perdure_activities.models.adapter import Listing, Malformed, NoAnswer, Prompt, ServerError
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.native import NativeAdapter, count_request, root_cause
from perdure_strategies.agents.models import Schema

_NO_TOOL = Schema("no_tool", {"type": "object", "properties": {}}, "Does nothing. Never call it.")


class AnthropicAdapter(NativeAdapter):
    strictness = (True,)
    known_settings = (
        frozenset(AnthropicModelSettings.__annotations__) - AnthropicModel.unsupported_settings
    )

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        key = endpoint.key or "none"  # With no key at all, the client would look for one on disk.
        headers: dict[str, Any] = {}
        if stray := endpoint.stray_headers("ANTHROPIC_CUSTOM_HEADERS"):
            headers = dict.fromkeys(stray, anthropic.omit) | {"X-Api-Key": key}
        self._client = anthropic.AsyncAnthropic(
            base_url=endpoint.base,
            api_key=key,
            max_retries=0,
            default_query=endpoint.query,
            default_headers=headers | dict(endpoint.headers),
            http_client=anthropic.DefaultAsyncHttpxClient(
                verify=transport.certificates(), event_hooks=transport.hooks(count_request)
            ),
            open_telemetry=False,  # The worker records each request itself.
        )
        _ = self._client.beta.messages  # Triggers the client's slow lazy imports.

    def make_model(self, name: str) -> AnthropicModel:
        return AnthropicModel(name, provider=AnthropicProvider(anthropic_client=self._client))

    def adjust(self, prompt: Prompt, settings: dict[str, Any], unknown: dict[str, Any]) -> Prompt:
        # Sent as it is, `output_config` would replace the one that holds the answer's schema.
        if unknown.get("output_config", {}).keys() == {"effort"}:
            settings["anthropic_effort"] = unknown.pop("output_config")["effort"]
        # Writing to the cache costs extra, and pays only if the conversation goes on.
        goes_on = prompt.tools or any(message.role == "assistant" for message in prompt.messages)
        if goes_on and not any("cache" in name for name in (*settings, *unknown)):
            settings["cache"] = True
        if unknown:
            settings["extra_body"] = {**unknown, **settings.get("extra_body", {})}
        if not prompt.tools and any(message.tool_calls for message in prompt.messages):
            settings["tool_choice"] = "none"  # A request that holds calls must define some tool.
            return replace(prompt, tools=[_NO_TOOL])
        return prompt

    async def look_up(self, model: str) -> Listing | None:
        try:
            found = await self._client.models.retrieve(model)
            return Listing(
                retired=found.lifecycle == "retired",
                deprecated=found.lifecycle == "deprecated",
                shutdown=found.retires_at.date() if found.retires_at else None,
            )
        except anthropic.APIStatusError as error:
            if error.status_code == 404 and model in str(error.body):
                return None
            raise ServerError(error.status_code, error.body, error.response.headers) from None
        except anthropic.APIError as error:
            raise NoAnswer(root_cause(error)) from None
        except (AttributeError, ValueError):
            raise Malformed("something other than a model") from None

    async def aclose(self) -> None:
        await self._client.close()
