"""Events, children and turns, as the command shows and follows them."""

import asyncio
import shlex
from pathlib import Path

import pytest

from perdure import Worker
from perdure.cli.targets import load_family, load_targets
from tests.cli.conftest import ORDER
from tests.cli.test_run import at_terminal  # noqa: F401
from tests.support.waiting import eventually, is_behind_a_working_run

ORDERS = str(Path(__file__).with_name("orders.py"))
PAID = '{"cents": 4200}'

HEADER = """
import os
from pydantic import BaseModel
from perdure import END, START, Queue, Strategy
from tests.support.bank import call

class S(BaseModel):
    who: str = "ada"

def one_step(name, **options):
    strategy = Strategy(name, S, **options)
    strategy.chain(START, strategy.node(name="work")(lambda s: call("work") and None), END)
    return strategy
"""
DESK = f"{HEADER}desk = one_step(os.environ['STRATEGY'], exclusive=lambda s: s.who)"
FAMILY = f"""{HEADER}
both, named, body = one_step("both"), one_step("named"), one_step("body")
top = Strategy("top", S, exclusive=lambda s: s.who)
top.chain(
    START,
    top.subgraph("inline", both),
    top.subgraph("only_inline", body),
    top.child("a", both, input=lambda s: s),
    top.child("b", "named", input=lambda s: s, wait=False),
    top.child("c", one_step("unlisted"), input=lambda s: s),
    top.child("d", "elsewhere", input=lambda s: s),
    top.activity("charge", 'Charge"Card', task_queue="billing", effect=True),
    top.node(name="embed", queue=Queue("gpu"))(lambda s: None),
    top.receive(S, name="hear", key=lambda s: s.who)(lambda s, event: None),
    END,
)
"""


@pytest.fixture
def orders(cli, project, monkeypatch):
    """The file under this test's own strategy name, since a file is loaded only once."""
    monkeypatch.setenv("STRATEGY", project.name)
    return project.write("orders.py", Path(ORDERS).read_text())


def advised(text):
    """The arguments of the first command that the text advises."""
    line = next(line for line in text.splitlines() if line.startswith("Next"))
    return shlex.split(line)[2:]


async def test_a_target_has_the_children_of_its_strategies(perdure, tmp_path, caplog):
    (file := tmp_path / "family.py").write_text(FAMILY)
    assert {each.name for each in load_targets([str(file)])} == {"top", "both", "named", "unlisted"}
    assert caplog.messages == [
        "'top' starts runs of 'elsewhere', which is not among these strategies."
    ]
    assert [each.name for each in load_targets([f"{file}:top"])] == ["top"]
    assert len(caplog.messages) == 5
    for target in (str(file), f"{file}:top"):
        assert [each.name for each in load_family(target)] == ["top", "both", "named", "unlisted"]

    drawn = (await perdure("graph", file)).out
    for label in [
        "START (one run at a time for a key)",
        "a (child both)",
        "b (child named, not awaited)",
        "charge (effect, activity Charge#34;Card on billing)",
        "embed (queue gpu)",
        "hear (receive by key)",
    ]:
        assert f'"{label}"' in drawn
    (tmp_path / "old.json").write_text((await perdure("manifest", file)).out)
    assert (await perdure.json("check", file, "--against", tmp_path / "old.json"))["findings"] == []


async def test_events_are_published_listed_and_erased_with_no_worker(cli, project, orders):
    name, key = project.name, "-a\x1b[2J\nb"
    assert "no worker has ever served it" in await cli.refusal("publish", name, "1", PAID)
    first = await cli("publish", orders, "--id", "e\x1b1", "--keep", "2h", "--", key, PAID)
    assert "it is kept until" in first.out and "in 1 h" in first.out
    again = await cli("publish", name, "--id", "e\x1b1", "--", key, "-", stdin=PAID)
    assert "is a duplicate" in again.out and "in 1 h" in again.out
    assert not (await cli.json("publish", name, "2", PAID, "--by", "bob"))["duplicate"]
    assert "cents" in await cli.refusal("publish", name, "2", '{"cents": "many"}')
    assert "1 to 255 characters" in await cli.refusal("publish", name, "k" * 256, PAID)

    async def both_listed():
        return len(await cli.json("events", "--strategy", name)) == 2

    await eventually(both_listed)
    table = (await cli("events", "--strategy", name)).out
    assert len(table.splitlines()) == 3 and "\x1b" not in table + first.out + again.out
    [event] = await cli.json("events", "--strategy", name, "--key", "2")
    assert (event["message"], event["by"], event["status"]) == ({"cents": 4200}, "bob", "kept")
    assert "Erased 1 event" in (await cli("erase", "--strategy", name, "--key", "2")).out
    assert [each["key"] for each in await cli.json("events", "--strategy", name)] == [key]
    for arguments in (
        ["events", "--key", "2"],
        ["erase", "--key", "2"],
        ["erase", "x", "--key", "2"],
    ):
        await cli(*arguments, code=2)


