"""The `api` command, which serves the HTTP API, the console and A2A."""

import dataclasses
import logging
import secrets
import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from perdure.cli import output
from perdure.cli.base import JsonFlag, command, fail, who
from perdure.cli.connect import open_client
from perdure.cli.ctrl_c import stop_signal
from perdure.cli.targets import compiled, load_targets

commands = typer.Typer()


@command(commands)
async def api(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[TARGET...]", help="Strategies to offer as A2A agents."),
    ] = None,
    port: Annotated[
        int,
        typer.Option(
            metavar="P", min=0, max=65_535, envvar="PERDURE_API_PORT", help="0 takes a free one."
        ),
    ] = 8000,
    host: Annotated[
        str, typer.Option(metavar="H", envvar="PERDURE_API_HOST", help="The address to listen on.")
    ] = "127.0.0.1",
    json: JsonFlag = False,
) -> None:
    """Serve the HTTP API, the console and A2A. It runs no nodes: start a worker too.

    Credentials come from PERDURE_API_TOKENS (name:role:secret,...) or PERDURE_OIDC_ISSUER and
    PERDURE_OIDC_AUDIENCE. With neither, it makes a token and prints a link that signs you in.
    """
    from perdure.api.settings import Settings, Token
    from perdure_worker.telemetry.environment import telemetry_from_environment
    from perdure_workflows.temporal.embedded import EmbeddedServer

    settings, secret = Settings.from_env(), None
    try:
        from perdure.api import server
        from perdure.api.app import create_app
    except ModuleNotFoundError as error:
        fail(f"The API needs {error.name}. Install Perdure's extra `api`: pip install '.[api]'.")
    output.start_logging(logging.INFO, stamped=True)
    if not (settings.tokens or settings.oidc):
        secret = secrets.token_urlsafe(24)
        token = Token(who(None) or "local", frozenset({"view", "approve", "operate"}), secret)
        settings = dataclasses.replace(settings, tokens=(token,))
    with redirect_stdout(sys.stderr):
        compiled(strategies := load_targets(targets or [], quiet=True))
    with server.listen(host, port) as listener, telemetry_from_environment("perdure-api"):
        client, embedded = await open_client(), EmbeddedServer().info()
        if embedded and embedded.address == client.temporal.service_client.config.target_host:
            ui = settings.temporal_ui or embedded.ui_url
            settings = dataclasses.replace(settings, temporal_ui=ui)
        url = settings.url or server.url_of(listener)
        agents = sorted({f"{url}/a2a/{strategy.name}" for strategy in strategies})
        app = create_app(client, settings, strategies)
        stop_signal()  # uvicorn re-raises the signal after draining, which must not kill us.
        await server.Server(app, lambda: _announce(url, agents, secret, json)).serve([listener])


def _announce(url: str, agents: list[str], secret: str | None, json: bool) -> None:
    link = secret and f"{url}/#token={secret}"  # A browser sends no fragment, so no log holds it.
    if json:
        fields = {"url": url, "agents": agents, "token": secret, "sign_in": link}
        return output.print_json({"message": "Serving", **fields}, compact=True)
    lines = [f"Serving the console and the API at {url}"]
    lines += [f"An A2A agent is at {agent}" for agent in agents]
    if link:
        lines += [
            f"Sign in: {link}",
            "That token lasts until this process ends. For lasting ones, set PERDURE_API_TOKENS.",
        ]
    return output.say("\n".join(lines))
