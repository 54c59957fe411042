"""Gives a recording's nodes and states as the new code is to have them, through its migrations."""

from collections import defaultdict

from perdure_activities.migrating import in_time
from perdure_protocol import limits
from perdure_protocol.errors import Unavailable
from perdure_protocol.manifest import END, START, Manifest, parent
from perdure_protocol.patches import same
from perdure_protocol.recording import RecordedJob, Recording
from perdure_protocol.records import Json
from perdure_protocol.supersteps import rebased
from perdure_protocol.values import Change, Handle
from perdure_strategies.graph.program import Program
from perdure_strategies.migration.chain import Chain, Unmovable
from perdure_workflows.history.values import Values

_REMEMBERED_STATES = 4


class Translations:
    """One for each graph that the run had."""

    def __init__(self, recording: Recording, program: Program) -> None:
        self._recording, self._program, self._values = recording, program, Values()
        self._made: dict[str, Translation] = {}

    def of(self, job: RecordedJob) -> "Translation":
        """Raises Unmovable if the run's version is newer than the code."""
        if job.graph not in self._made:
            self._made[job.graph] = Translation(
                self._recording.manifests[job.graph], self._program, self
            )
        return self._made[job.graph]

    async def value(self, handle: Handle) -> Json:
        """A state as it was recorded."""
        return await self._values.of(handle, self._change)

    async def _change(self, ref: str) -> Change:
        if ref not in self._recording.changes:
            raise Unavailable(f"The recording of run {self._recording.id} lacks the value {ref}.")
        return self._recording.changes[ref]


class Translation:
    def __init__(self, old: Manifest, program: Program, source: Translations) -> None:
        self.old, self._program, self._source = old, program, source
        self.chain = Chain(old.versions, program)
        self.converts = not program.matches(old) or program.retypes(old)
        self._leads = {node: self.chain.rename(node, {}) for node in old.nodes}
        self._sources: defaultdict[str | None, list[str]] = defaultdict(list)
        for node, lead in self._leads.items():
            self._sources[lead].append(node)
        self._states: list[tuple[str, Json, Json]] = []
        self.successors = {self.node(node) for node in old.nodes}

    def node(self, old: str) -> str | None:
        """The node that does the old one's work. None if it has been removed.

        A migration also maps a node to where its waiting runs are to go on. That is no renaming.
        """
        if old in (START, END, ""):
            return old
        nodes, lead = self._program.nodes, self._leads.get(old)
        if old in nodes and old in self._sources.get(old, [old]):
            return old
        return lead if lead in nodes and self._sources.get(lead) == [old] else None

    async def recorded(self, handle: Handle) -> Json:
        return await self._source.value(handle)

    async def state(
        self, graph: str, handle: Handle, *, afresh: bool = False, base: Handle | None = None
    ) -> Json:
        """The state that the old graph of that name worked on. Raises Unmovable."""
        value = await self.recorded(handle)
        value = value if base is None else rebased(value, await self.recorded(base))
        return await self.converted(graph, value, afresh=afresh)

    async def converted(self, graph: str, value: Json, *, afresh: bool = False) -> Json:
        if not self.converts:
            return value
        home = self.old.home(graph)
        known = (new for at, old, new in self._states if at == home and same(old, value))
        if not afresh and (found := next(known, None)) is not None:
            return found
        if (new_home := self.node(home)) not in self._program.graphs or new_home is None:
            raise Unmovable(f"the block '{home}', whose state that is, has been removed")
        schema = self.old.graphs[home].state
        convert = lambda: self.chain.convert(new_home, value, {}, schema=schema).new  # noqa: E731
        new = await in_time(convert, limits.MIGRATION_SECONDS)
        if not afresh:
            self._states = [*self._states, (home, value, new)][-_REMEMBERED_STATES:]
        return new

    def keeps_state(self, old: str, new: str) -> bool:
        """Whether the new node works on the converted form of the old one's state."""
        return self.node(self.old.home(parent(old))) == self._program.manifest.home(parent(new))
