"""The routes that serve each A2A agent and its card."""

from typing import Any

from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils.constants import AGENT_CARD_WELL_KNOWN_PATH
from fastapi import APIRouter, HTTPException, Request, Response
from google.protobuf.json_format import MessageToDict

from perdure.api.a2a.cards import card
from perdure.api.a2a.handler import Agent
from perdure.api.access import Viewer
from perdure.api.backend import Backend, Behind
from perdure_strategies.graph.program import Program

router = APIRouter(tags=["A2A"])


def _program(backend: Backend, strategy: str) -> Program:
    if strategy not in backend.programs:
        raise HTTPException(404, "There is no such agent. Name its file: `perdure api TARGET`.")
    return backend.programs[strategy]


@router.get(f"/a2a/{{strategy}}{AGENT_CARD_WELL_KNOWN_PATH}")
async def agent_card(backend: Behind, request: Request, strategy: str) -> dict[str, Any]:
    """Needs no credential, as it is how a client learns which to bring."""
    manifest = _program(backend, strategy).manifest
    return MessageToDict(card(manifest, backend.url(request), extended=False))


@router.get(AGENT_CARD_WELL_KNOWN_PATH)
async def only_agent_card(backend: Behind, request: Request) -> dict[str, Any]:
    """Where a client looks first. It is here only if there is just one agent."""
    if len(backend.programs) != 1:
        raise HTTPException(404, f"Each agent's card is at /a2a/NAME{AGENT_CARD_WELL_KNOWN_PATH}.")
    return await agent_card(backend, request, *backend.programs)


@router.post("/a2a/{strategy}")
async def call_agent(backend: Behind, caller: Viewer, request: Request, strategy: str) -> Response:
    """A2A's JSON-RPC binding."""
    agent = Agent(backend, _program(backend, strategy), caller, backend.url(request))
    return await JsonRpcDispatcher(agent).handle_requests(request)
