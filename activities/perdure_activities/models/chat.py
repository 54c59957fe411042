"""The adapter for Chat Completions, which most servers speak."""

from collections.abc import AsyncIterator, Sequence
from typing import Any, get_args

from perdure_activities.models.adapter import (
    Completion,
    Ending,
    Progress,
    Prompt,
    ServerError,
    Unfinished,
)
from perdure_activities.models.chat_stream import StreamedCompletion
from perdure_activities.models.openai_client import OpenAIAdapter, set_tool_choice
from perdure_activities.models.tokens import counted
from perdure_protocol.records import Json
from perdure_strategies.agents.messages import Message

# Servers have words of their own. A reply that ends with any other may be incomplete.
_FINISH_REASONS: dict[Ending, str] = {
    "finished": "stop function_call eos eos_token end end_turn stop_sequence complete completed "
    "finished normal",
    "calling": "tool_calls tool_call tool_use",
    "cut off": "length max_tokens max_output_tokens model_length model_context_window_exceeded",
    "refused": "content_filter content_filtered refusal safety sensitive recitation blocklist "
    "prohibited_content spii guardrail_intervened",
}
_ENDINGS = {word: ending for ending, words in _FINISH_REASONS.items() for word in words.split()}


class ChatAdapter(OpenAIAdapter):
    path = "/chat/completions"
    schema_beside_tools = False  # Many servers stop calling tools once they have a response_format.

    def body(self, prompt: Prompt) -> dict[str, Any]:
        fields = {**prompt.settings, "messages": _messages(prompt.messages)}
        if prompt.tools:
            fields["tools"] = [
                {
                    "type": "function",
                    "function": {
                        "name": t.name,
                        "description": t.description,
                        "parameters": t.json,
                    },
                }
                for t in prompt.tools
            ]
        set_tool_choice(fields, prompt)
        if prompt.schema:
            schema: dict[str, Any] = {"name": prompt.schema.name, "schema": prompt.schema.json}
            schema |= {"strict": True} if prompt.strict else {}
            fields.setdefault("response_format", {"type": "json_schema", "json_schema": schema})
        if prompt.stream and prompt.ask_for_usage:
            fields.setdefault("stream_options", {"include_usage": True})
        return fields

    async def join(self, events: AsyncIterator[Json], progress: Progress) -> Json:
        completion = StreamedCompletion()
        try:
            async for chunk in events:
                text = completion.add(chunk)
                deltas = (choice.get("delta") or {} for choice in chunk.get("choices") or ())
                # An empty chunk only keeps the connection open.
                if any(value for delta in deltas for key, value in delta.items() if key != "role"):
                    progress.advance(text)
        finally:
            progress.usage = counted(completion.usage, "prompt_tokens", "completion_tokens")
        if not completion.finish_reasons:
            raise Unfinished
        # Some gateways close every stream with "stop", whatever ended it before.
        ranks = get_args(Ending)
        return completion.whole(
            max(completion.finish_reasons, key=lambda r: ranks.index(_ending(r)))
        )

    def read(self, response: Json, progress: Progress) -> Completion:
        progress.usage = counted(response.get("usage"), "prompt_tokens", "completion_tokens")
        if error := response.get("error") or response["choices"][0].get("error"):
            raise ServerError(200, error)
        choice = response["choices"][0]
        message = {key: value for key, value in choice["message"].items() if value is not None}
        progress.finish_reason = choice.get("finish_reason")
        refusal = message.get("refusal")
        return Completion(
            message, "refused" if refusal else _ending(progress.finish_reason), refusal
        )


def _ending(finish_reason: str | None) -> Ending:
    return _ENDINGS.get((finish_reason or "stop").lower().partition(":")[0], "abnormal")


def _messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """A tool's message cannot hold images, so they follow all the results, in a user's message."""
    if not any(type(message.content) is list for message in messages):
        return [message.to_openai() for message in messages]
    sent: list[dict[str, Any]] = []
    images: list[dict[str, Any]] = []
    for index, message in enumerate(messages, start=1):
        sent.append(message.to_openai())
        if message.role != "tool":
            continue
        parts = message.content if isinstance(message.content, list) else []
        if shown := [part for part in parts if part.get("type") == "image_url"]:
            sent[-1]["content"] = message.text or "See the images that follow."
            caption = f"The images in the result of call {message.tool_call_id}:"
            images += [{"type": "text", "text": caption}, *shown]
        if images and (index == len(messages) or messages[index].role != "tool"):
            sent.append({"role": "user", "content": images})
            images = []
    return sent
