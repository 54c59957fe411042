"""Nothing in LangGraph repeats or hides an effect, and a rollback knows what each one did."""

import json
from operator import methodcaller
from types import SimpleNamespace
from typing import Annotated, Literal, TypedDict

import pytest
from langgraph.channels import LastValue, UntrackedValue
from langgraph.func import entrypoint
from langgraph.types import CachePolicy, Command, RetryPolicy, Send, interrupt

from perdure import DefinitionError, NotDone, current
from perdure.adapters import from_langgraph
from perdure.testing import Harness
from tests.adapters.langgraph_graphs.support import asked, blocked, graph_of

AT_ONCE = RetryPolicy(max_attempts=3, initial_interval=0, jitter=False, retry_on=Exception)


class Declined(Exception):
    pass


@pytest.fixture
def paid():
    return []


def paying(paid, then=None):
    def pay(state):
        paid.append(state.get("amount"))
        if isinstance(then, Exception):
            raise then
        return then or {"log": [f"paid {state.get('amount')}"]}

    return pay


async def start(harness, builder, given=None, **effect):
    return await harness.start(
        from_langgraph("g", builder.compile(), effects={"pay": effect}), given or {}
    )


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize(
    "option",
    [{}, {"retry_policy": AT_ONCE}, {"error_handler": lambda state: Command(goto="pay")}],
    ids=["plain", "retry_policy", "error_handler"],
)
async def test_an_error_is_a_doubt_and_nothing_tries_it_again(harness, paid, option, asynchronous):
    graph = graph_of({"pay": paying(paid, TimeoutError("slow"))}, "START pay thank", pay=option)
    strategy = from_langgraph("g", graph.compile(), effects=["pay"], asynchronous=asynchronous)
    run = await harness.start(strategy, {})
    assert "may or may not have happened" in (reason := await blocked(run)) and "slow" in reason
    assert len(paid) == 1
    assert (await run.resolve(done=True, set={"log": ["by hand"]})).outcome == "accepted"
    assert (await run.result()).log == ["by hand", "thank"]


async def test_an_error_that_says_not_done_is_left_to_langgraph(harness, paid):
    options = {"retry_policy": AT_ONCE, "error_handler": lambda state: {"log": ["declined"]}}
    graph = graph_of({"pay": paying(paid, Declined())}, "START pay thank", pay=options)
    run = await start(harness, graph, not_done=[Declined])
    assert (await run.result()).log == ["declined"]
    assert len(paid) == 3
    assert [effect.status for effect in await run.effects()] == ["not_done"]


async def test_an_idempotent_effect_is_tried_again_under_its_key(harness):
    keys = []

    def pay(state):
        keys.append(current().key)
        raise (NotDone if len(keys) == 1 else TimeoutError)

    graph = graph_of({"pay": pay}, "START pay", pay={"retry_policy": AT_ONCE})
    await blocked(await start(harness, graph, idempotent=True))
    assert len(keys) == 3 and len({*keys}) == 1


@pytest.mark.parametrize("paths", [["START pay"], ["START pay", "START other"]])
async def test_a_router_that_fails_after_an_effect_leaves_no_doubt(harness, paid, paths):
    routes = {}
    builder = graph_of({"pay": paying(paid)}, *paths, "thank", pay={"retry_policy": AT_ONCE})
    builder.add_conditional_edges("pay", lambda state: routes["next"], ["thank"])
    run = await start(harness, builder, {"amount": 5})
    assert "KeyError" in await blocked(run)
    assert [effect.status for effect in await run.effects()] == ["done"]
    routes["next"] = "thank"
    await run.resume()
    assert (await run.result()).log[-2:] == ["paid 5", "thank"]
    assert paid == [5]


async def test_an_effect_that_chooses_its_route_is_resolved_only_with_one(harness, paid):
    def pay(state) -> Command[Literal["thank", "__end__"]]:
        return paying(paid, TimeoutError())(state)

    run = await start(harness, graph_of({"pay": pay}, "START pay", "thank"))
    await blocked(run)
    for changes in ({}, {"__goto__": "nowhere"}):
        assert '"__goto__"' in (await run.resolve(done=True, set=changes)).reason
        await blocked(run)
    await run.resolve(done=True, set={"__goto__": "thank", "amount": 1})
    assert dict(await run.result()) == {"log": ["thank"], "amount": 1}


def sending(paid, amounts):
    builder = graph_of({"pay": paying(paid)}, "START load", "pay thank")
    return builder.add_conditional_edges(
        "load", lambda s: [Send("pay", {"amount": a}) for a in amounts]
    )


async def test_each_task_that_was_sent_is_an_effect_of_its_own(harness, paid):
    harness.crash(at="pay[1]")
    run = await start(harness, sending(paid, [1, 2, 3]))
    assert "'pay[1]' may or may not have happened" in await blocked(run)
    await run.resolve(done=True, set={"log": ["by hand"]})
    assert (await run.result()).log == ["load", "paid 1", "by hand", "paid 3", "thank"]
    assert sorted(paid) == [1, 2, 3]


