"""What the console's graph says of a run: each node's own condition, and the edges taken."""

import asyncio
import time

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Fail, Message, PermanentError, Strategy, tool
from perdure.api.path_taken import draw
from perdure.standin import calls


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


async def drawn(run):
    view = await run._reader().view()
    return draw(view.run, await view.timeline.log())


async def conditions(run):
    return {node.name: node.condition for node in (await drawn(run)).nodes}


async def tallies(run, name):
    node = next(node for node in (await drawn(run)).nodes if node.name == name)
    return {each.condition: (each.count, each.paths) for each in node.tallies}


async def edges(run, mark="taken"):
    found = (edge for edge in (await drawn(run)).edges if getattr(edge, mark))
    return {f"{e.source}>{e.target}{f' {e.on}' if e.on else ''}" for e in found}


async def at_rest(harness, strategy, values=(), **options):
    run = await harness.start(strategy, Numbers(values=values), **options)
    await harness.advance()
    return run


async def breaks(state):
    raise PermanentError("no")


async def fails(state):
    raise Fail("no")


def row(**functions):
    strategy = Strategy("row", Numbers)
    for name, function in functions.items():
        strategy.node(name=name)(function)
    strategy.chain(START, *functions, END)
    return strategy


def invoice(error=PermanentError, version=1, lines="lines", **options):
    """A map in which each negative item raises."""
    line = Strategy("line", Number)

    @line.node
    async def price(state: Number) -> None:
        if state.value < 0:
            raise error("no price")

    line.chain(START, price, line.node(name="tax")(nothing), END)
    strategy = Strategy("invoice", Numbers, version=version)
    each = strategy.map(
        lines,
        line,
        over=lambda state: [Number(value=value) for value in state.values],
        into=lambda state, results: None,
        **options,
    )
    strategy.chain(START, each, strategy.node(name="total")(nothing), END)
    return strategy


def checks(second):
    strategy = Strategy("checks", Numbers)
    strategy.node(name="stock")(nothing)
    strategy.node(name="fraud")(second)
    strategy.approval("legal", question="Fine?")
    strategy.chain(START, strategy.parallel("all", "stock", "fraud", "legal"), END)
    return strategy


def payment(undo=nothing, **options):
    strategy = Strategy("payment", Numbers)
    strategy.effect(name="pay", undo=undo)(nothing)
    strategy.effect(name="mail")(nothing)
    first = strategy.approval("first", question="Pay?", **options)
    strategy.chain(START, first, "pay", "mail", strategy.approval("last", question="Close?"), END)
    return strategy


async def paid(harness, **options):
    run = await at_rest(harness, payment(**options))
    await run.approve()
    await run.wait()
    return run


class Chat(BaseModel):
    messages: list[Message] = []


@tool
def weather(city: str) -> str:
    """Looks up the weather."""
    return "raining"


@tool.effect(approval=True)
def book(city: str) -> str:
    """Books a trip."""
    return "booked"


@tool
def news(city: str) -> str:
    """Looks up the news."""
    return "none"


async def assisting(harness):
    chat = Strategy("chat", Chat)
    assist = chat.agent("assist", model="any", tools=[weather, book, news])
    hear = chat.receive(Number, name="hear")(lambda state, message: None)
    chat.chain(START, assist, hear, END)
    chat.edge(assist, hear, on="error")
    chat.edge(assist, hear, on="interrupted")
    asked = calls(("weather", {"city": "Oslo"}), ("book", {"city": "Oslo"}))
    harness.model = lambda request: "Done." if request.results else asked
    run = await harness.start(chat, Chat(messages=[Message.user("To Oslo")]))
    await run.wait()
    return run


async def marks(run):
    graph = await drawn(run)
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


async def test_each_branch_of_a_parallel_block_has_its_own_condition(harness):
    run = await at_rest(harness, checks(breaks))
    assert await conditions(run) == {
        "all": "blocked",
        "all/stock": "done",
        "all/fraud": "blocked",
        "all/legal": "waiting",
    }
    starts = {f"all/START>all/{name}" for name in ("stock", "fraud", "legal")}
    assert await edges(run) == {"START>all", "all/stock>all/END", *starts}
    assert [n.name for n in (await drawn(run)).nodes if n.tallies[0].inside] == ["all"]


async def test_a_failed_run_shows_the_node_that_failed_it(harness):
    run = await at_rest(harness, checks(fails))
    found = await conditions(run)
    assert [found[n] for n in ("all", "all/fraud", "all/legal")] == ["failed", "failed", "stopped"]
    assert "all>END" not in await edges(run)


async def test_a_map_names_its_first_blocked_items_and_counts_the_rest(harness):
    values = [-1 if index % 3 == 2 else 1 for index in range(21)]
    run = await at_rest(harness, invoice(), values)
    found = await tallies(run, "lines/price")
    assert found["blocked"] == (7, [f"lines[{index}]/price" for index in (2, 5, 8, 11, 14)])
    assert found["done"][0] == 14
    assert await conditions(run) == {
        "lines": "blocked",
        "lines/price": "blocked",
        "lines/tax": "done",
        "total": "not_reached",
    }
    assert "lines/tax>lines/END" in await edges(run)


