"""Follows a run at the terminal: prints its progress, and puts its questions to the person."""

import asyncio
import os
import sys
from collections.abc import AsyncIterator, Collection
from contextlib import suppress
from itertools import islice

from perdure.cli import log_output, output, status_output
from perdure.cli.inputs import parsed
from perdure.client.client import Client
from perdure_protocol import patches
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.errors import InvalidValue
from perdure_protocol.records import Json
from perdure_protocol.run import Verdict
from perdure_workflows.runs.holdups import LOOKS_EVERY, Holdup, Holdups
from perdure_workflows.runs.streaming import follow
from perdure_workflows.runs.views import LogEntry, Status

_LINE_BYTES = 1 << 16
_UNPARK_S = 25  # A parked run retries at least every 15 s.


class Attendant:
    """`served` are the strategies of this process's worker."""

    def __init__(self, client: Client, id: str, served: Collection[str], by: str | None) -> None:
        self._client, self._id, self._by = client, id, by
        self._reader = client.run(id)._reader()
        self._holdups = Holdups(client._connection, served)
        self._asks = sys.platform != "win32" and sys.stdin.isatty() and sys.stderr.isatty()
        self._seen: dict[str, Json] = {}
        self._told: set[str] = set()
        self.last: Status | None = None
        """The latest status in which the run was not working."""

    async def attend(self, *, until: asyncio.Event) -> None:
        """Follows the run and its children while they go on or can be answered, or `until`."""
        async with asyncio.TaskGroup() as tasks:
            leaving = asyncio.Event()
            racers = [
                tasks.create_task(each)
                for each in (self._follow(tasks, leaving), leaving.wait(), until.wait())
            ]
            await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
            for racer in racers:
                racer.cancel()

    async def _follow(self, tasks: asyncio.TaskGroup, leaving: asyncio.Event) -> None:
        # The prompt runs in its own task, since someone elsewhere may decide first.
        question: asyncio.Task[None] | None = None
        asked: Status | None = None
        await self._unpark()
        try:
            async for entries, status in self._looks():
                if question and asked and not await self._still(asked, status):
                    question.cancel()
                    await asyncio.wait([question])
                    question = None
                for entry in entries:
                    log_output.show_progress(entry)
                if question:
                    continue
                if status.status == "working":
                    if status.children or self._reader.waits_elsewhere:
                        self._tell(status.reason)
                    continue
                self.last, holdups = status, await self._holdups.of(status)
                if self._asks and (holdup := next(filter(_takes_input, holdups), None)):
                    question, asked = tasks.create_task(self._ask(holdup, leaving)), holdup.status
                elif not self._stays(status, holdups):
                    requests = (r for each in holdups if each.own for r in each.status.approvals)
                    for request in islice(requests, 1):
                        self._show_request(request)
                    return
        finally:
            if question:
                question.cancel()

    async def _looks(self) -> AsyncIterator[tuple[list[LogEntry], Status]]:
        """Goes on once the run has closed, since its children may not have."""
        async for entries, status in follow(self._reader, every=LOOKS_EVERY):
            yield entries, status
        while True:
            await asyncio.sleep(LOOKS_EVERY)
            yield [], status

    async def _still(self, asked: Status, status: Status) -> bool:
        now = status if asked.id == status.id else await self._holdups.status(asked.id)
        return now == asked

    def _stays(self, status: Status, holdups: list[Holdup]) -> bool:
        """Whether there is more to see, though nothing can be asked now. If so, it says why."""
        # At a terminal, it also waits behind a stranger's run, as it does at a question.
        behind = self._asks and any(not each.own for each in holdups)
        if not (behind or any(each.moves for each in holdups)):
            return False
        if status.status == "waiting":
            self._tell(status.reason)
        for other in (each.status for each in holdups if each.status.id != status.id):
            advice = status_output.next_command(other)
            parts = [f"Run {other.id} is {other.status}.", other.reason, advice and f"`{advice}`"]
            self._tell(" ".join(filter(None, parts)))
        return True

    def _tell(self, news: str | None) -> None:
        if news and news not in self._told:
            self._told.add(news)
            output.note(output.one_line(news))

    def _show_request(self, request: ApprovalRequest) -> None:
        child = [("Child", request.run)] * (request.run != self._id)
        status_output.fields([*child, *status_output.request_rows(request)], stderr=True)

    async def _unpark(self) -> None:
        """Waits for a parked run to try this worker, which it does only at intervals."""
        if (await self._reader.view()).run.stall:
            output.note("The run is parked. Waiting for it to try this version.")
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNPARK_S):
                    while (await self._reader.next()).run.stall:
                        pass

    async def _ask(self, holdup: Holdup, leaving: asyncio.Event) -> None:
        status = holdup.status
        if status.approvals:
            output.note("")
            self._show_request(status.approvals[0])
        else:
            await self._show_news(status.id)
            if holdup.key is not None:
                advice = status_output.advice_for(status, [holdup])
                output.note(f"Run {status.id} waits for an event. Type it, or use `{advice}`.")
            elif status.id != self._id:
                output.note(f"The child {status.id} waits for a message.")
        while True:
            try:
                asking = (
                    self._decide(status.approvals[0]) if status.approvals else self._send(holdup)
                )
                if (verdict := await asking).outcome == "pending":
                    output.note(status_output.pending(status.id, verdict))
                if verdict.outcome != "refused":
                    return
                output.note(verdict.reason)
            except InvalidValue as error:
                output.note(error)
            except EOFError:
                leaving.set()
                return

    async def _decide(self, request: ApprovalRequest) -> Verdict:
        run = self._client.run(request.run)
        choices = ["yes", "no", *(["edit"] if request.editable else []), "later"]
        menu = ", ".join(f"[{choice[0]}]{choice[1:]}" for choice in choices)
        choice = None
        while choice is None:
            typed = (await _read_line(f"Approve? {menu}: ", fresh=True)).lower()
            choice = next((each for each in choices if typed in (each, each[0])), None)
        if choice == "later":
            raise EOFError
        if choice == "no":
            comment = await _read_line("Why not (optional): ")
            return await run.reject(request.id, by=self._by, comment=comment or None)
        edit = answer = None
        if choice == "edit":
            edit = parsed(await _read_line("New values, as a JSON object: "), "The edit")
            if not isinstance(edit, dict):
                raise InvalidValue('The edit must be a JSON object, such as {"field": "value"}.')
        if request.answer_schema is not None:
            typed = await _read_line("Your answer: ")
            is_text = request.answer_schema.get("type") == "string"
            answer = typed if is_text else parsed(typed, "The answer")
        return await run.approve(request.id, by=self._by, edit=edit, answer=answer)

    async def _send(self, holdup: Holdup) -> Verdict:
        field = _text_field(holdup.accepts)
        prompt = f"{field or 'Message, as JSON'} (Ctrl-D to leave): "
        while not (typed := await _read_line(prompt)):
            pass
        message = {field: typed} if field else parsed(typed, "The message")
        return await self._client.run(holdup.status.id).send(message, by=self._by)

    async def _show_news(self, id: str) -> None:
        """Prints what changed in the state since the last prompt, such as a model's reply."""
        before, self._seen[id] = self._seen.get(id), await self._client.run(id).state()
        if before is not None:
            for line in log_output.changes(patches.diff(before, self._seen[id]), most=None):
                output.note(line)


