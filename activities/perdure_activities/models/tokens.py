"""Reads token counts as servers of OpenAI's APIs report them, estimates any, and prices them."""

import json
from math import ceil

from perdure_activities.models.adapter import Prompt
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage
from perdure_strategies.agents.models import Prices
from perdure_strategies.agents.shortening import CHARS_PER_TOKEN


def counted(usage: Json, read: str, written: str) -> Usage:
    """One request's usage. `read` and `written` are the API's keys for input and output."""
    input, output = _count(usage, read), _count(usage, written)
    cached = _count(
        usage,
        f"{read}_details.cached_tokens",
        "prompt_cache_hit_tokens",
        "cache_read_input_tokens",
        "cached_tokens",
    )
    stored = _count(usage, f"{read}_details.cache_write_tokens", "cache_creation_input_tokens")
    reasoning = _count(usage, f"{written}_details.reasoning_tokens", "reasoning_tokens")
    # Most servers count these within the input and the output, and some count them apart.
    apart = max(_count(usage, "total_tokens") - input - output, 0)
    if cached + stored > input or (apart == cached + stored != reasoning):
        input, apart = input + cached + stored, max(apart - cached - stored, 0)
    if not apart and reasoning > output:
        apart = reasoning
    return Usage(
        requests=1,
        input_tokens=input,
        output_tokens=output + apart,
        cached_tokens=cached,
        cache_write_tokens=stored,
        reasoning_tokens=reasoning or (apart if input else 0),
    )


def estimated(prompt: Prompt, written_chars: int) -> Usage:
    tools = sum(len(tool.description) + len(json.dumps(tool.json)) for tool in prompt.tools)
    calls = (call.function.arguments for each in prompt.messages for call in each.tool_calls)
    said = sum(len(message.text) for message in prompt.messages) + sum(map(len, calls))
    read = (tools + said) / CHARS_PER_TOKEN
    return Usage(input_tokens=ceil(read), output_tokens=ceil(written_chars / CHARS_PER_TOKEN))


def priced(usage: Usage, prices: Prices | None) -> Usage:
    if prices is None:
        return usage
    cost = usage.input_tokens * prices.input + usage.output_tokens * prices.output
    if prices.cached_input is not None:
        cost += usage.cached_tokens * (prices.cached_input - prices.input)
    if prices.cache_write is not None:
        cost += usage.cache_write_tokens * (prices.cache_write - prices.input)
    return usage.model_copy(update={"cost": cost / 1e6})


def _count(usage: Json, *paths: str) -> int:
    """The first count that is found at any of these dotted paths."""
    for path in paths:
        value = usage
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, int | float) and 0 < value < 2**53:
            return int(value)
    return 0
