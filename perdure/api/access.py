"""Authenticates callers and checks their roles.

A credential comes only in the Authorization header. There is no cookie, so a browser has nothing
that it could attach to a request which another site makes.
"""

import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from perdure.api.oidc import BadToken, Issuer
from perdure.api.settings import ROLES, Role, Settings

# Whoever starts a run need not be able to approve it, and a webhook need not be able to read.
_GRANTED_BY: dict[Role, set[Role]] = {
    "view": {"view", "approve", "operate"},
    "approve": {"approve"},
    "operate": {"operate"},
    "publish": {"publish", "operate"},
}


@dataclass(frozen=True)
class Caller:
    name: str
    roles: frozenset[Role]
    expires_at: float | None = None

    def may(self, role: Role) -> bool:
        return not self.roles.isdisjoint(_GRANTED_BY[role])

    def require(self, role: Role) -> None:
        if not self.may(role):
            held = " and ".join(each for each in ROLES if each in self.roles) or "none"
            raise HTTPException(403, f"That needs the role '{role}', and {self.name} has {held}.")


class Credentials:
    def __init__(self, settings: Settings) -> None:
        # Looked up by hash, so that timing reveals nothing about a secret.
        self._tokens = {_hash(t.secret): Caller(t.name, t.roles) for t in settings.tokens}
        self.issuer = Issuer(settings.oidc) if settings.oidc else None

    async def identify(self, authorization: str) -> Caller:
        """Raises BadToken unless the header holds a credential that is good now."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise BadToken(
                "This needs a credential. Send the header `Authorization: Bearer TOKEN`."
            )
        if caller := self._tokens.get(_hash(token)):
            return caller
        if self.issuer is None or token.count(".") != 2:
            raise BadToken("That token is not one of this server's.")
        claims = await self.issuer.verify(token)
        return Caller(claims.name, claims.roles, claims.expires_at)


def _hash(secret: str) -> bytes:
    return hashlib.sha256(secret.encode()).digest()


def caller_of(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


_BEARER = HTTPBearer(auto_error=False, description="A named token, or a JWT of the OIDC issuer.")


def _holder(role: Role) -> Callable[..., Awaitable[Caller]]:
    async def holder(request: Request, _: Annotated[object, Depends(_BEARER)]) -> Caller:
        caller = caller_of(request)
        caller.require(role)
        return caller

    return holder


VIEW, APPROVE, OPERATE, PUBLISH = (Depends(_holder(role)) for role in ROLES)
Viewer = Annotated[Caller, VIEW]
Approver = Annotated[Caller, APPROVE]
Operator = Annotated[Caller, OPERATE]
Publisher = Annotated[Caller, PUBLISH]
