"""When a fallback is asked, and whose reply counts. Each model here does what it is told next."""

import asyncio

import pytest

from perdure import Message, Model
from perdure_activities.models.race import Race
from perdure_protocol.errors import PermanentError
from perdure_strategies.agents.models import ModelFault, ModelRefused, ModelReply, Restart

DONE = object()


class Models:
    """Races "a" and its fallback "b". An order is text to show, an error to raise, or DONE."""

    def __init__(self, on_text=None, seconds=0.01):
        self.orders = {name: asyncio.Queue() for name in "ab"}
        self.fallback_asked, self.cancelled = asyncio.Event(), []
        deadline = asyncio.get_running_loop().time() + seconds
        self.race = Race([Model("a"), Model("b")], self._ask, on_text, deadline)
        self.result = asyncio.create_task(self.race.run())

    async def _ask(self, model, heard):
        if model.name == "b":
            self.fallback_asked.set()
        orders = self.orders[model.name]
        try:
            while isinstance(order := await orders.get(), str):
                heard(order)
                orders.task_done()
        except asyncio.CancelledError:
            self.cancelled.append(model.name)
            raise
        orders.task_done()
        if order is not DONE:
            raise order
        return ModelReply(Message.assistant(model.name))

    async def tell(self, name, *orders):
        for order in orders:
            self.orders[name].put_nowait(order)
        await self.orders[name].join()


@pytest.mark.parametrize("fault", [None, PermanentError("Gone."), ModelRefused("No.")])
async def test_a_slow_model_may_still_answer_whatever_its_fallback_does(fault):
    models = Models()
    await models.fallback_asked.wait()
    if fault:
        await models.tell("b", fault)
    await models.tell("a", DONE)
    assert (await models.result).message.text == "a"
    assert models.cancelled == ([] if fault else ["b"])


async def test_a_late_refusal_is_not_overruled_by_the_fallback():
    models = Models()
    await models.fallback_asked.wait()
    await models.tell("a", ModelRefused("No."))
    with pytest.raises(ModelRefused):
        await models.result
    assert models.cancelled == ["b"]


async def test_the_first_to_show_text_wins_a_stream_until_it_hangs():
    models = Models((shown := []).append)
    await models.fallback_asked.wait()
    models.fallback_asked.clear()
    await models.tell("a", "Half")
    await models.fallback_asked.wait()
    assert (shown, models.cancelled) == (["Half"], ["b"])
    await models.tell("b", DONE)
    assert (await models.result).message.text == "b"


@pytest.mark.parametrize("text", [["Whole"], []], ids=["by text", "by calls"])
async def test_half_a_reply_is_withdrawn_only_once_the_fallback_wins(text):
    models = Models((shown := []).append)
    await models.tell("a", "Half")
    await models.fallback_asked.wait()
    assert shown == ["Half"]
    await models.tell("b", *text, DONE)
    await models.result
    assert shown == ["Half", "", *text] and isinstance(shown[1], Restart)


async def test_each_piece_of_a_stream_starts_the_wait_anew():
    models = Models(len, seconds=1_000)
    await models.tell("a", "")
    later = asyncio.get_running_loop().time() + 600
    models.race._now = lambda: later
    assert models.race._patience() == 0
    await models.tell("a", "")
    assert models.race._patience() == pytest.approx(200, abs=30)
    await models.tell("a", "Half", ModelFault("Broke."))
    with pytest.raises(ModelFault):
        await models.result
    assert not models.fallback_asked.is_set()


async def test_a_timeout_ends_every_request():
    models = Models()
    await models.fallback_asked.wait()
    models.result.cancel()
    await asyncio.wait([models.result])
    assert sorted(models.cancelled) == ["a", "b"]
