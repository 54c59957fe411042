"""Each mistake gets a short message with its cause. A traceback would fail these tests."""

import socket
from contextlib import suppress
from pathlib import Path

import pytest
from temporalio.service import RPCError

from tests.agents.providers import OpenAIChat
from tests.cli.conftest import SHOP
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("{order_id: 1}", "--input is not valid JSON: Expecting property name"),
        ('{"order_id": NaN}', "it has NaN"),
        ("[" * 100_000, "nested at most"),
        (r'{"order_id": "\ud83d"}', r"--input is not valid Unicode: it has the lone surrogate"),
        ("[]", "must be a JSON object"),
        ("@absent.json", "Cannot read absent.json"),
        ("{}", "order_id"),
        ('{"order_id": "A1", "amuont": 1}', "amuont"),
    ],
    ids=lambda value: value[:24],
)
async def test_bad_input_is_refused_before_any_server_starts(perdure, monkeypatch, given, cause):
    monkeypatch.setenv("STRATEGY", "refund")
    message = await perdure.refusal("run", SHOP, "--input", given)
    assert cause in message and len(message) < 300
    assert not Path(".perdure").exists()


@pytest.mark.parametrize(
    "arguments",
    [
        ["start", "s", "--input", r'{"\udc00": 1}'],
        ["start", "s", "--input", '{"a": "\ud800"}'],
        ["start", "s", "--input", "@bad.json"],
        ["send", "r", r'["\ud83d"]'],
        ["approve", "r", "--answer", r'"\ud83d"'],
        ["approve", "r", "--edit", "@bad.json"],
        ["fork", "r", "--to", "1", "--id", "f", "--set", "@bad.json"],
        ["import", "bad.json", "--id", "r"],
        # Python reads an argument's bytes that are not UTF-8 as lone surrogates.
        ["start", "caf\udce9"],
        ["reject", "r", "--comment", "caf\udce9"],
        ["list", "--strategy", "caf\udce9"],
        ["rollback", "r", "--to", "1", "--keep", "caf\udce9"],
        ["memory", "forget", "--concept", "caf\udce9"],
    ],
    ids=ascii,
)
async def test_a_lone_surrogate_is_refused_before_any_server_starts(perdure, arguments):
    Path("bad.json").write_text(r'{"a": [{"b": "\ud83d"}]}')
    assert "lone surrogate \\ud" in await perdure.refusal(*arguments)
    assert not Path(".perdure").exists()


async def test_input_that_a_worker_finds_invalid_fails_the_run(cli, project, worker):
    await cli("start", project.name, "--id", project.name, "--input", '{"order_id": "A", "x": 1}')
    status = await cli.json("wait", project.name)
    assert status["status"] == "failed" and "'x'" in status["reason"]
    assert "another input" in await cli.refusal("start", project.name, "--id", project.name)


async def test_an_unknown_run_is_named(cli):
    for name in ("status", "wait", "log", "state", "approve", "pause", "cancel", "export"):
        message = await cli.refusal(name, "no-such-run")
        assert "no-such-run" in message and message.count("\n") == 1


async def test_an_unreachable_server_is_named(perdure, monkeypatch):
    with socket.socket() as ours:  # Bound and not listening, so that nothing else can answer.
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        monkeypatch.setenv("TEMPORAL_ADDRESS", address)
        assert f"Cannot reach Temporal at {address}" in await perdure.refusal("list")
        assert "To mend: server" in await perdure.refusal("doctor")


@pytest.mark.parametrize(
    "arguments",
    [["status"], ["list", "--status", "lost"], ["budget", "r"], ["budget", "r", "--cost", "nan"]],
    ids=" ".join,
)
async def test_wrong_usage_exits_with_2(perdure, arguments):
    assert "Usage:" in (await perdure(*arguments, code=2)).err


@pytest.fixture
async def no_open_runs(client):
    """The doctor looks at every open run of the server, and other tests have left some."""

    async def ended():
        found = [w async for w in client.temporal.list_workflows("ExecutionStatus = 'Running'")]
        for workflow in found:
            with suppress(RPCError):
                await client.temporal.get_workflow_handle(workflow.id).terminate()
        return not found

    await eventually(ended)


@pytest.mark.usefixtures("no_open_runs")
async def test_the_doctor_names_each_fault_and_no_secret(cli, project, monkeypatch):
    await cli("start", project.name)
    healthy = await cli.json("doctor")
    results = {each["check"]: each["result"] for each in healthy["checks"]}
    assert healthy["ok"] and results["model"] == "warning"
    assert {results[name] for name in ("binary", "server", "search attributes", "store")} == {"ok"}

    monkeypatch.setenv("PERDURE_KEYS", "SECRET")
    monkeypatch.setenv("PERDURE_STORE", "mystery://user:SECRET@")
    monkeypatch.setenv("OPENAI_BASE_URL", "SECRET")
    sick = await cli("doctor", code=1)
    assert "To mend: store, keys, model" in sick.err and "SECRET" not in sick.out
    assert "perdure keygen" in sick.out


DESK = """
from perdure import END, START, Model, Strategy
from tests.agents.scripts import Chat

CHOICES = {"cheap": Model("chosen")}
inner, desk = Strategy("inner", Chat), Strategy("desk", Chat)
inner.chain(START, inner.agent("a", model=Model("nested", fallback="spare")), END)
ask = desk.agent("b", model=lambda chat: CHOICES["cheap"])
desk.chain(START, desk.subgraph("inner", inner), ask, END)
"""


@pytest.mark.usefixtures("no_open_runs")
async def test_the_doctor_looks_up_the_models_of_a_target(cli, project, monkeypatch):
    with OpenAIChat(str, models=["nested", "chosen", "given"]) as standin:
        for name, value in standin.env.items():
            monkeypatch.setenv(name, value)
        found = await cli.json("doctor", project.write("desk.py", DESK), "--model", "given")
    results = {c["check"]: c["result"] for c in found["checks"] if c["check"].startswith("model ")}
    known = {f"model {name}": "ok" for name in ("nested", "chosen", "given")}
    assert results == {**known, "model spare": "warning"}


async def test_a_bad_byte_in_a_repeatable_option_is_shown_by_itself(perdure):
    message = await perdure.refusal("rollback", "r", "--to", "0", "--keep", "a\udcff")
    assert "The argument 'a" in message
