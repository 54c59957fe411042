"""Each feature of LangGraph gives natively what it gives through the adapter."""

import asyncio
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from itertools import count
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langgraph.cache.memory import InMemoryCache
from langgraph.channels import DeltaChannel, EphemeralValue, Topic, UntrackedValue
from langgraph.config import get_stream_writer
from langgraph.errors import NodeError
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.managed import IsLastStep, RemainingSteps
from langgraph.runtime import Runtime
from langgraph.store.memory import InMemoryStore
from langgraph.types import CachePolicy, Command, Overwrite, RetryPolicy, Send, TracePolicy
from pydantic import BaseModel, Field, field_validator

from perdure import END as THE_END
from perdure import START as THE_START
from perdure import DataEvent, InvalidValue, Strategy
from perdure.adapters import from_langgraph
from perdure.adapters.langgraph.fields import identical
from tests.adapters.langgraph_graphs.support import (
    Log,
    adapted_result,
    blocked,
    graph_of,
    logs,
    same_result,
)


class Colour(Enum):
    RED = "red"


class Cents(BaseModel):
    amount: int = Field(alias="Amount")

    @field_validator("amount")
    @classmethod
    def in_cents(cls, amount):
        return amount * 100


class Order(BaseModel):
    total: Decimal
    placed: date


@dataclass(frozen=True)
class Point:
    x: float
    tags: tuple = ()


class Pair(NamedTuple):
    left: int
    right: Any


class Part(TypedDict):
    price: Decimal


VALUES = [
    1.0,
    float("inf"),
    "5",
    None,
    (1, [2, (3,)]),
    {1: "a", (2, 3): "b"},
    {"$type": "decimal", "value": "1"},
    {"b", "a"},
    frozenset([1]),
    b"\xff",
    Decimal("1.10"),
    UUID(int=1),
    Path("a/b"),
    datetime(2020, 1, 2, tzinfo=UTC),
    datetime(2020, 1, 2, tzinfo=ZoneInfo("Europe/Oslo")),
    timedelta(days=1, microseconds=1),
    deque([1], maxlen=2),
    Counter("aab"),
    OrderedDict(b=1, a=2),
    defaultdict(list, a=[1]),
    Colour.RED,
    Cents(Amount=1),
    Order(total=Decimal(2), placed=date(2020, 1, 2)),
    [Point(1, ("a",)), Pair(1, {"deep": Colour.RED})],
    [{"price": Decimal(1)}],
    AIMessage("", id="1", tool_calls=[{"name": "pay", "args": {}, "id": "c"}]),
]


@pytest.mark.parametrize("declared", [Any, int, Order, list[Part], Cents, datetime, tuple])
async def test_a_value_comes_back_as_it_was_whatever_type_its_field_declares(declared):
    fields = {f"f{index}": declared for index in range(len(VALUES))}
    given, seen = dict(zip(fields, VALUES, strict=True)), {}
    nodes = {"write": lambda state: given, "read": lambda state: seen.update(state)}
    graph = graph_of(nodes, "START write read", state=TypedDict("State", fields)).compile()
    await adapted_result(graph, {})
    assert [name for name in given if not identical(seen[name], given[name])] == []


async def test_a_value_of_its_declared_type_is_stored_as_plain_json(harness):
    class State(TypedDict):
        order: Order
        parts: list[Part]

    graph = graph_of(
        {"n": lambda s: {"parts": [{"price": s["order"].total}]}}, "START n", state=State
    )
    harness.deploy(from_langgraph("shop", graph.compile()))
    order = {"total": "1.50", "placed": "2020-01-02"}
    run = await harness.start("shop", {"order": order})
    assert await run.result() == {"order": order, "parts": [{"price": "1.50"}]}


