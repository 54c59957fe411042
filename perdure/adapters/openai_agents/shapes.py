"""Lets `check` find a run whose items the installed SDK cannot read.

A run records the shape of each item that its SDK could read: the item's type, and then its keys in
order. The state's class takes only the shapes that today's SDK can read. That is a pattern and not
a validator, since a validator does not run on a value that is merely loaded.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, Required, get_args, get_origin

import agents
from pydantic import GetPydanticSchema, WithJsonSchema
from pydantic_core import core_schema
from typing_extensions import get_type_hints, is_typeddict


def shape_of(item: dict[str, Any]) -> str | None:
    """None if the SDK does not declare such an item. It passes those on without reading them."""
    shape = " ".join([str(item.get("type", "message")), *sorted(item)])
    return shape if re.match(_pattern(agents.TResponseInputItem), shape) else None


def readable_shape() -> Any:
    """A type of text. Its JSON Schema, and so the manifest, is the same under every SDK."""
    schema = core_schema.custom_error_schema(
        core_schema.str_schema(pattern=_pattern(agents.TResponseInputItem)),
        "unreadable_item",
        custom_error_message=(
            f"openai-agents {agents.__version__} cannot read an item of this shape. Let the run "
            "finish on the earlier release"
        ),
    )
    return Annotated[str, GetPydanticSchema(lambda *_: schema), WithJsonSchema({"type": "string"})]


@cache
def _pattern(items: Any) -> str:
    """Matches a type of item, followed by at least the keys that the SDK requires of it."""
    options = []
    for cls in _classes(items):
        hints = get_type_hints(cls, include_extras=True)
        origins: dict[str, object] = {key: get_origin(hint) for key, hint in hints.items()}
        required = sorted(key for key, origin in origins.items() if origin is Required)
        kinds = get_args(get_type_hints(cls).get("type"))
        keys = "".join(f"( [^ ]+)* {key}" for key in required)
        options += [f"{re.escape(kind)}{keys}" for kind in kinds if isinstance(kind, str)]
    return f"^({'|'.join(options)})( |$)"


def _classes(union: Any) -> Iterator[Any]:
    if is_typeddict(union):
        yield union
    for part in get_args(union):
        yield from _classes(part)
