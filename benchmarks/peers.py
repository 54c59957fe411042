"""The work of `contenders`, in other projects, each set up as its own docs advise."""

import asyncio
from contextlib import asynccontextmanager
from datetime import timedelta

from dbos import DBOS
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from temporalio import workflow
from temporalio.client import Client
from temporalio.langgraph import LangGraphPlugin, graph
from temporalio.worker import Worker
from typing_extensions import TypedDict

import perdure
from benchmarks.contenders import ADAPTED, PLUGIN, unique
from benchmarks.relay import between_steps
from perdure.adapters import from_langgraph

UNBOUNDED = {"recursion_limit": 100_000}


class Counter(TypedDict):
    goal: int
    count: int
    ballast: str


def step(state: Counter):
    return {"count": state["count"] + 1}


async def async_step(state: Counter):
    await between_steps(PLUGIN)
    return step(state)


def route(state: Counter):
    return END if state["count"] >= state["goal"] else "step"


async def async_route(state: Counter):
    return route(state)


def counting(node, router, **options):
    builder = StateGraph(Counter)
    builder.add_node("step", node, **options)
    builder.add_edge(START, "step")
    builder.add_conditional_edges("step", router)
    return builder


@workflow.defn(sandboxed=False)
class CountInGraph:
    @workflow.run
    async def run(self, state: Counter) -> int:
        return (await graph("count").compile().ainvoke(state, UNBOUNDED))["count"]


@asynccontextmanager
async def temporal_langgraph(address):
    metadata = {"execute_in": "activity", "start_to_close_timeout": timedelta(minutes=1)}
    plugin = LangGraphPlugin(graphs={"count": counting(async_step, async_route, metadata=metadata)})
    client, queue = await Client.connect(address), unique()

    async def run(steps, ballast):
        state = Counter(goal=steps, count=0, ballast=ballast)
        return await client.execute_workflow(CountInGraph.run, state, id=unique(), task_queue=queue)

    async with Worker(client, task_queue=queue, workflows=[CountInGraph], plugins=[plugin]):
        yield run


@asynccontextmanager
async def adapted_langgraph(address, store):
    """The plugin's graph, on Perdure."""

    async def node(state: Counter):
        await between_steps(ADAPTED)
        return step(state)

    strategy = from_langgraph(unique(), counting(node, async_route).compile(), config=UNBOUNDED)
    client = await perdure.connect(address, store=store)

    async def run(steps, ballast):
        started = await client.start(strategy, Counter(goal=steps, count=0, ballast=ballast))
        return (await started.result())["count"]

    async with perdure.Worker(client, [strategy]):
        yield run


@asynccontextmanager
async def langgraph_on_sqlite(folder):
    with SqliteSaver.from_conn_string(str(folder / "langgraph.db")) as saver:
        compiled = counting(step, route).compile(checkpointer=saver)

        def run(steps, ballast):
            config = {"configurable": {"thread_id": unique()}, **UNBOUNDED}
            state = Counter(goal=steps, count=0, ballast=ballast)
            return compiled.invoke(state, config, durability="sync")["count"]

        yield lambda *arguments: asyncio.to_thread(run, *arguments)


@asynccontextmanager
async def dbos_on_sqlite(folder):
    url = f"sqlite:///{folder / 'dbos.db'}"
    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})

    @DBOS.step()
    def add_one(count):
        return count + 1

    @DBOS.workflow()
    def run(steps, ballast):
        count = 0
        while count < steps:
            count = add_one(count)
        return count

    await asyncio.to_thread(DBOS.launch)
    try:
        yield lambda *arguments: asyncio.to_thread(run, *arguments)
    finally:
        await asyncio.to_thread(DBOS.destroy)
