"""Which format this process writes, and which the workers on a task queue read."""

import os
import re

from perdure_strategies.errors import InvalidValue
from perdure_strategies.records import FORMAT

SETTING = "PERDURE_FORMAT"
_MARK = re.compile(r" perdure-format-(\d+)$")


def configured_format() -> int:
    """The format of new runs, and the one to which workers raise the runs that they work on."""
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
