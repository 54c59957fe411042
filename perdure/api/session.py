"""The routes by which a person signs in, and learns what they may do."""

from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, Field

from perdure.api.access import Viewer
from perdure.api.backend import Behind
from perdure.api.commands import Body
from perdure.api.settings import ROLES, Role

router = APIRouter(prefix="/api", tags=["Signing in"])


class Me(BaseModel):
    name: str
    roles: list[Role]
    temporal_ui: str | None
    """Where Temporal's UI lists this namespace's workflows."""


class SingleSignOn(BaseModel):
    authorization_endpoint: str
    client_id: str
    scope: str
    audience: str


class Ways(BaseModel):
    oidc: SingleSignOn | None


class Code(Body):
    code: Annotated[str, Field(max_length=4_000)]
    verifier: Annotated[str, Field(max_length=128)]
    redirect_uri: Annotated[str, Field(max_length=2_000)]


class SignedIn(BaseModel):
    token: str


@router.get("/me")
async def who_am_i(backend: Behind, caller: Viewer) -> Me:
    ui, namespace = backend.settings.temporal_ui, backend.client.temporal.namespace
    return Me(
        name=caller.name,
        roles=[role for role in ROLES if role == "view" or role in caller.roles],
        temporal_ui=ui and f"{ui}/namespaces/{quote(namespace, safe='')}/workflows",
    )


@router.get("/sign-in")
async def ways_to_sign_in(backend: Behind) -> Ways:
    """Needs no credential."""
    issuer = backend.credentials.issuer
    if issuer is None or issuer.settings.client_id is None:
        return Ways(oidc=None)
    return Ways(
        oidc=SingleSignOn(
            authorization_endpoint=await issuer.authorization_endpoint(),
            client_id=issuer.settings.client_id,
            scope=issuer.settings.scopes,
            audience=issuer.settings.audience,
        )
    )


@router.post("/sign-in")
async def redeem_code(backend: Behind, body: Code) -> SignedIn:
    """Trades the issuer's authorization code for a token, so the page talks to no other origin."""
    issuer = backend.credentials.issuer
    if issuer is None or issuer.settings.client_id is None:
        raise HTTPException(404, "Single sign-on is not set up. See PERDURE_OIDC_CLIENT_ID.")
    return SignedIn(token=await issuer.redeem(body.code, body.verifier, body.redirect_uri))
