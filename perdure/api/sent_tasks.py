"""Tells apart the two kinds of number in a path: a map's item, and a task that was sent."""

from perdure_protocol.manifest import Manifest, join
from perdure_protocol.position import item_numbers

Items = tuple[int, ...]
"""The item's number in each map around a node, outermost first."""
Sent = dict[str, int]
"""The task's number, for a node or a block around it that was sent an input in a superstep."""


def numbers_in(manifest: Manifest, node: str, path: str) -> tuple[Items, Sent]:
    """`node` is today's name, and `path` may be from before a migration."""
    items, sent, name = list[int](), Sent(), ""
    for part, written in zip(node.split("/"), path.split("/"), strict=False):
        in_supersteps, name = manifest.in_supersteps(name), join(name, part)
        numbers = [*map(int, item_numbers(written))]
        own = numbers[-1:] if name != node and manifest.nodes[name].kind == "map" else []
        if in_supersteps and len(numbers) > len(own):
            sent[name] = numbers[0]
        items += own
    return tuple(items), sent
