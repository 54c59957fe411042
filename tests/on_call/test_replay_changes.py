"""What `replay` finds of ordinary changes to one strategy. The model is a stand-in."""

import json
from collections import Counter
from pathlib import Path

import pytest
import pytest_asyncio

from perdure import InvalidValue
from perdure.testing import Harness, replay
from tests.on_call.orders import desk, place, script, serve


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def recorded():
    """The recordings and the logs of an ordinary order, and of one that was too large."""
    async with Harness(model=script) as harness:
        order = desk()
        runs = [
            await serve(await place(harness, order, n, desks)) for n, desks in ((1, 2), (2, 60))
        ]
        return [(await run.recording(), await run.log()) for run in runs]


def step_of(log, node):
    return next(e.step for e in log if e.node == node and e.kind in ("step", "try"))


@pytest.mark.parametrize(
    ("change", "run", "node", "said"),
    [
        ("price", 0, "lines[1]/price", "cents was 2000, and is now 2200"),
        ("rounding", 0, "add_up", "total was 3000, and is now 2999"),
        ("condition", 0, "classify", "it went to 'review', and now goes to 'charge'"),
        ("guard removed", 0, "classify", "it went to 'review', and now goes to 'charge'"),
        ("check removed", 1, "screen", "It now succeeds, where it raised Fail: Too large."),
        ("prompt", 0, "classify", "The prompt differs in its instructions."),
        ("settings", 0, "classify", "The prompt differs in its model or settings."),
        ("approvers", 0, "review", "would not count, since only bo may decide"),
        ("tool's approval", 0, "helper/tools", "1.needs_approval was true, and is now false"),
        ("message", 0, "address", 'address was "1 Elm St", and is now "1 ELM ST"'),
    ],
)
async def test_a_change_is_found_at_its_step(recorded, change, run, node, said):
    (recording, log), called = recorded[run], Counter()
    found = await replay(desk(change, called=called), recording)
    assert (found.verdict, found.node, found.step) == ("differs", node, step_of(log, node))
    assert said in found.reason
    assert not called


@pytest.mark.parametrize(
    "change", ["", "refactored", "options", "field added", "field renamed", "node renamed"]
)
async def test_a_harmless_change_is_not_reported(recorded, change):
    called = Counter()
    for recording, _ in recorded:
        found = await replay(desk(change, called=called), recording)
        assert (found.verdict, found.reason) == ("same", None)
    assert not called


async def test_a_recording_that_was_saved_in_schema_version_1_still_replays():
    """Users commit such files, so this one is never made again."""
    saved = Path(__file__).parents[1] / "compatibility" / "recording-1.json"
    assert (await replay(desk(), saved)).verdict == "same"
    assert (await replay(desk("message"), saved)).node == "address"


async def test_a_difference_has_both_values(recorded):
    [found] = (await replay(desk("price"), recorded[0][0])).differences
    assert dict(found) == {"what": "state", "field": "cents", "recorded": 2000, "replayed": 2200}


@pytest.mark.parametrize(
    "taken",
    [{"recorded_nodes": ["price"]}, {"recorded_nodes": "lines"}, {"recorded_fields": ["cents"]}],
)
async def test_a_known_change_can_be_taken_from_history(recorded, taken):
    assert (await replay(desk("price"), recorded[0][0], **taken)).verdict == "same"


async def test_one_node_is_rerun_on_its_recorded_state(recorded):
    found = await replay(desk("rounding"), recorded[0][0], node="add_up")
    assert (found.verdict, found.state["total"], found.state["category"]) == ("differs", 2999, "")
    assert (await replay(desk("rounding"), recorded[0][0], node="screen")).verdict == "same"
    assert (await replay(desk("price"), recorded[0][0], node="lines[0]/price")).verdict == "same"


async def test_a_tool_runs_only_if_it_is_named_and_an_effect_never(recorded):
    called = Counter()
    found = await replay(desk(called=called), recorded[0][0], node="stock")
    assert (found.verdict, called) == ("same", {"stock": 1})
    assert (await replay(desk(called=called), recorded[0][0], node="helper")).verdict == "same"
    for effect in ("charge", "refund"):
        with pytest.raises(InvalidValue, match="never runs one"):
            await replay(desk(called=called), recorded[0][0], node=effect)
    assert called == {"stock": 1}


@pytest.mark.parametrize(
    ("asked", "said"),
    [
        ({"node": "prise"}, "has no node 'prise'. There are: add_up, "),
        ({"recorded_fields": ["totl"]}, "No state has a field 'totl'"),
        ({"at": 3}, "go with --node"),
    ],
)
async def test_a_misspelt_name_is_refused(recorded, asked, said):
    with pytest.raises(InvalidValue, match=said):
        await replay(desk(), recorded[0][0], **asked)


async def test_a_file_that_a_formatter_has_rewritten_replays_the_same(recorded, tmp_path):
    text = json.dumps(recorded[0][0], indent=4, sort_keys=True).replace("\n", "\r\n")
    (path := tmp_path / "incident.json").write_bytes(text.encode("utf-16"))
    assert (await replay(desk(), path)).verdict == "same"
    path.write_text(json.dumps(recorded[0][0]).replace("Elm", "Oak"))
    with pytest.raises(InvalidValue, match="recording does not match its checksum"):
        await replay(desk(), path)
    with pytest.raises(InvalidValue, match="cannot be read as a recording"):
        await replay(desk(), tmp_path / "missing.json")
    with pytest.raises(InvalidValue, match="is of the strategy 'order', and the code has only 'x'"):
        await replay(desk(name="x"), recorded[0][0])
