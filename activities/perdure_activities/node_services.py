"""Gives one attempt of a node the services behind its Context: output, memory, models, MCP."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from perdure_activities import prompts, shown_text
from perdure_activities.attempt import Services
from perdure_activities.live_output import FeedWriter
from perdure_activities.observer import RemoteCall
from perdure_protocol.errors import RetryAfter, Unavailable
from perdure_protocol.format1_rules import Rule
from perdure_protocol.jobs import Job
from perdure_protocol.prompts import RecordedPrompt
from perdure_protocol.records import Json, seconds
from perdure_protocol.store_records import Topic
from perdure_protocol.usage import Usage
from perdure_store.facts import Facts
from perdure_store.stored_values import NeedsStore, StoreTrouble
from perdure_strategies.agents.models import ModelFault, ModelReply, ModelRequest
from perdure_strategies.agents.tools import MCPTools, RemoteTool
from perdure_strategies.graph.program import Program
from perdure_strategies.memory import Memory


class NodeServices:
    def __init__(
        self, services: Services, program: Program, run_id: str, job: Job, node: Callable[[], str]
    ) -> None:
        """`node` gives the path of the node that is running, since local nodes share a job."""
        self._services, self._node = services, node
        self._strategy, self._run_id, self._job = program.manifest.name, run_id, job
        self._stores_prompts = program.graphs[""]._record_prompts
        self.offline = services.offline
        self.prompt: RecordedPrompt | None = None
        self.outage_seconds: float | None = None
        """Set once a model is found to be down. A timeout does not show that: it may be slow."""
        self.memory = Memory(job.subject, self._recall)
        self.deadline: float | None = None
        """When the attempt times out, by the event loop's clock."""
        blobs = services.blobs
        self._writer = FeedWriter(blobs, services.feeds, run_id, job) if blobs else None

    def emit(self, data: Json) -> None:
        if self._writer is not None:
            self._writer.emit(self._node(), data)

    def close(self, *, failed: bool) -> None:
        self._node = str  # Breaks a reference cycle that would keep the states in memory.
        if self._writer is not None:
            self._writer.close(failed=failed)

    async def cut_output(self, key: str) -> str:
        """Ends the live output of another visit, and returns the text that it has shown."""
        blobs = self._services.blobs
        return await shown_text.cut(blobs, self._run_id, self._job, key) if blobs else ""

    async def settled(self) -> None:
        if self._writer is not None:
            await self._writer.written()

    @property
    def has_memories(self) -> bool:
        return bool(self.memory._edits)

    @property
    def touched(self) -> bool:
        return self.has_memories or (self._writer is not None and self._writer.used)

    @contextmanager
    def forgetting_on_error(self) -> Iterator[None]:
        before = {topic: edit.copy() for topic, edit in self.memory._edits.items()}
        try:
            yield
        except BaseException:
            self.memory._edits = before
            raise

    async def save_memories(self, visit: str) -> None:
        with self._facts() as facts:
            for topic, edit in list(self.memory._edits.items()):
                await facts.write(topic, self._strategy, edit, self._run_id, visit)

    async def _recall(self, topic: Topic) -> list[Json]:
        with self._facts() as facts:
            return await facts.read(topic, self._strategy)

    @contextmanager
    def _facts(self) -> Iterator[Facts]:
        """Opens the facts. On a store failure the run waits, and the node uses up no retry."""
        if self._services.blobs is None:
            raise NeedsStore(f"Run {self._run_id} uses memory")
        try:
            yield Facts(self._services.blobs)
        except Unavailable as error:
            raise StoreTrouble(str(error)) from error

    async def complete(
        self,
        request: ModelRequest,
        on_text: Callable[[str], None] | None,
        on_usage: Callable[[Usage], None],
    ) -> ModelReply:
        if Rule.PROMPTS.applies(self._job):
            blobs, last = self._services.blobs if self._stores_prompts else None, self.prompt
            self.prompt = await prompts.record(request, self._run_id, blobs)
            self.prompt.overflows = last.overflows + 1 if last else 0
        try:
            return await self._services.models.complete(request, on_text, on_usage, self.deadline)
        except (RetryAfter, ModelFault) as error:
            if Rule.OUTAGES.applies(self._job) and (isinstance(error, RetryAfter) or error.down):
                self.outage_seconds = seconds(request.model.wait_out) or None
            raise

    async def list_tools(self, server: MCPTools) -> list[RemoteTool]:
        return await self._services.mcp.list_tools(server)

    async def call_tool(self, server: MCPTools, name: str, arguments: dict[str, Any]) -> object:
        call = RemoteCall(f"{server.name}__{name}", arguments)
        with self._services.observer.remote_tool(call):
            call.result = await self._services.mcp.call_tool(server, name, arguments)
        return call.result
