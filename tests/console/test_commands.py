"""A command acts only on what its sender saw, and counts once. The bank counts the effects."""

import asyncio

import pytest
from playwright.async_api import expect

import perdure
from tests.console import office
from tests.console.pages import button, dialog, freeze, lose_answer, status_of
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.fixture
async def paid(serve, client, name, working):
    """Approves an invoice, and gives the API's address and the run once that is at rest."""

    async def paid():
        await working(strategy := office.invoices(name))
        await (run := await client.start(strategy, {"number": 1})).wait()
        await run.approve()
        await run.wait()
        return (await serve()).url, run

    return paid


async def test_a_failed_undo_is_asked_about_as_an_undo(paid, bank, visit):
    url, run = await paid()
    bank.fail("reverse", times=1)
    await run.rollback("review")
    await run.wait()
    page = await visit(url, "otto", f"runs/{run.id}", width=360)
    await button(page, "Resolve the undo of pay").click()
    await expect(dialog(page)).to_contain_text(bank.calls("reverse")[0]["key"])
    await expect(dialog(page)).not_to_contain_text((await run.effects())[0].key)
    await expect(button(page, "Resume")).to_have_count(0)
    await button(page, "Resolve").click()
    await expect(dialog(page).get_by_role("alert")).to_have_text("Choose an answer.")
    await page.get_by_label("The undo is tried again").check()
    await button(page, "Resolve").click()
    await expect(status_of(page)).to_have_text("waiting")
    assert bank.names() == ["pay", "reverse"]


async def test_an_answer_does_not_count_for_a_later_attempt(paid, bank, visit):
    bank.fail("pay", times=2)
    url, run = await paid()
    slow, quick = [await visit(url, name, f"runs/{run.id}") for name in ("otto", "root")]
    for page in (slow, quick):
        await button(page, "Resolve pay").click()
        await page.get_by_label("It did not.").check()
    await button(quick, "Resolve").click()
    await eventually(lambda: len(bank.calls("pay")) == 2)
    await run.wait()
    await button(slow, "Resolve").click()
    await expect(dialog(slow)).to_contain_text("has had another attempt since")
    assert ((await run.wait()).status, len(bank.calls("pay"))) == ("blocked", 2)


async def test_the_result_of_an_effect_is_recorded_through_a_form(paid, bank, visit):
    bank.fail("pay", times=1)
    url, run = await paid()
    page = await visit(url, "otto", f"runs/{run.id}")
    await button(page, "Resolve pay").click()
    await page.get_by_label("It happened.").check()
    await button(page, "Record its result in the state…").click()
    await page.get_by_label("cents", exact=True).fill("250")
    await button(page, "Review").click()
    await expect(dialog(page).locator(".form-changes")).to_contain_text("250")
    await button(page, "Resolve").click()
    assert ((await run.result()).cents, len(bank.calls("pay"))) == (250, 1)


async def test_a_resume_from_a_stale_page_does_not_try_an_undo_again(paid, bank, visit):
    url, run = await paid()
    await run.rollback("review")
    await run.wait()
    await run.pause()
    page = await visit(url, "otto", f"runs/{run.id}")
    await expect(button(page, "Resume")).to_be_visible()
    await freeze(page)
    await run.resume()
    await run.approve((await run.wait()).approvals[0].id)
    await run.result()
    bank.fail("reverse", times=1)
    await run.rollback("review")
    await run.wait()
    await button(page, "Resume").click()
    await expect(page.locator(".sent")).to_contain_text("has changed since you looked")
    await expect(page.locator(".stale")).to_contain_text("may be out of date")
    assert len(bank.calls("reverse")) == 2


async def test_a_command_that_moves_nothing_is_not_called_done(
    serve, client, name, bank, working, visit
):
    bank.fail("look")
    await working(strategy := office.lookups(name))
    await (run := await client.start(strategy, {"number": 1})).wait()
    page = await visit((await serve()).url, "otto", f"runs/{run.id}")
    await expect(page.locator(".reasons pre")).to_contain_text("in look")
    await button(page, "Resume").click()
    await expect(page.locator(".sent")).to_contain_text("The resume was accepted.")
    await eventually(lambda: len(bank.calls("look")) == 2)
    await expect(status_of(page)).to_have_text("blocked")
    await expect(page.get_by_text("Done.")).to_have_count(0)


