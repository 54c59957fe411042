"""What passes between a run and other workflows: errands go out in a job, and notices come in."""

from typing import Annotated

from perdure_protocol.records import Record, Tagged, Variant
from perdure_protocol.statuses import Closed
from perdure_protocol.usage import Usage
from perdure_protocol.values import StoredValue


class TakePlace(Variant, tag="TakePlace"):
    """Its fields are as in `Enter`."""

    waitlist: str
    ticket: str
    entry: int
    exclusive: bool = False
    skip_settling: bool = False
    taker: str = ""
    passed: str | None = None
    away: bool = False
    retry: bool = False


class GiveUpPlace(Variant, tag="GiveUpPlace"):
    waitlist: str
    ticket: str
    exclusive: bool = False
    took: str | None = None
    after: list[str] = []
    """Children that were canceled, and must have stopped before the turn passes."""


class CancelChild(Variant, tag="CancelChild"):
    child: str | None = None
    """None for every child in the ledger."""
    hold: bool = False
    """It is to stop, but stay open for its undo. So it keeps its turn, and its own undos go on."""


class WakeParent(Variant, tag="WakeParent"):
    parent: str
    with_outcome: bool = False


class FindUnstarted(Variant, tag="FindUnstarted"):
    """Ask Temporal which of the run's jobs still lie in their queues."""


Errand = TakePlace | GiveUpPlace | CancelChild | WakeParent | FindUnstarted
"""Each may be done more than once, with no harm."""


class Offer(Variant, tag="Offer"):
    waitlist: str
    ticket: str
    entry: int
    event: str | None = None
    """None if the run is given its turn."""


class ChildOutcome(Record):
    """How a child ended. Its parent may not look before Temporal's retention has ended."""

    status: Closed
    reason: str | None = None
    usage: Usage = Usage()
    versions: dict[str, int] = {}
    final: StoredValue | None = None
    """None if it did not complete, or its state is large."""


class ChildEnds(Variant, tag="ChildEnds"):
    child: str
    outcome: ChildOutcome | None = None


class Notice(Record):
    format: int
    news: Annotated[Offer | ChildEnds, Tagged()]
