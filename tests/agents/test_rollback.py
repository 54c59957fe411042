"""A rollback undoes the calls that the ledger holds, whatever the messages say."""

import pytest

from perdure import Context, NotDone, Summary, ToolError, tool
from perdure.standin import calls
from tests.agents.scripts import agent, approvals, in_order


@pytest.fixture
def undone():
    return []


@pytest.fixture
def book(undone):
    def cancel(city: str, result: dict[str, int]) -> None:
        undone.append((city, result["room"]))

    @tool.effect(undo=cancel, approval=lambda city: city == "Monaco", backoff=0.01)
    def book(city: str, ctx: Context) -> dict[str, int]:
        if city == "Atlantis":
            raise ToolError("No hotels there.")
        if city == "Flaky" and ctx.attempt == 1:
            raise NotDone("The line was busy.")
        return {"room": len(city)}

    return book


def booking(*cities):
    return calls(*[("book", {"city": city}) for city in cities])


async def test_undos_run_after_their_calls_were_summarized_away(start, standin, name, book, undone):
    turn = in_order(booking("Oslo"), booking("Paris"), booking("Atlantis"), "Booked.", "Not now.")
    standin.script = lambda request: turn(request) if request.tools else "Some bookings."
    run = await start(agent(name, book, history=Summary(messages=3)))
    assert "Oslo" not in (await run.result()).model_dump_json()

    assert (await run.rollback("support")).outcome != "refused"
    assert [message.text for message in (await run.result()).messages] == ["Help me.", "Not now."]
    assert undone == [("Paris", 5), ("Oslo", 4)]


async def test_only_calls_that_happened_are_undone(start, standin, name, book, undone):
    standin.script = in_order(booking("Atlantis", "Monaco", "Flaky"), "Booked one.", "Not now.")
    run = await start(agent(name, book))
    await approvals(run)
    await run.reject()
    await run.result()
    assert undone == [], "a call that fails once and then works undoes nothing"
    assert sorted(effect.status for effect in await run.effects()) == ["done", "not_done"]

    await run.rollback("support")
    await run.result()
    assert undone == [("Flaky", 5)]


async def test_a_kept_call_is_reused_wherever_the_model_puts_it_next(start, standin, name, book):
    sent = []

    @tool.effect
    def email() -> str:
        sent.append("email")
        return "Sent."

    again = calls(("book", {"city": "Atlantis"}), ("email", {}))
    standin.script = in_order(calls(("email", {})), "Done.", again, "Done again.")
    run = await start(agent(name, book, email))
    await run.result()
    assert (await run.rollback("support")).outcome == "refused"

    await run.rollback("support", keep=["support/tools/email"])
    await run.result()
    assert (standin.requests[-1].results[1], sent) == ("Sent.", ["email"])