async def test_a_rollback_is_refused_once_the_run_has_moved_on(
    serve, client, name, bank, working, visit
):
    await working(strategy := office.invoices(name))
    await (run := await client.start(strategy, {"number": 1})).wait()
    page = await visit((await serve()).url, "otto", f"runs/{run.id}")
    await button(page, "Back to 0…").click()
    await expect(dialog(page)).to_contain_text("No effect lies on the way back")
    await run.approve()
    await run.result()
    await button(page, "Roll back").click()
    await expect(dialog(page)).to_contain_text("has changed since that preview")
    assert ((await run.status()).status, bank.names()) == ("completed", ["pay"])


async def test_a_rollback_runs_once_from_two_browsers_and_after_a_lost_answer(paid, bank, visit):
    url, run = await paid()
    first, second = [await visit(url, name, f"runs/{run.id}") for name in ("otto", "root")]
    for page in (first, second):
        await button(page, "Back to 0…").click()
        await expect(dialog(page)).to_contain_text("pay will be undone. It is done again if")
    await lose_answer(first, "**/rollback")
    await button(first, "Roll back").click()
    await expect(dialog(first)).to_contain_text("may or may not have arrived")
    await run.approve((await run.wait()).approvals[0].id)
    await run.result()
    await button(first, "Close").click()
    await button(first, "Send it again").click()
    await expect(first.locator(".sent")).to_contain_text("The rollback was accepted.")
    await button(second, "Roll back").click()
    await expect(dialog(second)).to_contain_text("it was rolled back")
    assert ((await run.status()).status, bank.names()) == ("completed", ["pay", "reverse", "pay"])


async def test_a_preview_tells_of_a_doubt_and_sends_the_change_that_it_showed(paid, bank, visit):
    bank.fail("pay", times=1)
    url, run = await paid()
    page = await visit(url, "otto", f"runs/{run.id}", width=360)
    await button(page, "Back to 0…").click()
    await expect(dialog(page)).to_contain_text("pay is in doubt. It may or may not have happened")
    await expect(dialog(page)).not_to_contain_text("cannot be undone")
    await page.get_by_label("Leave it in doubt").check()
    await button(page, "Change the state as it goes back…").click()
    await page.get_by_label("city", exact=True).fill("York")
    await button(page, "Preview").click()
    await expect(dialog(page)).to_contain_text("can come to pay again")
    await expect(dialog(page).locator(".form-changes")).to_contain_text("Leeds")
    await button(page, "Roll back").click()
    await expect(status_of(page)).to_have_text("waiting")
    assert (await run.state()).address.city == "York"


async def test_a_message_is_sent_once_though_its_answer_is_lost(api, world, bank, visit):
    await (run := await world.client.start(world.chat, {})).wait()
    page = await visit(api.url, "otto", f"runs/{run.id}", width=360)
    text = page.get_by_label("text", exact=True)
    await text.fill("hello")
    await lose_answer(page, "**/send")
    await button(page, "Send").click()
    await expect(page.locator(".composer")).to_contain_text("may or may not have arrived")
    await expect(text).to_be_disabled()
    await button(page, "Send it again").click()
    await expect(text).to_have_value("")
    await text.fill("bye")
    await button(page, "Send").click()
    assert [each.text for each in (await run.result()).messages] == [
        "hello",
        "You said: hello",
        "bye",
    ]
    assert bank.names() == ["think"]


