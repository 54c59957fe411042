"""OpenAI Chat Completions."""

import re

from perdure.standin import Raw

from .openai_common import (
    OpenAI,
    caches,
    call_of,
    check_effort,
    check_format,
    check_function,
    check_id,
    check_name,
    check_shape,
    error_body,
    image_at,
    refuse,
)
from .shared import Fault, Turn
from .wire import new_id, parts_of, pieces, text_of, valid

NO_TOOLS_WITH_REASONING = re.compile(r"gpt-6|gpt-5\.[456]")


class OpenAIChat(OpenAI):
    api, path, prompt_field = "chat", "/v1/chat/completions", "messages"

    def load_sdk(self):
        from openai.types import chat

        self.sdk = chat

    def read(self, request):
        body = request.body
        # A reply's message has `annotations`, and clients send the whole message back.
        messages = [
            {key: value for key, value in message.items() if key != "annotations"}
            for message in body.get("messages", ())
        ]
        check_shape(self.sdk.CompletionCreateParams, {**body, "messages": messages})
        self._check_parameters(request)
        for index, tool in enumerate(body.get("tools") or ()):
            check_function(tool["function"], f"tools[{index}].function")
            request.tools.append(tool["function"]["name"])
        if wanted := (body.get("response_format") or {}).get("json_schema"):
            request.schema = check_format(wanted, "response_format")
        request.caching = caches(body)
        self._check_calls(messages)
        system = [one for one in messages if one["role"] in ("system", "developer")]
        request.instructions = "\n\n".join(text_of(one["content"]) for one in system)
        request.turns = [self._turn(one) for one in messages if one not in system]

    def _check_parameters(self, request):
        body, model = request.body, request.model
        effort = body.get("reasoning_effort")
        reasons = check_effort(request, effort, "reasoning_effort")
        # Checked live by pydantic-ai, and quoted in many reports. GPT-5.5 minds only a set effort.
        reasons = reasons and (effort or not model.startswith("gpt-5.5"))
        if body.get("tools") and reasons and NO_TOOLS_WITH_REASONING.match(model):
            refuse(
                f"Function tools with reasoning_effort are not supported for {model} in "
                "/v1/chat/completions. To use function tools, use /v1/responses or set "
                "reasoning_effort to 'none'.",
                "reasoning_effort",
            )
        # The SDK's docstrings for these two parameters.
        if body.get("stream_options") and not request.stream:
            refuse("'stream_options' is only allowed when 'stream' is enabled.", "stream_options")
        if body.get("max_tokens") and re.match(r"o[134]", model):
            message = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
            refuse(message, "max_tokens", "unsupported_parameter")

    def _check_calls(self, messages):
        # From widely quoted 400s: results come straight after their calls, with nothing between.
        waiting = []
        for index, message in enumerate([*messages, {"role": "end"}]):
            if message["role"] == "tool":
                if message["tool_call_id"] not in waiting:
                    refuse(
                        "Invalid parameter: messages with role 'tool' must be a response to a "
                        "preceeding message with 'tool_calls'.",
                        f"messages.[{index}].role",
                    )
                waiting.remove(message["tool_call_id"])
                continue
            if waiting:
                refuse(
                    "An assistant message with 'tool_calls' must be followed by tool messages "
                    f"responding to each 'tool_call_id'. Missing: {', '.join(waiting)}",
                    "messages",
                )
            for number, call in enumerate(message.get("tool_calls") or ()):
                check_id(call["id"], f"messages[{index}].tool_calls[{number}].id")
                check_name(call["function"]["name"], f"messages[{index}].tool_calls[{number}].name")
                waiting.append(call["id"])
            # The SDK's docstring: an assistant's content may be left out only beside calls.
            if message["role"] == "assistant" and not waiting and message.get("content") is None:
                param = f"messages.[{index}].content"
                refuse("Invalid value for 'content': expected a string, got null.", param)

    def _turn(self, message):
        parts = parts_of(message.get("content"))
        calls = [call_of(call["function"], call["id"]) for call in message.get("tool_calls") or ()]
        images = [image_at(one["image_url"]["url"], "user") for one in parts if "image_url" in one]
        call_id = message.get("tool_call_id")
        return Turn(message["role"], text_of(parts), calls, images, call_id=call_id)

    def whole(self, request, reply):
        if reply.ending == "abnormal":
            return self.error(Fault("server_error"), request)
        message = {"role": "assistant", "content": None, "refusal": None, "annotations": []}
        message["refusal" if reply.ending == "refusal" else "content"] = reply.text or None
        if reply.calls:
            message["tool_calls"] = [_tool_call(call, call.json) for call in reply.calls]
        choice = {"index": 0, "message": message, "finish_reason": _finish_reason(reply)}
        about = {"id": new_id("chatcmpl-"), "created": 0, "model": request.model}
        body = {**about, "object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return Raw(valid(self.sdk.ChatCompletion, body))

    def events(self, request, reply):
        about = {"id": new_id("chatcmpl-"), "created": 0, "model": request.model}

        def chunk(delta, finish_reason=None, **more):
            choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
            body = {**about, "object": "chat.completion.chunk", "choices": [choice], **more}
            return valid(self.sdk.ChatCompletionChunk, body)

        yield chunk({"role": "assistant", "content": "" if reply.text else None})
        for piece in pieces(reply.text):
            yield chunk({"refusal" if reply.ending == "refusal" else "content": piece})
        for index, call in enumerate(reply.calls):
            yield chunk({"tool_calls": [{"index": index, **_tool_call(call, "")}]})
            for piece in pieces(call.json):
                yield chunk({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
        if reply.ending == "abnormal":
            yield self.error_event(0)
            return
        yield chunk({}, _finish_reason(reply))
        if (request.body.get("stream_options") or {}).get("include_usage"):
            yield chunk({}, choices=[], usage=_usage(reply))
        yield "[DONE]"

    def error_event(self, position):
        return error_body("The server had an error.", "server_error")

    def frame(self, event):
        return "data: [DONE]\n\n" if event == "[DONE]" else super().frame(event)


def _tool_call(call, arguments):
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id or new_id("call_"), "type": "function", "function": function}


def _finish_reason(reply):
    normal = "tool_calls" if reply.calls else "stop"
    return {"length": "length", "filtered": "content_filter"}.get(reply.ending, normal)


def _usage(reply):
    used = reply.usage
    cache = {"cached_tokens": used.cached, "cache_write_tokens": used.cache_write}
    return {
        "prompt_tokens": used.input,
        "completion_tokens": used.output,
        "total_tokens": used.input + used.output,
        "prompt_tokens_details": cache,
        "completion_tokens_details": {"reasoning_tokens": used.reasoning},
    }
