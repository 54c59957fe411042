"""Keeps, in Temporal, what a client must know of a strategy to publish to it with no worker up.

That is the types of its events, and the secret under which its keys are hashed. The secret is not
one of PERDURE_KEYS, so that a key keeps its waitlist when those are rotated.
"""

import secrets
from datetime import timedelta

from temporalio.client import Client

from perdure_protocol import formats, stored_names
from perdure_protocol.manifest import Manifest
from perdure_protocol.waitlists import Registration
from perdure_workflows.temporal import stored_records
from perdure_workflows.waitlists.letters import FORMAT

_KEPT_FOR = timedelta(days=50 * 365)


async def find(temporal: Client, strategy: str) -> Registration | None:
    return (await _find(temporal, strategy))[0]


async def salt_of(temporal: Client, manifest: Manifest) -> str:
    """Registers the strategy, if nobody has."""
    found, is_open = await _find(temporal, manifest.name)
    return (found if found and is_open else await register(temporal, [manifest])).salt


async def register(
    temporal: Client, manifests: list[Manifest], *, renew: bool = False, salt: str | None = None
) -> Registration:
    """`manifests` are versions of one strategy. With `renew`, they replace any that are no newer,
    which also encrypts the record with the newest key. `salt` is for a record that was lost."""
    name, version = manifests[0].name, max(each.version for each in manifests)
    specs = (spec for manifest in manifests for spec in manifest.nodes.values())
    accepts = [spec.accepts for spec in specs if spec.keyed]
    mine = Registration(
        format=FORMAT, salt=salt or secrets.token_hex(32), version=version, accepts=accepts
    )
    while True:
        found, is_open = await _find(temporal, name)
        if found and is_open and not renew and found.version >= version:
            return found
        if found:
            mine = (
                found if found.version > version else mine.model_copy(update={"salt": found.salt})
            )
        kind, memo = stored_names.REGISTRATION_TYPE, mine.to_json()
        if await stored_records.put(temporal, kind, _id(name), memo, _KEPT_FOR, replace=is_open):
            return mine
        renew = False  # Someone else has just written the first one, whose secret counts.


async def _find(temporal: Client, strategy: str) -> tuple[Registration | None, bool]:
    """One that was terminated still has the secret, for as long as Temporal keeps it."""
    if (record := await stored_records.get(temporal, _id(strategy))) is None:
        return None, False
    found = formats.read(Registration, record.memo, f"The registration of '{strategy}'")
    return found, record.status == "open"


def _id(strategy: str) -> str:
    return f"{stored_names.REGISTRATION_TYPE}/{strategy}"
