"""What a worker does around its runs, alone or as a plugin."""

import sys
from datetime import timedelta

import pytest
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.worker import Worker

import perdure
from perdure import END, START
from tests.runs.helpers import Order, named, note


async def test_the_worker_opens_and_closes_dependencies(client):
    strategy, events = named(deps=str), []

    @strategy.lifespan
    async def connection():
        events.append("open")
        yield "pool"
        events.append("close")

    strategy.node(name="use")(lambda state, ctx: state.notes.append(ctx.deps))
    strategy.chain(START, "use", END)
    async with perdure.Worker(client, [strategy]):
        assert (await (await client.start(strategy, Order())).result()).notes == ["pool"]
        assert events == ["open"]
    assert events == ["open", "close"]


@activity.defn
async def own_activity() -> str:
    return "mine"


@workflow.defn(sandboxed=False)
class OwnWorkflow:
    @workflow.run
    async def run(self) -> str:
        return await workflow.execute_activity(
            own_activity, start_to_close_timeout=timedelta(minutes=1)
        )


@pytest.mark.parametrize("same_queue", [True, False])
async def test_the_plugin_serves_strategies_beside_a_users_own_workflows(temporal, same_queue):
    strategy, own = named(), await Client.connect(temporal.address)
    strategy.chain(START, note(strategy, "one"), note(strategy, "two"), END)
    queue = strategy.name if same_queue else f"own-{strategy.name}"
    plugins = [perdure.Plugin([strategy])]
    async with Worker(
        own, task_queue=queue, workflows=[OwnWorkflow], activities=[own_activity], plugins=plugins
    ):
        assert await own.execute_workflow(OwnWorkflow.run, id=queue, task_queue=queue) == "mine"
        run = await perdure.Client(own).start(strategy, Order())
        assert (await run.result()).notes == ["one", "two"]


async def test_a_worker_leaves_breakpoint_as_it_was(serve):
    strategy, hook = named(), sys.breakpointhook
    strategy.chain(START, note(strategy, "only"), END)
    await serve(strategy)
    assert sys.breakpointhook is hook
