"""Defines `Queue`, which sends a node's work to the workers that serve that name."""

from collections.abc import Iterable, Iterator
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Queue:
    """A named queue, for work that needs its own machines or a rate limit. A name will do.

    All strategies that name a queue share it. `per_second` limits how many attempts start on it
    each second, over all workers. After a lull, one second's worth may start at once.
    """

    name: str
    _: KW_ONLY
    per_second: float | None = None

    @classmethod
    def of(cls, given: "Queue | str") -> "Queue":
        return given if isinstance(given, Queue) else cls(given)


def queue_clashes(queues: Iterable[Queue]) -> Iterator[str]:
    """A queue that is given by its name alone takes the rate that it has elsewhere."""
    rates: dict[str, float] = {}
    for queue in (queue for queue in queues if isinstance(queue.name, str)):
        if queue.per_second and rates.setdefault(queue.name, queue.per_second) != queue.per_second:
            yield (
                f"queue '{queue.name}' has two rates, {rates[queue.name]} and {queue.per_second}. "
                "Give it one"
            )
