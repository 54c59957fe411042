"""Finds the answer in a reply's text, which some servers leave the model's reasoning in."""

import re

from pydantic_core import from_json

# If a limit cut the reasoning off, it has no end tag.
_THINKING = re.compile(r"\s*<think>.*?(?:</think>\s*|\Z)", re.DOTALL)
_END = "</think>"
_QUOTED_END = re.compile(f"([`'\"]){_END}\\1")
# A prompt may ask for these others in prose, so only a typed answer is rid of them.
_ANY_TAG = re.compile(r"<(/?)(?:think|thinking|thought|reasoning)>|\[(/?)THINK]")
_FENCE = "```"


def prose_in(text: str) -> str:
    """The text without the reasoning before it."""
    if thinking := _THINKING.match(text):
        return text[thinking.end() :]
    # A chat template may have opened the reasoning itself. But an answer may also mention the tag.
    before, tag, after = text.partition(_END)
    if not tag or "<think>" in before or _is_json(_unfenced(text)):
        return text
    return text if _QUOTED_END.match(text, max(len(before) - 1, 0)) else after.lstrip()


def json_in(text: str) -> str:
    """The JSON after any reasoning, without its code fence. If there is none, what is there."""
    if thinking := _THINKING.match(text):
        text = text[thinking.end() :]
    # Any of the end tags may be one within a string of the answer.
    for start in (0, *(tag.end() for tag in _ANY_TAG.finditer(text) if any(tag.groups()))):
        if _is_json(found := _unfenced(text[start:])):
            break
    return found


def _unfenced(text: str) -> str:
    """What a code fence holds, unless it stands beside more JSON or is a draft within reasoning."""
    head, _, after = text.rpartition(_FENCE)
    before, fence, _ = head.partition("{")[0].rpartition(_FENCE)
    if not fence or "}" in after or _ANY_TAG.search(before) or _ANY_TAG.search(after):
        return text
    return head[len(before) + len(fence) :].removeprefix("json")


def _is_json(text: str) -> bool:
    try:
        from_json(text)
    except ValueError:
        return False
    return True
