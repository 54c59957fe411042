"""Turns a cron line or an interval into the times of a Temporal schedule.

The line is parsed here and not by Temporal, whose errors name no cause and which takes a line that
never fires. The testing kit then reads the same structured times as the server.
"""

import difflib
import re
import zoneinfo
from datetime import timedelta
from typing import NamedTuple

from temporalio.api.schedule.v1 import Range, ScheduleSpec, StructuredCalendarSpec

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Duration


class _Field(NamedTuple):
    name: str
    low: int
    high: int
    words: str = ""

    @property
    def all(self) -> set[int]:
        return set(range(self.low, self.high + 1))


_DAY = _Field("day of the month", 1, 31)
_WEEKDAY = _Field("day of the week", 0, 7, "sun mon tue wed thu fri sat")
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _DAY,
    _Field("month", 1, 12, "jan feb mar apr may jun jul aug sep oct nov dec"),
    _WEEKDAY,
)
_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_PART = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?)(?:/(?P<step>\d+))?", re.ASCII)
_MONTH_DAYS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)


def spec_for(cron: str | None, every: Duration | None, timezone: str | None) -> ScheduleSpec:
    if cron is not None and every is None:
        zone = "UTC" if timezone is None else _checked_zone(timezone)
        return ScheduleSpec(structured_calendar=[_calendar(cron)], timezone_name=zone)
    if cron is not None or every is None:
        raise InvalidValue("A schedule takes either a cron line or an interval, and not both.")
    if timezone is not None:
        raise InvalidValue(
            "An interval is the same in every time zone. For a time of day, give a cron line."
        )
    spec = ScheduleSpec()
    spec.interval.add().interval.FromSeconds(_whole_seconds(every))
    return spec


def _whole_seconds(every: Duration) -> int:
    length = every.total_seconds() if isinstance(every, timedelta) else every
    number = isinstance(length, int | float) and not isinstance(length, bool)
    if not (number and 1 <= length <= limits.LONGEST_INTERVAL_DAYS * 86_400 and length % 1 == 0):
        raise InvalidValue(
            "A schedule's interval is a whole number of seconds, from 1 second to "
            f"{limits.LONGEST_INTERVAL_DAYS} days."
        )
    return int(length)


def _checked_zone(name: str) -> str:
    known = zoneinfo.available_timezones() - {"localtime"}  # The server's may be another.
    if name in known or (name and not known):  # With no database here, Temporal will check it.
        return name
    by_spelling = {word.lower(): zone for zone in known for word in (zone, zone.split("/")[-1])}
    close = difflib.get_close_matches(str(name)[:60].lower(), by_spelling, 1, cutoff=0.8)
    mend = f"Did you mean {by_spelling[close[0]]}?" if close else "Give one such as Europe/Paris."
    raise InvalidValue(f"There is no time zone '{str(name)[:60]}'. {mend}")


def _calendar(cron: str) -> StructuredCalendarSpec:
    if not isinstance(cron, str) or len(line := " ".join(cron.split())) > limits.CRON_CHARS:
        raise InvalidValue(f"A cron line is text of at most {limits.CRON_CHARS} characters.")
    try:
        minutes, hours, days, months, weekdays = _parsed(line)
    except ValueError as error:
        raise InvalidValue(f"The cron line {line!a} {error}.") from None
    return StructuredCalendarSpec(
        second=_ranges({0}),
        minute=_ranges(minutes),
        hour=_ranges(hours),
        day_of_month=_ranges(days),
        month=_ranges(months),
        day_of_week=_ranges(weekdays),
        comment=line,
    )


def _parsed(line: str) -> list[set[int]]:
    texts = _SHORTHANDS.get(line, line).lower().split()
    if line.startswith(("TZ=", "CRON_TZ=")):
        raise ValueError("names a time zone. Give that with --timezone (in Python, timezone=)")
    if len(texts) != len(_FIELDS):
        raise ValueError(
            "does not have five fields: minute, hour, day of the month, month and day of the "
            f"week. Write one such as '0 9 * * mon-fri', or one of {', '.join(_SHORTHANDS)}"
        )
    minutes, hours, days, months, weekdays = map(_values, texts, _FIELDS)
    weekdays = {day % 7 for day in weekdays}
    if days != _DAY.all and len(weekdays) < 7:
        raise ValueError(
            "limits both the day of the month and the day of the week. Unix cron would fire when "
            "either fits, and Temporal only when both do. Make one of them *"
        )
    if all(min(days) > _MONTH_DAYS[month - 1] for month in months):
        raise ValueError(f"never fires: none of its months has a day {min(days)}")
    return [minutes, hours, days, months, weekdays]


def _values(text: str, field: _Field) -> set[int]:
    values: set[int] = set()
    for part in text.split(","):
        if (found := _PART.fullmatch(part)) is None:
            raise ValueError(
                f"has {part!a} as its {field.name}. Write *, a number, a range such as 1-5, a "
                "step such as */2, or a list of those"
            )
        first = _number(found["first"], field) if found["first"] else field.low
        last = first if found["first"] and not found["step"] else field.high
        if found["last"]:
            last = _number(found["last"], field)
            last = 7 if field is _WEEKDAY and last == 0 < first else last  # As in sat-sun.
        if last < first:
            raise ValueError(f"has the range {part!a}, which runs backwards. Write it as two")
        if not 0 < (step := int(found["step"] or 1)) <= field.high:
            raise ValueError(
                f"has a step of {step} in its {field.name}, where 1 to {field.high} are possible. "
                "For a longer time, give an interval"
            )
        values.update(range(first, last + 1, step))
    return values


def _number(word: str, field: _Field) -> int:
    if word in (words := field.words.split()):
        return field.low + words.index(word)
    if not (word.isdecimal() and int(word) in field.all):
        named = f", or {words[0]} to {words[-1]}" if words else ""
        raise ValueError(
            f"has {word!a} as its {field.name}, which is {field.low} to {field.high}{named}"
        )
    return int(word)


def _ranges(values: set[int]) -> list[Range]:
    """In the form in which Temporal gives them back, so that two specs can be compared."""
    ranges: list[Range] = []
    for value in sorted(values):
        if ranges and ranges[-1].end == value - 1:
            ranges[-1].end = value
        else:
            ranges.append(Range(start=value, end=value, step=1))
    return ranges
