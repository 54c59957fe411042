"""The records of a waitlist: the small workflow through which runs wait for one key.

It hands out either the events that were published for the key, or the key's turn. It holds only
digests and run ids. An event's own data is in a record of its own, which can be erased.
"""

from enum import Enum
from typing import Annotated
from uuid import UUID

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json, Record, Tagged, Variant
from perdure_protocol.unicode_text import check_text

TURN = "turn"
"""What a ticket holds in place of an event, on the waitlist of an `exclusive=` key."""

Key = str | int | UUID


def key_text(key: object) -> str:
    """A key as it is compared, so that 1234 in a state is "1234" from a webhook."""
    value = key.value if isinstance(key, Enum) else key
    if isinstance(value, bool) or not isinstance(value, Key):
        kind = "None" if value is None else f"a {type(value).__name__}"
        raise InvalidValue(f"A key is text, a whole number or a UUID, and this one is {kind}.")
    check_text(text := str(value), "The key")
    if not 0 < len(text) <= limits.KEY_CHARS:
        raise InvalidValue(
            f"A key has 1 to {limits.KEY_CHARS} characters, and this one has {len(text)}."
        )
    return text


class Registration(Record):
    """What Temporal keeps of a strategy that has keys, so that a client needs no worker."""

    format: int
    salt: str
    """The secret under which keys are hashed into workflow ids. It never changes."""
    version: int
    accepts: list[Json] = []
    """The schemas of its receive nodes that have a key."""


class Envelope(Record):
    """All of a published event but its message."""

    format: int
    id: str
    strategy: str
    key: str
    type: str | None = None
    by: str | None = None
    subject: str | None = None
    keep_ms: int


class Published(Record):
    """An event as a run takes it."""

    id: str
    message: Json = None
    type: str | None = None
    by: str | None = None


# What a waitlist is told


class Add(Variant, tag="Add"):
    event: str
    """The digest of its id."""
    until_ms: int


class Drop(Variant, tag="Drop"):
    """The event was erased."""

    event: str


class Enter(Variant, tag="Enter"):
    """Takes a place, or keeps it. A ticket that holds something is offered it again."""

    ticket: str
    entry: int = 0
    """Counts the ticket's entries. An offer names the latest, so a run can tell a stale one."""
    run: str
    chain: str = ""
    """Temporal's id of the run's first execution, since another run may come to have its id."""
    started_ns: int
    exclusive: bool = False
    skip_settling: bool = False
    """It need not wait for earlier runs to show up: it is not new, or its own start sent this."""
    taker: str = ""
    """Stands for a receive node of one deploy. What it passes, it passes in every run."""
    passed: str | None = None
    """The event that it was offered, and does not take."""
    away: bool = False
    """Its run is paused. It is offered nothing, but keeps its place and what it may yet take."""
    retry: bool = False
    """It is to be offered again what it has passed, in case a validator was mended."""


class Leave(Variant, tag="Leave"):
    ticket: str
    took: str | None = None
    """Any other event that it held is free again."""
    entry: int | None = None
    """Set if it is sent for a closed run. It is void if the ticket has entered again since."""
    busy: dict[str, int] = {}
    """The run's jobs that may still be at work, and how long each may take to say so."""


class Linger(Variant, tag="Linger"):
    """A job has outlived its activity, so the turn must not pass for `ms`. With 0, it has ended."""

    job: str
    ms: int


Signal = Add | Drop | Enter | Leave | Linger


class Letter(Record):
    """The argument of a waitlist's one signal."""

    format: int
    signals: list[Annotated[Signal, Tagged()]]


class Waiter(Record):
    run: str
    chain: str = ""
    started_ns: int
    entry: int = 0
    taker: str = ""
    away: bool = False
    entered_ms: int = 0
    ready_ms: int = 0
    holds: str | None = None
    """An event, or TURN."""
    offer: int = 0
    """The number of the latest offer to it."""


class Kept(Record):
    until_ms: int
    passed_by: list[str] = []


class Waitlist(Record):
    format: int
    exclusive: bool = False
    waiters: dict[str, Waiter] = {}
    """By ticket, in order of arrival."""
    offers: int = 0
    events: dict[str, Kept] = {}
    """Those that no run has taken, oldest first."""
    taken: dict[str, int] = {}
    """Their ids are remembered for as long as they would have been kept."""
    lingering: dict[str, int] = {}


class Holding(Record):
    """The argument of a waitlist's activities."""

    format: int
    waitlist: str
    ticket: str
    waiter: Waiter


# A run's side


class Ticket(Record):
    """A run's place on a waitlist."""

    id: str
    waitlist: str
    key: str = ""
    visit: str | None = None
    """The key of the visit that waits for an event. None for the ticket of the run's turn."""
    entry: int = 0
    taker: str = ""
    away: bool = False
    """These three are as in `Enter`."""
    granted: bool = False
    offered: str | None = None
    delivering: bool = False
    """The visit's latest job was given the event `offered`."""
    stale: bool = False
    """The state or the code has changed, so the key is to be worked out again."""
