"""Resolve, rollback, fork, export and import, with effects counted in another process."""

import json
import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from perdure_workflows.temporal import visibility
from tests.support.waiting import eventually


def nodes(plan):
    return {k: [e["node"] for e in plan[k]] for k in ("undo", "keep", "repeat", "undecided")}


async def test_a_rollback_is_previewed_refused_until_decided_and_logged(cli, finished, bank):
    back = ("rollback", finished, "--to", "review")
    plan = await cli.json(*back, "--dry-run")
    assert nodes(plan) == {"undo": ["pay"], "keep": [], "repeat": [], "undecided": ["email"]}
    table = (await cli(*back, "--dry-run", "--repeat", "email")).out
    assert [line.split()[1:3] for line in table.splitlines()[2:]] == [
        ["email", "repeated"],
        ["pay", "undone"],
    ]
    assert "--keep email" in await cli.refusal(*back)
    assert not bank.calls("reverse")

    done = await cli.json(*back, "--keep", "email", "--set", '{"amount": 7}')
    assert done["outcome"] == "accepted" and nodes(done)["keep"] == ["email"]
    assert (await cli.json("wait", finished))["approvals"][0]["shown"]["amount"] == 7
    await cli("approve", finished)
    assert (await cli.json("wait", finished))["status"] == "completed"
    assert bank.names() == ["lookup", "pay", "email", "reverse", "pay"]
    lines = (await cli("log", finished)).out.splitlines()
    assert ["(abandoned)" in line for line in lines if " pay " in line and " step " in line] == [
        True,
        False,
    ]


async def test_a_rollback_is_bound_to_its_preview_and_may_be_sent_again(cli, finished, bank):
    back = ("rollback", finished, "--to", "pay", "--keep", "email", "--set", '{"amount": 7}')
    first, _, email, pay = (await cli(*back, "--dry-run")).out.splitlines()
    assert "done again" in pay and "done again" not in email
    bound = (*back, "--preview", first.split()[-1])
    assert "other arguments" in await cli.refusal(*bound, "--repeat", "pay")
    assert "goes back" in (await cli(*bound, "--command-id", "once")).out
    await cli("wait", finished)
    assert "Nothing more was done" in (await cli(*bound, "--command-id", "once")).out
    assert "was rolled back" in await cli.refusal(*bound)
    await cli("wait", finished)
    assert bank.names() == ["lookup", "pay", "email", "reverse"]


async def test_status_prints_the_commands_that_resolve_a_failed_undo(cli, finished, bank):
    bank.fail("reverse", times=2)
    await cli("rollback", finished, "--to", "review", "--keep", "email")

    async def offered():
        shown = (await cli("wait", finished)).out
        assert f"The undo of pay failed, but may have happened (key {key()})" in shown
        lines = [line for line in shown.splitlines() if "--attempt" in line]
        return [shlex.split(line.partition("perdure ")[2]) for line in lines]

    def key():
        return bank.calls("reverse")[0]["key"]

    _, retry = await offered()
    assert "tries the undo once more" in (await cli(*retry)).out
    done, _ = await offered()
    assert "another attempt" in await cli.refusal(*retry)
    assert "takes the undo as done" in (await cli(*done)).out
    assert (await cli.json("wait", finished))["status"] == "waiting"
    assert len(bank.calls("reverse")) == 2


@pytest.mark.slow
async def test_a_dry_run_checks_what_would_be_set(cli, finished):
    dry = ("rollback", finished, "--to", "review", "--dry-run", "--set")
    assert "field 'amount'" in await cli.refusal(*dry, '{"amount": "seven"}')
    assert "amonut" in await cli.refusal(*dry, '{"amonut": 7}')
    assert nodes(await cli.json(*dry, '{"amount": 7}'))["undo"] == ["pay"]
    assert (await cli.json("state", finished))["amount"] != 7


