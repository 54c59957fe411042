"""What the simulation has found, each in its shortest form. Its seeds shift as it grows."""

import pytest
from pydantic import BaseModel

from perdure import END, START, Strategy
from perdure.testing import Harness, migrate_everywhere
from perdure_activities import effects
from perdure_protocol import limits
from perdure_workflows.runs import commanding
from perdure_workflows.runs.streaming import follow
from tests.support.shop import Order, shop
from tests.workflows.helpers import statuses, upgrade_workers, write_format


class Words(BaseModel):
    said: list[str] = []


def saying(graph, word):
    graph.node(name=word)(lambda words: words.said.append(word))
    return word


async def paid(harness, world):
    run = await harness.start(shop("shop", world), Order())
    await run.wait()
    await run.approve()
    await run.wait()
    return run


async def test_no_rollback_counts_on_an_effect_that_a_cancel_undid():
    async with Harness() as harness:
        run = await paid(harness, world := [])
        await run.cancel(undo=True)
        await run.wait()
        assert "--to pay" in (await run.rollback(2)).reason
        assert (await run.rollback("pay")).accepted
        assert (await run.wait()).approvals and world == [100, -100]


async def test_a_rollback_to_the_end_of_a_canceled_run_does_not_complete_it():
    async with Harness() as harness:
        run = await harness.start(shop("shop", []), Order())
        await run.wait()
        await run.cancel(undo=True)
        assert "had ended" in (await run.rollback((await run.wait()).step)).reason


async def test_a_run_whose_effects_a_cancel_undid_is_not_called_completed():
    async with Harness() as harness:
        run = await paid(harness, world := [])
        await run.send({"text": "thanks"})
        await run.result()
        workers, harness._workers = harness._workers, {}
        assert (await run.rollback("listen")).outcome == "pending"
        await run.cancel(undo=True)
        harness._workers = workers
        assert (await run.wait()).status == "canceled" and world == [100, -100]


async def test_a_paused_run_whose_edit_waits_past_the_deadline_says_that_it_is_paused():
    async with Harness() as harness:
        run = await harness.start(shop("shop", [], expires=60), Order())
        await run.wait()
        await run.pause()
        await run.approve(edit={"cents": 1})
        await harness.advance(120)
        assert (await run.status()).status == "paused"


def nested(version):
    outer, inner = Strategy("outer", Words, version=version), Strategy("inner", Words)
    inner.chain(START, inner.parallel("both", saying(inner, "a"), saying(inner, "b")), END)
    block = outer.subgraph(
        "block", inner, input=lambda _: Words(), output=lambda s, end: s.said.extend(end.said)
    )
    outer.chain(START, block, END)
    return outer


async def test_a_migration_inside_a_subgraph_keeps_its_output():
    async def scenario(harness):
        return await (await harness.start(nested(1), Words())).result()

    assert (await migrate_everywhere(scenario, to=nested(2))).outcome.said == ["a", "b"]


async def test_a_parallel_block_migrates_before_its_branches_have_begun(monkeypatch):
    monkeypatch.setattr(limits, "RIDER_BYTES", 0)  # So that the run can pause between two entries.
    async with Harness() as harness:
        run = await harness.start(nested(1), Words())
        async for log, _ in follow(run._reader()):
            if any(entry.node == "block" for entry in log):
                break
        await run.pause()
        assert (await run.wait()).at == ["block/both"]
        harness.deploy(new := nested(2))
        fingerprint = harness._program(new).manifest.fingerprint
        await commanding.command(
            run._connection, run.id, "migrate", version=2, fingerprint=fingerprint
        )
        assert (await run.wait()).version == 2
        await run.resume()
        assert (await run.result()).said == ["a", "b"]


async def test_an_undo_in_doubt_is_not_forgotten_by_a_cancel():
    async with Harness() as harness:
        run = await paid(harness, world := [])
        harness.crash(at="pay")
        await run.rollback("pay")
        assert (await run.wait()).status == "blocked"
        await run.cancel()
        await run.wait()
        assert [effect.status for effect in await run.effects()] == ["unknown"]
        assert "is not known" in (await run.rollback(START)).reason
        assert world == [100, -100]


async def test_a_rollback_to_the_step_that_closed_a_run_sees_the_effect_it_left_in_doubt():
    both = Strategy("both", Words)

    @both.effect(idempotent=True)
    def lost(words):
        raise OSError("no answer")

    landed = both.effect(name="landed")(lambda words: None)
    both.chain(START, both.parallel("pair", lost, landed), END)
    async with Harness() as harness:
        run = await harness.start(both, Words())
        async for log, _ in follow(run._reader()):
            if any(entry.kind == "try" for entry in log):
                break
        await run.cancel()
        verdict = await run.rollback((await run.wait()).step)
        assert "'pair/lost' is not known" in (verdict.reason or "")


