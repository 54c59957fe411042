"""Each scenario runs on the harness and on a real server, and must tell the same story on both."""

import re
import uuid
from contextlib import AsyncExitStack

import pytest

import perdure
from tests.support.shop import Order, shop


async def finish(run):
    await run.wait()
    await run.send({"text": "thanks"})
    await run.result()


async def edit_and_race(client, deploy, build):
    run = await client.start(await deploy(build()), Order(bulk="x" * 20_000))
    await run.wait()
    verdicts = [await run.approve(edit={"cents": 10}, by="ann"), await run.reject(by="bob")]
    await finish(run)
    return run, [(verdict.outcome, verdict.decided_by) for verdict in verdicts]


async def expire(client, deploy, build):
    run = await client.start(await deploy(build(expires=0.2)), Order())
    with pytest.raises(perdure.RunRejected):
        await run.result()
    return run, (await run.approve()).outcome


async def doubt_and_cancel(client, deploy, build):
    run = await client.start(await deploy(build()), Order(cents=13))
    await run.wait()
    await run.approve()
    blocked = await run.wait()
    await run.resolve(done=True)
    await run.wait()
    await run.cancel(undo=True)
    await run.wait()
    return run, blocked.status


async def reopen_on_a_new_version(client, deploy, build):
    run = await client.start(await deploy(build()), Order())
    await run.wait()
    await run.approve()
    await finish(run)
    await deploy(build(version=2))
    verdict = await run.rollback("review", set={"cents": 7})
    asked = (await run.wait()).approvals[0]
    await run.approve(asked.id)
    await finish(run)
    return run, (verdict.outcome, asked.node, asked.shown)


async def export_and_import(client, deploy, build):
    source = await client.start(await deploy(build()), Order())
    await source.wait()
    run = await client.import_checkpoint(await source.export(), id=f"{source.id}-copy")
    paused = await run.wait()
    await run.resume()
    await run.wait()
    await run.reject(comment="no")
    await run.wait()
    return run, paused.status


async def story(scenario, client, deploy):
    world, name = [], f"shop{uuid.uuid4().hex[:8]}"
    run, seen = await scenario(client, deploy, lambda **options: shop(name, world, **options))
    status = await run.status()
    # A busy machine may lose a real worker's try, which changes nothing but the log.
    log = [entry for entry in await run.log() if entry.kind != "try"]
    return {
        "seen": seen,
        "world": world,
        "status": (status.status, status.version, status.step, status.reason),
        "state": await client.run(run.id).state(),
        "effects": [(effect.node, effect.step, effect.status) for effect in await run.effects()],
        "log": [(e.step, e.node, re.sub("[0-9a-f]{8,}", "", e.summary), e.abandoned) for e in log],
    }


@pytest.mark.parametrize(
    "scenario",
    [edit_and_race, expire, doubt_and_cancel, reopen_on_a_new_version, export_and_import],
)
async def test_the_harness_and_a_real_server_agree(scenario, harness, client):
    async def deploy_in_memory(strategy):
        harness.deploy(strategy)
        return strategy

    async def deploy_for_real(strategy):
        await workers.aclose()
        await workers.enter_async_context(perdure.Worker(client, [strategy], heartbeat_timeout=20))
        return strategy

    async with AsyncExitStack() as workers:
        real = await story(scenario, client, deploy_for_real)
    assert await story(scenario, harness, deploy_in_memory) == real