@pytest.mark.slow
async def test_a_fork_starts_paused_and_cancel_undoes_only_its_own_effects(cli, finished, bank):
    twin = f"{finished}-fork"
    fork = ("fork", finished, "--to", "pay", "--id", twin)
    assert "a fork undoes nothing" in await cli.refusal(*fork)
    await cli(*fork, "--repeat", "pay", "--repeat", "email", "--set", '{"amount": 1}')
    assert (await cli.json("wait", twin))["status"] == "paused"
    await cli("resume", twin)
    await cli("wait", twin)
    bank.fail("email")
    await cli("approve", twin)
    await eventually(lambda: len(bank.calls("email")) > 1)
    await cli("cancel", twin, "--undo", "--reason", "A trial")
    assert (await cli.json("wait", twin))["status"] == "canceled"
    assert bank.names() == ["lookup", "pay", "email", "pay", "reverse"]


async def test_an_effect_in_doubt_is_retried_and_then_resolved(cli, waiting, bank):
    bank.fail("pay", times=2)
    await cli("approve", waiting)
    assert "perdure resolve" in (await cli.json("wait", waiting))["reason"]
    await cli("resolve", waiting, code=2)
    await cli("resolve", waiting, "--retry")
    assert (await cli.json("wait", waiting))["status"] == "blocked"
    assert "no such effect" in await cli.refusal("resolve", waiting, "--done", "--effect", "email")
    await cli("resolve", waiting, "--done", "--effect", "pay", "--set", '{"receipt": "by hand"}')
    assert (await cli.json("wait", waiting))["status"] == "completed"
    assert (await cli.json("state", waiting))["receipt"] == "by hand"
    assert len(bank.calls("pay")) == 2


async def test_only_an_intact_checkpoint_is_imported_however_it_was_saved(cli, waiting, bank):
    exported, copy, file = (await cli("export", waiting)).out, f"{waiting}-copy", Path("saved.json")
    document = json.loads(exported)
    damaged = {
        "is not valid JSON": exported[: len(exported) // 2],
        "is empty": "",
        "altered or damaged": exported.replace("4200", "9999"),
        "Upgrade Perdure": json.dumps(document | {"schema_version": 99}),
        "not a checkpoint": "[]",
    }
    for cause, content in damaged.items():
        file.write_text(content)
        assert cause in await cli.refusal("import", file, "--id", copy)
    assert copy in await cli.refusal("status", copy)

    file.write_text(f"\n{exported}\n", encoding="utf-16", newline="\r\n")
    assert "perdure resume" in (await cli("import", file, "--id", copy)).out
    assert "already imported" in await cli.refusal("import", file, "--id", f"{copy}-2")
    await cli("resume", copy)
    await cli("wait", copy)
    await cli("approve", copy)
    assert (await cli.json("wait", copy))["status"] == "completed"
    assert bank.names() == ["lookup", "pay", "email"]


async def test_a_bad_edit_point_or_value_is_refused_before_any_undo(
    cli, waiting, worker, bank, monkeypatch
):
    async def snapshot():
        return await cli.json("wait", waiting), await cli.json("state", waiting), bank.names()

    before = await snapshot()
    assert "field 'amount'" in await cli.refusal("approve", waiting, "--edit", '{"amount": "x"}')
    assert "order_id" in await cli.refusal("approve", waiting, "--edit", '{"order_id": "B"}')
    assert (await snapshot())[1:] == before[1:]
    await cli("approve", waiting)

    before, back = await snapshot(), ("rollback", waiting, "--keep", "email", "--to")
    assert "lookup, review, pay" in await cli.refusal(*back, "nowhere")
    assert "99" in await cli.refusal(*back, 99)
    assert "field 'amount'" in await cli.refusal(*back, "pay", "--set", '{"amount": "x"}')
    assert "'amuont'" in await cli.refusal(*back, "pay", "--set", '{"amuont": 1}')
    assert await snapshot() == before

    await worker.stop()
    monkeypatch.setattr(visibility, "_POLL_LASTS", timedelta(0))  # Or it is listed for a minute.
    assert "field 'amount'" in await cli.refusal(*back, "pay", "--set", '{"amount": "x"}')
    assert await snapshot() == before