@pytest.mark.parametrize(
    ("paths", "amounts", "undone"),
    [
        (["START load pay thank"], None, [{"amount": 5, "log": ["load", "paid 5"]}]),
        (["START load pay", "load other"], None, [{"amount": 5, "log": ["load", "paid 5"]}]),
        (None, [1], [{"amount": 1, "log": ["paid 1"]}]),
        (None, [1, 2], [{"amount": 2, "log": ["paid 2"]}, {"amount": 1, "log": ["paid 1"]}]),
    ],
)
async def test_an_undo_gets_the_input_with_what_the_effect_wrote(
    harness, paid, paths, amounts, undone
):
    graph = graph_of({"pay": paying(paid)}, *paths) if paths else sending(paid, amounts)
    given = []
    run = await start(harness, graph, {"amount": 5}, undo=given.append)
    first = dict(await run.result())
    await run.rollback(to="load")
    assert dict(await run.result()) == first
    assert given == undone
    assert len(paid) == 2 * len(undone)


async def test_a_kept_effect_is_matched_by_its_input_and_routed_anew(harness, paid):
    amounts = [1, 2]
    run = await start(harness, sending(paid, amounts))
    await run.result()
    amounts[:] = [2, 1]
    await run.rollback(to="load", keep=["pay"])
    assert (await run.result()).log == ["load", "paid 2", "paid 1", "thank"]
    assert paid == [1, 2]

    builder = graph_of({"pay": paying(paid)}, "START pay", "yes", "no")
    builder.add_conditional_edges("pay", lambda state: "yes" if state["ok"] else "no")
    async with Harness() as other:
        run = await start(other, builder, {"ok": True, "amount": 3})
        await run.result()
        await run.rollback(to="pay", keep=["pay"], set={"ok": False})
        assert (await run.result()).log == ["paid 3", "no"]
    assert paid == [1, 2, 3]


async def test_an_undo_gets_the_state_of_the_newest_version(harness, paid):
    def build(version):
        graph = graph_of(
            {"pay": paying(paid), "ask": lambda s: {"ok": interrupt("?")}}, "START pay ask"
        )
        effects = {"pay": {"undo": lambda state: paid.append(-state["amount"])}}
        return from_langgraph("g", graph.compile(), version=version, effects=effects)

    run, new = await harness.start(build(1), {"amount": 5}), build(2)
    await asked(run)
    new.migration(from_version=1)(lambda old: old | {"amount": old["amount"] * 100})
    harness.deploy(new)
    await run.cancel(undo=True)
    await run.wait()
    assert paid == [5, -500]


async def test_a_fork_goes_on_from_inside_a_superstep(harness, paid):
    run = await start(harness, sending(paid, [1, 2]))
    log = (await run.result()).log
    fork = await run.fork(to="pay[1]", id="copy", keep=["pay"])
    await fork.resume()
    assert (await fork.result()).log == log
    assert paid == [1, 2]


async def test_an_input_is_not_set_behind_the_plans_back(harness, paid):
    run = await start(harness, graph_of({"pay": paying(paid)}, "START load pay"))
    await run.result()
    refusal = await run.rollback(to="load", repeat=["pay"], set={"__plan__": {"step": 9}})
    assert "'__plan__' is Perdure's own" in refusal.reason


def sent_once(paid, **options):
    builder = graph_of({"pay": paying(paid)}, "START load")
    builder.add_conditional_edges("load", lambda s: [Send("pay", {"amount": s["amount"]})], ["pay"])
    return from_langgraph("g", builder.compile(), effects={"pay": options})


async def test_a_change_that_would_not_reach_a_sent_task_is_refused(harness, paid):
    run = await harness.start(sent_once(paid), {"amount": 5})
    await run.result()
    refusal = await run.rollback(to="pay", repeat=["pay"], set={"amount": 7})
    assert "'pay' has been sent its input already" in refusal.reason


async def test_a_sole_sent_task_does_not_reuse_what_was_kept_for_another_input(harness, paid):
    run = await harness.start(sent_once(paid), {"amount": 5})
    await run.result()
    await run.rollback(to="load", keep=["pay"], set={"amount": 7})
    assert "it was kept, but for another input" in await blocked(run)
    assert paid == [5]


async def test_an_undo_gets_what_its_effect_wrote_for_the_graph_around(harness):
    undone, update = [], {"amount": 7}
    desk = graph_of(
        {"pay": lambda state: Command(graph=Command.PARENT, update=update)}, "START pay"
    )
    graph = graph_of({"desk": desk.compile()}, "START desk").compile()
    effects = {"pay": {"undo": lambda state: undone.append(state["amount"])}}
    run = await harness.start(from_langgraph("g", graph, effects=effects), {"amount": 5})
    await run.result()
    await run.rollback(to=0)
    await run.wait()
    assert undone == [7]


