"""The API's settings, read from the environment and checked before it listens."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, Self, get_args
from urllib.parse import urlsplit

from perdure_protocol.errors import InvalidValue
from perdure_protocol.limits import MB
from perdure_workflows.temporal.ports import is_loopback

Role = Literal["view", "approve", "operate", "publish"]
ROLES: tuple[Role, ...] = get_args(Role)

NAME_CHARS = 256
SECRET_CHARS = 16


@dataclass(frozen=True)
class Token:
    name: str
    roles: frozenset[Role]
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Oidc:
    issuer: str
    audience: str
    name_claim: str = "sub"
    roles_claim: str = "roles"
    client_id: str | None = None
    """If set, the console offers to sign in at the issuer."""
    client_secret: str | None = field(default=None, repr=False)
    scopes: str = "openid profile email"


@dataclass(frozen=True)
class Settings:
    tokens: tuple[Token, ...] = ()
    oidc: Oidc | None = None
    url: str | None = None
    """Where others reach the API, if a proxy stands in front of it."""
    temporal_ui: str | None = None
    body_bytes: int = 1 * MB
    requests_per_minute: int = 1_200
    streams: int = 50

    @classmethod
    def from_env(cls, env: Mapping[str, str] = os.environ) -> Self:
        return cls(
            tokens=_tokens(env.get("PERDURE_API_TOKENS", "")),
            oidc=_oidc(env),
            url=_url(env, "PERDURE_API_URL"),
            temporal_ui=_url(env, "PERDURE_TEMPORAL_UI"),
            body_bytes=_count(env, "PERDURE_API_BODY_BYTES", cls.body_bytes),
            requests_per_minute=_count(env, "PERDURE_API_RATE", cls.requests_per_minute),
            streams=_count(env, "PERDURE_API_STREAMS", cls.streams),
        )


def is_private_channel(url: str) -> bool:
    """Whether the URL is https or on loopback, and so safe from others on the network."""
    parts = urlsplit(url)
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname or ""))


def _tokens(text: str) -> tuple[Token, ...]:
    tokens: list[Token] = []
    for number, entry in enumerate(filter(None, map(str.strip, text.split(","))), 1):
        # Errors never quote an entry: in a malformed one, any part may be the secret.
        where = f"Entry {number} of PERDURE_API_TOKENS"
        if len(parts := entry.split(":", 2)) < 3:
            raise InvalidValue(f"{where} must read name:role:secret, as in ada:approve:SECRET.")
        name, roles, secret = parts[0], parts[1].split("+"), parts[2]
        if not (0 < len(name) <= NAME_CHARS and name.isprintable()):
            raise InvalidValue(f"{where} needs a name of 1 to {NAME_CHARS} printable characters.")
        if not set(roles) <= set(ROLES):
            raise InvalidValue(
                f"{where} has an unknown role. Use view, approve, operate or publish, or join "
                "them with +."
            )
        if len(secret) < SECRET_CHARS or not all("!" <= char <= "~" for char in secret):
            raise InvalidValue(
                f"{where} needs a secret of at least {SECRET_CHARS} ASCII characters, with no "
                "spaces. Make one with `openssl rand -hex 24`."
            )
        if any(token.secret == secret for token in tokens):
            raise InvalidValue(f"{where} has the secret of an earlier one. Give each its own.")
        tokens.append(Token(name, frozenset(role for role in ROLES if role in roles), secret))
    return tuple(tokens)


def _oidc(env: Mapping[str, str]) -> Oidc | None:
    prefix = "PERDURE_OIDC_"
    given = {
        k.removeprefix(prefix).lower(): v for k, v in env.items() if k.startswith(prefix) and v
    }
    if not given:
        return None
    if unknown := given.keys() - Oidc.__dataclass_fields__.keys():
        known = ", ".join(prefix + name.upper() for name in Oidc.__dataclass_fields__)
        raise InvalidValue(f"There is no setting {prefix}{min(unknown).upper()}. Use: {known}.")
    if not {"issuer", "audience"} <= given.keys():
        raise InvalidValue(f"OIDC needs both {prefix}ISSUER and {prefix}AUDIENCE. Set them.")
    if not is_private_channel(_url(env, f"{prefix}ISSUER") or ""):
        raise InvalidValue(f"{prefix}ISSUER must be an https:// URL, unless it is on loopback.")
    return Oidc(**given)


def _url(env: Mapping[str, str], name: str) -> str | None:
    if not (url := env.get(name)):
        return None
    try:
        valid = urlsplit(url).scheme in ("http", "https") and urlsplit(url).hostname
    except ValueError:
        valid = False
    if not valid:
        raise InvalidValue(f"{name} must be a URL that begins with http:// or https://.")
    return url.rstrip("/")


def _count(env: Mapping[str, str], name: str, default: int) -> int:
    text = env.get(name) or str(default)
    if not (text.isdecimal() and len(text) < 16 and int(text) > 0):
        raise InvalidValue(f"{name} must be a whole number above zero, such as {default}.")
    return int(text)
