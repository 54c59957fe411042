"""`check` and a worker see all that a run holds, whether or not the version number was raised."""

from typing import Annotated

import pytest
from pydantic import BaseModel, BeforeValidator, Field, Json, PlainSerializer, create_model

from perdure import END, START, Strategy
from tests.agents.test_arguments import Chat, desk, paying
from tests.strategies.models import Action, Colour
from tests.versions.test_any_retyping import Charge, Extended, Refund, Renumbered, Swapped

ANY_NUMBER = pytest.mark.parametrize("version", [1, 2])


class Empty(BaseModel):
    pass


def holding(kind, name="State"):
    return create_model(name, action=(kind, ...))


async def blocks(harness, run, new, *words):
    """`check` says so, a worker agrees, and the run goes on under its old graph."""
    [checked] = (await harness.check(new)).runs
    assert checked.verdict == "blocked"
    assert all(word in checked.reason for word in words), checked.reason
    harness.deploy(new)
    await run.resume()
    status = await run.wait()
    assert (status.status, status.reason, status.version) == ("blocked", checked.reason, 1)


async def paused(harness, strategy, state):
    run = await harness.start(strategy, state)
    await run.wait()
    await run.pause()
    return run


def listening(version, note, heard):
    strategy = Strategy("s", Empty, version=version)
    hear = strategy.receive(note, name="hear")(lambda state, message: heard.append(message))
    strategy.chain(START, hear, END)
    return strategy


@ANY_NUMBER
@pytest.mark.parametrize(
    ("note", "words"),
    [
        (holding(Renumbered, "Note"), "field 'action' is CHARGE, and would be REFUND"),
        (create_model("Note", verb=(str, ...)), "not a valid Note"),
    ],
)
async def test_a_queued_message(harness, version, note, words):
    heard, old = [], holding(Action, "Note")
    run = await paused(harness, listening(1, old, heard), Empty())
    await run.send({"action": 1})
    await blocks(harness, run, listening(version, note, heard), "waits for 'hear'", words)

    harness.deploy(listening(version, old | note, heard))
    await harness.advance()
    await run.result()
    assert heard == [old(action=Action.CHARGE)]


@ANY_NUMBER
async def test_a_message_that_still_means_the_same_is_delivered(harness, version):
    heard = []
    run = await paused(harness, listening(1, holding(Action, "Note"), heard), Empty())
    await run.send({"action": 1})
    harness.deploy(new := listening(version, holding(Extended, "Note"), heard))
    assert (await harness.check(new)).ok
    await run.resume()
    await run.result()
    assert [note.action.name for note in heard] == ["CHARGE"]


def asking(version, state, **options):
    strategy = Strategy("s", state, version=version)
    ok = strategy.approval("ok", question="Go on?", **options)
    strategy.chain(START, ok, strategy.approval("last", question="Sure?"), END)
    return strategy


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (Action | None, Renumbered | None, "is REFUND, and would be CHARGE"),
        (int | None, Annotated[int, Field(lt=2)] | None, "no longer fits"),
    ],
)
async def test_a_pending_edit(harness, old, new, words):
    run = await paused(harness, asking(1, holding(old), editable="action"), {"action": None})
    assert (await run.approve(edit={"action": 2})).outcome == "pending"
    changed = asking(2, holding(new), editable="action")
    await blocks(harness, run, changed, "an edit that waits at 'ok'", words)

    changed.migration(from_version=1, ask_again=["ok"])
    harness.deploy(changed)
    await harness.advance()
    status = await run.wait()
    assert (status.at, status.approvals[0].pending) == (["ok"], [])


@ANY_NUMBER
async def test_a_pending_answer(harness, version):
    run = await paused(harness, asking(1, Empty, answer=Action), Empty())
    assert (await run.approve(answer=1)).outcome == "pending"
    new = asking(version, Empty, answer=Renumbered)
    await blocks(harness, run, new, "an answer that waits at 'ok'", "would be REFUND")


@ANY_NUMBER
async def test_an_answer_that_later_nodes_are_given(harness, version):
    run = await harness.start(asking(1, Empty, answer=Action), Empty())
    await run.wait()
    await run.approve(answer=1)
    await run.wait()
    await run.pause()
    await run.approve()
    await blocks(harness, run, asking(version, Empty, answer=Renumbered), "given at 'ok'")


@ANY_NUMBER
async def test_an_open_tool_call(harness, version):
    paid = []
    run = await paused(harness, desk(harness, paying(Action, paid), {"cents": 1}), Chat())
    await run.approve()
    new = desk(harness, paying(Renumbered, paid), {}, version)
    await blocks(harness, run, new, "an open call of 'a/tools/pay'", "would be REFUND")
    assert paid == []


