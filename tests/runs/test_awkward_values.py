"""Values at the edge of what JSON holds: each is refused at once, or else it runs."""

import json
from typing import Any

import pytest
from pydantic import BaseModel

from perdure import END, START, InvalidValue, Strategy
from perdure.testing import Harness
from perdure_protocol import limits
from perdure_workflows.runs.inputs import as_json

BAD = "caf\ud83d"


class Box(BaseModel):
    data: Any = None
    text: str = ""


class Boxes(Box):
    boxes: list[Box] = []


def post():
    inner = Strategy("inner", Boxes)
    inner.chain(START, inner.node(name="touch")(lambda state: state.boxes.append(Box())), END)
    strategy = Strategy("post", Boxes)

    @strategy.receive(Box)
    def take(state, message):
        state.boxes.append(message)

    ask = strategy.approval("ask", question="On?", show=["text"], editable=["text"])
    each = strategy.map("each", inner, over=lambda state: [state] * 2)
    strategy.chain(START, ask, take, each, END)
    return strategy


@pytest.fixture
async def harness():
    async with Harness(post()) as made:
        yield made


def box(depth, text=""):
    data = 1
    for level in range(depth - 1):
        data = [data] if level % 2 else {"a": data}
    return {"data": data, "text": text}


@pytest.mark.parametrize("text", ["", "x" * 20_000], ids=["small", "large"])
async def test_the_deepest_input_and_message_run_fork_and_export(harness, text):
    given = box(limits.JSON_DEPTH, text)
    message = given if text else box(limits.JSON_DEPTH - 1)  # Its command adds a level.
    run = await harness.start("post", given)
    await run.wait()
    await run.approve()
    assert (await run.send(message)).outcome != "refused"
    assert await run.result() == given | {"boxes": [message]}

    fork = await run.fork("each", id="fork", set={"text": "new"})
    copy = await harness.import_checkpoint(await fork.export(), id="copy")
    await copy.resume()
    assert await copy.result() == given | {"boxes": [message], "text": "new"}


@pytest.mark.parametrize("depth", [limits.JSON_DEPTH + 1, 190, 250])
async def test_a_deeper_input_or_message_is_refused_at_once(harness, depth):
    for strategy in ("post", post()):
        with pytest.raises(InvalidValue, match=r"nested at most 64 deep|recursion limit"):
            await harness.start(strategy, box(depth))
    run = await harness.start("post", {})
    await run.wait()
    assert (await run.send(box(depth))).outcome == "refused"
    with pytest.raises(InvalidValue, match="nested at most 64 deep"):
        await run.send(box(depth, "x" * 20_000))


async def test_a_node_that_makes_a_far_deeper_state_blocks_its_run(harness):
    strategy = Strategy("digs", Box)
    strategy.chain(START, strategy.node(name="dig")(lambda s: setattr(s, "data", box(80))), END)
    status = await (await harness.start(strategy, Box())).wait()
    assert status.status == "blocked" and "nested at most" in status.reason


CALLS = {
    "input": lambda client, run: client.start("post", {"text": BAD}),
    "input's key": lambda client, run: client.start("post", {"data": {BAD: 1}}),
    "typed input": lambda client, run: client.start(post(), {"text": BAD}),
    "instance": lambda client, run: client.start(STRATEGY, Boxes(text=BAD)),
    "instance's key": lambda client, run: client.start(STRATEGY, Boxes(data={BAD: 1})),
    "strategy": lambda client, run: client.start(BAD, {}, id="other"),
    "id": lambda client, run: client.start("post", {}, id=BAD),
    "subject": lambda client, run: client.start("post", {}, subject=BAD),
    "runs": lambda client, run: anext(client.runs(strategy=BAD)),
    "approvals": lambda client, run: anext(client.approvals(strategy=BAD)),
    "migrate": lambda client, run: client.migrate(post(), by=BAD),
    "facts": lambda client, run: client.facts(subject=BAD),
    "erase": lambda client, run: client.erase_subject(BAD),
    "message": lambda client, run: run.send(Box(text=BAD)),
    "edit": lambda client, run: run.approve(edit={"text": BAD}),
    "answer": lambda client, run: run.approve(answer=BAD),
    "comment": lambda client, run: run.reject(comment=BAD),
    "request": lambda client, run: run.approve(BAD),
    "command id": lambda client, run: run.send({}, command_id=BAD),
    "by": lambda client, run: run.pause(by=BAD),
    "reason": lambda client, run: run.cancel(reason=BAD),
    "rollback's set": lambda client, run: run.rollback(0, set={"text": BAD}),
    "rollback's by": lambda client, run: run.rollback(0, by=BAD),
    "fork's set": lambda client, run: run.fork(0, id="fork", set={BAD: 1}),
}
STRATEGY = post()


async def refusal(call, *arguments, **options):
    try:
        verdict = await call(*arguments, **options)
    except InvalidValue as error:
        return str(error)
    assert verdict.outcome == "refused"
    return verdict.reason


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
async def test_a_lone_surrogate_is_refused_wherever_it_is_given(harness, call):
    run = await harness.start("post", {})
    await run.wait()
    reason = await refusal(call, harness, run)
    assert ("surrogate" in reason and "\\ud83d" in reason) or "printable" in reason
    assert (await run.status()).status == "waiting"


async def test_a_lone_surrogate_does_not_reopen_a_run(harness):
    run = await harness.start("post", {})
    await run.wait()
    await run.reject()
    await run.wait()
    assert "lone surrogate" in await refusal(run.rollback, 0, by=BAD)
    for names in ({"to": BAD}, {"to": 0, "keep": [BAD]}, {"to": 0, "repeat": [BAD]}):
        await refusal(run.rollback, **names)
        await refusal(run.fork, **names, id="fork")
    assert (await run.status()).status == "rejected"


def test_a_value_too_deep_for_pydantic_is_told_the_limit():
    with pytest.raises(InvalidValue, match="nested at most 64 deep"):
        as_json(json.loads("[" * 900 + "]" * 900))
