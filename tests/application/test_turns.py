"""`exclusive=`, in the Harness. `test_real_turns.py` has the tests that need real processes."""

import pytest

from perdure import END, START, DefinitionError, Fail, InvalidValue, Strategy
from perdure.testing import Harness, crash_everywhere
from perdure_protocol import limits
from tests.application.orders import Order


def desk(done, *, version=1, exclusive=lambda state: state.customer, asks=True):
    strategy = Strategy("desk", Order, version=version, exclusive=exclusive)

    @strategy.effect(idempotent=True, undo=lambda state: done.append(f"undo {state.order_id}"))
    def begin(state):
        done.append(f"begin {state.order_id}")

    @strategy.node
    def finish(state):
        if state.order_id == "bad":
            raise Fail("no good")
        done.append(f"finish {state.order_id}")

    steps = [strategy.approval("ok", question="?")] if asks else []
    strategy.chain(START, begin, *steps, finish, END)
    return strategy


async def start(harness, strategy, *ids, customer="ada"):
    return [
        await harness.start(strategy, {"order_id": id, "customer": customer}, id=id) for id in ids
    ]


@pytest.mark.parametrize("by_name", [False, True])
async def test_runs_of_one_key_go_one_at_a_time_in_order_of_arrival(harness, by_name):
    harness.deploy(strategy := desk(done := [], asks=False))
    runs = await start(harness, "desk" if by_name else strategy, *"cab")
    for run in reversed(runs):
        await run.result()
    assert done == [f"{what} {id}" for id in "cab" for what in ("begin", "finish")]


async def test_a_run_says_behind_whom_it_waits_and_another_key_does_not_wait(harness):
    strategy = desk(done := [])
    _, b, c = await start(harness, strategy, *"abc")
    await start(harness, strategy, "z", customer="bob")
    await harness.advance()
    assert done == ["begin a", "begin z"]
    assert (await b.wait()).reason == "It waits for its turn at the key 'ada', behind run a."
    assert (await c.status()).reason.endswith("behind run a and 1 more.")


@pytest.mark.parametrize(
    "end", ["approve", "reject", "cancel", "undo", "terminate", "erase", "fail"]
)
async def test_the_turn_passes_on_however_its_holder_ends(harness, end):
    holder, waiter = await start(harness, desk(done := []), "bad" if end == "fail" else "a", "b")
    await harness.advance()
    assert "begin b" not in done
    if end == "terminate":
        harness._server.latest[holder.id].close("workflow_execution_terminated")
    elif end == "erase":
        await harness.erase(holder.id, end=True)
    elif end == "undo":
        await holder.cancel(undo=True)
    else:
        await getattr(holder, "approve" if end == "fail" else end)()
    await harness.advance()
    assert (await waiter.status()).at == ["ok"] and done[-1] == "begin b"


@pytest.mark.parametrize("end", ["cancel", "terminate"])
async def test_a_run_that_ends_while_it_waits_is_passed_over(harness, end):
    a, b, _ = await start(harness, desk(done := []), *"abc")
    await harness.advance()
    if end == "cancel":
        await b.cancel(undo=True)
    else:
        harness._server.latest["b"].close("workflow_execution_terminated")
    await a.approve()
    await harness.advance()
    assert done == ["begin a", "finish a", "begin c"]


async def test_a_run_that_ends_before_its_first_step_gives_its_turn_up(harness):
    a, b = await start(harness, desk([]), *"ab")
    await a.cancel()
    await harness.advance()
    assert (await a.status()).step == 0 and (await b.status()).at == ["ok"]


async def test_a_run_that_is_paused_in_line_lets_others_by_and_keeps_its_place(harness):
    a, b, c, _ = await start(harness, desk(done := []), *"abcd")
    await harness.advance()
    await b.pause()
    await a.approve()
    await harness.advance()
    await b.resume()
    await harness.advance(10)
    await c.approve()
    await harness.advance()
    assert [each for each in done if "begin" in each] == ["begin a", "begin c", "begin b"]


async def test_a_holder_keeps_its_turn_through_a_migration_and_a_continue_as_new(harness):
    harness._services.segment_events = 5
    a, b = await start(harness, desk(done := []), *"ab")
    await harness.advance()
    harness.deploy(new := desk(done, version=2))
    await harness.migrate(new)
    for _ in range(5):
        await a.pause()
        await a.resume()
    await harness.advance()
    assert (await a.status()).version == (await b.status()).version == 2
    assert harness._server.latest["a"].machine.run.previous and done == ["begin a"]
    await a.approve()
    await a.result()
    assert (await b.wait()).at == ["ok"]


async def test_a_closed_run_that_is_rolled_back_waits_for_its_turn_before_it_undoes(harness):
    a, b = await start(harness, desk(done := []), *"ab")
    await a.wait()
    await a.approve()
    await harness.advance()
    await a.rollback("begin")
    assert (await a.wait()).reason.endswith("behind run b.") and "undo a" not in done
    await b.approve()
    await harness.advance()
    assert done[2:] == ["begin b", "finish b", "undo a", "begin a"]


async def test_a_paused_fork_holds_nobody_up_and_waits_once_it_is_resumed(harness):
    strategy = desk(done := [])
    [a] = await start(harness, strategy, "a")
    await a.wait()
    fork = await a.fork("ok", id="fork", set={"order_id": "f"})
    await harness.advance(10)
    await start(harness, strategy, "b")
    await a.approve()
    await harness.advance(10)
    await fork.resume()
    assert (await fork.wait()).reason.endswith("behind run b.") and done[-1] == "begin b"


