"""What the Anthropic and Gemini adapters share: Pydantic AI makes their requests."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, cast

import genai_prices.data_snapshot
import httpx2
from pydantic.alias_generators import to_snake
from pydantic_ai import direct, exceptions
from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.output import OutputObjectDefinition
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition

from perdure_activities.models import native_messages
from perdure_activities.models.adapter import (
    FAILURES,
    Adapter,
    Completion,
    Ending,
    Malformed,
    NoAnswer,
    Progress,
    Prompt,
    ServerError,
    Unfinished,
    Unsendable,
)
from perdure_activities.models.endpoints import Endpoint
from perdure_activities.models.responses_settings import does_nothing
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import Schema

_ENDINGS: dict[str | None, Ending] = {
    "stop": "finished",
    "tool_call": "calling",
    "length": "cut off",
    "content_filter": "refused",
}
_RENAMED = {
    "max_completion_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "stop": "stop_sequences",
    "reasoning_effort": "thinking",
}
_sent: ContextVar[list[None]] = ContextVar("perdure_requests_sent")


class NativeAdapter(Adapter):
    known_settings: ClassVar[frozenset[str]]
    """The settings that Pydantic AI has for this API. It would ignore any other in silence."""

    def __init__(self, endpoint: Endpoint) -> None:
        super().__init__(endpoint)
        self._models: dict[str, Model[Any]] = {}
        genai_prices.data_snapshot.get_snapshot()  # A large table, by which tokens are counted.

    @abstractmethod
    def make_model(self, name: str) -> Model[Any]: ...

    @abstractmethod
    def adjust(self, prompt: Prompt, settings: dict[str, Any], unknown: dict[str, Any]) -> Prompt:
        """Adds what only this API needs, and deals with the settings that Pydantic AI lacks."""

    def link(self, url: str, media_type: str) -> ai.UserContent:
        """An image that the server is to fetch."""
        return ai.ImageUrl(url, media_type=media_type)

    def model(self, name: str) -> Model[Any]:
        if name not in self._models:
            self._models[name] = self.make_model(name)
        return self._models[name]

    async def complete(self, prompt: Prompt, progress: Progress) -> Completion:
        settings, unknown = self._settings(prompt)
        prompt, model = self.adjust(prompt, settings, unknown), self.model(prompt.model)
        messages = native_messages.history(prompt.messages, model.system, self.link)
        options: dict[str, Any] = {
            "model_settings": cast(ModelSettings, settings),
            "model_request_parameters": _parameters(prompt),
            "instrument": False,
        }
        with _failures(progress):
            if not prompt.stream:
                response = await direct.model_request(model, messages, **options)
                _note(response, progress)
            else:
                async with direct.model_request_stream(model, messages, **options) as stream:
                    try:
                        async for event in stream:
                            progress.advance(_text_of(event))
                    finally:
                        _note(response := stream.get(), progress)
        if not (response.finish_reason or progress.finish_reason):
            raise Unfinished if prompt.stream else Malformed("a reply with no finish reason")
        message, parts = native_messages.reply(response)
        refusal = (response.provider_details or {}).get("refusal")
        return Completion(message, _ENDINGS.get(response.finish_reason, "abnormal"), refusal, parts)

    def _settings(self, prompt: Prompt) -> tuple[dict[str, Any], dict[str, Any]]:
        """The settings under Pydantic AI's names, and those for which it has none."""
        settings, unknown = {}, {}
        for given, value in prompt.settings.items():
            name = given if given in self.known_settings else to_snake(given)
            own, name = f"{self.endpoint.api}_{name}", _RENAMED.get(name, name)
            # Where both have a setting, a dict is in the provider's own terms, as for `thinking`.
            if own in self.known_settings and (
                name not in self.known_settings or isinstance(value, Mapping)
            ):
                settings[own] = value
            elif name in self.known_settings:
                settings[name] = value
            elif not (
                does_nothing(given, value) or (given, value) == ("parallel_tool_calls", True)
            ):
                unknown[given] = value
        if isinstance(stop := settings.get("stop_sequences"), str):
            settings["stop_sequences"] = [stop]
        if settings.get("thinking") == "none":
            settings["thinking"] = False
        if isinstance(choice := settings.get("tool_choice"), Mapping):
            name, kind = choice.get("function", choice).get("name"), choice.get("type")
            settings["tool_choice"] = [name] if name else "required" if kind == "any" else kind
        if not prompt.tools:
            settings.pop("tool_choice", None)
        return settings, unknown


def _parameters(prompt: Prompt) -> ModelRequestParameters:
    def defined(tool: Schema) -> ToolDefinition:
        return ToolDefinition(
            name=tool.name, description=tool.description, parameters_json_schema=tool.json
        )

    parameters = ModelRequestParameters(
        function_tools=[defined(tool) for tool in prompt.tools],
        allow_text_output=not prompt.must_call,
    )
    if prompt.schema:
        parameters.output_mode = "native"
        parameters.output_object = OutputObjectDefinition(prompt.schema.json)
    return parameters


def _text_of(event: object) -> str:
    if isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.TextPart):
        return event.part.content
    if isinstance(event, ai.PartDeltaEvent) and isinstance(event.delta, ai.TextPartDelta):
        return event.delta.content_delta
    return ""


def _note(response: ai.ModelResponse, progress: Progress) -> None:
    details, usage = response.provider_details or {}, response.usage
    progress.response_id = response.provider_response_id
    progress.response_model = response.model_name
    progress.finish_reason = details.get("finish_reason") or details.get("block_reason")
    progress.usage = Usage(
        requests=1,
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cached_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
        reasoning_tokens=usage.output_reasoning_tokens,
    )


@contextmanager
def _failures(progress: Progress) -> Iterator[None]:
    sent: list[None] = []
    token = _sent.set(sent)
    try:
        yield
    except FAILURES:
        raise
    except exceptions.ModelHTTPError as error:
        raise ServerError(error.status_code, error.body, error.headers) from None
    except (exceptions.ModelConnectionError, httpx2.RequestError) as error:
        raise NoAnswer(root_cause(error)) from None
    except (exceptions.UserError, exceptions.ModelRequestRejectedError) as error:
        raise Unsendable(error.message) from None
    except exceptions.ModelEmptyResponseError:
        raise Unfinished from None
    except exceptions.UnexpectedModelBehavior as error:
        raise Malformed(error.message) from None
    except exceptions.ModelAPIError as error:
        raise ServerError(200, error.body) if error.body else Malformed(error.message) from None
    except Exception as error:  # The SDKs trust settings and replies, and trip over a wrong one.
        raise (Malformed if sent else Unsendable)(f"{type(error).__name__}: {error}") from None
    finally:
        _sent.reset(token)
        if len(sent) > 1:  # Stale thinking was dropped.
            progress.usage = progress.usage.model_copy(update={"requests": len(sent)})


async def count_request(request: httpx2.Request) -> None:
    """A hook for an SDK's HTTP client, which alone knows what was sent."""
    _sent.get([]).append(None)


def root_cause(error: BaseException) -> str:
    """The name of the HTTP client's error, under whatever an SDK wrapped it in."""
    while error.__cause__ and not isinstance(error, httpx2.RequestError):
        error = error.__cause__
    return type(error).__name__
