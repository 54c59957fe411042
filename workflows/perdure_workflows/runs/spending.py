"""Adds up what runs have spent. It reads only their summaries."""

from collections.abc import Callable

from temporalio.client import Client

from perdure_protocol.decisions import moment
from perdure_protocol.errors import InvalidValue
from perdure_protocol.labels import checked_name
from perdure_protocol.records import View
from perdure_protocol.usage import Usage
from perdure_workflows.runs import listing
from perdure_workflows.runs.listing import Filter, Listed

_GROUPS: dict[str, Callable[[Listed], str | None]] = {
    "strategy": lambda run: run.strategy,
    "version": lambda run: f"{run.strategy} {run.version}" if run.version else run.strategy,
    "day": lambda run: moment(run.started_ms).date().isoformat(),
    "day,strategy": lambda run: f"{_GROUPS['day'](run)} {run.strategy}",
}


class UsageGroup(View):
    name: str | None
    """Such as `order`, `order 2`, `2026-01-31` or a label's value. None if they lack that label."""
    runs: int = 0
    usage: Usage = Usage()


class UsageReport(View):
    by: str
    groups: list[UsageGroup]
    """Days are in order. Otherwise the dearest comes first."""
    total: Usage
    uncounted: int
    """The runs that are in no group, since their summaries have no usage or cannot be read."""


async def usage(temporal: Client, wanted: Filter, by: str) -> UsageReport:
    name_of, uncounted = _grouping(by), 0
    groups: dict[str | None, UsageGroup] = {}
    async for run in listing.summaries(temporal, wanted):
        if run.format == 1:
            uncounted += 1
            continue
        group = groups.setdefault(name := name_of(run), UsageGroup(name=name))
        group.runs, group.usage = group.runs + 1, group.usage + run.usage
    ordered = sorted(groups.values(), key=lambda group: group.name or "")
    if not by.startswith("day"):
        ordered.sort(key=lambda group: (-group.usage.cost, -group.usage.tokens))
    total = sum((group.usage for group in ordered), Usage())
    return UsageReport(by=by, groups=ordered, total=total, uncounted=uncounted)


def _grouping(by: str) -> Callable[[Listed], str | None]:
    if by.startswith("label:"):
        name = checked_name(by.removeprefix("label:"))
        return lambda run: run.labels.get(name)
    if by not in _GROUPS:
        raise InvalidValue(
            f"Usage is grouped by strategy, version, day, 'day,strategy' or label:NAME, and not by "
            f"{by[:40]!r}."
        )
    return _GROUPS[by]
