"""A handle on one run."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, cast

from pydantic import BaseModel
from pydantic_core import to_jsonable_python
from typing_extensions import TypeVar

from perdure.client import branching, checkpoints, errors, schemas, sending, streaming
from perdure.client.reading import Look, Reader
from perdure.client.views import Effect, LogEntry, RollbackPlan, Status
from perdure_activities.states import check_size, pack
from perdure_strategies import limits, patches
from perdure_strategies.errors import InvalidValue
from perdure_strategies.jobs import RollbackOrder
from perdure_strategies.manifest import parent
from perdure_strategies.position import Site, sites
from perdure_strategies.records import Duration, Json, seconds
from perdure_strategies.state import StateModel
from perdure_strategies.usage import Budget
from perdure_worker.visibility import workers
from perdure_workflows.machine.approvals import open_requests
from perdure_workflows.machine.run import Entry, Rollback, Verdict
from perdure_workflows.machine.turn import refused
from perdure_workflows.rewind import Rewind, abandoned_entries, find_step, rewind

if TYPE_CHECKING:
    from temporalio.client import Client as Temporal

    from perdure.client.client import Client

S = TypeVar("S", default=dict[str, Any])
Changes = Mapping[str, Any]

# Seconds between looks at a working run. Its closing is noticed at once either way.
_WAIT_LOOKS_EVERY = 0.2
_RESULT_LOOKS_EVERY = 2.0


class Run(Generic[S]):
    """Reads a run and sends it commands. A command returns its verdict, and does not raise for a
    refusal. Sending one again with the same `id` changes nothing."""

    def __init__(self, client: "Client", run_id: str, state: type[BaseModel] | None) -> None:
        self.id = run_id
        self._client, self._state = client, state

    def __repr__(self) -> str:
        return f"<Run {self.id!r}>"

    def _reader(self) -> Reader:
        return self._client._reader(self.id)

    # Reading

    async def status(self) -> Status:
        return await self._reader().status()

    async def wait(self, timeout: Duration | None = None) -> Status:
        """Returns once the run is not `working`. Raises TimeoutError if that takes too long."""
        async with asyncio.timeout(None if timeout is None else seconds(timeout)):
            return (await anext(self._reader().rests(_WAIT_LOOKS_EVERY))).status()

    async def result(self, timeout: Duration | None = None) -> S:
        """Waits through pauses for the final state. Raises a RunStopped if there is none."""
        reader = self._reader()
        async with asyncio.timeout(None if timeout is None else seconds(timeout)):
            if (state := await reader.lull(_RESULT_LOOKS_EVERY)) is not None:
                return self._typed(state)
            async for look in reader.rests(_RESULT_LOOKS_EVERY):
                if (status := look.status()).status in errors.BY_STATUS:
                    raise errors.BY_STATUS[status.status](status)
                if status.closed:
                    break
        return self._typed(await _state_at(look, None))

    async def state(self, at: int | str | None = None) -> S:
        """The state now; or after a step, at a named checkpoint, or before a node's last visit."""
        return self._typed(await _state_at(await self._reader().look(), at))

    def _typed(self, value: Json) -> S:
        if self._state is None:
            return cast(S, value)
        try:
            return cast(S, StateModel(self._state).load(value))
        except InvalidValue as error:
            raise InvalidValue(
                f"The state of run {self.id} is not a {self._state.__name__}: {error}. If it is "
                "of another version, leave out state= to get it as JSON."
            ) from None

    async def log(self, *, changes: bool = False) -> list[LogEntry]:
        """All that happened, in order. With `changes`, each step also says what it changed."""
        chronicle = (await self._reader().look()).chronicle
        log = await chronicle.log()
        abandoned = abandoned_entries(log)
        entries = [LogEntry.of(each, abandoned=i in abandoned) for i, each in enumerate(log)]
        for entry, source in zip(entries, log, strict=True):
            if changes and source.before and source.after:
                before = await chronicle.value(source.before)
                entry.changes = patches.diff(before, await chronicle.value(source.after))
        return entries

    async def follow(self) -> AsyncIterator[tuple[list[LogEntry], Status]]:
        """The new lines of the log and the status, each time either changes, until it closes."""
        reader, told, last = self._reader(), 0, None
        while last is None or not last.closed:
            look = await reader.next()
            log: list[Entry] = await look.journal.chronicle.log()
            status = look.status()
            if len(log) > told or status != last:
                yield [LogEntry.of(entry, abandoned=False) for entry in log[told:]], status
            told, last = max(told, len(log)), status

    def stream(self, *, after: int | None = None) -> AsyncGenerator[streaming.StreamEvent]:
        """Live output, log and status, from the start or from `after` a step, until it closes.

        With no store, there is no live output, and the rest is the same.
        """
        return streaming.stream(self._reader(), self._client._vault, self.id, after)

    async def effects(self) -> list[Effect]:
        """The ledger: each effect that the run intended, and what became of it."""
        return [Effect.of(each) for each in await (await self._reader().look()).chronicle.ledger()]

    async def export(self) -> dict[str, Any]:
        """A checkpoint document, as JSON. It is sealed if the client has keys."""
        client = self._client
        return await checkpoints.export(await self._reader().look(), client._vault, client._keys)

    # Deciding

    async def approve(
        self,
        request: str | None = None,
        *,
        by: str | None = None,
        edit: Changes | None = None,
        answer: Any = None,
        comment: str | None = None,
        id: str | None = None,
    ) -> Verdict:
        """`request` may be left out while one request is open and none was superseded."""
        given = {"edit": as_json(edit), "answer": as_json(answer), "comment": comment}
        return await self._decide("approve", request, by, id, given)

    async def reject(
        self,
        request: str | None = None,
        *,
        by: str | None = None,
        comment: str | None = None,
        id: str | None = None,
    ) -> Verdict:
        return await self._decide("reject", request, by, id, {"comment": comment})

    async def _decide(
        self, name: str, request: str | None, by: str | None, id: str | None, given: dict[str, Json]
    ) -> Verdict:
        look = await (reader := self._reader()).look()
        body = _body(id, by=by, request=request, at_ms=look.at_ms, **given)
        found = [(s, r) for s, r in open_requests(look.run) if request in (None, r.id)]
        if found and sending.foresee(look, name, body).outcome != "refused":
            site, asked = found[0]
            body["request"] = asked.id  # So that it cannot land on the next request.
            try:
                if "answer" in body:
                    schemas.check_value(body["answer"], asked.terms.answer_schema, "The answer")
                subject = look.run.graph.nodes[site.visit.node].subject
                prefix = f"{subject}." if subject else ""
                edit = {prefix + field: value for field, value in body.get("edit", {}).items()}
                await _check_changes(look, site, edit, "The edit")
            except InvalidValue as error:
                return refused(str(error))
        return await sending.deliver(self._client.temporal, reader, look, name, body)

    # Steering

    async def send(self, message: Any, *, by: str | None = None, id: str | None = None) -> Verdict:
        """Queues a message for the run's next receive node."""
        look, value = await (reader := self._reader()).look(), as_json(message)
        specs = look.run.manifest.nodes.values() if look.run.manifest else ()
        problems = [_problem(value, spec.accepts) for spec in specs if spec.kind == "receive"]
        if problems and all(problems):
            return refused(problems[0] or "")
        check_size(value, "A message")
        most = limits.COMMAND_BYTES - limits.KB
        parcel = await pack(value, self.id, self._client._vault, most=most)
        body = _body(id, by=by, message=parcel.value, address=parcel.address)
        return await sending.deliver(self._client.temporal, reader, look, "send", body)

    async def pause(self, *, by: str | None = None) -> Verdict:
        """Steps in flight finish, and no new one starts."""
        return await self._command("pause", by=by)

    async def resume(self, *, by: str | None = None) -> Verdict:
        """Goes on from a pause, and gives whatever is blocked a fresh set of tries."""
        return await self._command("resume", by=by)

    async def cancel(
        self, *, undo: bool = False, reason: str | None = None, by: str | None = None
    ) -> Verdict:
        """With `undo`, first takes back each effect that has an undo, and names those without."""
        return await self._command("cancel", undo=undo, reason=reason, by=by)

    async def set_budget(self, budget: Budget, *, by: str | None = None) -> Verdict:
        """Replaces the limits that `budget` sets, and leaves the others."""
        return await self._command("budget", budget=budget._limits(), by=by)

    async def _command(self, name: str, **fields: Json) -> Verdict:
        look = await (reader := self._reader()).look()
        return await sending.deliver(
            self._client.temporal, reader, look, name, _body(None, **fields)
        )

    async def resolve(
        self,
        *,
        done: bool,
        set: Changes | None = None,
        effect: str | None = None,
        by: str | None = None,
        id: str | None = None,
    ) -> Verdict:
        """Says whether an effect or undo in doubt happened. If it did not, it is tried once more.

        `effect` is its path or key, which is needed only where several are in doubt.
        """
        look = await (reader := self._reader()).look()
        if id and id in look.run.verdicts:
            return await sending.verdict_of(self._client.temporal, reader, look, id)
        doubts = [
            (s.visit, s.path, s) for s in sites(look.run.root, held=True) if s.visit.unsettled
        ]
        undos = [(undo, undo.effect.path, None) for undo in look.run.undos[:1]]
        found = [
            (e, path, s)
            for e, path, s in [*doubts, *undos]
            if e.blocked and effect in (None, path, e.key)
        ]
        if len(found) != 1:
            paths = ", ".join(path for _, path, _ in found[:10])
            several = f"Several effects are in doubt. Name one with --effect: {paths}."
            return refused(several if found else f"Run {self.id} has no such effect to resolve.")
        effort, _, site = found[0]
        changes = as_json(set) or {}
        try:
            if site is not None:
                await _check_changes(look, site, changes, "--set")
        except InvalidValue as error:
            return refused(str(error))
        outcome = "done" if done else "retry"
        body = _body(
            id, by=by, outcome=outcome, key=effort.key, attempt=effort.attempts, set=changes
        )
        return await sending.deliver(self._client.temporal, reader, look, "resolve", body)

    # Going back

    async def preview_rollback(
        self, to: int | str, *, keep: Sequence[str] = (), repeat: Sequence[str] = ()
    ) -> RollbackPlan:
        look = await self._reader().look()
        order = await _order(look, to, None, keep, repeat)
        plan = await rewind(look.chronicle, order)
        groups = {
            "undo": plan.undo,
            "keep": plan.keep[::-1],
            "repeat": plan.leave,
            "undecided": plan.undecided,
        }
        return RollbackPlan(
            to=order.to, **{k: [Effect.of(e) for e in v] for k, v in groups.items()}
        )

    async def rollback(
        self,
        to: int | str,
        *,
        set: Changes | None = None,
        keep: Sequence[str] = (),
        repeat: Sequence[str] = (),
        by: str | None = None,
    ) -> Verdict:
        """Goes back to a step, a named checkpoint, or just before a node's last visit.

        Effects on the way are undone, newest first. One with no undo must be named in `keep`, to
        reuse its outcome, or in `repeat`. The run then goes on from there, even if it had closed.
        """
        temporal, look = self._client.temporal, await (reader := self._reader()).look()
        try:
            order = await _order(look, to, set, keep, repeat)
            plan = await rewind(look.chronicle, order)
            plan.require_decided("there is no undo for that", landing=True)
            if order.set:
                await _check_unattended(temporal, look, plan, order.set)
        except InvalidValue as error:
            return refused(str(error))
        body = _body(None, by=by, intents=look.run.intents, **order.to_json())
        if not look.journal.history.closed:
            return await sending.deliver(temporal, reader, look, "rollback", body)
        rollback = Rollback(command=body["id"], order=order, by=by, reopens=True)
        return await branching.reopen(temporal, reader, look, rollback)

    async def fork(
        self,
        to: int | str,
        *,
        id: str,
        set: Changes | None = None,
        keep: Sequence[str] = (),
        repeat: Sequence[str] = (),
    ) -> "Run[S]":
        """Starts another run, paused, from a point in this one's past. This one is not touched."""
        client, look = self._client, await self._reader().look()
        other: Run[S] = Run(client, checked_id(id), self._state)
        order = await _order(look, to, set, keep, repeat)
        await branching.fork(client.temporal, client._vault, look, order, id)
        return other


