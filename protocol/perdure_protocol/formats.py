"""Format numbers: which this release reads, which this process writes, and which a worker reads."""

import os
import re
from typing import TypeVar

from pydantic import ValidationError

from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.records import Json, Record, explain

R = TypeVar("R", bound=Record)

FORMAT = 2
"""The newest version of the machine's rules, and of all that it writes to a history."""
SETTING = "PERDURE_FORMAT"
_MARK = re.compile(r" perdure-format-(\d+)$")


def configured_format() -> int:
    """The format of new runs. Workers also upgrade the older runs that they work on to it."""
    given = os.environ.get(SETTING, "").strip() or str(FORMAT)
    if given not in map(str, range(1, FORMAT + 1)):
        raise InvalidValue(
            f"{SETTING} is '{given[:20]}', and this Perdure writes formats 1 to {FORMAT}. Set it "
            "to one of those, or unset it for the newest."
        )
    return int(given)


def worker_identity(identity: str) -> str:
    """A worker's name in Temporal, which tells clients the newest format that it reads."""
    return f"{identity} perdure-format-{FORMAT}"


def format_read_by(identity: str) -> int:
    return int(found[1]) if (found := _MARK.search(identity)) else 1


def check_format(found: object, what: str) -> None:
    if isinstance(found, int) and found > FORMAT:
        raise Unavailable(
            f"{what} is in format {found}, and this Perdure reads up to {FORMAT}. Upgrade Perdure."
        )


def read(cls: type[R], value: Json, what: str) -> R:
    """Parses a record that Perdure wrote. Raises Unavailable if it needs a newer release."""
    check_format(format_of(value), what)
    try:
        return cls.model_validate(value)
    except ValidationError as error:
        raise Unavailable(
            f"{what} holds a record that this Perdure does not know ({explain(error)[:200]}). "
            "Upgrade Perdure."
        ) from None


def format_of(value: Json) -> int:
    found = value.get("format") if isinstance(value, dict) else None
    return found if isinstance(found, int) else 1