@pytest.mark.parametrize("error", [PermanentError, Fail])
async def test_a_skipped_item_is_named_and_its_map_is_done(harness, error):
    run = await at_rest(harness, invoice(error, on_error="skip"), [1, -1, 1])
    assert await tallies(run, "lines/price") == {
        "skipped": (1, ["lines[1]/price"]),
        "done": (2, ["lines[0]/price", "lines[2]/price"]),
    }
    assert (await conditions(run))["lines"] == "done"


async def test_the_error_edge_of_a_block_names_the_item_that_failed(harness):
    strategy = invoice(concurrency=1)
    strategy.edge("lines", "total", on="error")
    run = await at_rest(harness, strategy, [-1, 1])
    assert await tallies(run, "lines/price") == {"handled": (1, ["lines[0]/price"])}
    assert await edges(run) == {
        "START>lines",
        "lines/START>lines/price",
        "lines>total error",
        "total>END",
    }


@pytest.mark.parametrize(
    ("function", "condition", "edge"), [(nothing, "done", "a>b"), (breaks, "handled", "a>b error")]
)
async def test_of_a_plain_and_an_error_edge_only_one_is_taken(harness, function, condition, edge):
    strategy = row(a=function, b=nothing)
    strategy.edge("a", "b", on="error")
    run = await at_rest(harness, strategy)
    assert await edges(run) == {"START>a", edge, "b>END"}
    assert await conditions(run) == {"a": condition, "b": "done"}


async def test_no_edge_is_claimed_where_the_log_cannot_tell(harness):
    strategy = row(a=nothing, b=nothing)
    strategy.edge("a", "b", when=lambda state: True)
    run = await at_rest(harness, strategy)
    assert await edges(run) == {"START>a", "b>END"}
    assert [e.source for e in (await drawn(run)).edges if e.maybe_taken] == ["a", "a"]


@pytest.mark.parametrize(
    ("late", "on_expiry", "condition", "taken", "maybe"),
    [
        (False, END, "done", {"hear>END"}, set()),
        (True, END, "done", set(), {"hear>END", "hear>END expired"}),
        (True, "nag", "expired", {"hear>nag expired", "nag>END"}, set()),
    ],
)
async def test_a_wait_that_may_have_timed_out(harness, late, on_expiry, condition, taken, maybe):
    strategy = Strategy("wait", Numbers)
    hear = strategy.receive(Number, name="hear", timeout=60)(lambda state, message: None)
    strategy.chain(START, hear, END)
    if on_expiry != END:
        strategy.edge(strategy.node(name=on_expiry)(nothing), END)
    strategy.edge(hear, on_expiry, on="expired")
    run = await at_rest(harness, strategy)
    await (harness.advance(61) if late else run.send(Number(value=1)))
    await run.result()
    assert (await conditions(run))["hear"] == condition
    assert (await edges(run), await edges(run, "maybe_taken")) == ({"START>hear", *taken}, maybe)


@pytest.mark.parametrize("outcome", ["rejected", "expired"])
@pytest.mark.parametrize("has_edges", [False, True])
async def test_an_approval_that_was_not_given(harness, outcome, has_edges):
    strategy = payment(expires=60)
    for on in ("rejected", "expired") if has_edges else ():
        strategy.edge("first", END, on=on)
    run = await at_rest(harness, strategy)
    await (run.reject() if outcome == "rejected" else harness.advance(61))
    await run.wait()
    assert (await conditions(run))["first"] == outcome
    assert await edges(run) == {"START>first", *[f"first>END {outcome}"] * has_edges}


async def test_a_node_works_retries_sleeps_and_is_paused(harness):
    began, go_on = asyncio.Event(), asyncio.Event()

    async def flaky(state, ctx):
        began.set()
        await go_on.wait()
        if ctx.attempt == 1:
            raise OSError("not yet")

    strategy = Strategy("slow", Numbers)
    strategy.chain(START, strategy.node(backoff=5)(flaky), strategy.sleep("nap", 60), END)
    run = await harness.start(strategy, Numbers())
    moving = asyncio.create_task(harness.advance())
    await began.wait()
    assert await conditions(run) == {"flaky": "working", "nap": "not_reached"}
    go_on.set()
    await moving
    assert await conditions(run) == {"flaky": "retrying", "nap": "not_reached"}
    await harness.advance(10)
    assert await conditions(run) == {"flaky": "done", "nap": "sleeping"}
    await run.pause()
    assert await conditions(run) == {"flaky": "done", "nap": "paused"}


async def test_a_spent_budget_blocks_the_node_that_cannot_start(harness):
    async def spends(state, ctx):
        ctx.spend(perdure.Usage(input_tokens=10))

    strategy = row(a=spends, b=nothing, c=nothing)
    run = await at_rest(harness, strategy, budget=perdure.Budget(tokens=5))
    assert await conditions(run) == {"a": "done", "b": "blocked", "c": "not_reached"}