def checked_id(run_id: str) -> str:
    if not (0 < len(run_id) <= limits.ID_CHARS and run_id.isprintable()):
        raise InvalidValue(f"A run's id has 1 to {limits.ID_CHARS} printable characters.")
    return run_id


async def _state_at(look: Look, at: int | str | None) -> Json:
    run = look.run
    if at is not None:
        numbered = isinstance(at, int) or at.isdecimal()  # Even an abandoned step can be read.
        run = await look.chronicle.at(int(at) if numbered else await find_step(look.chronicle, at))
    if run.root is not None and run.root.state is not None:
        return await look.chronicle.value(run.root.state)
    if run.bind is not None:
        return await look.chronicle.open(run.bind.input)
    raise InvalidValue(f"Run {look.journal.run_id} never had a state. {look.status().reason}")


async def _order(
    look: Look, to: int | str, changes: Changes | None, keep: Sequence[str], repeat: Sequence[str]
) -> RollbackOrder:
    step = await find_step(look.chronicle, to)
    names = {"keep": keep, "repeat": repeat}
    listed = {
        key: [value] if isinstance(value, str) else list(value) for key, value in names.items()
    }
    return RollbackOrder(
        to=step, set=as_json(changes) or {}, keep=listed["keep"], repeat=listed["repeat"]
    )


