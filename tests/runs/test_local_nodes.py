"""Checkpoints among local nodes. test_crashes.py has the same under a real SIGKILL."""

from itertools import count

import pytest
from temporalio.exceptions import TimeoutError, TimeoutType

from perdure import END, START, Concept, InvalidValue
from perdure_protocol import wire
from tests.runs.helpers import Order, named, note

TRIES = Concept("tries", int, scope="strategy")


def counting(body=lambda ctx: None):
    """Seven visits to one local node, with checkpoints after the third and the sixth."""
    strategy, ran = named(checkpoint_every=3), []

    @strategy.node(local=True)
    def tick(state, ctx):
        ran.append(ctx.visit)
        body(ctx)
        state.notes.append(str(ctx.visit))

    strategy.chain(START, tick, tick)
    strategy.edge(tick, END, when=lambda state: len(state.notes) == 7)
    return strategy, ran


async def test_local_nodes_in_a_row_are_one_step_across_their_checkpoints(harness):
    run = await harness.start(counting()[0], Order())
    assert ((await run.wait()).step, (await run.result()).notes) == (1, list("1234567"))


async def test_a_crash_repeats_only_the_nodes_since_the_last_checkpoint(harness):
    strategy, ran = counting()
    harness.crash(at="tick")
    assert (await (await harness.start(strategy, Order())).result()).notes == list("1234567")
    assert ran == [1, 2, 3, 4, 5, 6, 7, 7]


async def test_a_crash_doubles_no_fact_that_was_written_after_a_checkpoint(harness):
    tries = count()
    strategy, _ = counting(lambda ctx: ctx.visit == 5 and ctx.memory.remember(TRIES, next(tries)))
    for _ in range(2):
        harness.crash(at="tick")
    await (await harness.start(strategy, Order())).result()
    assert len(await harness.facts()) == 1


async def test_a_crash_loses_no_output_of_the_nodes_before_a_checkpoint(harness):
    strategy, _ = counting(lambda ctx: ctx.emit(str(ctx.visit)))
    harness.crash(at="tick")
    texts = {}
    async for event in (await harness.start(strategy, Order())).stream():
        if event.type == "text":
            texts[event.id] = texts.get(event.id, "") + event.text
        elif event.type == "reset":
            del texts[event.id]
    assert "".join(texts.values()) == "1234567"


async def test_a_rollback_to_a_node_inside_a_step_is_refused_and_names_the_step_before(harness):
    strategy = named()
    strategy.chain(START, *(note(strategy, name, local=True) for name in "abc"), END)
    run = await harness.start(strategy, Order())
    await run.result()
    assert "Name step 0" in (await run.rollback("c")).reason
    with pytest.raises(InvalidValue, match="among the local nodes"):
        await run.state(at="b")
    assert (await run.rollback("a")).accepted


def test_a_checkpoint_that_format_1_left_in_a_history_is_the_answer_of_its_job():
    saved = '{"format":1,"answer":{"is":"Stepped","next":"b","state":{"value":{"z":1,"a":2}}}}'
    details = ["checkpoint", saved]
    error = TimeoutError("", type=TimeoutType.HEARTBEAT, last_heartbeat_details=details)
    result = wire.failed(7, error).report.result
    assert (result.next, list(result.state.value)) == ("b", ["z", "a"])
