"""A rollback keeps an effect's outcome for that node. A new graph may lead to another instead."""

from tests.versions.building import BIG, built
from tests.versions.driving import finished, moved, parked, reason, refusal

PAID = "START ask? pay! close? END"
RENAMED = "START ask? refund! close? END"


async def paid(harness, world):
    run = await parked(harness, built(world, 1, PAID))
    await run.approve()
    await run.wait()
    return run


async def kept(harness, world):
    run = await paid(harness, world)
    await run.rollback(0, keep=["pay"])
    await run.wait()
    return run


async def test_no_new_effect_takes_the_place_of_a_kept_one(harness, world):
    run = await kept(harness, world)
    assert await reason(harness, built(world, 2, "START ask? pay! tell! close? END")) == ""
    harness.deploy(built(world, 2, RENAMED))
    await run.approve()
    assert "a rollback keeps effect 'pay'" in (await run.wait()).reason
    await moved(harness, built(world, 2, RENAMED, nodes={"pay": "refund"}))
    await finished(run)
    assert world.did == ["pay"]


async def test_a_rollback_does_not_keep_an_effect_whose_new_name_is_unknown(harness, world):
    run = await paid(harness, world)
    await moved(harness, built(world, 2, RENAMED, skip=["refund"]))
    verdict = await run.rollback(0, keep=["pay"])
    assert verdict.outcome == "refused" and "'refund' may act in its place" in verdict.reason


async def test_check_warns_of_one_on_another_route_unless_it_is_listed(harness, world):
    await kept(harness, world)
    paths = PAID, ("ask bank! close", BIG)
    risk = "keeps effect 'pay', and 'bank' may act in its place"
    assert risk in await reason(harness, built(world, 2, *paths))
    assert risk not in await reason(harness, built(world, 2, *paths, catch_up=["bank"]))


async def test_one_in_another_place_is_only_warned_of(harness, world):
    run = await kept(harness, world)
    new = built(world, 2, "START ask? close? tell! END")
    assert "keeps effect 'pay', and 'tell' may act in its place" in await reason(harness, new)
    await moved(harness, new)
    assert (await run.wait()).at == ["ask"]


async def test_one_that_the_run_cannot_come_to_does_not_count(harness, world):
    await kept(harness, world)
    new = built(world, 2, "START book! ask? close? END", skip=["book"])
    assert await reason(harness, new) == "skips book"


async def test_a_kept_effect_that_was_dropped_holds_up_no_later_version(harness, world):
    await kept(harness, world)
    await moved(harness, built(world, 2, "START ask? close? END", nodes={"pay": None}))
    assert await reason(harness, built(world, 3, RENAMED, nodes={"pay": None})) == ""


async def test_a_mapping_function_that_fails_leaves_the_kept_effect_unmapped(harness, world):
    await kept(harness, world)
    nodes = {"pay": lambda old: old["trail"][0]}
    assert await reason(harness, built(world, 2, PAID, nodes=nodes)) == ""
    assert "keeps effect 'pay'" in await refusal(harness, built(world, 2, RENAMED, nodes=nodes))
