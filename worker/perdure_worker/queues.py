"""Works out which task queues a worker serves."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress

from temporalio.client import Client

from perdure_protocol.errors import InvalidValue, PerdureError
from perdure_strategies.graph.program import Program
from perdure_strategies.graph.queues import Queue, queue_clashes
from perdure_workflows.temporal.rates import in_words, rates

logger = logging.getLogger("perdure.worker")


def served(
    programs: Mapping[str, Sequence[Program]], only: Sequence[str] | None
) -> tuple[list[str], list[Queue]]:
    """The strategies whose own queues are served, and the named queues, each with its rate."""
    newest = [queue for versions in programs.values() for queue in versions[-1].queues]
    for problem in queue_clashes(newest):
        raise InvalidValue(f"Among these strategies, {problem}.")
    older = (q for versions in programs.values() for each in versions[:-1] for q in each.queues)
    named = {queue.name: queue for queue in [*_rated_last([*older]), *_rated_last(newest)]}
    wanted = [*programs, *named] if only is None else [only] if isinstance(only, str) else only
    known = f"Their own are: {', '.join(programs)}. Their nodes name: {', '.join(named) or 'none'}."
    if not wanted:
        raise InvalidValue(f"Give at least one queue of these strategies. {known}")
    for name in wanted:
        if not (isinstance(name, str) and (name in programs or name in named)):
            raise InvalidValue(f"These strategies have no queue {name!r}. {known}")
    return [name for name in programs if name in wanted], [named[n] for n in named if n in wanted]


async def warn_of_other_rates(temporal: Client, named: Mapping[str, Queue]) -> None:
    """Each poll sets the rate for all workers, so one with no rate would lift the limit."""
    for task_queue, queue in named.items():
        with suppress(PerdureError):
            if others := await rates(temporal, task_queue) - {queue.per_second}:
                logger.warning(
                    "Queue '%s' has %s here, and %s at other workers of the last minute. While "
                    "both run, neither holds. Give every strategy that uses it the same Queue.",
                    queue.name,
                    in_words(queue.per_second),
                    in_words(*others),
                )


def _rated_last(queues: list[Queue]) -> list[Queue]:
    return sorted(queues, key=lambda queue: queue.per_second is not None)
