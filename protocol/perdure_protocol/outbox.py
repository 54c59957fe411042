"""What passes between a run and other workflows: errands go out in a job, and notices come in."""

from typing import Annotated

from perdure_protocol.records import Record, Tagged, Variant
from perdure_protocol.waitlists import Published


class TakePlace(Variant, tag="TakePlace"):
    waitlist: str
    ticket: str
    exclusive: bool = False
    prompt: bool = False
    """As in `Enter`."""
    passed: list[str] = []


class GiveUpPlace(Variant, tag="GiveUpPlace"):
    waitlist: str
    ticket: str
    exclusive: bool = False
    took: str | None = None


class CancelChild(Variant, tag="CancelChild"):
    child: str | None = None
    """None for every child in the ledger."""


class WakeParent(Variant, tag="WakeParent"):
    parent: str


class FindUnstarted(Variant, tag="FindUnstarted"):
    """Ask Temporal which of the run's jobs still lie in their queues."""


Errand = TakePlace | GiveUpPlace | CancelChild | WakeParent | FindUnstarted
"""Each may be done more than once, with no harm."""


class Offer(Variant, tag="Offer"):
    waitlist: str
    ticket: str
    event: Published | None = None
    """None if the run is given its turn."""


class ChildEnds(Variant, tag="ChildEnds"):
    child: str


class Notice(Record):
    format: int
    news: Annotated[Offer | ChildEnds, Tagged()]
