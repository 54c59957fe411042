"""A catch-up lets the run go on, turns it away, or blocks it. It never repeats the run's work."""

import random
from collections import Counter

import pytest
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send, interrupt

from perdure.adapters import from_langgraph
from perdure.testing import Harness
from tests.adapters.langgraph_graphs.support import Log, asked, blocked, graph_of
from tests.adapters.langgraph_graphs.versions import FAN, LINE, finish, review, version

ONLY_LOGS = {"review": lambda state: {"log": review(state)["log"]}}


def sending(*amounts, to="review", also=()):
    return lambda state: [*also, *(Send(to, {"amount": n}) for n in amounts)], [to, *also]


@pytest.fixture
def catch_up(harness, deploy, paid):
    async def migrate(*paths, on=("guard",), **options):
        new = version(2, *paths, paid=paid, **options)
        new.migration(from_version=1, catch_up=on)
        await deploy(new)
        await harness.migrate(new)

    return migrate


@pytest.mark.parametrize("also", [(), ("pay",)])
async def test_tasks_that_the_run_has_are_not_sent_again(park, catch_up, paid, also):
    route = sending(1, 2, also=also)
    run = await park("START load", "review", "pay", route={"load": route}, **ONLY_LOGS)
    await run.approve(request=(await run.status()).approvals[0].id, answer=True)
    await asked(run)
    await catch_up("START load guard", "review", "pay", route={"guard": route}, **ONLY_LOGS)
    assert await asked(run) == {"review[1]": {"amount": 2}}
    assert await finish(run) == ["load", "guard", *also, "review", "review"]
    assert paid == [5] * len(also)


async def test_other_tasks_than_the_run_has_block_it(park, catch_up):
    run = await park("START load", "review", route={"load": sending(1, 2)})
    await catch_up("START load guard", "review", route={"guard": sending(1)})
    assert "it gives 'review' other inputs than the run has" in await blocked(run)


async def test_tasks_for_a_node_that_the_run_has_passed_are_warned_of(park, catch_up, paid):
    run = await park("START load", "pay review", route={"load": sending(1, 2, to="pay")})
    await catch_up("START load guard", "pay review", route={"guard": sending(1, 2, 3, to="pay")})
    await finish(run)
    [warning] = (await run.status()).warnings
    assert "has tasks for 'pay', which the run has passed" in warning
    assert sorted(paid) == [1, 2]


@pytest.mark.parametrize("to", ["triage", END])
async def test_a_guard_guards_what_lies_behind_an_undeclared_route(park, catch_up, paid, to):
    route = {"triage": (lambda state: "review",)}
    run = await park("START triage", "review pay", route=route)
    route["guard"] = (lambda state: to, ["triage", END])
    await catch_up("START guard", "triage", "review pay", route=route)
    await finish(run)
    assert paid == [5] * (to != END)


async def test_a_node_that_is_sent_each_item_is_not_caught_up_on_once(park, refusal):
    await park("START load", "review", route={"load": sending(1, 2)})
    new = version(2, "START load", "guard review", route={"load": sending(1, 2, to="guard")})
    new.migration(from_version=1, catch_up=["guard"])
    assert "'guard' may be meant to run for each of several inputs" in await refusal(new)


async def test_a_guard_that_leads_to_one_of_two_positions_blocks(park, catch_up):
    run = await park("START load review", "load sign")
    route = {"guard": (lambda state: "sign", ["review", "sign"])}
    await catch_up("START load guard", "review", "sign", route=route)
    assert "turns the run away from 'review', while 'sign' is at work" in await blocked(run)


@pytest.mark.parametrize("other", ["audit", "note"])
async def test_a_guard_that_turns_away_does_not_drop_a_catch_up_beside_it(park, catch_up, other):
    run, route = await park(LINE), {"guard": (lambda state: END, ["review", END])}
    await catch_up(
        "START load guard", f"load {other}", "review pay", route=route, on=["guard", other]
    )
    assert sorted(await finish(run)) == sorted(["load", "guard", other])


async def test_a_guard_does_not_turn_away_what_a_plain_edge_leads_to_as_well(park, catch_up):
    run, route = await park(LINE), {"guard": (lambda state: END, ["review", END])}
    await catch_up(LINE, "load guard", route=route)
    assert await finish(run) == ["load", "guard", "review", "pay"]


@pytest.mark.parametrize("laps", [0, 1])
@pytest.mark.parametrize("entry", ["START", "START load"])
async def test_a_guard_at_the_head_of_a_loop_does_not_redo_the_lap(park, catch_up, entry, laps):
    def again(to):
        return {"review": (lambda s: to if s["log"].count("review") <= laps else END, [to, END])}

    run = await park(f"{entry} draft review", route=again("draft"))
    for _ in range(laps):
        await run.approve(answer=True)
    [request] = (await run.wait()).approvals
    await catch_up(f"{entry} guard draft review", route=again("guard"))
    assert [each.id for each in (await run.wait()).approvals] == [request.id]
    assert (await finish(run))[-3:] == ["draft", "guard", "review"]


