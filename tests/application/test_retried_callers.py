"""What a task queue such as Celery does to a caller: it repeats it, and passes its errors on."""

import copy
import uuid
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from perdure import END, START, DefinitionError, Fail, RetryAfter, RunExists, RunFailed, Strategy


class Refund(BaseModel):
    reference: uuid.UUID = Field(default_factory=uuid.uuid4)
    items: list[int] = Field(default_factory=list)


def failing():
    strategy = Strategy("refund", Refund)

    @strategy.node
    def refuse(state):
        raise Fail("no")

    strategy.chain(START, refuse, END)
    return strategy


async def test_a_start_may_be_repeated_although_a_default_differs_each_time(harness):
    run = await harness.start(strategy := failing(), {"items": [1]}, id="r")
    for again in strategy, "refund":
        await run.wait()
        assert (await harness.start(again, {"items": [1]}, id="r")).id == "r"
    await harness.start(strategy, await run.state(), id="r")
    for other in {}, {"items": [2]}, Refund(items=[1]):
        with pytest.raises(RunExists, match="another input"):
            await harness.start(strategy, other, id="r")


async def test_an_input_is_not_taken_for_what_a_validator_made_of_another(harness):
    class Fee(BaseModel):
        cents: Annotated[int, AfterValidator(lambda cents: cents + 100)]

    strategy = Strategy("fee", Fee)
    strategy.chain(START, strategy.approval("ok", question="?"), END)
    await harness.start(strategy, {"cents": 500}, id="r")
    for cents in 400, 600:
        with pytest.raises(RunExists):
            await harness.start(strategy, {"cents": cents}, id="r")
    await harness.start("fee", {"cents": 500}, id="by name")
    assert (await harness.start(strategy, {"cents": 500}, id="by name")).id == "by name"


async def test_errors_can_be_rebuilt_as_in_another_process(harness):
    with pytest.raises(RunFailed) as failed:
        await (await harness.start(failing(), {})).result()
    for error in failed.value, DefinitionError("s", ["a", "b"]), RetryAfter(2, "busy"), Fail("no"):
        rebuilt = copy.deepcopy(error)
        assert type(rebuilt) is type(error)
        assert (str(rebuilt), vars(rebuilt)) == (str(error), vars(error))
