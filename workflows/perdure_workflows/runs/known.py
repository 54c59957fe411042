"""Tells a strategy's name from a mistyped one, for a caller that has only the name."""

from temporalio.client import Client

from perdure_protocol import limits
from perdure_workflows.runs.listing import is_run
from perdure_workflows.temporal.visibility import of_strategy, search, workers


async def is_known(temporal: Client, strategy: str) -> bool:
    """Whether a worker polls the strategy's queue, or Temporal lists a run of it."""
    if not (0 < len(strategy) <= limits.NAME_CHARS and strategy.isprintable()):
        return False
    if await workers(temporal, strategy):
        return True
    async for info in search(temporal, of_strategy(strategy)):
        if is_run(info, strategy):
            return True
    return False
