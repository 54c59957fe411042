"""Builds the A2A agent card that describes a strategy."""

from a2a.types import (
    AgentCapabilities,
    AgentCard,
    AgentInterface,
    AgentSkill,
    HTTPAuthSecurityScheme,
    SecurityRequirement,
    SecurityScheme,
    StringList,
)
from a2a.utils.constants import PROTOCOL_VERSION_1_0, TransportProtocol
from pydantic_core import to_json

from perdure_protocol.manifest import Manifest

_MODES = ["application/json", "text/plain"]


def card(manifest: Manifest, base_url: str, *, extended: bool) -> AgentCard:
    """The plain card is public, so only the extended card includes the state's schema."""
    name, schema = manifest.name, manifest.graphs[""].state
    about = f"Runs the strategy '{name}'. A task outlives restarts, and may wait for a decision."
    usage = "Send the input as a data part. The extended card has its schema."
    if extended:
        about = f"{schema.get('description', '')} {about}".strip()
        usage = f"Send the input as a data part, with this JSON schema: {to_json(schema).decode()}"
    interface = AgentInterface(
        url=f"{base_url}/a2a/{name}",
        protocol_binding=TransportProtocol.JSONRPC.value,
        protocol_version=PROTOCOL_VERSION_1_0,
    )
    bearer = SecurityScheme(http_auth_security_scheme=HTTPAuthSecurityScheme(scheme="Bearer"))
    return AgentCard(
        name=name,
        description=about,
        version=str(manifest.version),
        supported_interfaces=[interface],
        capabilities=AgentCapabilities(
            streaming=True, push_notifications=False, extended_agent_card=True
        ),
        security_schemes={"bearer": bearer},
        security_requirements=[SecurityRequirement(schemes={"bearer": StringList()})],
        default_input_modes=_MODES,
        default_output_modes=_MODES,
        skills=[AgentSkill(id=name, name=name, description=usage, tags=["perdure"])],
    )
