"""Child runs on a real Temporal, with real workers that are killed."""

import asyncio
from pathlib import Path

import pytest

import perdure
from tests.application.orders import listed, strategies_in
from tests.runs.test_resets import reset, tasks_of
from tests.support.waiting import eventually

APP = Path(__file__).parent / "apps" / "family.py"


async def child_at_approval(client, name):
    parent = await client.start(name, {"order_id": "1", "customer": "careful"}, priority=1)
    [id] = (await parent.wait(timeout=30)).children
    return parent, client.run(id)


@pytest.mark.parametrize("moment", ["after the start", pytest.param("all", marks=pytest.mark.slow)])
async def test_a_parent_that_is_killed_starts_one_child(moment, project, client, bank):
    parent = await client.start(project.name, {"order_id": "1"})
    result = asyncio.create_task(parent.result())
    while not result.done():
        worker = project.spawn("worker", APP, env={"KILL_AT": moment})
        await eventually(lambda worker=worker: result.done() or not worker.alive, timeout=90)
    kills = [name for name in bank.names() if name.startswith(("before", "after"))]
    assert "after the start" in kills and len(kills) >= (1 if moment != "all" else 12)
    [booking] = bank.done("book")
    assert result.result()["seen"] == [booking["receipt"]]
    children = await eventually(lambda: listed(client.runs(strategy=f"{project.name}-shipping")))
    assert [child.id for child in children] == (await parent.status()).children


@pytest.mark.slow
async def test_parent_and_child_migrate_apart_and_check_covers_both(project, client):
    worker = await project.worker(APP)
    parent, child = await child_at_approval(client, project.name)
    both = {"VERSION": "2", "SHIPPING": "2"}

    async def checked():
        checks = await project.perdure("check", APP, "--json", env=both | {"FORGETFUL": "1"})
        verdicts = {each["id"]: each["verdict"] for each in checks.json["runs"]}
        return len(verdicts) == 2 and verdicts

    assert await eventually(checked) == {parent.id: "blocked", child.id: "blocked"}
    worker.kill()
    await project.worker(APP, env=both)
    moved = await project.perdure("migrate", f"{APP}:shipping", env=both)
    assert moved.code == 0 and (await child.status()).at == ["confirm"]
    await child.approve()
    assert len((await parent.result(timeout=30))["seen"]) == 1
    assert [effect.child for effect in await parent.effects()] == [child.id]
    assert (await parent.status()).version == (await child.status()).version == 2


async def test_a_rollback_of_a_closed_parent_reopens_and_undoes_its_child(project, client, bank):
    async with perdure.Worker(client, strategies_in(APP)):
        parent, child = await child_at_approval(client, project.name)
        described = await client.temporal.get_workflow_handle(child.id).describe()
        assert described.raw_info.priority.priority_key == 1
        await child.approve()
        await parent.result(timeout=30)
        assert (await parent.rollback("ship", set={"customer": "ada"})).accepted
        await parent.result(timeout=30)
    assert bank.names() == ["book", "unbook", "book"]
    assert (await child.status()).status == "canceled"


@pytest.mark.slow
async def test_a_parent_notices_a_child_that_was_terminated(project, client):
    async with perdure.Worker(client, strategies_in(APP)):
        parent, child = await child_at_approval(client, project.name)
        await client.temporal.get_workflow_handle(child.id).terminate()
        with pytest.raises(perdure.RunBlocked, match="Terminated through Temporal"):
            await parent.result(timeout=30)
        await parent.cancel(undo=True)
        assert "'book' stands" in (await parent.wait(timeout=30)).reason


@pytest.mark.slow
@pytest.mark.parametrize("whom", ["parent", "child"])
async def test_a_reset_of_either_neither_loses_the_child_nor_starts_another(
    whom, project, client, bank
):
    async with perdure.Worker(client, strategies_in(APP)):
        parent, child = await child_at_approval(client, project.name)
        run = parent if whom == "parent" else child
        if run is parent:  # So that its child ends while it is closed.
            await client.temporal.get_workflow_handle(parent.id).terminate()
            await child.approve()
            await child.result(timeout=30)
        execution, tasks = await tasks_of(client, run)
        await reset(client, run, execution, tasks[1])
        assert "was reset in Temporal" in (await run.wait(timeout=30)).reason
        await run.resume()
        if run is child:
            await child.approve()
        assert len((await parent.result(timeout=30))["seen"]) == 1
    assert bank.names() == ["book"]
