"""What a run records of a request to a model."""

from typing import Literal

from perdure_protocol.records import Json, Record, digest

Part = Literal["model", "instructions", "messages", "tools", "mcp_tools", "output"]
Parts = dict[Part, Json]
"""A request as JSON, before it is put in any API's form. An empty part is left out."""


class RecordedPrompt(Record):
    """The last request of one attempt."""

    digests: dict[Part, str]
    addresses: dict[Part, str] = {}
    """Where the store has each part, with `record_prompts=True`."""
    overflows: int = 0
    """How many longer requests the model had refused before it, in the same attempt."""

    def differences(self, parts: Parts) -> list[Part]:
        """The parts that `parts` has otherwise. Only their servers know the tools of MCP."""
        theirs = digests_of(parts)
        names = (name for name in {**self.digests, **theirs} if name != "mcp_tools")
        return [name for name in names if self.digests.get(name) != theirs.get(name)]


def digests_of(parts: Parts) -> dict[Part, str]:
    return {name: digest(part)[:12] for name, part in parts.items()}
