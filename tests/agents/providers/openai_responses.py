"""OpenAI Responses. It stores nothing, so a client must send the whole conversation."""

import re
from itertools import count
from typing import get_args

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
    image_at,
    refuse,
)
from .shared import Turn
from .wire import new_id, parts_of, pieces, sign, signed, text_of, valid, variants

ID_PREFIXES = {"message": "msg", "function_call": "fc", "reasoning": "rs"}
# The id of an item that came after reasoning holds the reasoning's id, so no memory is needed.
AFTER_REASONING = re.compile(r"(?:msg|fc)_([0-9a-f]{24})r\d+")
INCOMPLETE = {"length": "max_output_tokens", "filtered": "content_filter"}


class OpenAIResponses(OpenAI):
    api, path, prompt_field = "responses", "/v1/responses", "input"

    def load_sdk(self):
        from openai.types import responses

        self.sdk = responses
        self._event_types = {
            get_args(kind.model_fields["type"].annotation)[0]: kind
            for kind in variants(responses.ResponseStreamEvent)
        }

    def read(self, request):
        body = request.body
        optional = ("strict", "parameters", "detail", "annotations", "status", "id")
        check_shape(self.sdk.ResponseCreateParams, body, optional)
        check_effort(request, (body.get("reasoning") or {}).get("effort"), "reasoning.effort")
        if previous := body.get("previous_response_id"):
            message = f"Previous response with id '{previous}' not found."
            refuse(message, "previous_response_id", "previous_response_not_found")
        for index, tool in enumerate(body.get("tools") or ()):
            if tool["type"] == "function":
                check_function(tool, f"tools[{index}]")
                request.tools.append(tool["name"])
        wanted = (body.get("text") or {}).get("format") or {}
        if wanted.get("type") == "json_schema":
            request.schema = check_format(wanted, "text.format")
        request.caching = caches(body)
        items = body.get("input") or []
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        items = [{"type": "message" if "role" in one else "item_reference", **one} for one in items]
        self._check_items(items, stored=body.get("store") is not False)
        self._check_reasoning(items)
        self._check_calls(items)
        self._read_turns(request, items)

    def _check_items(self, items, stored):
        # All from errors that users of the Vercel AI SDK and OpenAI's Agents SDK have quoted.
        for index, item in enumerate(items):
            kind, name, param = item["type"], item.get("id"), f"input[{index}].id"
            if name is not None and kind in ID_PREFIXES:
                check_id(name, param)
                if not name.startswith(prefix := ID_PREFIXES[kind]):
                    message = f"Invalid '{param}'. Expected an ID that begins with '{prefix}'."
                    refuse(message, param, "invalid_value")
            bare = kind == "reasoning" and not item.get("encrypted_content")
            if not stored and (bare or kind == "item_reference"):
                refuse(
                    f"Item with id '{name}' not found. Items are not persisted when `store` is "
                    "set to false.",
                    "input",
                    status=404,
                )

    def _check_reasoning(self, items):
        # From quoted 400s. One report of September 2026 saw the two pairing rules go unenforced
        # with `store` off. They hold here regardless, since a client cannot count on that.
        seen = set()
        for item, following in zip(items, [*items[1:], {}], strict=False):
            name = item.get("id") or ""
            if item["type"] == "reasoning":
                seen.add(name)
                token = item.get("encrypted_content")
                content = token and signed(self.api, token)
                if token and (not content or name not in ("", content[0])):
                    message = f"The encrypted content for item {name} could not be verified."
                    refuse(message, code="invalid_encrypted_content")
                if not _is_models(following):
                    refuse(
                        f"Item '{name}' of type 'reasoning' was provided without its required "
                        "following item.",
                        "input",
                    )
            elif (found := AFTER_REASONING.fullmatch(name)) and f"rs_{found[1]}" not in seen:
                refuse(
                    f"Item '{name}' of type '{item['type']}' was provided without its required "
                    f"'reasoning' item: 'rs_{found[1]}'.",
                    "input",
                )

    def _check_calls(self, items):
        # From quoted 400s: each call has an output, and each output comes after its call.
        called, answered = [], []
        for index, item in enumerate(items):
            if item["type"] in ("function_call", "function_call_output"):
                check_id(call_id := item.get("call_id"), f"input[{index}].call_id")
                if item["type"] == "function_call":
                    check_name(item["name"], f"input[{index}].name")
                (called if item["type"] == "function_call" else answered).append(call_id)
                if call_id not in called:
                    message = f"No tool call found for function call output with call_id {call_id}."
                    refuse(message, "input")
        for call_id in called:
            if call_id not in answered:
                refuse(f"No tool output found for function call {call_id}.", "input")

    def _read_turns(self, request, items):
        turns, instructions = request.turns, [request.body.get("instructions")]
        for item in items:
            if item.get("role") in ("system", "developer"):
                instructions.append(text_of(item["content"]))
            elif _is_models(item):
                if not turns or turns[-1].role != "assistant":
                    turns.append(Turn("assistant"))
                if item["type"] == "function_call":
                    turns[-1].calls.append(call_of(item, item["call_id"]))
                elif item["type"] == "message":
                    turns[-1].text += text_of(item["content"])
                elif token := item.get("encrypted_content"):
                    turns[-1].thinking.append(signed(self.api, token)[1])
            elif item["type"] in ("message", "function_call_output"):
                role = item.get("role", "tool")
                parts = parts_of(item.get("content", item.get("output")))
                urls = [one.get("image_url") for one in parts if one["type"] == "input_image"]
                images = [image_at(url, role) for url in urls]
                turns.append(Turn(role, text_of(parts), images=images, call_id=item.get("call_id")))
        request.instructions = "\n\n".join(filter(None, instructions))

    def whole(self, request, reply):
        return Raw(valid(self.sdk.Response, self._response(request, reply)))

    def _response(self, request, reply):
        used, failed = reply.usage, reply.ending == "abnormal"
        reason = INCOMPLETE.get(reply.ending)
        cache = {"cached_tokens": used.cached, "cache_write_tokens": used.cache_write}
        return {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": 0,
            "model": request.model,
            "status": "failed" if failed else "incomplete" if reason else "completed",
            "error": {"code": "server_error", "message": "The model failed."} if failed else None,
            "incomplete_details": reason and {"reason": reason},
            "output": list(self._output(request, reply)),
            "parallel_tool_calls": True,
            "tool_choice": "auto",
            "tools": [],
            "usage": {
                "input_tokens": used.input,
                "input_tokens_details": cache,
                "output_tokens": used.output,
                "output_tokens_details": {"reasoning_tokens": used.reasoning},
                "total_tokens": used.input + used.output,
            },
        }

    def _output(self, request, reply):
        asked = request.body.get("reasoning") or {}
        thinks = reply.thinking and asked.get("effort") != "none"
        stem = new_id("")
        ids = (f"{stem}{'r' if thinks else 'n'}{number}" for number in count())
        status = "incomplete" if reply.ending in INCOMPLETE else "completed"
        if thinks:
            # The SDK's docstring: encrypted content now comes without being asked for.
            summary = [{"type": "summary_text", "text": reply.thinking}]
            yield {
                "type": "reasoning",
                "id": f"rs_{stem}",
                "summary": summary if asked.get("summary") else [],
                "encrypted_content": sign(self.api, f"rs_{stem}", reply.thinking),
            }
        if reply.text:
            part = {"type": "output_text", "text": reply.text, "annotations": []}
            if reply.ending == "refusal":
                part = {"type": "refusal", "refusal": reply.text}
            yield {
                "type": "message",
                "id": f"msg_{next(ids)}",
                "role": "assistant",
                "status": status,
                "phase": "commentary" if reply.calls else "final_answer",
                "content": [part],
            }
        for call in reply.calls:
            yield {
                "type": "function_call",
                "id": f"fc_{next(ids)}",
                "call_id": call.id or new_id("call_"),
                "name": call.name,
                "arguments": call.json,
                "status": status,
            }

    def events(self, request, reply):
        for position, (name, fields) in enumerate(_steps(self._response(request, reply))):
            yield self._event(f"response.{name}", position, fields)

    def error_event(self, position):
        fields = {"code": "server_error", "message": "The server had an error.", "param": None}
        return self._event("error", position, fields)

    def _event(self, name, position, fields):
        return valid(self._event_types[name], {"type": name, "sequence_number": position, **fields})


