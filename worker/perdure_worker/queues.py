"""Works out which task queues a worker serves."""

from collections.abc import Mapping, Sequence

from perdure_protocol.errors import InvalidValue
from perdure_strategies.graph.checks import queue_clashes
from perdure_strategies.graph.program import Program
from perdure_strategies.graph.queues import Queue


def served(
    programs: Mapping[str, Sequence[Program]], only: Sequence[str] | None
) -> tuple[list[str], list[Queue]]:
    """The strategies whose own queues are served, and the named queues, each with its rate."""
    newest = [queue for versions in programs.values() for queue in versions[-1].queues]
    for problem in queue_clashes(newest):
        raise InvalidValue(f"Among these strategies, {problem}.")
    older = (q for versions in programs.values() for each in versions[:-1] for q in each.queues)
    rated_last = sorted(newest, key=lambda queue: queue.per_second is not None)
    named = {queue.name: queue for queue in [*older, *rated_last]}
    wanted = [only] if isinstance(only, str) else only or [*programs, *named]
    for name in wanted:
        if name not in programs and name not in named:
            raise InvalidValue(
                f"These strategies have no queue {name!r}. Their own are: {', '.join(programs)}. "
                f"Their nodes name: {', '.join(named) or 'none'}."
            )
    return [name for name in programs if name in wanted], [named[n] for n in named if n in wanted]