async def test_a_guard_may_lead_to_a_node_that_was_passed_in_an_earlier_lap(park, catch_up, paid):
    again = (lambda state: "load" if state["log"].count("load") < 2 else END, ["load", END])
    run = await park("START load review pay close", route={"close": again})
    await run.approve(answer=True)
    await asked(run)
    route = {"close": again, "guard": (lambda state: "close", ["review", "close"])}
    await catch_up("START load guard", "review pay close", route=route)
    assert "leads to close" in await blocked(run)
    await run.resume()
    assert (await finish(run))[-3:] == ["load", "guard", "close"]
    assert paid == [5]


async def test_a_new_route_to_a_done_effect_says_that_it_may_be_repeated(park, catch_up):
    ways = ["pay", "hold"]
    run = await park("START load", "hold pay review", route={"load": (lambda s: "pay", ways)})
    await catch_up("START load guard", "hold pay review", route={"guard": (lambda s: "hold", ways)})
    assert "may then do it a second time" in await blocked(run)


async def test_check_warns_of_a_router_that_will_not_see_the_catch_up(harness, park):
    await park(LINE)
    route = {"load": (lambda state: "review" if state["ok"] else END, ["review", END])}
    new = version(2, "START guard load", "review pay", route=route)
    new.migration(from_version=1, catch_up=["guard"])
    [run] = (await harness.check(new)).runs
    assert "'load' has a new route to choose, and does not choose again" in run.reason


@pytest.mark.parametrize("after", [["pay mail", "pay book"], ["mail"]], ids=["fan-out", "send"])
async def test_an_effect_that_is_resolved_under_a_catch_up_is_done_once(
    harness, deploy, paid, after
):
    mail = {"mail": lambda state: {"log": [f"mail {state['amount']}"]}}
    options = {"paid": paid, "route": {"pay": sending(7, to="mail")} if len(after) < 2 else {}}
    harness.crash("pay")
    run = await harness.start(version(1, "START pay", *after, **options, **mail), {"amount": 5})
    await blocked(run)
    new = version(2, "START guard pay", *after, **options, **mail)
    new.migration(from_version=1, catch_up=["guard"])
    await deploy(new)
    await run.resolve(done=True)
    assert await finish(run) == ["guard", *(["book", "mail 5"] if len(after) > 1 else ["mail 7"])]
    assert paid == [5]


def halve(state):
    return {"amount": state["amount"] / 2}


@pytest.mark.parametrize("done", [True, False])
async def test_it_does_not_change_the_input_of_an_effect_in_doubt(harness, catch_up, paid, done):
    harness.crash("pay")
    run = await harness.start(version(1, "START pay mail", paid=paid), {"amount": 6})
    await blocked(run)
    await catch_up("START guard pay mail", guard=halve)
    await run.resume()
    assert "changes 'amount', while effect 'pay' may or may not have" in await blocked(run)
    assert (await run.resolve(done=done)).accepted
    await run.resume()
    assert (await finish(run))[-1] == "mail"
    assert paid == ([6] if done else [6, 3])


async def test_it_does_not_change_what_a_person_has_said_yes_to(park, catch_up, paid):
    run = await park("START review sign pay")
    await run.approve(answer=True)
    await asked(run)
    await catch_up("START guard review sign pay", guard=halve)
    assert "has gone on from an answer at 'review'" in await blocked(run)


async def test_it_does_not_overwrite_what_a_subgraph_has_changed(park, catch_up):
    nodes = {"fee": lambda state: {"amount": 4}, "review": review}
    desk = graph_of(nodes, "START fee review").compile()
    run = await park("START desk pay", desk=desk)
    await catch_up("START guard desk pay", desk=desk, guard=halve)
    assert "it changes 'amount', as 'desk' has done too" in await blocked(run)


async def test_a_new_approval_is_asked_in_each_branch_about_its_own_input(harness, deploy, paid):
    def strategy(number, **options):
        pay = {"pay": lambda state: interrupt("Now?") and paid.append(state["amount"])}
        builder = graph_of(pay, "START load").add_conditional_edges(
            "load", *sending(1, 2, to="pay")
        )
        effects = {"pay": {"asks_first": True, **options}}
        return from_langgraph("g", builder.compile(), version=number, effects=effects)

    run = await harness.start(strategy(1), {"amount": 600})
    await asked(run)
    (new := strategy(2, approval=True)).migration(from_version=1, catch_up=["pay.approval"])
    await deploy(new)
    await harness.migrate(new)
    shown = await asked(run)
    assert [shown[f"pay.approval[{i}]"] for i in (0, 1)] == [
        {"input": {"amount": n}} for n in (1, 2)
    ]
    while open_requests := (await run.wait()).approvals:
        request = max(open_requests, key=lambda each: "approval" in each.node)
        await run.approve(
            request=request.id, **({} if "approval" in request.node else {"answer": 1})
        )
    assert sorted(paid) == [1, 2]