async def test_an_effect_kept_in_nested_maps_is_not_offered_to_another_outer_item():
    sent = []
    letter, town, land = (Strategy(name, Words) for name in ("letter", "town", "land"))
    post = letter.effect(name="post")(lambda words: sent.append(words.said))
    letter.chain(START, letter.approval("ok", question="Send?"), post, END)
    for graph, body in ((town, letter), (land, town)):
        each = graph.map(
            "each",
            body,
            over=lambda words: [Words(said=[*words.said, word]) for word in "ab"],
            into=lambda words, results: None,
        )
        graph.chain(START, each, END)

    async def approve(run, path):
        [request] = [each for each in (await run.wait()).approvals if each.node == path]
        await run.approve(request.id)
        return await run.wait()

    async with Harness() as harness:
        run = await harness.start(land, Words())
        await approve(run, "each[1]/each[1]/ok")
        assert (await run.rollback(0, keep=["each/each/post"])).accepted
        assert (await approve(run, "each[0]/each[1]/ok")).status == "waiting"
        await approve(run, "each[1]/each[1]/ok")
    assert sent == [["b", "b"], ["a", "b"]]


@pytest.mark.parametrize(("format", "then"), [(1, 1), (1, 2), (2, 2)])
async def test_an_import_does_no_effect_whose_approval_was_yet_to_be_checked(format, then):
    paid, strategy = [], Strategy("raise", Order)
    ok = strategy.approval("ok", question="Pay?", show=["cents"])
    bump = strategy.node(name="bump")(lambda order: setattr(order, "cents", 9000))
    pay = strategy.effect(name="pay", idempotent=True)(lambda order: paid.append(order.cents))
    strategy.chain(START, ok, bump, pay, END)
    async with Harness() as harness:
        write_format(harness, format)
        run = await harness.start(strategy, Order())
        await run.wait()
        await run.approve()
        async for log, _ in follow(run._reader()):
            if any(entry.kind == "effect" for entry in log):
                break
        checkpoint = await run.export()
    async with Harness() as harness:
        write_format(harness, then)
        harness.deploy(strategy)
        if then > format:
            upgrade_workers(harness)
        copy = await harness.import_checkpoint(checkpoint, id="copy")
        await copy.resume()
        assert (await copy.wait()).unresolved and not paid
        await copy.resolve(done=False)
        assert (await copy.wait()).approvals[0].shown == {"cents": 9000} and not paid


async def test_our_own_fault_does_not_hide_that_an_undo_of_format_1_raised(monkeypatch):
    calls, strategy = [], Strategy("refund", Order)

    def refund(order):
        calls.append(order.cents)
        raise OSError("no answer")

    strategy.chain(START, strategy.effect(name="pay", undo=refund)(lambda order: None), END)
    monkeypatch.setattr(effects, "printable", lambda error: 1 / 0)
    async with Harness() as harness:
        write_format(harness, 1)
        run = await harness.start(strategy, Order())
        await run.result()
        await run.rollback(START)
        assert (await run.wait()).status == "blocked"
        await run.cancel()
        await run.wait()
        assert (calls, await statuses(run)) == ([100], ["unknown"])


class Batch(BaseModel):
    items: list[Words] = []


def paying_each(name, version):
    one = Strategy("one", Words)
    one.effect(name="pay", idempotent=True)(
        lambda words: words.said.append(f"paid {words.said[0]}")
    )
    one.chain(START, "pay", END)
    batch = Strategy("batch", Batch, version=version)
    batch.map(name, one, over=lambda s: s.items, into=lambda s, done: setattr(s, "items", done))
    batch.chain(START, name, END)
    if version == 2:
        batch.migration(from_version=1, nodes={"all": name})
    return batch


@pytest.mark.parametrize("renamed", [False, True])
async def test_a_changed_item_is_asked_about_the_outcome_that_was_kept_in_its_own_place(renamed):
    async with Harness() as harness:
        harness.crash("all[0]/pay")  # So that the second item is done first.
        items = [Words(said=["a"]), Words(said=["b"])]
        run = await harness.start(paying_each("all", 1), Batch(items=items))
        await run.result()
        if renamed:
            harness.deploy(paying_each("each", 2))
        changed = {"items": [{"said": ["A"]}, {"said": ["B"]}]}
        await run.rollback("all", set=changed, keep=["pay"])
        for each in (await run.wait()).unresolved:
            await run.resolve(done=True, effect=each.node)
        assert [item.said for item in (await run.result()).items] == [
            ["A", "paid a"],
            ["B", "paid b"],
        ]