def _takes_input(holdup: Holdup) -> bool:
    waits = holdup.own and not holdup.moves and holdup.status.status == "waiting"
    return waits and bool(holdup.status.approvals or holdup.accepts)


def _text_field(schemas: list[Json]) -> str | None:
    """The field that a line of text goes in, if that is all that a message needs."""
    if len(schemas) != 1:
        return None
    fields = schemas[0].get("properties", {})
    needed = schemas[0].get("required") or list(fields)
    return (
        str(needed[0]) if len(needed) == 1 and fields[needed[0]].get("type") == "string" else None
    )


async def _read_line(prompt: str, *, fresh: bool = False) -> str:
    """Like `input`, but it can be canceled. A `fresh` line leaves out what was typed ahead."""
    import termios

    loop, terminal, ready = asyncio.get_running_loop(), sys.stdin.fileno(), asyncio.Event()
    if fresh:
        termios.tcflush(terminal, termios.TCIFLUSH)
    print(output.safe(prompt), end="", file=sys.stderr, flush=True)
    loop.add_reader(terminal, ready.set)
    line = b""
    try:
        await ready.wait()
        line = os.read(terminal, _LINE_BYTES)
    finally:
        loop.remove_reader(terminal)
        if not line.endswith(b"\n"):
            output.note("")
    if not line:
        raise EOFError
    return line.decode(sys.stdin.encoding, errors="replace").strip()
