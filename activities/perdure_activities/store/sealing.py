"""JSON for the store's records and feeds, as `format, sealed?, body`."""

from pydantic_core import from_json, to_json

from perdure_activities.store.keys import Keyring, require_keys
from perdure_strategies.errors import Unavailable
from perdure_strategies.records import Json

FORMAT = 1

_PLAIN = bytes([FORMAT, 0])
_SEALED = bytes([FORMAT, 1])


def wrap(value: Json, keys: Keyring | None) -> bytes:
    body = to_json(value)
    return _SEALED + keys.seal(body) if keys else _PLAIN + body


def unwrap(stored: bytes, keys: Keyring | None) -> Json:
    header, body = stored[:2], stored[2:]
    if header and header[0] > FORMAT:
        raise Unavailable(
            f"The store holds a record in format {header[0]}, and this Perdure reads format "
            f"{FORMAT}. Upgrade Perdure, or restore the store from a backup if it is corrupt."
        )
    try:
        return from_json(require_keys(keys).open(body) if header == _SEALED else body)
    except ValueError:
        raise Unavailable("A record in the store is corrupt. Restore it from a backup.") from None
