"""Runs that reach the rules and limits which the simulation does not. They are taped, not judged.

Signals go straight to the in-memory server, since a client would not send one that it knows will
be refused.
"""

from pydantic import BaseModel

from perdure import END, START, Budget, Fail, NotDone, PermanentError, Strategy, Unavailable, Usage
from perdure.testing import Harness
from perdure_protocol import wire
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.run import Rollback
from perdure_workflows.runs.rollback import start_reopened


class Order(BaseModel):
    cents: int = 5
    text: str = ""
    items: list[str] = []


class Note(BaseModel):
    text: str


def line(*nodes, version=1, **options):
    """Each of `nodes` adds one to the strategy, and returns it or its name."""
    strategy = Strategy("corner", Order, version=version, **options)
    strategy.chain(START, *(add(strategy) for add in nodes), END)
    return strategy


def node(name, body=lambda state: None, kind="node", **options):
    return lambda strategy: getattr(strategy, kind)(name=name, **options)(body) and name


def ask(name="ask", **options):
    return lambda strategy: strategy.approval(name, question="Go on?", **options)


def hear(strategy):
    return strategy.receive(Note, name="hear")(lambda state, note: None) and "hear"


def each(*nodes, **options):
    body = Strategy("item", Order)
    body.chain(START, *(add(body) for add in nodes), END)

    def items(state):
        return [Order(text=text) for text in state.items]

    return lambda strategy: strategy.map("each", body, over=items, **options)


def raising(error):
    def body(state):
        raise error

    return body


def signal(harness, name, *arguments):
    harness._server.latest["run"].signal(name, [wire.encode(each).payload for each in arguments])


def machine_of(harness):
    return harness._server.latest["run"].machine


async def started(harness, strategy, *, pinned=False, **fields):
    run = await harness.start(strategy, Order(**fields), id="run", pinned=pinned)
    await harness.advance()
    return run


async def malformed_commands(harness):
    await started(harness, line(ask()))
    signal(harness, "explode", {})
    signal(harness, "approve", {}, {})
    signal(harness, "approve", {"comment": "x" * 300_000})
    signal(harness, "approve", {"eddit": {}})
    for format in (1, 2, 3):
        signal(harness, "pause", {"format": format})
    signal(harness, "send", {"message": {"text": "nobody listens"}})
    signal(harness, "rollback", {"to": 99, "intents": 0})
    signal(harness, "approve", {"request": "ask-00000000"})
    signal(harness, "approve", {"answer": 1})
    signal(harness, "approve", {"edit": {"cents": 1}})
    for number in range(510):
        signal(harness, "pause", {"id": f"pause-{number}"})
    signal(harness, "resume", {"id": "pause-0"})
    signal(harness, "approve")
    signal(harness, "approve")
    await harness.advance()


async def malformed_starts(harness):
    harness.deploy(line(node("a")))
    deep = []
    for _ in range(70):
        deep = [deep]
    given = ([{"cents": "many"}], [{"items": deep}], [{"text": "x" * 1_100_000}], [{}, 7], [])
    for number, arguments in enumerate(given):
        payloads = [wire.encode(each).payload for each in arguments]
        harness._server._begin(f"run-{number}", "corner", payloads)
    await harness.advance()


async def who_may_decide(harness):
    terms = {"approvers": ["a", "b"], "escalate_after": 60, "escalate_to": ["c"], "answer": int}
    await started(harness, line(ask(**terms), ask("both", quorum=2)))
    signal(harness, "approve", {"by": "c", "answer": 1})
    signal(harness, "approve", {"by": "a"})
    await harness.advance(61)
    signal(harness, "approve", {"by": "c", "answer": "many"})
    signal(harness, "approve", {"by": "c", "answer": 2})
    await harness.advance()
    for body in ({}, {"by": "a"}, {"by": "a"}, {"by": "b"}):
        signal(harness, "approve", body)
    await harness.advance()


async def too_many_ballots(harness):
    await started(harness, line(ask(show=["text"], editable=["text"])))
    for size in (250_000, 250_000, 23_700, 23_500, 400, 1):
        signal(harness, "approve", {"edit": {"text": "x" * size}})
    await harness.advance()


async def a_full_inbox(harness):
    await started(harness, line(ask(), hear))
    for text in ("x" * 250_000,) * 3 + ("é",) * 1_001:
        signal(harness, "send", {"message": {"text": text}})
    signal(harness, "reject")
    await harness.advance()


async def heavy_notices(harness):
    """So many large jobs that some wait their turn, and the history fills by its size."""
    notified = ask(show=["text"], notify=lambda request: None)
    grow = node("grow", lambda state: setattr(state, "text", 'é"\n' * 10_000))
    await started(harness, line(each(grow, notified, concurrency=80)), items=["a"] * 80)
    signal(harness, "approve")
    signal(harness, "cancel")
    await harness.advance()


