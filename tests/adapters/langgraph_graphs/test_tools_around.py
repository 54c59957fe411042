"""What an adapted graph looks like to the console, `replay`, `check --against` and the history."""

from langgraph.graph import END
from langgraph.types import Command, Send, interrupt

from perdure.adapters import from_langgraph
from perdure.api.path_taken import draw
from perdure.cli.graph import _Chart
from perdure_protocol import manifest_file
from perdure_protocol.formats import FORMAT
from perdure_strategies.graph.compiler import compile_strategy
from perdure_workflows.versions import offline_check
from tests.adapters.langgraph_graphs.support import asked, graph_of
from tests.workflows.helpers import upgrade_workers, write_format


def shop(limit=10, price=1, **options):
    nodes = {
        "price": lambda n: {"log": [n * price if n < 3 else interrupt("Price?")]},
        "pay": lambda state: {"amount": 7},
        "desk": graph_of({}, "START a", "START b", "a+b c").compile(),
        "load": lambda state: Command(goto=[*(Send("price", n) for n in (1, 2, 3)), "desk"]),
    }
    builder = graph_of(nodes, "START load", "price+desk pay", "thank END", "warn END")
    route = lambda state: "thank" if state["amount"] < limit else "warn"  # noqa: E731
    builder.add_conditional_edges("pay", route, ["thank", "warn", END])
    return from_langgraph("shop", builder.compile(), effects=["pay"], **options)


async def drawn(run):
    view = await run._reader().view()
    drawing = draw(view.run, await view.timeline.log())
    tallies = {n.name: {t.condition: t.count for t in n.tallies} for n in drawing.nodes}
    return tallies, {(edge.source, edge.target) for edge in drawing.edges if edge.taken}


async def test_the_console_draws_the_real_nodes_and_the_way_that_each_went(harness):
    run = await harness.start(shop(), {})
    await asked(run)
    tallies, _ = await drawn(run)
    inside = dict.fromkeys(["desk/a", "desk/b", "desk/c"], {"done": 1})  # noqa: RUF024
    before = {"load": {"done": 1}, "desk": {"done": 1}, **inside}
    waiting = {"price": {"done": 2, "waiting": 1}, "pay": {}, "thank": {}, "warn": {}}
    assert tallies == before | waiting
    await run.approve(answer=3)
    await run.result()
    tallies, taken = await drawn(run)
    assert tallies == before | {
        "price": {"done": 3},
        "pay": {"done": 1},
        "thank": {"done": 1},
        "warn": {},
    }
    inner = "desk/START desk/a,desk/START desk/b,desk/a desk/c,desk/b desk/c,desk/c desk/END"
    outer = "START load,load price,load desk,price pay,desk pay,pay thank,thank END"
    assert taken == {tuple(edge.split()) for edge in f"{inner},{outer}".split(",")}


async def test_a_replay_finds_a_change_in_a_branch_and_in_an_effects_router(harness):
    run = await harness.start(shop(), {})
    await asked(run)
    await run.approve(answer=3)
    await run.result()

    async def replayed(**changes):
        [found] = (await harness.replay(shop(**changes), ids=[run.id])).runs
        return found.verdict, found.node

    assert await replayed() == await replayed(version=2) == ("same", None)
    assert await replayed(price=2) == ("differs", "price[0]")
    assert await replayed(limit=1) == ("differs", "pay")


async def test_a_superstep_of_one_node_costs_one_activity(harness):
    graph = graph_of({}, "START a b pay c END").compile()
    run = await harness.start(from_langgraph("line", graph, effects=["pay"]), {})
    await run.result()
    assert (await run._reader().view()).run.jobs == 1 + 4  # The first binds the graph.


async def test_labels_follow_the_graphs_state_and_not_a_branchs(harness):
    run = await harness.start(shop(labels=lambda state: {"logged": len(state.log)}), {})
    await asked(run)
    assert (await run.status()).labels == {"logged": "0"}


def test_a_manifest_file_keeps_the_graph_and_check_says_what_it_cannot_tell():
    old = compile_strategy(shop()).manifest
    assert manifest_file.read(manifest_file.write([old], FORMAT), "file") == [old]
    [finding] = offline_check.check([compile_strategy(shop(version=2))], [old]).findings
    assert (finding.level, finding.at) == ("warning", ["load"])
    assert "it cannot be told" in finding.reason


def test_the_chart_shows_joins_and_undeclared_routes():
    chart = "\n".join(_Chart(compile_strategy(shop()).manifest).lines("", ""))
    assert "load (undeclared routes)" in chart and chart.count("|join|") == 4
    assert "superstep" not in chart


async def test_the_plan_is_no_part_of_the_state_that_a_user_sees(harness):
    run = await harness.start(
        from_langgraph("g", graph_of({}, "START a pay").compile(), effects=["pay"]), {}
    )
    await run.result()
    assert await harness.run(run.id).result() == {"log": ["a", "pay"]}
    assert "__plan__" not in str(await run.log(changes=True))


def test_a_manifest_check_knows_that_each_source_of_a_join_has_run():
    old, new = (
        compile_strategy(from_langgraph("g", graph_of({}, *paths).compile(), version=number))
        for number, paths in enumerate([["START a", "START b", "a+b c"], ["START a c"]], 1)
    )
    assert [each.at for each in offline_check.check([new], [old.manifest]).findings] == [["b"]]


async def test_a_run_waits_until_the_workers_write_format_2(harness):
    write_format(harness, 1)
    run = await harness.start(from_langgraph("g", graph_of({}, "START a").compile()), {})
    await harness.advance(1)
    assert "adapted from another framework, which format 1 lacks" in (await run.status()).reason
    upgrade_workers(harness)
    assert (await run.result()).log == ["a"]
