"""Works out when a schedule fires, as Temporal does, also on the days when the clocks change."""

from collections.abc import Iterable, Iterator
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from temporalio.api.schedule.v1 import Range, ScheduleSpec, StructuredCalendarSpec

_LAST_YEAR = 2100  # Temporal's calendars end there.
_DAY = timedelta(days=1)


def next_ms(spec: ScheduleSpec, after_ms: int) -> int | None:
    if spec.interval:  # It counts from 1970, and not from when the schedule was added.
        length_ms = spec.interval[0].interval.ToMilliseconds()
        return (after_ms // length_ms + 1) * length_ms
    calendar, zone = spec.structured_calendar[0], _zone(spec)
    first = datetime.fromtimestamp(after_ms / 1000, zone).date()
    days = _days(calendar, first, date(_LAST_YEAR, 12, 31))
    return next((ms for day in days for ms in _times(calendar, day, zone) if ms > after_ms), None)


def uneven_days(spec: ScheduleSpec, now_ms: int) -> list[tuple[date, int]]:
    """The days of the coming year on which a change of the clocks adds runs or takes some away.

    Each comes with how many it adds. A line for every hour is meant to follow the day's length.
    """
    if spec.interval or len(hours := _values((calendar := spec.structured_calendar[0]).hour)) == 24:
        return []
    try:
        zone = _zone(spec)
    except ZoneInfoNotFoundError:  # This machine has no database of time zones.
        return []
    today = datetime.fromtimestamp(now_ms / 1000, zone).date()
    usual = len(hours) * len(_values(calendar.minute))
    days = (day for day in _days(calendar, today, today + 366 * _DAY) if _clocks_change(day, zone))
    return [(day, more) for day in days if (more := len(_times(calendar, day, zone)) - usual)]


def _zone(spec: ScheduleSpec) -> tzinfo:
    return UTC if spec.timezone_name == "UTC" else ZoneInfo(spec.timezone_name)


def _clocks_change(day: date, zone: tzinfo) -> bool:
    first, last = (datetime.combine(each, time(), zone) for each in (day, day + _DAY))
    return first.utcoffset() != last.utcoffset()


def _days(calendar: StructuredCalendarSpec, day: date, last: date) -> Iterator[date]:
    days, months = _values(calendar.day_of_month), _values(calendar.month)
    weekdays = _values(calendar.day_of_week)
    while day <= last:
        if day.day in days and day.month in months and day.isoweekday() % 7 in weekdays:
            yield day
        day += _DAY


def _times(calendar: StructuredCalendarSpec, day: date, zone: tzinfo) -> list[int]:
    """A time that the clocks skip does not fire. West of Greenwich, one that they repeat does so
    twice. Elsewhere Temporal takes the first pass of a repeated hour for the hour before it."""
    hours, minutes = _values(calendar.hour), _values(calendar.minute)
    found: list[int] = []
    for hour in range(24):
        start = datetime.combine(day, time(hour), zone)
        later = start.replace(fold=1)
        first, second = ([_ms(each) + m * 60_000 for m in minutes] for each in (start, later))
        if first > second:
            continue
        if first == second:
            first = []
        elif (later.utcoffset() or timedelta()) >= timedelta():
            early = first[:1] if hour - 1 in hours else []
            found, first, second = found + early, [], second[len(early) :]
        if hour in hours:
            found += first + second
    return found


def _ms(moment: datetime) -> int:
    return round(moment.timestamp() * 1000)


def _values(ranges: Iterable[Range]) -> list[int]:
    return [value for each in ranges for value in range(each.start, each.end + 1, each.step)]
