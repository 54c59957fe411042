"""Follows the log of a run, at a cost that does not depend on how long the log already is."""

from perdure_protocol.results import Link
from perdure_protocol.run import Entry
from perdure_workflows.history.timeline import Timeline


class LogTail:
    """With `after`, it skips the segments before the last entry of an earlier step than that."""

    def __init__(self, after: int | None = None) -> None:
        self._after = after
        self._told: int | None = None
        """The index of the next entry to give."""
        self._link: Link | None = None
        self._before = 0
        """How many entries the log has up to `_link`, which may not say so itself."""

    async def new(self, timeline: Timeline) -> list[Entry]:
        """The entries that no earlier call gave."""
        length = await self._entries_before(timeline) + len(timeline.latest.log)
        if self._told is None:
            self._told = length - await self._wanted(timeline)
        count, self._told = max(0, length - self._told), max(length, self._told)
        return await timeline.last(count)

    async def _entries_before(self, timeline: Timeline) -> int:
        count = 0
        async for fold in timeline.segments():
            count += 0 if fold is timeline.latest else len(fold.log)
            if (link := fold.run.previous) is None:
                break
            if (known := self._before if link == self._link else link.entries) is not None:
                count += known
                break
        self._link, self._before = timeline.latest.run.previous, count
        return count

    async def _wanted(self, timeline: Timeline) -> int:
        count = 0
        async for fold in timeline.segments():
            count += len(fold.log)
            if fold.log and fold.log[0].step < (self._after or 0):
                break
        return count
