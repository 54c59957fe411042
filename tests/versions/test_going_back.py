"""Undos, rollbacks, forks and imports across versions; pinned runs; and a reverted deploy."""

import time

import pytest

from perdure import RunBlocked
from perdure.testing import Harness
from tests.versions.building import Cents, own, to_cents
from tests.versions.driving import finished, moved, parked, refusal


@pytest.fixture
def first(world):
    return world.graph(1, "lookup", "pay!!", "ask?")


@pytest.fixture
def second(world):
    new = world.graph(2, "lookup", "send!!", "review?", state=Cents, show=["cents"])
    new.migration(from_version=1, nodes={"pay": "send", "ask": "review"})(to_cents)
    return new


async def test_a_renamed_effect_is_undone_by_the_new_code_on_converted_state(
    harness, world, first, second
):
    run = await parked(harness, first)
    await moved(harness, second)
    await run.cancel(undo=True)
    await run.wait()
    assert world.undone == [("send", {"cents": 500})]


@pytest.mark.parametrize("steps, to", [(["ask?"], None), (["pay!", "ask?"], "pay")])
async def test_an_undo_that_is_owed_is_let_go_only_by_declaration(harness, world, first, steps, to):
    run = await parked(harness, first)
    new = world.graph(2, "lookup", *steps)
    assert "nothing in the new graph could undo it" in await refusal(harness, new)
    new.migration(from_version=1, nodes={"pay": to})
    await moved(harness, new)
    await moved(harness, world.graph(3, "lookup", *steps))
    await run.cancel(undo=True)
    assert "Not undone: pay" in (await run.wait()).reason


async def test_an_undo_that_is_owed_cannot_move_to_another_state(harness, world, first):
    await parked(harness, first)
    new = world.graph(2, "lookup", own("sub", world.graph(1, "pay!!", name="sub")), "ask?")
    new.migration(from_version=1, nodes={"pay": "sub/pay"})
    assert "takes another state than the one that it left" in await refusal(harness, new)


@pytest.mark.parametrize("has_moved", [True, False])
async def test_a_rollback_to_a_step_of_the_old_version_goes_on_in_the_new(
    harness, world, first, second, has_moved
):
    run = await parked(harness, first)
    await (moved(harness, second) if has_moved else harness.advance())
    harness.deploy(second)
    assert (await run.rollback("send" if has_moved else "pay")).accepted
    assert await finished(run) == {"cents": 500, "big": False, "trail": ["lookup", "send"]}
    assert world.undone == [("send", {"cents": 500})]


async def test_a_run_that_closed_on_the_old_version_is_reopened_on_the_new(
    harness, world, first, second
):
    run = await parked(harness, first)
    await finished(run)
    harness.deploy(second)
    assert (await run.rollback("pay", keep=["pay"], set={"cents": 1})).accepted
    assert await finished(run) == {"cents": 1, "big": False, "trail": ["lookup", "pay"]}
    assert (world.did, world.undone) == (["lookup", "pay"], [])


async def test_a_rollback_that_cannot_be_migrated_is_refused_before_any_undo(harness, world, first):
    run = await parked(harness, first)
    await moved(harness, world.graph(2, "pay!!", "ask?"))
    verdict = await run.rollback("lookup")
    assert "it stands at 'lookup', and version 2 has no such node" in verdict.reason
    assert (world.undone, (await run.wait()).at) == ([], ["ask"])


async def test_a_fork_from_a_step_of_the_old_version_migrates(harness, world, first, second):
    run = await parked(harness, first)
    await moved(harness, second)
    fork = await run.fork("send", id="fork", keep=["send"])
    await fork.resume()
    assert await finished(fork) == {"cents": 500, "big": False, "trail": ["lookup", "pay"]}
    assert world.did == ["lookup", "pay"]


async def test_a_checkpoint_of_the_old_version_is_imported_where_only_the_new_runs(
    harness, world, first, second
):
    document = await (await parked(harness, first)).export()
    async with Harness(second) as elsewhere:
        run = await elsewhere.import_checkpoint(document, id="copy")
        assert [each.verdict for each in (await elsewhere.check(second)).runs] == ["migrates"]
        await run.resume()
        assert [each.shown for each in (await run.wait()).approvals] == [{"cents": 500}]
        await run.cancel(undo=True)
        await run.wait()
    assert world.undone == [("send", {"cents": 500})]


async def test_a_pinned_run_finishes_on_its_own_version_beside_one_that_moves(
    harness, first, second
):
    pinned = await parked(harness, first, id="pinned", pinned=True)
    free = await parked(harness, first, id="unpinned")
    verdicts = {run.id: run.verdict for run in (await harness.check(first, second)).runs}
    assert verdicts == {"pinned": "current", "unpinned": "migrates"}
    harness.deploy(first, second)
    assert ((await finished(pinned))["amount"], (await finished(free))["cents"]) == (5, 500)


async def test_a_pinned_run_whose_version_is_gone_blocks_until_it_is_unpinned(
    harness, first, second
):
    run = await parked(harness, first, pinned=True)
    assert "pinned to version 1" in await refusal(harness, second)
    harness.deploy(second)
    await run.approve()
    with pytest.raises(RunBlocked, match="perdure migrate --unpin"):
        await run.result()
    assert [each.outcome for each in (await harness.migrate(second)).runs] == ["pinned"]
    assert [each.outcome for each in (await harness.migrate(second, unpin=True)).runs] == ["moved"]
    assert (await run.result())["cents"] == 500


