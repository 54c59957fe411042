"""The rules of format 1 that differ from the current ones. Existing histories depend on each.

The code for each current rule calls its counterpart here while a run is in format 1. Where
format 1 simply lacks a rule, the current one tests the format itself. In format 1:

- A result with no fate leaves no doubt, and the ledger shows an undo's doubt only at a cancel.
- `Fail` reaches a map that skips failed items even while an effect is in doubt.
- A second `resolve` leaves an earlier one in place.
- Changed items of a map are all asked about the same kept outcome.
- Stalls, interruptions and short waits are not counted, and a stalled undo does not back off.
- A message that does not fit the first receive node that it meets is refused.
- A message does not make a migration in flight start over.
- A queued decision is not logged, and a request keeps the rule under which it opened.
"""

from pydantic_core import to_json

from perdure_protocol.decisions import Ballot
from perdure_protocol.position import NodeError
from perdure_protocol.records import Json

NEWER_KEYS = ("type", "validated", "built")
_BEFORE_AN_UNDO = ("it has no undo= now", "the state that it left cannot be converted")


def job_size(data: bytes) -> int:
    """A job's size is its encoded length, so no field may be added to the jobs of format 1."""
    return len(data)


def ballots_size(ballots: list[Ballot]) -> int:
    return len(to_json([ballot.to_json() for ballot in ballots]))


def addressed(body: dict[str, Json]) -> dict[str, Json]:
    """Format 1 commands carry no `format` key, nor any of the newer ones."""
    return {key: value for key, value in body.items() if key not in NEWER_KEYS}


def command_fields(body: Json) -> Json:
    """Leaves any `format` key in place, so that it is refused like any other unknown key."""
    return body


def undo_raised(last_error: NodeError | None, *, idempotent: bool) -> bool:
    """Whether an undo's function raised. Format 1 records that as not done, so the error tells.

    Its workers wrap the exception in a PermanentError, unless the effect is idempotent.
    """
    if last_error is None:
        return False
    if last_error.type == "PermanentError":
        return not last_error.message.startswith(_BEFORE_AN_UNDO)
    return idempotent and last_error.type not in ("NotDone", "RetryAfter", "InvalidValue")
