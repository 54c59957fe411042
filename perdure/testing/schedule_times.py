"""Works out when a schedule fires next, as Temporal does."""

from collections.abc import Iterable, Iterator
from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

from temporalio.api.schedule.v1 import Range, ScheduleSpec, StructuredCalendarSpec

_LAST_YEAR = 2100  # Temporal's calendars end there.


def next_ms(spec: ScheduleSpec, after_ms: int) -> int | None:
    if spec.interval:  # It counts from 1970, and not from when the schedule was added.
        length_ms = spec.interval[0].interval.ToMilliseconds()
        return (after_ms // length_ms + 1) * length_ms
    zone = UTC if spec.timezone_name == "UTC" else ZoneInfo(spec.timezone_name)
    after = datetime.fromtimestamp(after_ms / 1000, zone)
    return next((ms for ms in _times(spec.structured_calendar[0], after) if ms > after_ms), None)


def _times(calendar: StructuredCalendarSpec, since: datetime) -> Iterator[int]:
    """In order, from the start of that day."""
    days, months = _values(calendar.day_of_month), _values(calendar.month)
    weekdays, day = _values(calendar.day_of_week), since.date()
    clock = [time(h, m) for h in _values(calendar.hour) for m in _values(calendar.minute)]
    while day.year <= _LAST_YEAR:
        if day.day in days and day.month in months and day.isoweekday() % 7 in weekdays:
            local = (datetime.combine(day, each, since.tzinfo) for each in clock)
            yield from sorted(ms for each in local for ms in _instants(each))
        day += timedelta(days=1)


def _instants(local: datetime) -> set[int]:
    """None for a time that the clocks skip, and two for one that they repeat."""
    first, second = (round(local.replace(fold=fold).timestamp() * 1000) for fold in (0, 1))
    return {first, second} if first <= second else set()


def _values(ranges: Iterable[Range]) -> list[int]:
    return [value for each in ranges for value in range(each.start, each.end + 1, each.step)]