async def test_a_revert_blocks_the_runs_that_moved_until_the_old_graph_gets_a_new_number(
    harness, world, first, second
):
    stayed = await parked(harness, first, id="stayed")
    went = await parked(harness, second, {"cents": 700}, id="went")
    verdicts = {run.id: run.verdict for run in (await harness.check(first)).runs}
    assert verdicts == {"stayed": "current", "went": "blocked"}
    harness.deploy(first)
    await went.approve()
    with pytest.raises(RunBlocked, match="deploy this graph again as version 3"):
        await went.result()

    third = world.graph(3, "lookup", "pay!!", "ask?")
    third.migration(from_version=1, to_version=3)

    @third.migration(from_version=2, nodes={"send": "pay", "review": "ask"})
    def to_dollars(old):
        old["amount"] = old.pop("cents") // 100
        return old

    harness.deploy(third)
    await harness.advance()
    assert ((await went.result())["amount"], (await finished(stayed))["amount"]) == (7, 5)


async def test_a_revert_frees_the_runs_that_the_bad_version_had_blocked(harness, world, first):
    run = await parked(harness, first)
    harness.deploy(world.graph(2, "lookup"))
    await run.approve()
    assert (await run.wait()).status == "blocked"
    harness.deploy(first)
    await harness.advance()
    assert (await run.status()).status == "completed"


async def test_a_run_never_returns_to_a_graph_that_it_left_under_the_same_number(harness, world):
    left, right = world.graph(1, "ask?", "left"), world.graph(1, "ask?", "right")
    run = await parked(harness, left)
    await moved(harness, right)
    assert "Deploy it again as version 2" in await refusal(harness, left)
    harness.deploy(left)
    await run.approve()
    with pytest.raises(RunBlocked, match="a later graph, also numbered 1"):
        await run.result()
    harness.deploy(world.graph(2, "ask?", "left"))
    await harness.advance()
    assert (await run.result())["trail"] == ["left"]


def fussy(world):
    """Its converter takes the state at the approval, and not the one that `pay` left."""
    new = world.graph(2, "send!!", "note", "ask?")
    convert = new.migration(from_version=1, nodes={"pay": "send"})
    convert(lambda old: {**old, "big": old["trail"][1] == "note"})
    return new


async def test_check_warns_of_an_undo_whose_state_cannot_be_converted(harness, world):
    old, new = world.graph(1, "pay!!", "note", "ask?"), fussy(world)
    run, _ = [await parked(harness, old, id=id) for id in ("a", "b")]
    report = await harness.check(new)
    [finding] = report.findings
    assert ({run.verdict for run in report.runs}, report.ok) == ({"migrates"}, True)
    assert (finding.kind, finding.level, finding.version, finding.runs) == ("undo", "warning", 1, 2)
    assert "'send' would block run a and 1 more" in finding.reason
    assert "raised IndexError" in finding.reason

    await moved(harness, new)
    await run.cancel(undo=True)
    assert "raised IndexError" in (await run.wait()).reason
    report = await harness.check(new)
    assert [(f.level, f.runs) for f in report.findings] == [("blocks", 1), ("warning", 1)]
    assert not report.ok

    mended = world.graph(2, "send!!", "note", "ask?")
    mended.migration(from_version=1, nodes={"pay": "send"})
    assert (await harness.check(mended)).findings == []
    harness.deploy(mended)
    await run.resume()
    assert ((await run.wait()).status, world.undone) == ("canceled", [("send", {"amount": 5})])


async def test_check_warns_when_a_converter_that_an_undo_needs_was_deleted(
    harness, world, first, second
):
    await parked(harness, first)
    await moved(harness, second)
    assert (await harness.check(second)).findings == []
    bare = world.graph(2, "lookup", "send!!", "review?", state=Cents, show=["cents"])
    report = await harness.check(bare)
    assert [run.verdict for run in report.runs] == ["current"]
    assert "Convert it in @order.migration(from_version=1)" in report.findings[0].reason


async def test_check_fails_on_a_kept_outcome_that_cannot_be_converted(harness, world):
    run = await parked(harness, world.graph(1, "ask?", "note", "pay!", "again?"))
    await run.approve()
    await run.wait()
    await run.rollback("ask", keep=["pay"])
    await run.wait()
    new = world.graph(2, "ask?", "note", "pay!", "again?")
    new.migration(from_version=1)(lambda old: None if old["trail"] == ["note"] else old)
    report = await harness.check(new)
    assert ([run.verdict for run in report.runs], report.ok) == (["migrates"], False)
    assert "'pay' will block" in report.findings[0].reason


async def test_check_does_not_try_the_state_of_an_undo_that_is_let_go(harness, world):
    await parked(harness, world.graph(1, "pay!!", "note", "ask?"))
    new = world.graph(2, "pay!", "note", "ask?")
    convert = new.migration(from_version=1, nodes={"pay": "pay"})
    convert(lambda old: old if "note" in old["trail"] else None)
    assert (await harness.check(new)).findings == []


async def test_a_converter_that_hangs_on_the_state_of_an_undo_blocks_that_undo(harness, world):
    run = await parked(harness, world.graph(1, "pay!!", "note", "ask?"))
    new = world.graph(2, "pay!!", "note", "ask?")

    @new.migration(from_version=1)
    def convert(old):
        while "note" not in old["trail"]:
            time.sleep(0.01)
        return old

    await moved(harness, new)
    harness._services.migration_timeout = 0.2
    harness.deploy(new)
    await run.cancel(undo=True)
    status = await run.wait()
    assert (status.status, world.undone) == ("blocked", [])
    assert "did not finish in 0.2 s" in status.reason
