"""`perdure run`, as a real process: with no terminal, and at a real pseudo-terminal."""

import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest

from tests.cli.conftest import CHAT, ORDER, SHOP
from tests.support.processes import PERDURE
from tests.support.waiting import eventually


class Terminal:
    def __init__(self, project, arguments):
        self._ours, theirs = pty.openpty()
        self.process = subprocess.Popen(
            [*PERDURE, "run", *arguments],
            env=project.env | {"NO_COLOR": "1", "TERM": "dumb"},
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
        )
        os.close(theirs)
        os.set_blocking(self._ours, False)
        self._unread = b""

    async def shows(self, words):
        wanted = words.encode()

        def arrived():
            alive = self.process.poll() is None  # First, or it could write and end after the read.
            try:
                self._unread += os.read(self._ours, 1 << 16)
            except OSError:  # Nothing is there yet, or the process has ended.
                assert wanted in self._unread or alive, self._unread.decode()
            return wanted in self._unread

        await eventually(arrived, timeout=60)
        self._unread = self._unread.partition(wanted)[2]

    async def answer(self, prompt, line):
        await self.shows(prompt)
        os.write(self._ours, f"{line}\n".encode())

    async def exit_code(self):
        await eventually(lambda: self.process.poll() is not None, timeout=60)
        return self.process.returncode

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)


@pytest.fixture
def at_terminal(project):
    opened = []

    def open_terminal(*arguments):
        opened.append(Terminal(project, arguments))
        return opened[-1]

    yield open_terminal
    for terminal in opened:
        terminal.close()


async def test_with_no_terminal_a_run_is_left_waiting_and_taken_up_later(cli, project, bank):
    first = await project.perdure("run", SHOP, "--input", "-", "--json", stdin=ORDER.encode())
    run = first.json["id"]
    assert (first.code, first.json["status"]) == (0, "waiting")
    assert first.json["state"]["amount"] == 4200
    assert f"perdure approve {run}" in first.err and "looking it up" in first.err

    await cli("approve", run)
    second = await project.perdure("run", SHOP, "--id", run)
    assert second.code == 0 and second.json["receipt"] == bank.done("pay")[0]["receipt"]
    assert bank.names() == ["lookup", "pay", "email"]


@pytest.mark.slow
async def test_a_run_that_could_not_migrate_is_taken_up_once_it_can(cli, project):
    source = Path(SHOP).read_text().replace("Refund)\n\n", "Refund, version=2)\n\n", 1)
    renamed = source.replace('"review"', '"check"')
    run = ("run", "next.py", "--id", project.name)
    await project.perdure("run", SHOP, "--input", ORDER, "--id", project.name)
    await cli("approve", project.name)
    project.write("next.py", renamed)
    assert "is blocked" in (await project.perdure(*run)).err
    project.write(
        "next.py", renamed + 'refund.migration(from_version=1, nodes={"review": "check"})'
    )
    assert (await project.perdure(*run)).json["receipt"]


async def test_a_run_that_blocks_exits_with_its_reason(project, bank):
    bank.fail("lookup")
    done = await project.perdure("run", SHOP, "--input", ORDER)
    assert (done.code, done.out) == (1, "")
    assert "is blocked" in done.err and "lookup is down" in done.err


async def test_at_a_terminal_it_asks_and_asks_again_after_a_bad_edit(at_terminal, bank):
    terminal = at_terminal(SHOP, "--input", ORDER)
    await terminal.shows("amount = 4200")
    await terminal.answer("Approve?", "e")
    await terminal.answer("New values", '{"amount": "lots"}')
    await terminal.shows("field 'amount'")
    await terminal.answer("Approve?", "edit")
    await terminal.answer("New values", '{"amount": 4000}')
    await terminal.shows('"receipt"')
    assert await terminal.exit_code() == 0
    assert [payment["amount"] for payment in bank.calls("pay")] == [4000]


async def test_at_a_terminal_it_takes_messages_and_notices_a_decision_from_elsewhere(
    at_terminal, cli, project
):
    terminal = at_terminal(CHAT, "--id", project.name)
    await terminal.answer("text (Ctrl-D", "hello")
    await terminal.shows("you said hello")
    await terminal.answer("text (Ctrl-D", "bye")
    await terminal.shows("Approve?")
    await cli("approve", project.name, "--answer", 4)
    await terminal.shows('"stars": 4')
    assert await terminal.exit_code() == 0


async def test_ctrl_c_at_a_question_leaves_the_run_waiting(at_terminal, cli, project):
    terminal = at_terminal(SHOP, "--input", ORDER, "--id", project.name)
    await terminal.shows("Approve?")
    terminal.process.send_signal(signal.SIGINT)
    await terminal.shows(f"Run {project.name} is saved at review")
    assert await terminal.exit_code() == 130
    assert (await cli.json("status", project.name))["status"] == "waiting"
