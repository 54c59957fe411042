"""A recording: what each job of a run was given and what came of it, apart from any history."""

from typing import Annotated

from perdure_protocol.file_envelope import Envelope
from perdure_protocol.jobs import Bind, NodeTask, Place
from perdure_protocol.manifest import Manifest
from perdure_protocol.prompts import RecordedPrompt
from perdure_protocol.records import Json, Record, Tagged
from perdure_protocol.results import Result
from perdure_protocol.values import Change

SCHEMA_VERSION = 1


class RecordedJob(Record):
    """One job or rider. Its input or message is in its task, even if the run had it elsewhere."""

    step: int
    """As the log has it: the step that the job made, or else the run's latest."""
    graph: str
    """The key of the manifest that the run had."""
    format: int
    task: Annotated[NodeTask | Bind, Tagged()]
    place: Place
    result: Annotated[Result, Tagged()] | None
    """None for an effect whose outcome reached the run in another way."""
    now_ms: int
    waited_ms: int | None = None
    """How long the run had waited for the decision or the message, if that is known."""
    prompt: RecordedPrompt | None = None
    asked_a_model: bool = False
    retried: bool = False
    """It failed, and a later job made another attempt."""

    @property
    def path(self) -> str:
        return self.place.path or self.place.node


class RecordedChild(Record):
    input: Json
    input_versions: dict[str, int]
    manifest: Manifest | None = None
    """None if no worker has taken it yet."""
    final: Json = None


class Recording(Record):
    schema_version: int
    format: int
    id: str
    strategy: str
    subject: str | None = None
    manifests: dict[str, Manifest]
    jobs: list[RecordedJob]
    """In the order in which they ended. Those that a rollback went back past are among them."""
    changes: dict[str, Change] = {}
    """What defines the large states."""
    prompts: dict[str, Json] = {}
    """By address, the parts of prompts that the store has."""
    children: dict[str, RecordedChild] = {}


FILE = Envelope(Recording, SCHEMA_VERSION, made_by="perdure export ID --recording", telltale="jobs")
