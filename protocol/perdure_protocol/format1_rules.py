"""The rules of format 1 that differ from the current ones. Existing histories depend on each.

The code for each current rule calls its counterpart here while a run is in format 1.
"""

from pydantic_core import to_json

from perdure_protocol.decisions import Ballot
from perdure_protocol.records import Json


def job_size(data: bytes) -> int:
    """A job's size is its encoded length, so no field may be added to the jobs of format 1."""
    return len(data)


def ballots_size(ballots: list[Ballot]) -> int:
    return len(to_json([ballot.to_json() for ballot in ballots]))


def addressed(body: dict[str, Json]) -> dict[str, Json]:
    """Format 1 commands carry no `format` key."""
    return body


def command_fields(body: Json) -> Json:
    """Leaves any `format` key in place, so that it is refused like any other unknown key."""
    return body