@pytest.mark.parametrize("beside", [(), ("load audit",)])
async def test_a_subgraph_sees_what_a_catch_up_outside_it_writes(park, catch_up, paid, beside):
    desk = graph_of({"desk": graph_of({"review": review}, "START review").compile()}, "START desk")
    run = await park("START load desk pay", *beside, desk=desk.compile())
    guard = lambda state: {"amount": 4}  # noqa: E731
    paths = "START load guard desk pay", *beside
    await catch_up(*paths, desk=desk.compile(), guard=guard)
    assert await asked(run) == {"desk/desk/review": {"amount": 4}}
    await finish(run)
    assert paid == [4]


async def test_a_subgraph_that_was_sent_keeps_its_own_input(park, catch_up):
    desk, route = graph_of({"review": review}, "START review").compile(), sending(1, to="desk")
    run = await park("START load", route={"load": route}, desk=desk)
    guard = lambda state: {"amount": 4}  # noqa: E731
    await catch_up("START guard load", route={"load": route}, desk=desk, guard=guard)
    assert await asked(run) == {"desk/review": {"amount": 1}}


async def test_a_subgraph_that_has_ended_does_not_erase_what_a_catch_up_writes(park, catch_up):
    audit = graph_of({}, "START note").compile()
    run = await park(*FAN, audit=audit)
    paths = "START guard load review", *FAN[1:]
    await catch_up(*paths, audit=audit, guard=lambda state: {"amount": 4})
    assert "it changes 'amount', which the subgraph 'audit' has ended with" in await blocked(run)


class Tree:
    """A drawn graph in which one way leads to each node, so that each runs once in a lap, or once
    for each item. Version 2 has a guard that takes over all the ways out of one node."""

    def __init__(self, seed):
        draw, self.ran = random.Random(seed), Counter()
        self.names = [f"n{i}" for i in range(draw.randint(4, 7))]
        self.ways = {
            name: (
                draw.choice(self.names[max(0, i - 3) : i]),
                draw.choice(["edge", "route", "send"]),
            )
            for i, name in enumerate(self.names)
            if i
        }
        self.asking = draw.sample(self.names[1:], 2)
        self.guarded = draw.choice(sorted({source for source, _ in self.ways.values()}))
        self.stops, self.answers = draw.random() < 0.4, draw.randint(0, 3)

    def node(self, name):
        def node(state):
            if name in self.asking:
                interrupt(name)
            self.ran[name] += 1
            return {"log": [name]}

        return node

    def strategy(self, number):
        builder = StateGraph(Log).add_node("last", self.node("last")).add_edge(START, "n0")
        for name in self.names:
            builder.add_node(name, self.node(name))
            ways = {to: how for to, (source, how) in self.ways.items() if source == name}
            source = "guard" if number == 2 and name == self.guarded else name
            if source == "guard":
                builder.add_node(source, self.node(source)).add_edge(name, source)
            if source == "guard" and self.stops:
                builder.add_conditional_edges(source, lambda state: END, [*ways, END])
                continue
            for to, how in ways.items():
                if how == "edge":
                    builder.add_edge(source, to)
            if routed := {to: how for to, how in ways.items() if how != "edge"}:
                builder.add_conditional_edges(source, self.router(routed), [*routed])
        leaves = {*self.names} - {source for source, _ in self.ways.values()}
        builder.add_edge(sorted(leaves), "last")
        laps = lambda state: "n0" if state["log"].count("last") < 2 else END  # noqa: E731
        builder.add_conditional_edges("last", laps, ["n0", END])
        effects = {name: {"asks_first": True} for name in self.names}
        return from_langgraph("tree", builder.compile(), version=number, effects=effects)

    def router(self, ways):
        sends = {to for to, how in ways.items() if how == "send" and self.is_leaf(to)}
        return lambda state: [
            *(ways.keys() - sends),
            *(Send(to, n) for to in sends for n in (1, 2)),
        ]

    def is_leaf(self, name):
        return all(source != name for source, _ in self.ways.values())

    def behind(self, name):
        later = [to for to, (source, _) in self.ways.items() if source == name]
        return {*later, *(each for to in later for each in self.behind(to))}


async def answer(run, times=1000):
    while (status := await run.wait()).status == "waiting" and (times := times - 1) >= 0:
        await run.approve(request=status.approvals[0].id, answer=True)
    return status


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 300))]
)
async def test_a_guard_in_a_drawn_graph_repeats_nothing_and_lets_nothing_past(seed):
    tree, undisturbed = Tree(seed), Tree(seed)
    async with Harness() as harness:
        await answer(await harness.start(undisturbed.strategy(1), {}))
    async with Harness() as harness:
        run = await harness.start(tree.strategy(1), {})
        await answer(run, tree.answers)
        before, new = tree.ran.copy(), tree.strategy(2)
        new.migration(from_version=1, catch_up=["guard"])
        harness.deploy(new)
        assert [
            each.reason for each in (await harness.migrate(new)).runs if each.outcome != "moved"
        ] == []
        status = await answer(run)
    del tree.ran["guard"]
    if tree.stops:
        assert tree.ran <= undisturbed.ran
        assert not tree.behind(tree.guarded) & {*(tree.ran - before)}
    else:
        assert (status.status, status.reason, tree.ran) == ("completed", None, undisturbed.ran)
