"""Groups blocked runs by their cause. It reads only their summaries."""

from collections import defaultdict
from datetime import datetime
from itertools import groupby

from temporalio.client import Client

from perdure_protocol.causes import CauseKind
from perdure_protocol.decisions import moment
from perdure_protocol.records import View
from perdure_workflows.runs import listing
from perdure_workflows.runs.listing import Filter, Listed

_SAID: dict[CauseKind, str] = {
    "failed": "It failed",
    "undo_failed": "Its undo failed",
    "in_doubt": "It may or may not have happened",
    "lookup_failed": "It may or may not have happened, and looking it up failed",
    "kept": "It may be an effect that a rollback kept",
    "lost_workers": "It keeps losing its worker",
    "loop": "It may be in an endless loop",
    "budget": "The budget is spent",
    "held": "A reset or a new route waits for a person's word",
}


class CauseGroup(View):
    """The blocked runs of one strategy that have the same kind of error at the same node."""

    id: str
    strategy: str
    node: str | None
    summary: str
    """Words that differ from run to run are left out."""
    runs: int
    kind: CauseKind
    error: str | None
    """The type of the exception, if there was one."""
    retrying: int
    """How many of the runs try again by themselves, since a model is down."""
    example: str
    """The id of the oldest."""
    started_at: datetime
    """When that one started."""


async def causes(temporal: Client, wanted: Filter) -> list[CauseGroup]:
    """The cause with the most runs comes first."""
    groups: defaultdict[str, list[Listed]] = defaultdict(list)
    async for run in listing.summaries(temporal, wanted):
        if run.cause_id is not None:
            groups[run.cause_id].append(run)
    return sorted(map(_cause, groups.values()), key=lambda cause: (-cause.runs, cause.id))


def _cause(runs: list[Listed]) -> CauseGroup:
    oldest = min(runs, key=lambda run: run.started_ms)
    each = [cause for run in runs if (cause := run.blocked_by)]
    kind, error = each[0].kind, each[0].error
    if error is not None:
        message = _in_common([cause.message or "" for cause in each])
        said = f"{error}: {message}" if message else error
        summary = said if kind == "failed" else f"{_SAID[kind]} ({said})"
    elif kind in _SAID:
        summary = _SAID[kind]
    else:
        summary = _in_common([run.reason or "" for run in runs])
    return CauseGroup(
        id=each[0].id(oldest.strategy),
        strategy=oldest.strategy,
        node=each[0].node,
        summary=summary,
        runs=len(runs),
        kind=kind,
        error=error,
        retrying=sum(cause.retrying for cause in each),
        example=oldest.id,
        started_at=moment(oldest.started_ms),
    )


def _in_common(texts: list[str]) -> str:
    """The first text, with "..." in place of the words that some other lacks."""
    shared = set.intersection(*({*text.split()} for text in texts))
    parts = groupby(texts[0].split(), key=shared.__contains__)
    return " ".join(" ".join(words) if common else "..." for common, words in parts)