async def test_what_is_unsettled_stays_in_sight_and_no_dialog_follows_to_another_page(
    paid, bank, visit
):
    url, run = await paid()
    page, held = await visit(url, "otto", f"runs/{run.id}"), asyncio.Queue()
    await page.route("**/rollback?*", held.put, times=1)
    await button(page, "Back to 0…").click()
    preview = await held.get()
    async with page.expect_event("requestfailed"):
        await page.get_by_role("link", name="Versions").click()
    await preview.continue_()
    await page.go_back()
    await button(page, "Back to 0…").click()
    await expect(dialog(page)).to_contain_text(run.id)
    await page.route("**/rollback", lambda route: route.abort(), times=1)
    await button(page, "Roll back").click()
    await button(page, "Close").click()
    await page.get_by_role("link", name="Versions").click()
    await button(page.locator("#tray"), "Send it again").click()
    await expect(page.locator("#tray")).to_contain_text("The rollback was accepted.")
    await run.wait()
    assert bank.names() == ["pay", "reverse"]


async def test_a_parents_dialogs_tell_of_its_childs_doubt_and_are_bound_to_it(
    serve, client, name, bank, working, visit
):
    child = office.invoices(name)
    await working(child, parent := office.parents(f"{name}-parent", child))
    [id] = (await (run := await client.start(parent, {"number": 1})).wait()).children
    before = await run.preview_rollback(0)
    page = await visit((await serve()).url, "otto", f"runs/{run.id}")
    await button(page, "Cancel").click()
    await expect(dialog(page)).to_contain_text("kid has an undo")
    bank.fail("pay")
    await client.run(id).approve()
    [doubt] = (await client.run(id).wait()).unresolved
    await button(page, "Cancel the run").click()
    await expect(dialog(page)).to_contain_text("has changed since you looked")
    for label in ("Cancel", "Back to 0…"):
        await button(page, "Close").click()
        await button(page, label).click()
        await expect(dialog(page)).to_contain_text(
            f"pay of run {id} may or may not have happened (key {doubt.key})"
        )
    assert "has changed since" in (await run.rollback(0, preview=before.token)).reason


async def test_a_card_that_has_just_moved_takes_no_click(serve, client, name, bank, working, visit):
    await working(batch := office.batches(name, office.invoices("item")))
    await (run := await client.start(batch, {"number": 0})).wait()
    page = await visit((await serve()).url, "ada", f"runs/{run.id}")
    await expect(page.locator(".request:not(.moved)")).to_have_count(3)
    await page.clock.pause_at(await page.evaluate("Date.now() / 1000 + 1"))
    await page.evaluate("document.querySelector('.reasons').append('A banner has appeared.')")
    await expect(page.locator(".request.moved")).to_have_count(3)
    box = await button(page, "Approve").first.bounding_box()
    await page.mouse.click(box["x"] + 5, box["y"] + 5)
    await page.clock.resume()
    await button(page, "Reject").first.click()
    await expect(page.locator(".request").first).to_contain_text("was rejected by ada")
    assert bank.calls() == []


async def test_with_no_worker_each_decision_is_followed_to_its_verdict(
    project, serve, client, bank, working, visit
):
    strategy = office.invoices(project.name)
    async with perdure.Worker(client, [strategy]):
        await (run := await client.start(strategy, {"number": 1})).wait()
    url = (await serve()).url
    pages = [await visit(url, name, f"runs/{run.id}") for name in ("ada", "bob", "root")]
    for page, cents in zip(pages, ("9000", "300"), strict=False):
        await button(page, "Edit").click()
        await page.get_by_label("cents", exact=True).fill(cents)
        await button(page, "Review the edits").click()
        await button(page, "Approve with 1 change").click()
        await expect(page.locator(".request")).to_contain_text("waits for a worker")
        await expect(button(page, "Approve with 1 change")).to_be_disabled()
    ada, bob, root = (page.locator(".request") for page in pages)
    await expect(root.locator(".pending .notice")).to_contain_text(["ada approved", "bob approved"])
    await button(pages[2], "Reject").click()
    await expect(root).to_contain_text("Ahead of this decision: ada approved")
    await working(strategy)
    await expect(ada).to_contain_text("Your approval was refused.")
    await expect(bob).to_contain_text("Your approval was accepted.")
    await expect(root).to_contain_text("Your rejection was refused.")
    for card in (ada, bob, root):
        await expect(card).to_contain_text("This request was approved by bob.")
        await expect(card).to_contain_text("over the limit")
    await run.result()
    assert [call["cents"] for call in bank.calls("pay")] == [300]