async def test_a_tag_in_an_input_is_only_text(harness):
    given = {"$type": f"{__name__}:Order", "total": 1, "placed": 2}
    graph = graph_of({"n": lambda state: {"ok": state["amount"] == given}}, "START n").compile()
    harness.deploy(from_langgraph("shop", graph))
    assert (await (await harness.start("shop", {"amount": given})).result())["ok"]


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ({"log": 3}, "TypeError"),
        ({"amount": object()}, "field 'amount' holds a object, which cannot be stored"),
    ],
)
async def test_a_bad_input_is_refused_at_the_start(harness, given, problem):
    with pytest.raises(InvalidValue, match=problem):
        await harness.start(from_langgraph("g", graph_of({}, "START a b").compile()), given)


@pytest.mark.parametrize("given", [{"amuont": 1}, {"__plan__": {"tasks": [{"node": "b"}]}}])
async def test_an_unknown_key_is_refused_in_json_and_warned_of_in_python(harness, given):
    strategy = from_langgraph("g", graph_of({}, "START a b").compile())
    problem = f"no field '{min(given)}'. Its fields are: log, amount, ok"
    with pytest.warns(UserWarning, match=problem):
        assert dict(await (await harness.start(strategy, given)).result()) == {"log": ["a", "b"]}
    assert problem in (await (await harness.start("g", given)).wait()).reason


async def test_what_another_worker_could_not_read_blocks_the_node_that_wrote_it(harness):
    @dataclass
    class Local:
        x: int

    graph = graph_of({"a": lambda state: {"amount": Local(1)}}, "START a").compile()
    run = await harness.start(from_langgraph("g", graph), {})
    assert "Local, whose class another worker could not find" in await blocked(run)


@pytest.mark.parametrize("kind", ["pydantic", "dataclass"])
async def test_a_state_that_is_a_class_gets_its_defaults(kind):
    class Model(BaseModel):
        name: str
        count: int = 3
        log: Annotated[list, operator.add] = []

    @dataclass
    class Data:
        name: str
        count: int = 3
        log: Annotated[list, operator.add] = field(default_factory=list)

    cls = Model if kind == "pydantic" else Data
    inner = graph_of({"i": lambda state: {"count": state.count * 2}}, "START i", state=cls)
    nodes = {"a": lambda state: cls(name=state.name * 2, log=["a"]), "b": inner.compile()}
    graph = graph_of(nodes, "START a b", state=cls).compile()
    assert (await same_result(graph, cls(name="x")))["count"] == 6
    with pytest.raises(InvalidValue, match="field 'name' is required"):
        await adapted_result(graph, {})


async def test_a_state_that_is_a_list():
    nodes = {"a": lambda state: [len(state)], "b": lambda state: Command(update=["b"])}
    graph = graph_of(nodes, "START a b", state=Annotated[list, operator.add]).compile()
    assert await adapted_result(graph, {"__root__": [0]}) == {"__root__": graph.invoke([0])}


@pytest.mark.parametrize("given", [{"x": 41}, {}])
@pytest.mark.parametrize("state", [dict, Annotated[dict, operator.or_]])
async def test_a_state_that_is_a_dict_takes_the_whole_input(harness, state, given):
    graph = graph_of({"a": lambda s: {"y": s.get("x", 0) + 1}}, "START a", state=state).compile()
    harness.deploy(strategy := from_langgraph("graph", graph))
    for target in (strategy, "graph"):
        run = await harness.start(target, given)
        assert (await run.result())["__root__"] == graph.invoke(given)


async def test_a_command_is_no_input():
    with pytest.raises(InvalidValue, match="a Command cannot start a run"):
        await adapted_result(graph_of({}, "START a").compile(), Command(update={"amount": 5}))


async def test_each_kind_of_channel():
    class State(TypedDict, total=False):
        log: Annotated[list, operator.add]
        flash: Annotated[str, EphemeralValue]
        news: Annotated[list, Topic(str)]
        delta: Annotated[list, DeltaChannel(lambda held, writes: held + sum(writes, []))]  # noqa: RUF017
        calls: Annotated[int, UntrackedValue]

    def node(name, **writes):
        return lambda state: {
            "log": [str({k: v for k, v in sorted(state.items()) if k != "log"})],
            "delta": [name],
            **writes,
        }

    nodes = {
        "a": node("a", news="x", calls=1),
        "b": node("b", flash="later"),
        "c": node("c", delta=Overwrite(["anew"])),
        "d": node("d"),
    }
    builder = graph_of(nodes, "a b c d", state=State)
    builder.add_conditional_edges(START, lambda state: state["flash"])
    assert (await same_result(builder.compile(), {"flash": "a"}))["delta"] == ["anew", "d"]


