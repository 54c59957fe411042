"""Edges, retries, timeouts, and nodes that misbehave."""

import asyncio
import itertools
import socket
import threading
from typing import Any

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Fail, RetryAfter
from tests.runs.helpers import Order, named, note
from tests.support.bank import call
from tests.support.waiting import eventually


async def test_conditions_are_tried_in_order_and_cycles_go_round(serve, client):
    strategy = named()

    @strategy.node
    def count(state, ctx):
        state.amount = ctx.visit

    strategy.chain(START, count, count)
    strategy.edge(count, note(strategy, "first"), when=lambda state: state.amount >= 3)
    strategy.edge(count, note(strategy, "second"), when=lambda state: state.amount >= 3)
    strategy.edge("first", END)
    strategy.edge("second", END)
    await serve(strategy)
    run = await client.start(strategy, Order())
    assert await run.result() == Order(amount=3, notes=["first"])
    assert [(await run.state(at=step)).amount for step in range(4)] == [0, 1, 2, 3]


async def test_a_node_out_of_retries_blocks_with_no_trace_of_its_tries_until_resumed(
    serve, client, bank
):
    strategy = named()

    @strategy.node(retries=2, backoff=0.01)
    def flaky(state):
        state.amount += 1
        call("lookup")

    strategy.chain(START, flaky, END)
    bank.fail("lookup", times=4)
    await serve(strategy)
    run = await client.start(strategy, Order())
    with pytest.raises(
        perdure.RunBlocked, match="'flaky' failed 3 times: ConnectionError: lookup is down"
    ):
        await run.result()
    assert len(bank.calls()) == 3
    assert [entry.kind for entry in await run.log()].count("try") == 3

    assert (await run.resume()).accepted
    assert (await run.result()).amount == 1


async def test_backoff_doubles_and_retry_after_uses_up_no_retry(serve, client):
    strategy = named()

    @strategy.node(retries=2, backoff=0.2)
    async def flaky(state, ctx):
        if ctx.attempt <= 3:
            raise RetryAfter(0.3) if ctx.attempt == 1 else ValueError("not yet")

    strategy.chain(START, flaky, END)
    await serve(strategy)
    run = await client.start(strategy, Order())
    await run.result()
    times = [entry.at.timestamp() for entry in await run.log() if entry.node == "flaky"]
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert all(wait >= least for wait, least in zip(waits, [0.3, 0.2, 0.4], strict=True))


@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_a_timeout_takes_the_error_edge_with_the_error(serve, client, kind):
    strategy, stopped = named(), threading.Event()

    def spin(state):
        try:
            while not stopped.wait(0.01):
                pass
        finally:
            stopped.set()

    async def hang(state):
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    @strategy.node
    def handle(state, ctx):
        state.notes.append(f"{ctx.error.node}: {ctx.error}")

    strategy.node(name="slow", timeout=0.3, retries=0)(spin if kind == "sync" else hang)
    strategy.chain(START, "slow", END)
    strategy.edge("slow", handle, on="error")
    strategy.edge(handle, END)
    await serve(strategy)
    final = await (await client.start(strategy, Order())).result()
    assert final.notes == ["slow: TimeoutError: it ran past its timeout of 0.3 s"]
    await eventually(stopped.is_set)


async def test_fail_closes_the_run_and_cannot_be_swallowed(serve, client):
    strategy = named()

    @strategy.node
    def refuse(state):
        try:
            raise Fail("No such order.")
        except Exception:
            state.amount = 1

    strategy.chain(START, refuse, END)
    await serve(strategy)
    with pytest.raises(perdure.RunFailed) as caught:
        await (await client.start(strategy, Order())).result()
    assert caught.value.reason == "No such order."


class Loose(BaseModel):
    kept: str = "before"
    extra: Any = None


def open_socket(state):
    state.kept = "after"
    with socket.socket() as state.extra:
        pass


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (open_socket, "field 'extra' holds something that is not JSON"),
        (lambda state: state, "it returned a Loose"),
        (lambda state: exit(3), "called sys.exit(3)"),
        (lambda state: next(iter([])), "StopIteration"),
    ],
)
async def test_a_misbehaving_node_is_named_with_its_cause_and_drops_nothing(
    serve, client, function, cause
):
    strategy = named(Loose)
    strategy.node(name="careless", retries=0)(function)
    strategy.chain(START, "careless", END)
    await serve(strategy)
    run = await client.start(strategy, Loose())
    status = await run.wait()
    assert status.status == "blocked"
    assert "'careless'" in status.reason and cause in status.reason
    assert await run.state() == Loose()


@pytest.mark.parametrize("local", [False, True])
async def test_an_endless_loop_blocks_at_max_steps(serve, client, local):
    strategy = named(max_steps=7, checkpoint_every=3)
    strategy.chain(START, note(strategy, "again", local=local), "again")
    strategy.edge("again", END, when=lambda state: len(state.notes) == 10)
    await serve(strategy)
    run = await client.start(strategy, Order())
    status = await run.wait()
    assert (status.status, len((await run.state()).notes)) == ("blocked", 7)
    assert status.step in ((1, 2, 3) if local else (7,))  # Time may end a step at a checkpoint.
    await run.resume()
    assert len((await run.result()).notes) == 10


async def test_a_local_node_that_fails_keeps_the_steps_before_it(serve, client):
    strategy = named()

    @strategy.node(local=True, retries=0)
    def broken(state):
        state.notes.append("half")
        raise ValueError("no")

    strategy.chain(
        START, note(strategy, "a", local=True), note(strategy, "b", local=True), broken, END
    )
    await serve(strategy)
    run = await client.start(strategy, Order())
    status = await run.wait()
    assert (status.status, status.at, (await run.state()).notes) == (
        "blocked",
        ["broken"],
        ["a", "b"],
    )
