"""Defines `Schedules`, which is what `Client.schedules` gives."""

from __future__ import annotations

import builtins
import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from perdure_protocol.records import Duration
from perdure_protocol.usage import Budget
from perdure_workflows.runs import schedule_adding, schedules
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.schedules import Overlap, Schedule
from perdure_workflows.temporal.schedule_specs import spec_for
from perdure_workflows.temporal.schedule_times import uneven_days

if TYPE_CHECKING:
    from perdure_strategies.graph.builder import Graph
    from perdure_strategies.graph.program import Program

logger = logging.getLogger("perdure.client")


class Schedules:
    """Perdure's schedules in a Temporal namespace. It never lists or changes any other."""

    def __init__(
        self, connection: Connection, program: Callable[[Graph[Any, Any]], Program]
    ) -> None:
        self._connection, self._program = connection, program

    async def add(
        self,
        strategy: Graph[Any, Any] | str,
        input: BaseModel | Mapping[str, Any],
        *,
        id: str,
        cron: str | None = None,
        every: Duration | None = None,
        timezone: str | None = None,
        overlap: Overlap = "skip",
        budget: Budget | None = None,
        priority: int | None = None,
        fairness_key: str | None = None,
        replace: bool = False,
    ) -> Schedule:
        """Starts a run with this input at each time of `cron` in `timezone`, or `every` so often.

        Adding the same schedule again is no error. Another under its id is refused, unless
        `replace`. `budget`, `priority` and `fairness_key` are for each run, as in `Client.start`.

        `overlap` says what happens to a run that is due while the last is still open: `skip` it,
        let one `wait`, `queue` them all, `cancel` the open one first, or `allow` both at once.
        """
        order = schedule_adding.Order(
            id, spec_for(cron, every, timezone), overlap, budget, priority, fairness_key, replace
        )
        named = strategy if isinstance(strategy, str) else self._program(strategy)
        added = await schedule_adding.add(self._connection, named, input, order)
        for day, more in uneven_days(order.spec, self._connection.clock()):
            logger.warning(
                "On %s the clocks change in %s, and schedule %s fires %s %s than on other days. "
                "To avoid that, choose another hour, or UTC.",
                day,
                timezone,
                id,
                "once" if abs(more) == 1 else f"{abs(more)} times",
                "more" if more > 0 else "less",
            )
        return added.public()

    async def list(self, *, strategy: str | None = None) -> builtins.list[Schedule]:
        """Lists the schedules by id. A new one may take about a second to appear."""
        found = await schedules.listed(self._connection.temporal, strategy)
        return [each.public() for each in found]

    async def pause(self, id: str) -> Schedule:
        """Starts no more runs until `resume`. Those that have started go on."""
        return (await schedules.set_paused(self._connection.temporal, id, paused=True)).public()

    async def resume(self, id: str) -> Schedule:
        """The times that passed during the pause are not made up for."""
        return (await schedules.set_paused(self._connection.temporal, id, paused=False)).public()

    async def remove(self, id: str) -> None:
        """The runs that it has started go on."""
        await schedules.remove(self._connection.temporal, id)
