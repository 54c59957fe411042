"""Checks what a caller gives to select runs."""

from collections.abc import Sequence
from datetime import datetime

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.labels import LabelValues, checked_labels
from perdure_protocol.records import Duration, seconds
from perdure_protocol.unicode_text import check_text
from perdure_workflows.runs.connection import Connection
from perdure_workflows.runs.inputs import checked_id
from perdure_workflows.runs.listing import Filter


def selection(
    connection: Connection,
    strategy: str | None,
    labels: LabelValues | None,
    cause: str | None = None,
) -> Filter:
    """An empty value is refused, since to leave it out would select more runs than were meant."""
    check_text([strategy, cause], "The strategy's name or the cause")
    wanted = checked_labels({} if labels is None else labels)
    if empty := [name for name in labels or () if name not in wanted]:
        raise InvalidValue(f"Label '{empty[0]}' needs a value to look for.")
    if "" in (strategy, cause):
        raise InvalidValue("The strategy's name or the cause is empty. Give one, or leave it out.")
    return Filter(strategy=strategy, labels=wanted, keys=connection.keys, cause=cause)


def checked_ids(ids: Sequence[str]) -> list[str]:
    return [checked_id(each) for each in ([ids] if isinstance(ids, str) else ids)]


def since_ms(connection: Connection, since: datetime | Duration | None) -> int | None:
    if since is None:
        return None
    if isinstance(since, datetime):
        if since.tzinfo is None:
            raise InvalidValue("since= needs a time zone, as in datetime(2026, 1, 31, tzinfo=UTC).")
        return min(max(0, round(since.timestamp() * 1000)), connection.clock() + 86_400_000)
    if not 0 <= seconds(since) <= limits.WAIT_SECONDS:
        raise InvalidValue("since= takes a time, or how long ago: up to a hundred years.")
    return max(0, connection.clock() - round(seconds(since) * 1000))
