"""`perdure.client.schedules`, blocking.

Written by `python -m tests.application.derive_sync`. Do not edit.
"""

from __future__ import annotations

import builtins
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from perdure.client.schedules import Schedules as _Schedules
from perdure.sync._calls import call
from perdure.sync._wrapping import Blocking
from perdure_protocol.records import Duration
from perdure_protocol.usage import Budget
from perdure_workflows.runs.schedules import Overlap, Schedule

if TYPE_CHECKING:
    from perdure_strategies.graph.builder import Graph


class Schedules(Blocking, of=_Schedules):
    """Perdure's schedules in a Temporal namespace. It never lists or changes any other."""

    _async: _Schedules

    def add(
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
        return call(
            self._async.add(
                strategy,
                input,
                id=id,
                cron=cron,
                every=every,
                timezone=timezone,
                overlap=overlap,
                budget=budget,
                priority=priority,
                fairness_key=fairness_key,
                replace=replace,
            )
        )

    def list(self, *, strategy: str | None = None) -> builtins.list[Schedule]:
        """Lists the schedules by id. A new one may take about a second to appear."""
        return call(self._async.list(strategy=strategy))

    def pause(self, id: str) -> Schedule:
        """Starts no more runs until `resume`. Those that have started go on."""
        return call(self._async.pause(id))

    def resume(self, id: str) -> Schedule:
        """The times that passed during the pause are not made up for."""
        return call(self._async.resume(id))

    def remove(self, id: str) -> None:
        """The runs that it has started go on."""
        call(self._async.remove(id))
