"""Follows a run at the terminal: prints its progress, and puts its questions to the person."""

import asyncio
import os
import sys
from contextlib import suppress
from typing import Any

from perdure.cli import log_output, output, status_output
from perdure.cli.inputs import parsed
from perdure.client.run import Run
from perdure_protocol import patches
from perdure_protocol.decisions import ApprovalRequest
from perdure_protocol.errors import InvalidValue
from perdure_protocol.manifest import Manifest
from perdure_protocol.records import Json
from perdure_protocol.run import Verdict
from perdure_workflows.runs.streaming import follow
from perdure_workflows.runs.views import Status

_LINE_BYTES = 1 << 16
_UNPARK_S = 25  # A parked run retries at least every 15 s.


class Attendant:
    def __init__(self, run: Run[dict[str, Any]], manifest: Manifest, by: str | None) -> None:
        self._run, self._reader, self._by = run, run._reader(), by
        self._accepts = [s.accepts for s in manifest.nodes.values() if s.kind == "receive"]
        self._asks = sys.platform != "win32" and sys.stdin.isatty() and sys.stderr.isatty()
        self._seen: Json = None

    async def attend(self, *, until: asyncio.Event) -> None:
        """Follows the run until it closes, needs input that cannot be given here, or `until`."""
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
            async for entries, status in follow(self._reader):
                if question and status != asked:
                    question.cancel()
                    await asyncio.wait([question])
                    question = None
                for entry in entries:
                    log_output.show_progress(entry)
                if status.status == "working" or question:
                    continue
                if not (self._asks and status.status == "waiting"):
                    for request in status.approvals[:1]:
                        status_output.fields(list(status_output.request_rows(request)), stderr=True)
                    return
                question, asked = tasks.create_task(self._ask(status, leaving)), status
        finally:
            if question:
                question.cancel()

    async def _unpark(self) -> None:
        """Waits for a parked run to try this worker, which it does only at intervals."""
        if (await self._reader.view()).run.stall:
            output.note("The run is parked. Waiting for it to try this version.")
            with suppress(TimeoutError):
                async with asyncio.timeout(_UNPARK_S):
                    while (await self._reader.next()).run.stall:
                        pass

    async def _ask(self, status: Status, leaving: asyncio.Event) -> None:
        if status.approvals:
            output.note("")
            status_output.fields(list(status_output.request_rows(status.approvals[0])), stderr=True)
        else:
            await self._show_news()
        while True:
            try:
                asking = self._decide(status.approvals[0]) if status.approvals else self._send()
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
            return await self._run.reject(request.id, by=self._by, comment=comment or None)
        edit = answer = None
        if choice == "edit":
            edit = parsed(await _read_line("New values, as a JSON object: "), "The edit")
            if not isinstance(edit, dict):
                raise InvalidValue('The edit must be a JSON object, such as {"field": "value"}.')
        if request.answer_schema is not None:
            typed = await _read_line("Your answer: ")
            is_text = request.answer_schema.get("type") == "string"
            answer = typed if is_text else parsed(typed, "The answer")
        return await self._run.approve(request.id, by=self._by, edit=edit, answer=answer)

    async def _send(self) -> Verdict:
        field = _text_field(self._accepts)
        prompt = f"{field or 'Message, as JSON'} (Ctrl-D to leave): "
        while not (typed := await _read_line(prompt)):
            pass
        message = {field: typed} if field else parsed(typed, "The message")
        return await self._run.send(message, by=self._by)

    async def _show_news(self) -> None:
        """Prints what changed in the state since the last prompt, such as a model's reply."""
        before, self._seen = self._seen, await self._run.state()
        if before is not None:
            for line in log_output.changes(patches.diff(before, self._seen), most=None):
                output.note(line)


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