async def many_heavy_jobs_at_once(harness):
    notified = ask(show=["text"], notify=lambda request: None, escalate_after=60)
    grow = node("grow", lambda state: setattr(state, "text", "x" * 50_000))
    await started(harness, line(each(grow, notified, concurrency=40)), items=["a"] * 40)
    await harness.advance(61)


async def budgets(harness):
    def spend(state, ctx):
        ctx.spend(Usage(requests=1, input_tokens=10))

    metered = node("think", spend, metered=True)
    strategy = line(each(metered), metered, budget=Budget(requests=2))
    await started(harness, strategy, items=list("abcd"))
    signal(harness, "resume")
    signal(harness, "budget", {"budget": {"requests": 10, "tokens": 35}})
    await harness.advance()
    signal(harness, "budget", {"budget": {"tokens": 100}})
    await harness.advance()


async def no_store(harness):
    """A step stalls for want of one, and seals are put off until the history is full."""
    harness._services.blobs = None
    strategy = Strategy("corner", Order, max_steps=100)
    strategy.node(name="grow")(lambda state: state.items.append("x" * 900_000))
    strategy.chain(START, "grow", "grow")
    strategy.edge("grow", END, when=lambda state: len(state.items) == 40)
    await started(harness, strategy)
    signal(harness, "resume")
    await harness.advance()


async def a_step_too_large_for_no_store(harness):
    blobs, harness._services.blobs = harness._services.blobs, None
    strategy = line(node("grow", lambda state: state.items.append("x" * 1_100_000)))
    await started(harness, strategy)
    await harness.advance(5)
    harness._services.blobs = blobs
    harness.deploy(strategy)
    await harness.advance(60)


async def the_same_number(harness):
    first, second = line(ask(), ask("b")), line(ask(), ask("b"), node("c"))
    await started(harness, first)
    left = machine_of(harness).run.graph.fingerprint
    harness.deploy(second)
    signal(harness, "approve")
    await harness.advance()
    harness.deploy(first)
    signal(harness, "migrate", {"version": 1, "fingerprint": left})
    signal(harness, "approve")
    await harness.advance(60)
    harness.deploy(second)
    await harness.advance(60)


async def pinned(harness):
    await started(harness, line(ask(show=["cents"]), ask("b")), pinned=True)
    harness.deploy(new := line(ask(show=["text"]), ask("b"), version=2))
    signal(harness, "migrate", {"version": 2, "fingerprint": "any"})
    await harness.migrate(new, unpin=True)
    signal(harness, "approve")
    await harness.advance()


async def a_resolution_meets_a_migration(harness):
    pay = node("pay", raising(OSError("no answer")), "effect")
    run = await started(harness, line(pay))
    [effect] = await run.effects()
    aim = {"key": effect.key, "attempt": 1, "set": {"cents": 1}}
    signal(harness, "resolve", aim | {"outcome": "retry"})
    signal(harness, "resolve", aim | {"outcome": "done", "set": {"cents": "many"}})
    await harness.advance()
    new = line(pay, version=2)
    new.migration(from_version=1)(lambda old: old)
    harness.deploy(new)
    await run.resolve(done=True, set={"cents": 1})
    await harness.advance()


async def an_effect_kept_for_another_item(harness):
    strategy = line(each(node("pay", kind="effect")), ask())
    run = await started(harness, strategy, items=["a", "b"])
    await run.rollback("each", keep=["pay"], set={"items": ["c", "b", "d", "e"]})
    await harness.advance()
    for outcome in ("done", "done", "retry", "retry"):
        visit = next(each for each in machine_of(harness).run.all_progress() if each.blocked)
        signal(harness, "resolve", {"outcome": outcome, "key": visit.key, "attempt": 0})
        await harness.advance()


async def undos_that_fail(harness):
    undo = raising(OSError("no answer"))
    effects = [node(name, kind="effect", undo=undo) for name in "abc"]
    run = await started(harness, line(*effects, ask()))
    await run.cancel(undo=True)
    await harness.advance(600)
    await run.resolve(done=True)
    await harness.advance(600)
    await run.cancel()
    await harness.advance()


async def an_undo_that_is_gone(harness):
    run = await started(harness, line(node("a", kind="effect", undo=lambda state: None), ask()))
    harness.deploy(line(ask(), version=2))
    await run.cancel(undo=True)
    await harness.advance()
    signal(harness, "pause")
    signal(harness, "cancel")
    await harness.advance()