async def test_a_status_advises_the_command_that_moves_the_run_on(cli, client, project, orders):
    run = project.name
    async with Worker(client, load_targets([orders])):
        await cli("start", run, "--id", run, "--input", '{"order_id": "-a key"}')
        await cli(*advised((await cli("wait", run)).out)[:-1], PAID)
        shown = (await cli("wait", run)).out
        [child] = (await cli.json("status", run))["children"]
        assert advised(shown)[:2] == ["approve", child]
        assert ["Parent", run] in map(str.split, (await cli("status", child)).out.splitlines())
        assert "waits for its child" in (await cli("log", run)).out
        redacted = (await cli("log", run, "--redact")).out
        assert child in redacted and "waits for" not in redacted
        await cli(*advised(shown))
        assert (await cli.json("wait", run))["status"] == "completed"
    assert f"started run {child}" in (await cli("rollback", run, "--to", 0, "--dry-run")).out


async def test_start_sends_its_message_once(cli, project):
    start = ("start", project.name, "--id", project.name, "--send")
    await cli(*start, '{"text": "a"}', "--command-id", "1", "--by", "ada")
    await cli(*start, '{"text": "a"}', "--command-id", "1", "--by", "ada")
    queued = (await cli.json(*start, '{"text": "b"}', "--by", "bob"))["queued"]
    assert [(each["message"]["text"], each["by"]) for each in queued] == [
        ("a", "ada"),
        ("b", "bob"),
    ]
    assert "is null" in await cli.refusal(*start, "null")
    await cli(*start, "-", "--input", "-", code=2)


@pytest.mark.slow
async def test_wait_goes_on_while_the_run_ahead_is_working(cli, client, project, bank, monkeypatch):
    monkeypatch.setenv("STRATEGY", project.name)
    [desk] = load_targets([project.write("desk.py", DESK)])
    bank.hold("work")
    async with Worker(client, [desk]):
        first, second = [await client.start(desk, {}) for _ in range(2)]
        await eventually(bank.names, timeout=60)
        await eventually(lambda: is_behind_a_working_run(second))
        assert f"behind run {first.id}" in await cli.refusal("wait", second.id, "--timeout", 0.1)
        waiting = asyncio.create_task(cli.json("wait", second.id))
        bank.release("work")
        assert (await waiting)["status"] == "completed"


@pytest.mark.slow
async def test_run_serves_a_child_and_names_the_command_for_it(cli, project, orders, bank):
    await cli("publish", orders, "A1", PAID)
    first = await project.perdure("run", orders, "--input", ORDER, "--id", project.name, "--json")
    [child] = first.json["children"]
    assert (first.code, first.json["status"], bank.names()) == (0, "waiting", ["pack"])
    assert f"`perdure approve {child} --request" in first.err and "Ship it?" in first.err


@pytest.mark.slow
async def test_at_a_terminal_run_follows_an_event_and_a_childs_question(
    at_terminal,  # noqa: F811
    cli,
    project,
):
    terminal = at_terminal(f"{ORDERS}:order", "--input", ORDER)
    await terminal.shows(f"`perdure publish {project.name} A1 JSON`")
    await cli("publish", project.name, "A1", PAID)
    await terminal.answer("Approve?", "y")
    await terminal.shows('"label": "packed"')
    assert await terminal.exit_code() == 0


@pytest.mark.slow
async def test_run_stays_for_its_turn(cli, project, bank):
    desk = project.write("desk.py", DESK)
    bank.hold("work")
    await cli("start", project.name, "--id", f"{project.name}-1")
    await project.worker(desk)
    await eventually(bank.names, timeout=60)
    process = project.spawn("run", desk)
    await eventually(lambda: f"behind run {project.name}-1" in process.output, timeout=60)
    bank.release("work")
    await eventually(lambda: not process.alive, timeout=60)
    assert '"who": "ada"' in process.output and bank.names() == ["work", "work"]


@pytest.mark.slow
async def test_run_stays_for_a_child_that_its_parent_does_not_wait_for(project, bank):
    source = f"""{HEADER}
top = Strategy(os.environ["STRATEGY"], S)
top.chain(START, top.child("c", one_step(top.name + "-c"), input=lambda s: s, wait=False), END)
"""
    bank.hold("work")
    process = project.spawn("run", project.write("top.py", source))
    await eventually(bank.names, timeout=60)
    await eventually(lambda: "is working" in process.output, timeout=60)
    bank.release("work")
    await eventually(lambda: not process.alive, timeout=60)
    assert '"who": "ada"' in process.output and "not all done" not in process.output


@pytest.mark.slow
async def test_run_fails_with_the_reason_of_a_blocked_child(cli, project, orders, bank):
    project.write("orders.py", Path(ORDERS).read_text().replace(".node\n", ".node(retries=0)\n"))
    await cli("publish", orders, "A1", PAID)
    bank.fail("pack")
    done = await project.perdure("run", orders, "--input", ORDER)
    assert done.code == 1 and f"perdure resume {project.name}-shipping-" in done.err
