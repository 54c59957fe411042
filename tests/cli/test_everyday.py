"""A user's own file, through separate commands."""

import getpass
import json
import signal
from datetime import timedelta

import pytest

from perdure_workflows.temporal import visibility
from tests.cli.conftest import CHAT, ORDER, SHOP
from tests.support.waiting import eventually


async def test_a_run_is_started_read_approved_with_no_worker_and_finished(cli, project, bank):
    started = await cli("start", project.name, "--input", ORDER, "--pinned")
    run = started.out.strip()
    assert f"No worker serves '{project.name}'" in started.err
    assert "No worker serves" in await cli.refusal("wait", run, "--timeout", 0.1)

    worker = await project.worker(SHOP)
    status = await cli.json("wait", run)
    [request] = status["approvals"]
    assert {"id", "strategy", "version", "status", "at", "step", "reason", "usage"} <= set(status)
    assert (status["status"], status["at"], status["pinned"]) == ("waiting", ["review"], True)
    assert (request["node"], request["question"]) == ("review", "Refund A1?")
    assert request["shown"] == {"order_id": "A1", "amount": 4200}
    assert await worker.stop() == 0

    shown = (await cli("status", run)).out
    assert "amount = 4200" in shown and f"perdure approve {run} --request {request['id']}" in shown
    mine = ("--strategy", project.name)
    [listed] = await eventually(lambda: cli.json("list", *mine, "--status", "waiting"))
    assert listed["id"] == run and run in (await cli("list", *mine)).out
    assert [each["id"] for each in await cli.json("approvals", *mine)] == [request["id"]]
    assert "Refund A1?" in (await cli("approvals", *mine)).out

    assert (await cli.json("approve", run, "--by", "ada"))["outcome"] == "accepted"
    assert "ada" in await cli.refusal("reject", run)
    await project.worker(SHOP)
    assert (await cli.json("wait", run))["status"] == "completed"
    assert bank.names() == ["lookup", "pay", "email"]
    assert (await cli.json("state", run))["receipt"] == bank.done("pay")[0]["receipt"]
    assert (await cli.json("state", run, "--at", 0))["amount"] == 0
    assert "amount = 4200" in (await cli("log", run, "--changes")).out
    assert [each["kind"] for each in await cli.json("log", run, "--last", 1)] == ["end"]


async def test_a_pending_decision_is_shown_and_nobody_is_told_that_it_is_recorded(
    cli, project, waiting, worker, monkeypatch
):
    await worker.stop()
    monkeypatch.setattr(visibility, "_POLL_LASTS", timedelta(0))  # Or it is listed for a minute.
    edit = ("--edit", '{"amount": 9000}', "--comment", "\x1b[2J")
    first = (await cli("approve", waiting, "--by", "ada", *edit)).out
    later = (await cli("reject", waiting, "--by", "bob")).out
    assert all("may yet be refused" in each and "recorded" not in each for each in (first, later))
    assert "ada approved" in later and "9000" in later
    await eventually(lambda: cli.json("approvals", "--strategy", project.name))
    for command in (("status", waiting), ("approvals", "--strategy", project.name)):
        shown = (await cli(*command)).out
        assert 'ada approved, edit {"amount": 9000}' in shown and "bob rejected" in shown
        assert "\x1b" not in shown and "perdure approve" not in shown


async def test_status_shows_the_first_queued_messages(cli, project):
    run = (await cli("start", project.name)).out.strip()
    for number in (*range(7), 6):
        await cli("send", run, json.dumps({"text": str(number) * 500}), "--command-id", number)
    shown = (await cli("status", run)).out
    assert "7 messages" in shown and "2 more" in shown and len(shown) < 1_500
    assert "444" in shown and "555" not in shown
    await cli("send", run, '{"text": "Stop."}', "--interrupt")
    assert [m["interrupts"] for m in (await cli.json("status", run))["queued"]][-2:] == [
        False,
        True,
    ]


