"""Encryption keys: AES-256-GCM, with rotation.

An envelope is `version, length of the id, id, nonce, ciphertext and tag`. All that comes before
the nonce is authenticated too.
"""

import base64
import hmac
import os
import re
import secrets
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Self

from perdure_protocol.errors import InvalidValue, Unavailable

SETTING = "PERDURE_KEYS"
KEY_BYTES = 32

_VERSION = 1
_NONCE_BYTES = 12
_TAG_BYTES = 16
_ID = re.compile(r"[A-Za-z0-9._-]{1,32}")
_FORM = f"{SETTING} is `id:base64key,...`, newest first. `perdure keygen` makes an entry."


class Keyring:
    """Keys by id, newest first. The newest encrypts, and each decrypts what it once encrypted."""

    def __init__(self, keys: Mapping[str, bytes]) -> None:
        if not keys:
            raise Unavailable(f"There is no key. {_FORM}")
        # Errors name a position, never an id: a mistyped entry may have the secret as its id.
        for position, (key_id, key) in enumerate(keys.items(), start=1):
            if not _ID.fullmatch(key_id):
                raise Unavailable(f"The id of key {position} is not a short plain name. {_FORM}")
            if len(key) != KEY_BYTES:
                raise Unavailable(f"Key {position} has {len(key)} bytes, not {KEY_BYTES}. {_FORM}")
        self.ids = tuple(keys)
        self._encrypting = {name: _derive(key, "seal") for name, key in keys.items()}
        self._hashing = {name: _derive(key, f"hash {name}") for name, key in keys.items()}

    def __repr__(self) -> str:
        return f"Keyring({', '.join(self.ids)})"

    @classmethod
    def from_env(cls) -> Self | None:
        text = os.environ.get(SETTING, "").strip()
        return cls.parse(text) if text else None

    @classmethod
    def parse(cls, text: str) -> Self:
        keys: dict[str, bytes] = {}
        for position, entry in enumerate(text.split(","), start=1):
            try:
                key_id, encoded = entry.strip().split(":")
                key = base64.b64decode(encoded, altchars=b"-_", validate=True)
            except ValueError:
                raise Unavailable(f"Key {position} is malformed. {_FORM}") from None
            if key_id in keys:
                raise Unavailable(f"Key {position} has the id of an earlier one. {_FORM}")
            keys[key_id] = key
        return cls(keys)

    @staticmethod
    def generate(key_id: str | None = None) -> str:
        """A new entry for PERDURE_KEYS."""
        key_id = key_id or f"{datetime.now(UTC):%Y%m%d}-{secrets.token_hex(2)}"
        if not _ID.fullmatch(key_id):
            raise InvalidValue(
                "A key's id is up to 32 letters, digits, dots, dashes or underscores."
            )
        return f"{key_id}:{base64.b64encode(secrets.token_bytes(KEY_BYTES)).decode()}"

    def encrypt(self, data: bytes) -> bytes:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        key_id = self.ids[0]
        header = bytes([_VERSION, len(key_id)]) + key_id.encode()
        nonce = secrets.token_bytes(_NONCE_BYTES)
        return header + nonce + AESGCM(self._encrypting[key_id]).encrypt(nonce, data, header)

    def decrypt(self, envelope: bytes) -> bytes:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        header, nonce, ciphertext = _split(envelope)
        key_id = header[2:].decode(errors="replace")
        if key_id not in self._encrypting:
            raise Unavailable(
                f"This data is encrypted with key {key_id!r}, and {SETTING} has only "
                f"{', '.join(map(repr, self.ids))}. Add that key to {SETTING}."
            )
        try:
            return AESGCM(self._encrypting[key_id]).decrypt(nonce, ciphertext, header)
        except InvalidTag:
            raise Unavailable(
                f"Key {key_id!r} does not open this data: it is not the key that sealed it, or the "
                f"data is corrupt. Put the original key in {SETTING}, or restore the data."
            ) from None

    def digest(self, data: bytes, key_id: str | None = None) -> bytes:
        """An HMAC of `data`, under the named key or else the newest."""
        return hmac.digest(self._hashing[key_id or self.ids[0]], data, "sha256")


def require_keys(keys: Keyring | None) -> Keyring:
    """Returns the keys needed to read encrypted data, or raises Unavailable if none are set."""
    if keys is None:
        raise Unavailable(
            f"This data is encrypted and no keys are set. Set {SETTING} to the keys that wrote it."
        )
    return keys


def _derive(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, f"perdure {purpose}".encode(), "sha256")


def _split(envelope: bytes) -> tuple[bytes, bytes, bytes]:
    if len(envelope) < 2 or len(envelope) < 2 + envelope[1] + _NONCE_BYTES + _TAG_BYTES:
        raise Unavailable("This encrypted data is corrupt: it is cut short. Restore it.")
    if envelope[0] != _VERSION:
        raise Unavailable(
            f"This data is in encryption format {envelope[0]}, and this Perdure reads format "
            f"{_VERSION}. Upgrade Perdure, or restore the data if it is corrupt."
        )
    nonce_at = 2 + envelope[1]
    text_at = nonce_at + _NONCE_BYTES
    return envelope[:nonce_at], envelope[nonce_at:text_at], envelope[text_at:]
