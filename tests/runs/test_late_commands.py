"""A command that comes late, or again, counts for what its sender saw and is told the truth."""

from pydantic import BaseModel

from perdure import END, START, Strategy
from perdure.testing import Harness
from tests.runs.helpers import Order, named


async def asked(run):
    [request] = (await run.wait()).approvals
    return request


async def test_an_import_under_its_sources_id_takes_no_yes_that_was_for_another_amount():
    strategy = named()
    ask = strategy.approval("ask", question="Pay?", show=["amount"])

    @strategy.node
    def more(state):
        state.amount *= 10

    strategy.chain(START, ask, more, ask)
    strategy.edge(more, END, when=lambda state: state.amount > 10_000)
    async with Harness() as here:
        source, seen = await here.start(strategy, Order(amount=5), id="order"), []
        for turn in range(3):
            seen.append(await asked(source))
            if turn == 1:
                document = await source.export()
            assert (await source.approve(seen[-1].id)).accepted
    async with Harness() as there:
        there.deploy(strategy)
        run = await there.import_checkpoint(document, id="order")
        await run.resume()
        request = await asked(run)
        assert [each.shown["amount"] for each in (*seen, request)] == [5, 50, 500, 50]
        assert [(await run.approve(each.id)).outcome for each in seen] == ["refused"] * 3
        assert (await run.approve(request.id)).accepted


async def test_a_decision_that_is_sent_again_gets_its_verdict_whatever_is_asked_by_then(harness):
    strategy = named()
    number = strategy.approval("number", question="How many?", answer=int)
    strategy.chain(START, number, strategy.approval("word", question="Why?", answer=str), END)
    run = await harness.start(strategy, Order())
    await asked(run)
    assert (await run.approve(answer=3, command_id="click")).accepted
    request = await asked(run)
    assert (await run.approve(answer=3, command_id="click")).accepted
    assert (request.node, await asked(run)) == ("word", request)


async def test_a_message_that_is_sent_again_gets_its_verdict_whatever_the_run_takes_by_then(
    harness,
):
    class Old(BaseModel):
        text: str

    class New(BaseModel):
        words: list[str]

    def chat(version, message):
        strategy = Strategy("chat", Order, version=version)
        strategy.receive(message, name="hear")(lambda state, _: state.notes.append("heard"))
        strategy.chain(START, "hear", "hear")
        strategy.edge("hear", END, when=lambda state: len(state.notes) > 5)
        return strategy

    run = await harness.start(chat(1, Old), Order())
    await run.wait()
    assert (await run.send(Old(text="hello"), command_id="first")).accepted
    await run.wait()
    harness.deploy(new := chat(2, New))
    await harness.migrate(new)
    assert (await run.wait()).version == 2
    assert (await run.send(Old(text="hello"), command_id="first")).accepted
    await run.wait()
    assert (await run.state()).notes == ["heard"]