async def test_a_run_is_paused_resumed_given_a_budget_and_rejected(cli, waiting, bank):
    await cli("pause", waiting)
    assert (await cli.json("wait", waiting))["status"] == "paused"
    await cli("resume", waiting)
    await cli("budget", waiting, "--tokens", 1000, "--seconds", 600)
    await cli("reject", waiting, "--comment", "Not ours")
    assert (await cli.json("wait", waiting))["status"] == "rejected"
    [decision] = [each for each in await cli.json("log", waiting) if each["kind"] == "decision"]
    assert decision["by"] == getpass.getuser() and "Not ours" in decision["detail"]
    assert not bank.calls("pay")


async def test_a_spent_budget_blocks_a_run_until_it_is_raised(cli, project, worker):
    run = (await cli("start", project.name, "--input", ORDER, "--seconds", 0)).out.strip()
    await cli("wait", run)
    await cli("approve", run)
    status = await cli.json("wait", run)
    assert status["status"] == "blocked" and "perdure budget" in status["reason"]
    await cli("budget", run, "--seconds", 600)
    assert (await cli.json("wait", run))["status"] == "completed"


async def test_messages_and_a_typed_answer_reach_the_run(cli, project):
    await project.worker(CHAT)
    run = (await cli("start", project.name)).out.strip()
    await cli("wait", run)
    assert "'text'" in await cli.refusal("send", run, '{"txet": "hello"}')
    await cli("send", run, "-", stdin='{"text": "bye"}')
    await cli("wait", run)
    assert "integer" in await cli.refusal("approve", run, "--answer", '"many"')
    await cli("approve", run, "--answer", 5)
    await cli("wait", run)
    assert await cli.json("state", run) == {"lines": ["you said bye"], "stars": 5}


async def test_what_a_user_wrote_stays_text_and_is_left_out_of_a_redacted_log(cli, project, worker):
    order = "flaky CANARY \x1b[2J\x1b]0;title\x07 \u202e [bold]x[/bold] |\n# <img src=x>"
    given = json.dumps({"order_id": order})
    run = (await cli("start", project.name, "--input", given)).out.strip()
    printed = [(await cli("wait", run)).out]
    await eventually(lambda: cli.json("approvals", "--strategy", project.name))
    printed.append((await cli("approvals", "--strategy", project.name)).out)
    await cli("approve", run, "--comment", order, "--edit", '{"amount": 987654321}')
    assert (await cli.json("wait", run))["status"] == "completed"
    printed += [(await cli("log", run, "--changes")).out, (await cli("state", run)).out]
    for text in [*printed, worker.output]:
        assert "CANARY" in text and "[bold]x[/bold]" in text
        assert not {"\x1b", "\x07", "\u202e"} & set(text) and "\n# " not in text
    assert "LookupError" in worker.output
    assert (await cli.json("state", run))["order_id"] == order

    full = (await cli("log", run, "--changes", "--format", "markdown")).out
    assert "CANARY" in full and "987654321" in full and r"\<img src=x\>" in full
    for format in ("markdown", "table", "json"):
        shared = (await cli("log", run, "--redact", "--changes", "--format", format)).out
        assert "CANARY" not in shared and "987654321" not in shared
        assert all(word in shared for word in ("lookup", "try", "approved", "pay"))


async def test_a_stopped_worker_finishes_its_step_and_a_second_signal_ends_it(cli, project, bank):
    bank.hold("lookup")
    worker = await project.worker(SHOP, "--heartbeat-timeout", 30)
    await cli("start", project.name, "--input", ORDER)
    await eventually(lambda: bank.calls("lookup"))
    worker.signal(signal.SIGINT)
    await eventually(lambda: "Stopping" in worker.output)
    assert worker.alive
    worker.signal(signal.SIGTERM)
    assert await worker.exited() == 128 + signal.SIGTERM


@pytest.mark.parametrize("flags", [["--heartbeat-timeout", "0.1"], []])
async def test_a_worker_takes_its_settings_from_flags_or_variables(project, flags):
    env = {} if flags else {"PERDURE_HEARTBEAT_TIMEOUT": "0.1"}
    done = await project.perdure("worker", SHOP, *flags, env=env)
    assert done.code == 1 and "heartbeat_timeout must be at least 1" in done.err
