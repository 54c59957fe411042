"""Checks JWTs against the keys of an OIDC issuer, and trades a sign-in code for one."""

import asyncio
import time
from dataclasses import dataclass
from typing import Any

import httpx
import jwt

from perdure.api.settings import NAME_CHARS, ROLES, Oidc, Role, is_private_channel
from perdure_protocol.errors import PerdureError, Unavailable

# No HMAC: with it, anyone could sign with the issuer's public key.
_ALGORITHMS = [f"{kind}{bits}" for kind in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_ALGORITHMS.append("EdDSA")
_TIMEOUT_SECONDS = 5
_SKEW_SECONDS = 30
KEYS_LAST_SECONDS = 300
REFETCH_SECONDS = 5  # Otherwise tokens with made-up key ids could make us flood the issuer.


class BadToken(PerdureError):
    """The request has no credential that is good now."""


@dataclass(frozen=True)
class Claims:
    name: str
    roles: frozenset[Role]
    expires_at: float


class Issuer:
    def __init__(self, settings: Oidc) -> None:
        self.settings = settings
        self._document: dict[str, Any] = {}
        self._keys: list[jwt.PyJWK] = []
        self._fetched_at = self._tried_at = float("-inf")
        self._trouble = ""
        self._fetching = asyncio.Lock()

    async def verify(self, token: str) -> Claims:
        try:
            key = await self._key(jwt.get_unverified_header(token).get("kid"))
            claims = jwt.decode(
                token,
                key.key,
                algorithms=[name for name in _ALGORITHMS if _fits(name, key)],
                audience=self.settings.audience,
                issuer=self.settings.issuer,
                leeway=_SKEW_SECONDS,
                options={"require": ["exp"]},
            )
        except jwt.PyJWTError as error:
            raise BadToken(f"That token is not valid: {str(error)[:200].rstrip('.')}.") from None
        return self._read(claims)

    def _read(self, claims: dict[str, Any]) -> Claims:
        name_claim = self.settings.name_claim
        name, held = _claim(claims, name_claim), _claim(claims, self.settings.roles_claim)
        if not (isinstance(name, str) and 0 < len(name) <= NAME_CHARS and name.isprintable()):
            raise BadToken(f"That token has no name in its claim '{name_claim}'.")
        if name_claim == "email" and claims.get("email_verified") in (False, "false"):
            raise BadToken("The issuer has not verified the email address in that token.")
        held = held.split() if isinstance(held, str) else held if isinstance(held, list) else []
        roles = frozenset(role for role in ROLES if f"perdure:{role}" in held)
        return Claims(name, roles, float(claims["exp"]) + _SKEW_SECONDS)

    async def authorization_endpoint(self) -> str:
        await self._refresh(after=KEYS_LAST_SECONDS)
        return self._endpoint(self._document, "authorization_endpoint")

    async def redeem(self, code: str, verifier: str, redirect_uri: str) -> str:
        """Trades a sign-in code for its access token, or else its ID token: the first valid one."""
        await self._refresh(after=KEYS_LAST_SECONDS)
        client, secret = self.settings.client_id or "", self.settings.client_secret
        form = {"grant_type": "authorization_code", "code": code, "code_verifier": verifier}
        form |= {"redirect_uri": redirect_uri, "client_id": client}
        form |= {"client_secret": secret} if secret else {}
        answer = await self._ask(self._endpoint(self._document, "token_endpoint"), form)
        problem = BadToken(f"The issuer refused the sign-in: {str(answer.get('error'))[:100]}.")
        for token in (answer.get("access_token"), answer.get("id_token")):
            if isinstance(token, str):
                try:
                    await self.verify(token)
                    return token
                except BadToken as error:
                    problem = error
        raise problem

    async def _key(self, key_id: object) -> jwt.PyJWK:
        # An unknown key id may be a new key, so fetch the keys again early.
        for age in (KEYS_LAST_SECONDS, REFETCH_SECONDS):
            await self._refresh(after=age)
            found = [key for key in self._keys if key_id in (None, key.key_id)]
            if len(found) == 1:
                return found[0]
        raise BadToken("That token was not signed with one of the issuer's keys.")

    async def _refresh(self, *, after: float) -> None:
        """Fetches keys older than `after` seconds. If the issuer is down, the old keys stay."""
        if time.monotonic() - self._fetched_at < after:
            return
        async with self._fetching:
            if time.monotonic() - self._tried_at >= REFETCH_SECONDS:
                try:
                    await self._fetch()
                except Unavailable as error:
                    self._trouble = str(error)
                self._tried_at = time.monotonic()
        if not self._keys:
            raise Unavailable(self._trouble)

    async def _fetch(self) -> None:
        issuer = self.settings.issuer
        document = await self._ask(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
        if document.get("issuer") != issuer:
            raise self._unusable(f"it calls itself {str(document.get('issuer'))[:200]}")
        try:
            keys = jwt.PyJWKSet.from_dict(
                await self._ask(self._endpoint(document, "jwks_uri"))
            ).keys
        except jwt.PyJWTError as error:
            raise self._unusable(f"its keys cannot be read ({error})") from None
        self._trouble = str(self._unusable("it has no key for signatures"))
        self._keys = [key for key in keys if key.public_key_use in (None, "sig")]
        self._document, self._fetched_at = document, time.monotonic()

    async def _ask(self, url: str, form: dict[str, str] | None = None) -> dict[str, Any]:
        try:
            async with httpx.AsyncClient(timeout=_TIMEOUT_SECONDS) as http:
                response = await (http.post(url, data=form) if form else http.get(url))
            if response.is_server_error or not form:
                response.raise_for_status()
            answer = response.json()
        except (httpx.HTTPError, ValueError) as error:
            raise self._unusable(f"{url} gave no usable answer ({type(error).__name__})") from None
        if not isinstance(answer, dict):
            raise self._unusable(f"{url} gave no JSON object")
        return answer

    def _endpoint(self, document: dict[str, Any], name: str) -> str:
        url = document.get(name)
        if not (isinstance(url, str) and is_private_channel(url)):
            raise self._unusable(f"its {name} is missing, or is not https")
        return url

    def _unusable(self, cause: str) -> Unavailable:
        return Unavailable(f"The OIDC issuer cannot be used: {cause}. Check PERDURE_OIDC_ISSUER.")


def _fits(algorithm: str, key: jwt.PyJWK) -> bool:
    """An RSA key fits every RSA algorithm. Any other key fits only its own."""
    return algorithm == key.algorithm_name or (key.key_type == "RSA" and algorithm[0] in "RP")


def _claim(claims: dict[str, Any], name: str) -> object:
    """Finds a claim by its whole name, which may be a URL, or by a path: `realm_access.roles`."""
    if name in claims:
        return claims[name]
    value: object = claims
    for part in name.split("."):
        value = value.get(part) if isinstance(value, dict) else None
    return value
