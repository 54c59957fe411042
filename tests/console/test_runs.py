"""Starting, finding and talking to runs. The model is a stand-in."""

import pytest
from playwright.async_api import expect

from perdure.standin import calls
from tests.console import office
from tests.console.pages import button, dialog, lose_answer, status_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser


def said(page):
    return page.locator(".conversation .bubble:visible .text")


async def test_a_run_is_started_once_from_a_form_and_found_by_its_label(
    serve, client, name, working, visit
):
    await working(strategy := office.invoices(name))
    url = (await serve(strategy)).url
    page = await visit(url, "otto", f"start?strategy={name}", width=360)
    await button(page, f"Start {name}").click()
    number = page.get_by_label("number", exact=True)
    await expect(number).to_have_attribute("aria-invalid", "true")
    await number.fill(large := str(2**60 + 1))
    other = {"json_schema": {"type": "object"}}
    await page.route("**/forms/start", lambda route: route.fulfill(json=other), times=1)
    await button(page, f"Start {name}").click()
    await expect(page.locator("main")).to_contain_text("Its input has changed with a deploy")
    await number.fill(large)
    await page.get_by_label("currency").select_option(label="GBP")
    await lose_answer(page, "**/api/runs")
    await button(page, f"Start {name}").click()
    await button(page, "Send it again").click()
    await expect(status_of(page)).to_have_text("waiting")
    await page.get_by_role("link", name=f"invoice={large}").click()
    await page.get_by_label("Strategy").fill(name)
    await expect(page.locator("td.lead .id")).to_have_count(1)
    [run] = [run async for run in client.runs(strategy=name)]
    state = await client.run(run.id).state()
    assert (state["number"], state["currency"]) == (int(large), "GBP")


async def test_a_list_of_people_is_no_conversation(serve, client, name, working, visit):
    await working(strategy := office.invoices(name))
    staff = [{"name": "Ada", "role": "developer"}, {"name": "Bo", "role": "user"}]
    await (run := await client.start(strategy, {"number": 1, "staff": staff})).wait()
    page = await visit((await serve()).url, "otto", f"runs/{run.id}")
    await expect(page.locator(".side")).to_contain_text('"name": "Ada"')
    await expect(page.get_by_role("heading", name="Conversation")).to_be_hidden()


async def test_live_text_is_shown_once_through_a_retry_and_a_reconnect(
    serve, client, name, bank, working, visit
):
    await working(strategy := office.stutters(name))
    for step in ("1.1", "1.2", "2.1"):
        bank.hold(f"think {step}")
    bank.fail("think 1.1")
    run = await client.start(strategy, {})
    page = await visit((await serve()).url, "vera", f"runs/{run.id}")
    await expect(said(page)).to_have_text(["Turn 1, try 1"])
    bank.release("think 1.1")
    await expect(said(page)).to_have_text(["Turn 1, try 2"])
    bank.release("think 1.2")
    await expect(said(page)).to_have_text(["Answer 1", "Turn 2, try 1"])
    async with page.expect_response("**/events*"):
        await page.evaluate("window.stop()")  # Drops every connection.
    await expect(said(page)).to_have_text(["Answer 1", "Turn 2, try 1"])
    await page.reload()
    await expect(said(page)).to_have_text(["Answer 1", "Turn 2, try 1"])
    bank.release("think 2.1")
    await expect(status_of(page)).to_have_text("completed")
    await expect(said(page)).to_have_text(["Answer 1", "Answer 2"])


async def test_a_person_answers_an_agent_edits_its_call_and_interrupts_it(
    serve, client, name, bank, standin, working, visit
):
    replies = iter(
        [
            calls(("ask_user", {"question": "Which order?"})),
            calls(("refund", {"order": "A1", "amount": "20.00"})),
            calls(("refund", {"order": "A2", "amount": "5.00"})),
            "Stopped.",
        ]
    )
    standin.script = lambda request: next(replies)
    await working(strategy := office.desks(name))
    run = await client.start(strategy, {}, send={"text": "Refund me."})
    page = await visit((await serve(strategy)).url, "root", f"runs/{run.id}")
    await expect(page.locator(".questions h2")).to_have_text("Which order?")
    await page.get_by_label("Your answer", exact=True).fill("A1")
    await button(page, "Answer").click()
    await button(page, "Edit").click()
    await page.get_by_label("amount", exact=True).fill("19.90")
    await button(page, "Review the edits").click()
    await button(page, "Approve with 1 change").click()
    await expect(page.locator(".request:not(.settled)")).to_contain_text("A2")

    await page.get_by_label("text", exact=True).fill("Thanks.")
    await button(page, "Send").click()
    await expect(page.locator(".queued")).to_contain_text("Thanks.")
    standin.script = lambda request: "Stopped."
    await expect(page.get_by_label("text", exact=True)).to_have_value("")
    await page.get_by_label("text", exact=True).fill("No more!")
    await button(page, "Interrupt and send").click()
    await expect(page.locator(".request").last).to_contain_text("was withdrawn")
    await expect(said(page).last).to_have_text("Stopped.")
    assert [call["amount"] for call in bank.calls("refund")] == ["19.90"]
    assert standin.requests[1].results == ["A1"]

    await button(page, "Prompt").last.click()
    for text in ("matches the record", "Be brief.", "Refund me."):
        await expect(dialog(page)).to_contain_text(text)
    await page.goto(page.url.partition("#")[0] + "#/usage?measure=requests")
    row = page.locator(".figures tr", has_text=name)
    await expect(row.locator("td").last).to_have_text(str((await run.wait()).usage.requests))


async def test_a_group_is_resumed_but_not_a_run_that_joined_it_since(
    serve, client, name, bank, working, visit
):
    await working(strategy := office.lookups(name))

    async def blocked(numbers):
        runs = [await client.start(strategy, {"number": number}) for number in numbers]
        for run in runs:
            await run.wait()

        async def are_listed():
            return sum(each.runs for each in await client.causes(strategy=name)) > numbers[-1]

        await eventually(are_listed)
        return runs

    bank.fail("look", times=4)
    group = await blocked([0, 1, 2])
    page = await visit((await serve()).url, "otto", "blocked", width=360)
    cause = page.locator(".cause", has_text=name)
    await expect(cause).to_contain_text("ConnectionError: look is down")
    await button(cause, "Resume them…").click()
    await expect(dialog(page)).to_contain_text("3 runs would try again")
    [late] = await blocked([3])
    await button(page, "Resume 3 runs").click()
    await expect(dialog(page)).to_contain_text("3 runs took the command")
    assert [(await run.wait()).status for run in (*group, late)] == ["completed"] * 3 + ["blocked"]
    assert sorted(call["number"] for call in bank.done("look")) == [0, 1, 2]