async def test_an_export_holds_the_state_once_for_all_the_effects_of_a_fan_out(harness):
    undone, bulk = [], "x" * 50_000
    nodes = {"pay": lambda n: None, "book": lambda state: None, "ask": asks_and_pays}
    builder = graph_of(nodes, "START load book ask", "pay")
    builder.add_conditional_edges("load", lambda s: [Send("pay", n) for n in range(10)], ["pay"])
    effects = {"pay": {"undo": undone.append}, "book": {"undo": lambda s: undone.append(s["ok"])}}
    run = await harness.start(from_langgraph("g", builder.compile(), effects=effects), {"ok": bulk})
    await run.wait()
    exported = await run.export()
    assert json.dumps(exported).count(bulk) == 2
    copy = await harness.import_checkpoint(exported, id="copy")
    await copy.cancel(undo=True)
    await copy.wait()
    assert {*undone} == {*range(10), bulk}


# What is refused


def asks_and_pays(state):
    return {"ok": confirm()}


def confirm():
    return interrupt("Pay?")


class Secret(TypedDict):
    token: Annotated[str, UntrackedValue]


class Own(LastValue):
    pass


class Custom(TypedDict):
    value: Annotated[int, Own]


def drains(state, runtime):
    runtime.control.request_drain()


LINE = graph_of({}, "START pay")
TIMED = LINE.compile().copy({"step_timeout": 5})
SUBGRAPH = {"desk": LINE.compile()}


@pytest.mark.parametrize(
    ("graph", "options", "problem"),
    [
        (LINE, {}, "Call .compile() on it"),
        (entrypoint()(lambda given: given), {}, "The functional API"),
        (LINE.compile(), {"effects": ["pya"]}, "'pya' is no node or tool of the graph. Did you"),
        (LINE.compile(), {"effects": {"pay": {"idempotnet": True}}}, "cannot take idempotnet"),
        (LINE.compile(), {"effects": {"pay": {"undo": lambda: None}}}, "its undo to take (state)"),
        (LINE.compile(), {"checkpointer": None}, "it cannot take checkpointer="),
        (LINE.compile(interrupt_after=["pay"]), {}, "interrupt_after is not supported"),
        (TIMED, {}, "step_timeout is not supported"),
        (graph_of({"a": drains}, "START a").compile(), {}, "'a' calls request_drain()"),
        (
            graph_of({"pay": asks_and_pays}, "START pay").compile(),
            {"effects": ["pay"]},
            "asks_first",
        ),
        (
            graph_of({}, "START pay", pay={"cache_policy": CachePolicy()}).compile(),
            {"effects": ["pay"]},
            "has a cache_policy",
        ),
        (graph_of({}, "START a", state=Secret).compile(), {}, "'token' is an UntrackedValue"),
        (graph_of({}, "START a", state=Custom).compile(), {}, "'value' is a Own"),
        (graph_of({"a": LINE.compile(True)}, "START a").compile(), {}, "in 'a', checkpointer=True"),
        (
            graph_of(SUBGRAPH, "START desk", desk={"error_handler": lambda state: None}).compile(),
            {"effects": ["pay"]},
            "subgraph 'desk' has a error_handler, and effects or tools inside",
        ),
        (graph_of({}, "START a? a!").compile(), {}, "would both be named 'a_'"),
    ],
)
def test_what_cannot_be_kept_safe_is_refused_by_name(graph, options, problem):
    with pytest.raises(DefinitionError) as refused:
        from_langgraph("g", graph, **options)
    assert problem in str(refused.value)


@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("where", ["node", "effect", "router"])
async def test_a_drain_that_is_not_seen_in_the_code_blocks_the_run(
    harness, paid, where, asynchronous
):
    def unseen(state, runtime):
        methodcaller("request_drain")(runtime.control)
        return "pay" if where == "router" else None

    nodes = {"pay": paid.append} | ({} if where == "router" else {"a": unseen})
    builder = graph_of(nodes, *(["START a", "pay"] if where == "router" else ["START a pay"]))
    if where == "router":
        builder.add_conditional_edges("a", unseen, ["pay"])
    effects = ["pay", "a"] if where == "effect" else ["pay"]
    strategy = from_langgraph("g", builder.compile(), effects=effects, asynchronous=asynchronous)
    assert "calls request_drain()" in await blocked(await harness.start(strategy, {}))
    assert paid == []


async def test_a_method_of_that_name_on_another_object_is_let_be(harness):
    drained = []
    host = SimpleNamespace(request_drain=drained.append)
    builder = graph_of({"a": lambda state: host.request_drain("web")}, "START a")
    await (await harness.start(from_langgraph("g", builder.compile()), {})).result()
    assert drained == ["web"]


async def test_no_node_can_be_added_to_an_adapted_graph(harness):
    strategy = from_langgraph("g", LINE.compile())
    strategy.approval("review", question="?")
    with pytest.raises(DefinitionError, match="cannot be added to an adapted graph"):
        await harness.start(strategy, {})
