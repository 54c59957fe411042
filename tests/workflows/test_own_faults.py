"""Once an effect or an undo has begun, no failure in Perdure's own code makes it run again."""

import inspect
import itertools
import sys

import pytest

from perdure import END, START, Strategy, Unavailable
from perdure.testing import Harness
from perdure_activities import executor
from tests.runs.helpers import Order

OURS = ("perdure_activities", "perdure_store", "perdure_strategies", "perdure_protocol")


class Unprintable(Exception):
    def __str__(self):
        return self.response["detail"]


class Tripwire:
    """Once armed, raises `error` on entering the nth function that the job's handling calls."""

    def __init__(self, nth, error):
        self.left, self.error, self.tripped = nth, error, False

    def arm(self):
        sys.settrace(self.entered)

    def entered(self, frame, event, argument):
        resumed = frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_GENERATOR)
        if resumed or not frame.f_globals.get("__name__", "").startswith(OURS):
            return
        while frame and frame.f_code is not executor._watched.__code__:
            frame = frame.f_back
        self.left -= frame is not None
        if self.left < 0:
            self.tripped = True
            raise self.error("ours")


def shop(acting, act):
    strategy = Strategy("shop", Order)

    async def nothing(state):
        pass

    body, undo = (act, None) if acting == "effect" else (nothing, act)
    pay = strategy.effect(name="pay", undo=undo, backoff=0)(body)
    strategy.chain(START, pay, strategy.approval("ship", question="Ship?"), END)
    return strategy


async def settle(harness, strategy, acting):
    run = await harness.start(strategy, Order())
    await run.wait()
    if acting == "undo":
        await run.cancel(undo=True)
    await harness.advance(600)
    return run, await run.wait()


@pytest.mark.parametrize("error", [RuntimeError, pytest.param(Unavailable, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("acting", "raises"), [("effect", False), ("effect", True), ("undo", False)]
)
async def test_a_fault_in_any_call_after_it_began_leaves_it_done_or_in_doubt(acting, raises, error):
    tracer = sys.gettrace()
    for nth in itertools.count():
        wire, calls = Tripwire(nth, error), []

        async def act(state, wire=wire, calls=calls):
            calls.append(1)
            state.notes.append("paid")
            if len(calls) == 1:
                wire.arm()
                if raises:
                    raise TimeoutError("the reply was lost")

        async with Harness() as harness:
            try:
                run, status = await settle(harness, shop(acting, act), acting)
            finally:
                sys.settrace(tracer)
            if status.status == "blocked":
                await run.resume()
                await run.wait()
        assert calls == [1], f"call {nth}"
        if not wire.tripped:
            break
    assert nth >= 3


@pytest.mark.parametrize("acting", ["effect", "undo"])
async def test_an_error_that_cannot_be_printed_is_reported_by_its_type(harness, acting):
    calls = []

    def act(state):
        calls.append(1)
        raise Unprintable

    _, status = await settle(harness, shop(acting, act), acting)
    assert (status.status, calls) == ("blocked", [1])
    assert "Unprintable: its message cannot be printed" in status.reason