async def test_messages_are_added_replaced_and_removed():
    nodes = {
        "a": lambda state: {"messages": [("ai", "one"), {"role": "user", "content": "two"}]},
        "b": lambda state: {"messages": HumanMessage("new", id=state["messages"][2].id)},
        "c": lambda state: {"messages": [RemoveMessage(state["messages"][0].id)]},
    }
    graph = graph_of(nodes, "START a b c", state=MessagesState).compile()
    results = await adapted_result(graph, {"messages": "hi"}), graph.invoke({"messages": "hi"})
    for result in results:
        assert [(m.type, m.content) for m in result["messages"]] == [
            ("ai", "one"),
            ("human", "new"),
        ]


@pytest.mark.parametrize("paths", [["START a b"], ["START a b", "START c"]])
async def test_a_change_in_place_is_kept(paths):
    nodes = {"a": lambda state: state["amount"].append(1), "b": lambda s: {"ok": len(s["amount"])}}
    graph = graph_of(nodes, *paths).compile()
    assert await adapted_result(graph, {"amount": []}) == graph.invoke({"amount": []})


async def test_two_changes_in_place_block_and_do_not_lose_one(harness):
    nodes = dict.fromkeys("ab", lambda state: state["amount"].append(1))
    graph = graph_of(nodes, "START a", "START b").compile()
    run = await harness.start(from_langgraph("g", graph), {"amount": []})
    assert "two tasks or calls of one superstep changed field 'amount' in place" in await blocked(
        run
    )


async def test_a_router_sees_its_own_nodes_writes_and_what_that_returned():
    builder = graph_of({"a": lambda state: {"log": ["a"], "next": "c"}}, "START a", "START b", "c")
    builder.add_conditional_edges("a", lambda s: s["next"] if s["log"] == ["a"] else END)
    assert (await same_result(builder.compile(), {}))["log"] == ["a", "b", "c"]


async def test_a_subgraph_gives_its_parent_a_command():
    def hand_over(state):
        return Command(graph=Command.PARENT, update={"amount": 7}, goto=[Send("b", {}), "c"])

    inner = graph_of({"leave": hand_over}, "START first leave never").compile()
    for node in (inner, lambda state: inner.invoke(state)):
        graph = graph_of({"a": node}, "START a", "b", "c").compile()
        assert await same_result(graph, {}) == {"log": ["c", "b"], "amount": 7}


async def test_a_node_knows_how_many_steps_remain():
    class State(TypedDict):
        log: Annotated[list, operator.add]
        left: RemainingSteps
        last: IsLastStep

    builder = graph_of({"a": lambda s: {"log": [(s["left"], s["last"])]}}, "START a", state=State)
    builder.add_conditional_edges("a", lambda state: END if state["last"] else "a")
    result = await same_result(builder.compile().with_config(recursion_limit=4), {})
    assert result["log"] == [(3, False), (2, False), (1, True)]


async def test_the_recursion_limit_blocks_a_loop(harness):
    graph = graph_of({}, "START a a").compile()
    run = await harness.start(from_langgraph("g", graph, config={"recursion_limit": 5}), {})
    assert "took 5 steps" in await blocked(run)


