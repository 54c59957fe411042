"""A run's whole past, across its segments: the log, the ledger, and the state at any step."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Protocol, TypeVar

from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue, Unavailable
from perdure_protocol.events import Started
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import Manifest
from perdure_protocol.records import Json
from perdure_protocol.results import Link
from perdure_protocol.run import Entry, Run
from perdure_protocol.values import Change, Handle, StoredValue
from perdure_workflows.history.fold import Fold
from perdure_workflows.history.values import Values

T = TypeVar("T")

_REMEMBERED_BYTES = 16 * 2**20


class Compute(Protocol):
    async def __call__(self, work: Callable[[], T]) -> T: ...


async def _at_once(work: Callable[[], T]) -> T:
    return work()


async def _no_run(run_id: str) -> None:
    """For a timeline that is read apart from Temporal."""


class Timeline:
    """Loads earlier segments with `fetch` and stored values with `unpack`, only when needed."""

    def __init__(
        self,
        latest: Fold,
        *,
        fetch: Callable[[Link], Awaitable[Fold]],
        unpack: Callable[[str], Awaitable[Json]],
        of_run: Callable[[str], Awaitable["Timeline | None"]] = _no_run,
        compute: Compute = _at_once,
    ) -> None:
        self.latest = latest
        self.of_run = of_run
        """The timeline of another run, such as a child. None if it is gone or was terminated."""
        self.compute = compute
        """Does work that grows with the run, and has no I/O. In the API it uses a thread."""
        self._fetch, self._unpack = fetch, unpack
        self._earlier: dict[str, Fold] = {}
        self._changes: dict[int, tuple[StoredValue, dict[str, Json]]] = {}
        self._stored_sizes: dict[int, int] = {}
        """Sizes of the `_changes` entries that came from the store, least recently used first."""
        self._values = Values()

    async def let_others_run(self) -> None:
        """For a long loop that cannot go to `compute`, since it may have to read something."""
        await self.compute(lambda: None)

    async def segments(self) -> AsyncIterator[Fold]:
        """Newest first."""
        fold = self.latest
        yield fold
        while (link := fold.run.previous) is not None:
            if link.execution not in self._earlier:
                self._earlier[link.execution] = await self._fetch(link)
            fold = self._earlier[link.execution]
            yield fold

    async def log(self) -> list[Entry]:
        folds = [fold async for fold in self.segments()]
        return _log_of(folds)

    async def last(self, count: int) -> list[Entry]:
        """The end of the log. It reads only the segments that hold it."""
        folds, found = [], 0
        async for fold in self.segments():
            folds.append(fold)
            if (found := found + len(fold.log)) >= count:
                break
        return _log_of(folds)[max(0, found - count) :]

    async def log_length(self) -> int:
        return len(self.latest.log) + (await self.entries_before() or 0)

    async def entries_before(self, *, most_segments: int | None = None) -> int | None:
        """How many entries the earlier segments hold. None if counting would read too many."""
        count, read = 0, 0
        async for fold in self.segments():
            count += len(fold.log) if read else 0
            if (link := fold.run.previous) is None or link.entries is not None:
                return count + ((link and link.entries) or 0)
            if read == most_segments:
                break
            read += 1
        return None

    async def ledger(self, *, planning: bool = False) -> list[LedgerEntry]:
        """Every effect, by its node's newest name, in the order of the steps that settled them.

        A run that undoes its effects as it ends logs the rest as `left`, though no person ruled on
        them. So that never clears a doubt, and with `planning` it changes no status at all.
        """
        folds = [fold async for fold in self.segments()]
        return await self.compute(lambda: _ledger_of(folds, planning))

    async def has_left(self, matches: Callable[[Manifest], bool]) -> bool:
        """Whether the run has migrated from a matching graph, as far as its past is readable."""
        if past_graphs := self.latest.run.past_graphs:
            with suppress(Unavailable):
                async for fold in self.segments():
                    if any(
                        m.fingerprint in past_graphs and matches(m) for m in fold.manifests.values()
                    ):
                        return True
        return False

    async def at(self, step: int) -> Run:
        found = None
        async for fold in self.segments():
            found = fold if step in fold.steps else found
            if fold.steps and min(fold.steps) < step:
                break
        if found is None:
            run_id = self.latest.machine.id
            raise InvalidValue(f"Run {run_id} has no step {step}. See `perdure log {run_id}`.")
        return await self.compute(partial(found.at, step))

    async def manifest_at(self, step: int) -> Manifest | None:
        """The manifest that wrote a step. None if that segment is gone, or is another run's."""
        with suppress(Unavailable):
            async for fold in self.segments():
                if step in fold.manifests_by_step and (step == 0 or step > min(fold.steps)):
                    return fold.manifests_by_step[step]
        return None

    async def inbox(self) -> list[tuple[Json, str | None]]:
        """The queued messages, each with the name of its class if that is known."""
        return [(await self.open(each.body), each.type) for each in self.latest.run.inbox]

    async def open(self, stored: StoredValue) -> Json:
        return stored.value if stored.address is None else await self._unpack(stored.address)

    async def value(self, handle: Handle) -> Json:
        """Do not change what this returns: values share their parts."""
        return await self._values.of(handle, self.change)

    async def change(self, ref: str) -> Change:
        async for fold in self.segments():
            for stored in fold.changes_of(ref):
                if found := (await self._changes_in(stored)).get(ref):
                    return Change.model_validate(found)
        raise Unavailable(f"The history of run {self.latest.machine.id} lacks the value {ref}.")

    async def _changes_in(self, stored: StoredValue) -> dict[str, Json]:
        key, sizes = id(stored), self._stored_sizes
        if key in self._changes:
            if key in sizes:
                sizes[key] = sizes.pop(key)
            return self._changes[key][1]
        changes = {each["ref"]: each for each in await self.open(stored)}
        self._changes[key] = stored, changes
        # Continue-as-new limits a history's size, but not that of its stored changes, so cap those.
        if stored.address is not None:
            sizes[key] = len(to_json(changes))
            # Exclude the largest, or a snapshot would be fetched again for each value in it.
            while sum(sizes.values()) - max(sizes.values()) > _REMEMBERED_BYTES:
                oldest = next(iter(sizes))
                del sizes[oldest], self._changes[oldest]
        return changes


def _log_of(folds: list[Fold]) -> list[Entry]:
    return list(chain.from_iterable(fold.log for fold in reversed(folds)))


def _ledger_of(folds: list[Fold], planning: bool) -> list[LedgerEntry]:
    first = folds[-1].events[0] if folds[-1].events else None
    effects = {e.key: e for e in first.opening.ledger} if isinstance(first, Started) else {}
    ruled = True
    for entry in _log_of(folds):
        if entry.kind == "rollback":
            ruled = entry.since is not None
        if entry.renames:
            effects = {key: effect.renamed(entry.renames) for key, effect in effects.items()}
        if (effect := entry.effect) is None:
            continue
        earlier = effects.get(effect.key, effect)
        if entry.kind == "undo" and effect.after is None:  # A late result has only the status.
            effect = earlier.with_status(effect.status)
        if ruled or effect.status != "left" or not (planning or earlier.status == "unknown"):
            effects[effect.key] = effect
    return sorted(effects.values(), key=lambda effect: effect.step)