async def test_runs_in_flight_take_turns_from_the_deploy_that_adds_exclusive(harness):
    a, b = await start(harness, desk(done := [], exclusive=None), *"ab")
    await harness.advance()
    harness.deploy(strategy := desk(done))
    [c] = await start(harness, strategy, "c")
    await c.wait()
    await a.approve()
    await harness.advance(10)
    assert (await a.status()).reason.endswith("behind run c.") and "finish a" not in done
    harness.deploy(free := desk(done, exclusive=None))
    await harness.migrate(free)
    await b.approve()
    await harness.advance()
    assert {"finish a", "finish b"} <= set(done)


async def test_a_client_with_another_key_function_does_not_hold_the_wrong_key(harness):
    harness.deploy(served := desk(done := []))
    await start(harness, desk([], exclusive=lambda state: "bob"), "a")
    await harness.advance(10)
    [b] = await start(harness, served, "b")
    await start(harness, served, "z", customer="bob")
    await harness.advance(10)
    assert done == ["begin a", "begin z"] and (await b.status()).reason.endswith("run a.")


async def test_a_crash_anywhere_keeps_the_order():
    async def scenario(harness):
        for run in await start(harness, desk(done := [], asks=False), *"ab"):
            await run.result()
        return list(dict.fromkeys(done))

    assert (await crash_everywhere(scenario)).outcome == [
        "begin a",
        "finish a",
        "begin b",
        "finish b",
    ]


async def test_a_bad_key_is_refused_at_the_start_or_blocks_a_run_that_is_started_by_name(harness):
    strategy = desk([])
    with pytest.raises(InvalidValue, match="A key has 1 to 255 characters"):
        await start(harness, strategy, "a", customer="c" * 256)
    [run] = await start(harness, "desk", "a", customer="")
    status = await run.wait()
    assert status.status == "blocked" and "in its exclusive=" in status.reason
    await run.rollback(START, set={"customer": "ada"})
    assert (await run.wait()).at == ["ok"]


async def test_only_so_many_runs_wait_for_one_key(harness, monkeypatch):
    monkeypatch.setattr(limits, "WAITERS_PER_KEY", 2)
    a, _ = await start(harness, strategy := desk([]), *"ab")
    with pytest.raises(InvalidValue, match="2 runs wait for the key 'ada' already"):
        await start(harness, strategy, "c")
    [c] = await start(harness, "desk", "c")
    await harness.advance(10)
    assert "2 runs wait for the key 'ada' already" in (await c.status()).reason
    await a.approve()
    await harness.advance(60)
    assert (await c.status()).reason.endswith("behind run b.")


async def test_to_wait_behind_an_approval_for_ever_is_reported(harness):
    _, b = await start(harness, desk([]), *"ab")
    with pytest.raises(TimeoutError, match="waiting for ever"):
        await b.result()


async def test_wait_returns_only_once_a_run_behind_one_at_work_needs_someone(harness):
    a, b = await start(harness, desk([]), *"ab")
    assert (await b.wait()).reason.endswith("behind run a.")
    await a.approve()
    assert (await b.status()).status == "working"
    assert (await b.wait()).at == ["ok"]


async def test_a_run_that_waits_for_a_child_of_its_own_key_is_reported_as_blocked(harness):
    strategy = Strategy("desk", Order, exclusive=lambda state: state.customer)
    strategy.chain(START, strategy.child("again", strategy, input=lambda state: state), END)
    [run] = await start(harness, strategy, "a")
    status = await run.wait()
    assert status.status == "blocked" and "they wait for each other" in status.reason
    await run.cancel()
    assert (await harness.run(status.children[0]).wait()).status == "canceled"


async def test_two_runs_whose_children_want_each_others_key_are_both_blocked(harness):
    strategy = Strategy("desk", Order, exclusive=lambda state: state.customer)
    to_other = lambda state: Order(order_id="", customer=state.order_id)  # noqa: E731
    strategy.chain(START, strategy.node(name="book")(lambda state: None), END)
    strategy.edge("book", strategy.approval("ok", question="?"), when=lambda state: state.order_id)
    strategy.chain("ok", strategy.child("credit", strategy, input=to_other), END)
    runs = [await harness.start(strategy, Order(order_id=b, customer=a)) for a, b in ("ab", "ba")]
    await harness.advance()
    for run in runs:
        await run.approve()
    await harness.advance(10)
    assert ["Cancel one of them" in (await run.status()).reason for run in runs] == [True, True]
    await runs[0].cancel()
    await runs[1].result()


async def test_a_key_function_that_changes_under_one_version_is_noticed(harness):
    [a] = await start(harness, desk(done := []), "a", customer="Ada")
    await a.wait()
    harness.deploy(new := desk(done, exclusive=lambda state: state.customer.lower()))
    assert "exclusive= has changed" in (await harness.check(new)).findings[0].reason
    [b] = await start(harness, new, "b")
    await b.wait()
    await a.approve()
    assert (await a.wait()).reason.endswith("behind run b.") and "finish a" not in done


def test_a_nested_strategy_cannot_be_exclusive():
    outer = Strategy("outer", Order)
    outer.chain(START, outer.subgraph("inner", desk([])), END)
    with pytest.raises(DefinitionError, match="Run it with child"):
        Harness(outer)