@pytest.mark.parametrize("undo", [False, True])
async def test_an_effect_stays_in_doubt_when_its_run_is_canceled(harness, undo):
    harness.crash(at="mail")
    run = await paid(harness)
    assert (await conditions(run))["mail"] == "in_doubt"
    await run.cancel(undo=undo)
    await run.wait()
    assert await tallies(run, "mail") == {"in_doubt": (1, ["mail"])}


@pytest.mark.parametrize(
    ("undo", "pay", "mail"), [(False, "done", "done"), (True, "undone", "not_undone")]
)
async def test_a_canceled_run_shows_where_it_stood(harness, undo, pay, mail):
    run = await paid(harness)
    await run.cancel(undo=undo)
    await run.wait()
    assert await conditions(run) == {"first": "done", "pay": pay, "mail": mail, "last": "canceled"}
    assert await edges(run) == {"START>first", "first>pay", "pay>mail", "mail>last"}


async def test_a_failed_undo_is_shown_at_its_effect(harness):
    run = await paid(harness, undo=breaks)
    await run.rollback("first", keep=["mail"])
    await run.wait()
    assert await conditions(run) == {
        "first": "held",
        "pay": "undo_failed",
        "mail": "kept",
        "last": "not_reached",
    }


async def test_a_rollback_leaves_only_what_became_of_the_effects(harness):
    run = await paid(harness)
    await run.rollback("first", repeat=["mail"])
    await run.wait()
    back = {"first": "waiting", "pay": "undone", "mail": "not_undone", "last": "not_reached"}
    assert (await conditions(run), await edges(run)) == (back, {"START>first"})
    await run.approve()
    await run.wait()
    assert await tallies(run, "pay") == {"done": (1, ["pay"])}
    assert await tallies(run, "mail") == {"done": (1, ["mail"])}


async def test_an_approval_that_is_asked_again_takes_no_edge(harness):
    strategy = Strategy("again", Numbers)

    @strategy.node
    async def bump(state: Numbers) -> None:
        state.rounds += 1

    strategy.effect(name="pay")(breaks)
    strategy.chain(START, strategy.approval("ask", question="Pay?", show=["rounds"]), bump, "pay")
    strategy.edge("pay", END)
    strategy.edge("bump", "ask", when=lambda state: False)
    strategy.edge("ask", "pay", when=lambda state: False)
    run = await at_rest(harness, strategy)
    await run.approve()
    await run.wait()
    path = {"START>ask", "ask>bump", "bump>pay"}
    assert await conditions(run) == {"ask": "waiting", "bump": "done", "pay": "held"}
    assert await edges(run) == path
    await run.approve()
    await run.wait()
    await run.cancel(undo=True)
    await run.wait()
    assert await edges(run) == path


async def test_a_fork_does_not_call_what_came_before_it_not_reached(harness):
    fork = await (await at_rest(harness, invoice(), [1])).fork("total", id="copy")
    before = dict.fromkeys(["lines", "lines/price", "lines/tax"], "unrecorded")
    assert (await conditions(fork), await edges(fork)) == (before | {"total": "paused"}, set())


async def test_items_go_by_the_newest_names(harness):
    run = await at_rest(harness, invoice(), [1, -1])
    new = invoice(version=2, lines="rows")
    new.migration(from_version=1, nodes={"lines": "rows"})(lambda state: state)
    harness.deploy(new)
    await run.resume()
    await run.wait()
    assert await tallies(run, "rows/price") == {
        "blocked": (1, ["rows[1]/price"]),
        "done": (1, ["rows[0]/price"]),
    }
    assert {"START>rows", "rows/price>rows/tax", "rows/tax>rows/END"} < await edges(run)


async def test_an_agent_shows_each_tool_and_the_edge_of_an_interrupt(harness):
    run = await assisting(harness)
    found = await conditions(run)
    tools = {name: found[f"assist/tools/{name}"] for name in ("weather", "book.approval", "news")}
    assert tools == {"weather": "done", "book.approval": "waiting", "news": "not_reached"}
    await run.send(Number(value=1), interrupt=True)
    await run.result()
    found = await conditions(run)
    assert (found["assist"], found["assist/tools/book.approval"]) == ("interrupted", "interrupted")
    assert {e for e in await edges(run) if e.startswith("assist>")} == {"assist>hear interrupted"}
    assert found["assist/tools/book"] == "not_reached"


async def test_drawing_takes_time_in_proportion_to_the_log(harness):
    view = await (await at_rest(harness, invoice(), [1]))._reader().view()
    start, entered, price, tax, *rest = await view.timeline.log()

    def seconds(items):
        log = [start, entered]
        for index in range(items):
            for each in (price, tax):
                at = {"step": len(log), "since": len(log) - 1}
                log.append(
                    each.model_copy(update=at | {"path": each.path.replace("0", str(index))})
                )
        began = time.process_time()
        nodes = draw(view.run, log + rest).nodes
        spent = time.process_time() - began
        assert {node.name: node.visits for node in nodes}["lines/tax"] == items
        return spent

    assert seconds(10_000) < 40 * seconds(1_000) + 0.2
