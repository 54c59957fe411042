"""The rules of format 1, where they differ from today's. Released histories rest on each of them.

The code that has the rule of today calls the one here while a run is in format 1.
"""

from pydantic_core import to_json

from perdure_protocol.decisions import Ballot
from perdure_protocol.records import Json


def job_size(data: bytes) -> int:
    """A job counts as it is written. So no field may be added to the jobs of such a run."""
    return len(data)


def ballots_size(ballots: list[Ballot]) -> int:
    return len(to_json([ballot.to_json() for ballot in ballots]))


def addressed(body: dict[str, Json]) -> dict[str, Json]:
    """A command names no format."""
    return body


def command_fields(body: Json) -> Json:
    """A command that does name one is refused, as for any other unknown key."""
    return body
