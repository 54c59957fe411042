"""The incident of docs/on-call.md, with the real command, a real Temporal and a real worker."""

import json
import re
import subprocess

import pytest

from tests.cli.conftest import cli, perdure
from tests.conftest import ROOT
from tests.support.manual import python_of
from tests.support.processes import PERDURE
from tests.support.waiting import eventually

__all__ = ["cli", "perdure"]

CARRIER = """
from tests.support.bank import call

class carrier:
    def book(number, reference):
        call("book", number=number)
        if number == 1000:
            raise TimeoutError("no answer")
"""


@pytest.mark.slow
async def test_the_page_leads_from_the_alert_to_the_last_run(cli, project, bank, client, tmp_path):
    [code], name = python_of("docs/on-call.md"), project.name
    code = code.replace('Strategy("order"', f'Strategy("{name}"') + CARRIER
    (shop := tmp_path / "shop.py").write_text(code)
    mend = 'state.quote.get("total") or state.quote["sum"]'
    (fixed := tmp_path / "fixed.py").write_text(code.replace('state.quote["total"]', mend))
    worker, only = await project.worker(shop, "--heartbeat-timeout", 30), ("--strategy", name)
    for number, key in {990: "total", 1000: "total", 1001: "sum", 1002: "sum"}.items():
        given = json.dumps({"number": number, "quote": {key: 4200}})
        await cli(
            "start", name, "--input", given, "--id", f"{name}-{number}", "--label", f"t={name}"
        )
        await client.run(f"{name}-{number}").wait()

    async def causes(*counts):
        async def found():
            listed = (await cli.json("causes", *only))["causes"]
            return [each["runs"] for each in listed] == [*counts] and [listed]

        return (await eventually(found))[0]

    priced, shipped = await causes(2, 1)
    assert (priced["node"], priced["summary"]) == ("price", "KeyError: 'total'")
    assert shipped["summary"] in (ROOT / "docs/on-call.md").read_text()
    listed = await cli("list", "--label", "order=1002", "--label", f"t={name}")
    assert re.findall(rf"{name}-\d+", listed.out) == [f"{name}-1002"] and priced["id"] in listed.out
    for command in ("status", "log"):
        assert 'state.cents = state.quote["total"]' in (await cli(command, f"{name}-1002")).out
    assert "state.cents" not in (await cli("log", f"{name}-1002", "--redact")).out

    replayed = await cli("replay", fixed, "--last", 50, code=1)
    assert replayed.err.startswith("Plain nodes run here, and may read the world: price.")
    assert "It now succeeds, where it raised KeyError: 'total'." in replayed.out
    assert "4 runs: 2 same, 2 differs." in replayed.out and len(bank.calls()) == 2
    (tmp_path / "tests").mkdir()
    for number, saved in ((1002, "tests/order-1004.json"), (990, "tests/order-0990.json")):
        (tmp_path / saved).write_text((await cli("export", f"{name}-{number}", "--recording")).out)
    exec(
        compile(fixed.read_text() + python_of("docs/replay.md")[0], "replay.md", "exec"), page := {}
    )
    await page["test_a_quote_may_call_its_total_sum"]()
    await page["test_an_ordinary_order_goes_as_it_did"]()

    await worker.stop()
    await project.worker(fixed, "--heartbeat-timeout", 30)
    group = ("resume", "--all", "--cause", priced["id"])
    assert "give --yes" in await cli.refusal(*group)
    assert (await cli(*group, "--dry-run")).out.endswith("2 would be resumed.\n")
    assert (await cli(*group, "--yes")).out.endswith("2 resumed.\n")
    await causes(1)
    assert "1 left for a person." in (await cli("resume", "--all", *only, "--yes", code=1)).out
    await cli("resolve", f"{name}-1000", "--done")
    await causes()
    await eventually(lambda: len(bank.calls()) == 4)
    assert sorted(each["number"] for each in bank.calls()) == [990, 1000, 1001, 1002]
    usage = await cli.json("usage", "--by", "label:t", "--since", "1h", *only)
    assert [(each["name"], each["runs"]) for each in usage["groups"]] == [(name, 4)]

    command = [
        *PERDURE,
        "replay",
        fixed,
        "--file",
        "tests/order-1004.json",
        "--node",
        "price",
        "--pdb",
    ]
    debugged = subprocess.run(
        command, input="p state.quote\nc\n", env=project.env, capture_output=True, text=True
    )
    assert "price()" in debugged.stderr and "{'sum': 4200}" in debugged.stderr
    assert '"cents": 4200' in debugged.stdout
    left = subprocess.run(command, input="q\n", env=project.env, capture_output=True, text=True)
    assert (left.returncode, left.stdout) == (1, "") and "Traceback" not in left.stderr


async def test_wrong_usage_is_refused_before_any_server_is_asked(perdure):
    for words in (
        ["resume"],
        ["cancel", "r1", "--all"],
        ["cancel", "r1", "--dry-run"],
        ["pause", "--cause", "c"],
        ["pause", "--all", "--command-id", "c"],
        ["cancel", "--all", "--yes", "--label", "tenant"],
        ["list", "--label", "a=1", "--label", "a=2"],
        ["usage", "--since", "yesterday"],
        ["replay", "app.py", "--id", "r1", "--last", "3"],
    ):
        await perdure(*words, code=2)
