"""Opens the client for a command."""

from typing import TYPE_CHECKING

from perdure.cli import output

if TYPE_CHECKING:
    from perdure.client.client import Client
    from perdure_workflows.temporal.embedded import EmbeddedServer, ServerInfo


async def open_client() -> "Client":
    """A client of the configured Temporal, or else of the embedded one, started if need be."""
    from perdure.client.connecting import connect, embedded
    from perdure_workflows.temporal.connection import configured_address
    from perdure_workflows.temporal.embedded import EmbeddedServer

    if configured_address():
        return await connect()
    server = EmbeddedServer()
    if (info := await server.ensure()).started:
        output.note(started_notice(server, info))
    return await embedded()


def started_notice(server: "EmbeddedServer", info: "ServerInfo") -> str:
    return (
        f"Started Temporal in the background at {info.address}, with its data in {server.folder}.\n"
        f"Its UI is at {info.ui_url}. Stop it with `perdure server stop`."
    )