async def test_retries_a_handler_and_the_cache_are_langgraphs_own():
    tries = []

    def flaky(state):
        tries.append(1)
        raise ConnectionError

    def handle(state, error: NodeError):
        return Command(update={"log": [error.node]}, goto="cached")

    policy = RetryPolicy(max_attempts=2, initial_interval=0, jitter=False)
    options = {
        "a": {"retry_policy": policy, "error_handler": handle},
        "cached": {"cache_policy": CachePolicy()},
    }
    nodes = {"a": flaky, "cached": lambda state: {"amount": len(tries)}}
    graph = graph_of(nodes, "START a never", **options).compile(cache=InMemoryCache())
    for _ in range(2):
        assert await adapted_result(graph, {}) == {"log": ["a"], "amount": 2}
    assert len(tries) == 4


async def test_a_node_has_its_context_its_config_and_its_store(harness):
    @dataclass
    class Shop:
        name: str

    async def node(state, config, runtime: Runtime[Shop]):
        known = config["configurable"]
        await runtime.store.aput(("shops",), known["thread_id"], {"name": runtime.context.name})
        return {"log": [known["tone"]]}

    inner = StateGraph(Log, Shop).add_node(node).add_edge(START, "node").compile()
    builder = StateGraph(Log, Shop).add_node("inner", inner).add_edge(START, "inner")
    graph, config = builder.compile(store=InMemoryStore()), {"configurable": {"tone": "kind"}}
    strategy = from_langgraph("g", graph, context=Shop("all"), config=config)
    for id, given in {"1": {}, "2": {"__context__": {"name": "own"}}}.items():
        assert (await (await harness.start(strategy, given, id=id)).result()).log == ["kind"]
    strategy = from_langgraph("other", graph, config=config)

    @strategy.lifespan
    async def connect():
        yield Shop("deps")

    await (await harness.start(strategy, {}, id="3")).result()
    names = {item.key: item.value["name"] for item in graph.store.search(("shops",))}
    assert names == {"1": "all", "2": "own", "3": "deps"}


async def test_what_a_node_streams_reaches_the_runs_watchers(harness):
    graph = graph_of({"a": lambda state: get_stream_writer()({"half": True})}, "START a").compile()
    run = await harness.start(from_langgraph("g", graph, stream=True), {})
    assert [e.data async for e in run.stream() if isinstance(e, DataEvent)] == [{"half": True}]


async def test_a_name_that_perdure_does_not_allow_is_changed(harness):
    builder = StateGraph(Log).add_node("Look up [x]", logs("a")).add_node("1", logs("b"))
    graph = builder.add_edge(START, "Look up [x]").add_edge("Look up [x]", "1").compile()
    run = await harness.start(from_langgraph("g", graph, effects=["Look up [x]"]), {})
    assert (await run.result()).log == ["a", "b"]
    assert [effect.node for effect in await run.effects()] == ["Look_up__x_"]


async def test_a_route_to_no_node_blocks_and_does_not_end_the_run(harness):
    graph = graph_of({"a": lambda state: Command(goto="pya")}, "START a", "pay").compile()
    run = await harness.start(from_langgraph("g", graph), {})
    assert "it leads to 'pya', which is not a node" in await blocked(run)


async def test_it_is_a_subgraph_or_a_map_of_another_strategy(harness):
    class Batch(BaseModel):
        logs: list[list[str]] = []

    inner = from_langgraph("inner", graph_of({}, "START a c", "START b c").compile())
    outer = Strategy("outer", Batch)
    each = outer.map(
        "each",
        inner,
        over=lambda state: [inner.state(log=[name]) for name in "xy"],
        into=lambda state, finals: state.logs.extend(final.log for final in finals),
    )
    outer.chain(THE_START, each, THE_END)
    assert (await (await harness.start(outer, Batch())).result()).logs == [[*"xabc"], [*"yabc"]]


class Named(str, Enum):  # noqa: UP042
    FIRST = "first"
    SECOND = "second"


async def test_a_node_that_is_named_by_an_enum_runs():
    builder = StateGraph(Log).add_edge(START, Named.FIRST)
    for name in Named:
        builder.add_node(name, logs(name.value))
    builder.add_conditional_edges(Named.FIRST, lambda state: Named.SECOND, [Named.SECOND])
    assert (await same_result(builder.compile(), {}))["log"] == ["first", "second"]


