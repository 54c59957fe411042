"""Wraps stored data as `format, encrypted?, body`. In records and feeds the body is JSON."""

from pydantic_core import from_json, to_json

from perdure_protocol.errors import Unavailable
from perdure_protocol.records import Json
from perdure_store.keys import Keyring, require_keys

FORMAT = 1


def wrap(value: Json, keys: Keyring | None) -> bytes:
    return enclose(to_json(value), keys, FORMAT)


def unwrap(stored: bytes, keys: Keyring | None) -> Json:
    try:
        body, _ = disclose(stored, keys, FORMAT, "A record in the store")
        return from_json(body)
    except ValueError:
        raise Unavailable("A record in the store is corrupt. Restore it from a backup.") from None


def enclose(body: bytes, keys: Keyring | None, format: int) -> bytes:
    return bytes([format, 1]) + keys.encrypt(body) if keys else bytes([format, 0]) + body


def disclose(
    stored: bytes, keys: Keyring | None, format: int, what: str
) -> tuple[bytes, Keyring | None]:
    """Returns the plain body, and the keys if the body was encrypted."""
    header, body = stored[:2], stored[2:]
    if header and header[0] > format:
        raise Unavailable(
            f"{what} is in format {header[0]}, and this Perdure reads format {format}. "
            "Upgrade Perdure, or restore the store from a backup if it is corrupt."
        )
    if header != bytes([format, 1]):
        return body, None
    return require_keys(keys).decrypt(body), keys