def _is_models(item):
    kinds = ("reasoning", "function_call", "item_reference")
    return item.get("role") == "assistant" or item.get("type") in kinds


def _steps(response):
    blank = dict.fromkeys(("usage", "error", "incomplete_details"))
    begun = {**response, **blank, "status": "in_progress", "output": []}
    yield "created", {"response": begun}
    yield "in_progress", {"response": begun}
    for index, item in enumerate(response["output"]):
        if item["type"] == "reasoning":
            # The SDK warns that the encrypted content is not whole until the item is done.
            empty = {"summary": [], "encrypted_content": item["encrypted_content"][:16]}
        elif item["type"] == "message":
            empty = {"content": [], "status": "in_progress"}
        else:
            empty = {"arguments": "", "status": "in_progress"}
        yield "output_item.added", {"output_index": index, "item": {**item, **empty}}
        for name, fields in _item_steps(item):
            yield name, {"output_index": index, "item_id": item["id"], **fields}
        yield "output_item.done", {"output_index": index, "item": item}
    yield response["status"], {"response": response}


def _item_steps(item):
    if item["type"] == "function_call":
        yield from _deltas("function_call_arguments", "arguments", item["arguments"])
    for part in item.get("summary", ()):
        yield "reasoning_summary_part.added", {"summary_index": 0, "part": {**part, "text": ""}}
        yield from _deltas("reasoning_summary_text", "text", part["text"], summary_index=0)
        yield "reasoning_summary_part.done", {"summary_index": 0, "part": part}
    for part in item.get("content", ()):
        key, more = ("refusal", {}) if part["type"] == "refusal" else ("text", {"logprobs": []})
        yield "content_part.added", {"content_index": 0, "part": {**part, key: ""}}
        yield from _deltas(part["type"], key, part[key], content_index=0, **more)
        yield "content_part.done", {"content_index": 0, "part": part}


def _deltas(name, key, text, **fields):
    for piece in pieces(text):
        yield f"{name}.delta", {**fields, "delta": piece}
    yield f"{name}.done", {**fields, key: text}