@ANY_NUMBER
async def test_a_tool_call_that_no_longer_fits_is_warned_of_and_the_model_is_told(harness, version):
    paid = []
    run = await paused(harness, desk(harness, paying(int, paid), {"cents": 500}), Chat())
    await run.approve()
    harness.deploy(new := desk(harness, paying(Annotated[int, Field(le=9)], paid), {}, version))
    [finding] = (await harness.check(new)).findings
    assert (finding.level, finding.runs) == ("warning", 1)
    assert "'a/tools/pay' will not run" in finding.reason and "field 'cents'" in finding.reason
    await run.resume()
    assert "not valid" in (await run.result()).messages[-1].text
    assert paid == []


@ANY_NUMBER
async def test_the_state_that_an_undo_is_given(harness, version):
    undone = []

    def build(version, kind):
        strategy = Strategy("s", holding(kind | None), version=version)
        pay = strategy.effect(name="pay", undo=undone.append)(lambda state: None)
        clear = strategy.node(name="clear")(lambda state: setattr(state, "action", None))
        strategy.chain(START, pay, clear, strategy.approval("ok", question="Go on?"), END)
        return strategy

    run = await harness.start(build(1, Action), {"action": 1})
    await run.wait()
    harness.deploy(new := build(version, Renumbered))
    [finding] = [each for each in (await harness.check(new)).findings if each.kind == "undo"]
    assert "is CHARGE, and would be REFUND" in finding.reason
    await run.cancel(undo=True)
    status = await run.wait()
    assert (status.status, undone) == ("blocked", [])
    assert "is CHARGE, and would be REFUND" in status.reason


async def test_a_node_that_now_reads_the_outer_state_is_given_it(harness):
    seen = []

    def build(outer):
        strategy, item = Strategy("s", holding(int)), Strategy("item", Empty)
        look = item.node(name="look", outer=outer)(lambda state, ctx: seen.append(ctx.outer.action))
        item.chain(START, item.sleep("nap", 60), look, END)
        strategy.chain(START, strategy.map("each", item, over=lambda state: [Empty()]), END)
        return strategy

    run = await harness.start(build(outer=False), {"action": 7})
    await harness.advance(1)
    harness.deploy(build(outer=True))
    await run.result()
    assert seen == [7]


async def test_a_change_that_may_be_meant_moves_with_a_warning_by_name(harness):
    run = await harness.start(asking(1, holding(list[str])), {"action": ["b", "a"]})
    await run.wait()
    report = await harness.check(new := asking(2, holding(set[str])))
    assert report.ok
    assert "Field 'action' would lose the order of its items." in [
        f.reason for f in report.findings
    ]
    harness.deploy(new)
    await harness.migrate(new)
    assert "warns that field 'action'" in (await run.log())[-1].summary


async def test_migrate_brings_an_open_request_under_the_rule_that_is_deployed(harness):
    run = await harness.start(asking(1, Empty, approvers=["intern"]), Empty())
    await run.wait()
    harness.deploy(new := asking(1, Empty, approvers=["cfo"]))
    [checked] = (await harness.check(new)).runs
    assert (checked.verdict, checked.reason) == ("current", "has a new rule for its request at ok")
    assert [each.outcome for each in (await harness.migrate(new)).runs] == ["moved"]
    assert (await run.wait()).approvals[0].approvers == ["cfo"]


DOLLARS = Annotated[
    int, BeforeValidator(lambda dollars: round(dollars * 100)), PlainSerializer(lambda c: c / 100)
]


@pytest.mark.parametrize(
    ("version", "old", "new", "value", "words"),
    [
        (1, Colour, Swapped, "red", "is RED, and would be BLUE"),
        (1, Charge | Refund, Refund | Charge, {"cents": 5}, "is a Charge, and would be a Refund"),
        (2, Charge | Refund, Refund, {"cents": 5}, "is a Charge, and would be a Refund"),
        (2, DOLLARS, int, 2, "was written by a serializer that is gone"),
        (2, str, Json, "12", "would be decoded in another way"),
    ],
)
async def test_a_state_whose_json_would_stay_and_whose_meaning_would_not(
    harness, version, old, new, value, words
):
    run = await paused(harness, asking(1, holding(old)), {"action": value})
    await run.approve()
    await blocks(harness, run, asking(version, holding(new)), f"field 'action' {words}")


@pytest.mark.parametrize(("convert", "moves"), [(dict, False), (lambda old: {"action": 2}, True)])
async def test_a_converter_must_see_to_a_renumbered_enum(harness, convert, moves):
    await (await harness.start(asking(1, holding(Action)), {"action": 1})).wait()
    new = asking(2, holding(Renumbered))
    new.migration(from_version=1)(lambda old: convert(old))
    assert (await harness.check(new)).ok == moves


async def test_a_queued_instance_is_not_taken_for_another_class_of_its_union(harness):
    run = await paused(harness, listening(1, Charge | Refund, []), Empty())
    await run.send(Refund(cents=5))
    new = listening(1, Charge | create_model("Credit", cents=int), [])
    await blocks(harness, run, new, "is a Refund, and would be a Charge")
