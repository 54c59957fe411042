"""Builds the FastAPI app: the routes, the console and the middleware."""

from collections.abc import Sequence
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException
from fastapi.responses import FileResponse
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.service import RPCError

from perdure.api import codec, commands, deciding, on_call, publishing, reading, session
from perdure.api.a2a import routes as a2a
from perdure.api.access import Credentials
from perdure.api.backend import Backend, Behind
from perdure.api.errors import Answer, Problem, explain_errors
from perdure.api.inbox import Requests
from perdure.api.middleware import Gate
from perdure.api.settings import Settings
from perdure.client.client import Client
from perdure_protocol.errors import Unavailable
from perdure_strategies.graph.builder import Graph
from perdure_strategies.graph.compiler import compile_strategy

# Listed here, since some systems' MIME tables call a script plain text, which browsers refuse.
_MEDIA = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_CONSOLE = {f.name: f for f in (Path(__file__).parent / "console").iterdir() if f.suffix in _MEDIA}

_site = APIRouter(tags=["Health"])


@_site.get("/healthz")
async def health() -> dict[str, str]:
    """The process is up. Needs no credential."""
    return {"status": "ok"}


@_site.get("/readyz")
async def readiness(backend: Behind) -> dict[str, str]:
    """Temporal answers. Needs no credential."""
    temporal = backend.client.temporal
    try:
        await temporal.workflow_service.describe_namespace(
            DescribeNamespaceRequest(namespace=temporal.namespace), timeout=timedelta(seconds=3)
        )
    except RPCError:
        raise Unavailable("Temporal does not answer. Try `perdure doctor`.") from None
    return {"status": "ok"}


@_site.get("/", include_in_schema=False)
async def console() -> FileResponse:
    return await console_file("index.html")


@_site.get("/console/{name}", include_in_schema=False)
async def console_file(name: str) -> FileResponse:
    if name not in _CONSOLE:
        raise HTTPException(404)
    return FileResponse(_CONSOLE[name], media_type=_MEDIA[_CONSOLE[name].suffix])


def create_app(
    client: Client, settings: Settings, strategies: Sequence[Graph[Any, Any]] = ()
) -> FastAPI:
    """Builds the app. The newest version of each of `strategies` is also an A2A agent."""
    app = FastAPI(
        title="Perdure",
        version=version("perdure"),
        default_response_class=Answer,
        responses={"4XX": {"model": Problem}, 503: {"model": Problem}},
        generate_unique_id_function=lambda route: route.name,
        redirect_slashes=False,
        docs_url=None,  # Its page loads scripts from a CDN.
        redoc_url=None,
        telemetry={
            "operation_spans": False,
            # Probes are noise, and an issuer sends its sign-in code in the query of the front page.
            "exclude": lambda scope: scope["path"] in ("/healthz", "/readyz", "/"),
        },
    )
    by_age = sorted(strategies, key=lambda strategy: strategy.version)
    programs = {strategy.name: compile_strategy(strategy) for strategy in by_age}
    credentials = Credentials(settings)
    app.state.backend = Backend(client, settings, credentials, programs)
    app.state.requests = Requests(client)
    for module in (reading, deciding, commands, on_call, publishing, session, codec, a2a):
        app.include_router(module.router)
    app.include_router(_site)
    explain_errors(app)
    app.add_middleware(Gate, settings=settings, credentials=credentials)
    if settings.temporal_ui:  # Outside the gate, as a preflight request has no credential.
        app.add_middleware(codec.CodecCors, temporal_ui=settings.temporal_ui)
    return app