async def test_writes_are_ordered_by_langgraphs_names():
    await same_result(graph_of({}, "START 1", "START 1.1", "START a!b", "START a-b").compile(), {})


async def test_a_message_keeps_its_empty_values():
    message = ToolMessage("", tool_call_id="", artifact=[], id="1")
    graph = graph_of({"n": lambda state: {"messages": message}}, "START n", state=MessagesState)
    assert (await adapted_result(graph.compile(), {}))["messages"] == [message]


async def test_two_graphs_that_share_a_cache_do_not_share_their_results():
    def one(state):
        return {"amount": 1}

    def two(state):
        return {"amount": 2}

    cache = InMemoryCache()
    for amount, node in enumerate([one, two], 1):
        graph = graph_of({"n": node}, "START n", n={"cache_policy": CachePolicy()})
        assert (await adapted_result(graph.compile(cache=cache), {}))["amount"] == amount


@pytest.mark.parametrize("kind", ["function", "async", "runnable"])
async def test_the_graph_clears_the_entries_in_its_cache_which_are_not_the_native_ones(kind):
    def price(state):
        return {"amount": next(prices)}

    async def later(state):
        return price(state)

    node, prices = {"function": price, "async": later}.get(kind, RunnableLambda(price)), count(1)
    graph = graph_of({"n": node}, "START n after", n={"cache_policy": CachePolicy()})
    graph = graph.compile(cache=InMemoryCache())
    assert [(await adapted_result(graph, {}))["amount"] for _ in range(2)] == [1, 1]
    assert await graph.ainvoke({}) == {"amount": 2, "log": ["after"]}
    graph.clear_cache()
    assert (await adapted_result(graph, {}))["amount"] == 3


async def test_a_tracer_gets_only_what_the_nodes_policy_lets_through():
    policy = TracePolicy(process_inputs=lambda state: {"hidden": True})
    graph = graph_of({}, "START n", n={"trace_policy": policy}).compile()
    tracer = RunCollectorCallbackHandler()
    await adapted_result(graph, {"amount": 5}, config={"callbacks": [tracer]})
    [node] = [child for run in tracer.traced_runs for child in run.child_runs]
    assert node.inputs == {"hidden": True}


async def test_a_subgraph_with_an_error_handler_and_no_effects_runs_as_one_node():
    desk = graph_of({"fail": lambda state: 1 / 0}, "START fail").compile()
    graph = graph_of({"desk": desk}, "START desk", desk={"error_handler": logs("handled")})
    assert (await same_result(graph.compile(), {}))["log"] == ["handled"]


async def test_a_send_has_its_own_timeout(harness):
    async def stuck(state):
        await asyncio.Event().wait()

    builder = graph_of({"stuck": stuck}, "START load", stuck={"error_handler": logs("late")})
    builder.add_conditional_edges("load", lambda state: Send("stuck", {}, timeout=0.01))
    assert (await same_result(builder.compile(), {}))["log"] == ["load", "late"]


async def test_a_router_that_changes_the_state_in_place_blocks(harness):
    builder = graph_of({}, "START load", "pay")
    builder.add_conditional_edges("load", lambda state: state["amount"].pop() and "pay")
    run = await harness.start(from_langgraph("g", builder.compile()), {"amount": [1, 2]})
    assert "its router changes field 'amount' in place" in await blocked(run)


async def test_a_field_is_not_built_for_a_task_that_does_not_read_it():
    builds = []

    class Item(BaseModel):
        def model_post_init(self, context):
            builds.append(1)

    async def count(tasks):
        builds.clear()
        builder = graph_of(
            {}, "START load", "one", state=TypedDict("S", {**Log.__annotations__, "item": Item})
        )
        builder.add_conditional_edges("load", lambda state: [Send("one", n) for n in range(tasks)])
        await adapted_result(builder.compile(), {"item": Item()})
        return len(builds)

    assert await count(2) == await count(6)
