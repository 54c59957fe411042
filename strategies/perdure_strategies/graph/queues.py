"""Defines `Queue`, which sends a node's work to the workers that serve that name."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Queue:
    """A named queue, for work that needs its own machines or a rate limit. A name will do.

    All strategies that name a queue share it. `per_second` is the most attempts that start on it
    each second, over all workers.
    """

    name: str
    _: KW_ONLY
    per_second: float | None = None

    @classmethod
    def of(cls, given: "Queue | str") -> "Queue":
        return given if isinstance(given, Queue) else cls(given)
