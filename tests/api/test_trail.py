"""The path that the console draws, through blocks, loops and a migration."""

from pydantic import BaseModel

import perdure
from perdure import END, START, Strategy
from perdure.api.overview import overview


class Numbers(BaseModel):
    values: list[int] = []
    rounds: int = 0


class Number(BaseModel):
    value: int


async def nothing(state):
    pass


def sorting(name, version, first):
    each = Strategy("each", Number)
    for kind in ("even", "odd", "huge"):
        each.node(name=kind)(nothing)
        each.edge(kind, END)
    each.edge(START, "huge", when=lambda number: number.value > 99)
    each.edge(START, "even", when=lambda number: number.value % 2 == 0)
    each.edge(START, "odd")

    strategy = Strategy(name, Numbers, version=version)

    @strategy.node(name=first)
    async def count(state: Numbers) -> None:
        state.rounds += 1

    sort = strategy.map(
        "sort",
        each,
        over=lambda state: [Number(value=value) for value in state.values],
        into=lambda state, results: None,
        concurrency=3,
    )
    ask = strategy.approval("ask", question="Done?")
    strategy.chain(START, count, sort, ask, strategy.node(name="last")(nothing), END)
    strategy.edge(count, count, when=lambda state: state.rounds < 2)
    return strategy


async def marks(run):
    graph = (await overview(run)).graph
    visits = {node.name: node.visits for node in graph.nodes if node.visits}
    return visits, {f"{edge.source}>{edge.target}" for edge in graph.edges if not edge.taken}


async def test_the_path_follows_each_item_and_keeps_up_with_a_rename(client, project):
    old, new = sorting(project.name, 1, "count"), sorting(project.name, 2, "tally")
    new.migration(from_version=1, nodes={"count": "tally"})(lambda state: state)
    inner = {"sort": 1, "sort/even": 2, "sort/odd": 1}
    untaken = {"sort/START>sort/huge", "sort/huge>sort/END"}
    async with perdure.Worker(client, [old]):
        run = await client.start(old, Numbers(values=[2, 3, 4]))
        await run.wait()
    assert await marks(run) == ({"count": 2, **inner}, untaken | {"ask>last", "last>END"})
    async with perdure.Worker(client, [new]):
        await run.approve()
        await run.result()
    assert await marks(run) == ({"tally": 2, **inner, "ask": 1, "last": 1}, untaken)