async def rollbacks_that_race(harness):
    run = await started(harness, line(node("a", kind="effect", undo=lambda state: None)))
    stale = await run._reader().view()
    for _ in range(2):
        await run.rollback("a")
        await run.result()
    harness._server._requests.clear()
    late = Rollback(command="late", order=RollbackOrder(to=0), reopens=True)
    await start_reopened(harness.temporal, stale, late)
    await harness.advance()


async def a_failing_map(harness):
    def fail(state):
        if state.text == "b":
            raise Fail("hopeless")

    body = each(node("a", fail), node("pay", kind="effect"), on_error="skip")
    await started(harness, line(body, node("z", raising(Unavailable("down")))), items=list("abc"))
    await harness.advance(600)


async def a_node_that_kills_its_workers(harness):
    for _ in range(6):
        harness.crash("a")
    await started(harness, line(node("a")))
    await harness.advance(600)
    signal(harness, "resume")
    await harness.advance(600)


async def a_map_takes_its_error_edge(harness):
    def fail(state):
        if state.text == "a":
            raise PermanentError("hopeless")

    strategy = line(each(node("a", fail), node("pay", kind="effect")))
    strategy.edge("each", END, on="error")
    harness.crash("each[1]/pay")
    await started(harness, strategy, items=list("bca"))
    await harness.advance(600)
    signal(harness, "resolve", {"outcome": "done", "key": "none", "attempt": 1})
    await harness.advance()


async def an_undo_in_doubt_is_given_up(harness):
    run = await started(harness, line(node("a", kind="effect", undo=lambda state: None), ask()))
    harness.crash("a")
    await run.cancel(undo=True)
    await harness.advance(600)
    await run.cancel()
    await harness.advance()


async def a_yes_is_outgrown(harness):
    def raise_it(state):
        state.cents += 1

    def both(strategy):
        return strategy.parallel("both", *(node(name, kind="effect")(strategy) for name in "lr"))

    effects = [node(name, kind="effect") for name in "ab"]
    guarding = ask(show=["cents"], editable=["cents"], guards=["a", "b", "both"])
    strategy = line(guarding, effects[0], node("raise", raise_it), effects[1], both)
    strategy.edge("ask", END, when=lambda state: state.cents > 100)
    run = await started(harness, strategy)
    for edit in (None, {"cents": 200}):
        [request] = (await run.wait()).approvals
        await run.approve(request.id, edit=edit)
    await harness.advance()
    await run.resume()
    await harness.advance()


async def a_branch_is_asked_again(harness):
    def both(strategy):
        body = Strategy("branch", Order)
        bump = node("raise", lambda state: setattr(state, "cents", 6))
        body.chain(START, bump(body), node("pay", kind="effect")(body), END)
        return strategy.parallel("both", strategy.subgraph("l", body), node("r")(strategy))

    run = await started(harness, line(ask(show=["cents"], editable=["cents"]), both))
    await run.approve()
    [request] = (await run.wait()).approvals
    await run.reject(request.id)
    await harness.advance()


async def a_migration_passes_an_intent(harness):
    refused = node("pay", raising(NotDone("refused")), "effect", retries=0)
    run = await started(harness, line(refused, ask(expires=60)))
    new = line(ask(expires=60), version=2)
    new.migration(from_version=1, nodes={"pay": "ask"})
    harness.deploy(new)
    await run.resume()
    await harness.advance()
    signal(harness, "migrate", {"version": 3, "fingerprint": "none"})
    harness._server.work(harness._server.latest["run"])
    harness._server.pass_time(harness._server.now_ms + 61_000)
    await harness.advance()
    await run.cancel()
    await harness.advance()


async def a_binding_that_fails(harness):
    strategy = line(node("a"))
    strategy.edge(START, END, when=raising(KeyError("total")))
    await started(harness, strategy)


CORNERS = (
    malformed_commands,
    malformed_starts,
    who_may_decide,
    too_many_ballots,
    a_full_inbox,
    heavy_notices,
    many_heavy_jobs_at_once,
    budgets,
    no_store,
    a_step_too_large_for_no_store,
    the_same_number,
    pinned,
    a_resolution_meets_a_migration,
    an_effect_kept_for_another_item,
    undos_that_fail,
    an_undo_that_is_gone,
    rollbacks_that_race,
    a_failing_map,
    a_node_that_kills_its_workers,
    a_map_takes_its_error_edge,
    an_undo_in_doubt_is_given_up,
    a_yes_is_outgrown,
    a_branch_is_asked_again,
    a_migration_passes_an_intent,
    a_binding_that_fails,
)


async def play(corner):
    async with Harness(seed=corner.__name__) as harness:
        await corner(harness)
