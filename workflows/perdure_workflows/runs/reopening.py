"""Opens a closed run again, in a new execution under the same id."""

from temporalio.client import Client

from perdure_protocol import wire
from perdure_protocol.events import Opening
from perdure_protocol.run import Run
from perdure_workflows.runs import listing, sending
from perdure_workflows.runs.reading import RunView
from perdure_workflows.temporal.priority import priority_of
from perdure_workflows.temporal.requests import describe


async def start(temporal: Client, view: RunView, run: Run) -> None:
    """Of two that reopen the same execution, only the first has any effect."""
    journal, opening = view.journal, Opening(format=run.format, run=run)
    strategy, after = journal.history.strategy, journal.execution
    closed = (await describe(temporal, journal.run_id, after)).workflow_execution_info
    memo = {wire.STARTED: await listing.started_ms(temporal, closed)}
    await sending.start(
        temporal,
        strategy,
        journal.run_id,
        None,
        opening,
        priority_of(closed),
        after=after,
        memo=memo,
    )