async def _check_changes(look: Look, site: Site, changes: dict[str, Json], what: str) -> None:
    if changes:
        manifest = look.run.graph
        schema = manifest.graphs[manifest.owner(parent(site.visit.node))].state
        schemas.check_changes(await look.chronicle.value(site.state), changes, schema, what)


async def _check_unattended(
    temporal: "Temporal", look: Look, plan: Rewind, changes: dict[str, Json]
) -> None:
    """A worker checks --set by its own version. With none, the run's is the only one known."""
    unmoved = plan.manifest.fingerprint == look.run.graph.fingerprint
    state = plan.root and plan.root.state
    if state and unmoved and not await workers(temporal, plan.manifest.name):
        schema = plan.manifest.graphs[""].state
        schemas.check_changes(await look.chronicle.value(state), changes, schema, "--set")


def _problem(message: Json, schema: Json) -> str | None:
    try:
        schemas.check_value(message, schema, "The message")
    except InvalidValue as error:
        return str(error)
    return None


def as_json(value: Any) -> Json:
    try:
        return to_jsonable_python(dict(value) if isinstance(value, Mapping) else value)
    except ValueError as error:
        raise InvalidValue(f"That cannot be sent, as it is not JSON: {error}.") from None


def _body(id: str | None, **fields: Json) -> dict[str, Json]:
    return {"id": id or sending.new_id()} | {k: v for k, v in fields.items() if v is not None}
