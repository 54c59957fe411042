"""The inbox finds any request, and says only what is true of it."""

import re
from datetime import timedelta

import pytest
from playwright.async_api import expect

import perdure
from tests.console import office
from tests.console.pages import button, freeze, until_in_inbox
from tests.support.waiting import eventually

pytestmark = pytest.mark.browser


@pytest.fixture
def asking(client, name, working):
    async def asking(numbers, suffix="", given=(), **rule):
        await working(strategy := office.invoices(name + suffix, **rule))
        runs = []
        for number in numbers:
            runs.append(await client.start(strategy, {"number": number, **dict(given)}))
            await runs[-1].wait()
        await until_in_inbox(client, *runs)
        return runs

    return asking


def questions(page):
    return page.locator(".request h2")


async def test_a_request_is_found_on_a_phone(serve, asking, name, visit):
    await asking([7001], "-soon", expires=timedelta(hours=2), approvers=["bob"])
    await asking([7002], "-never", expires=None)
    await asking([7003], given={"lines": [{"sku": "Blue Kettle", "price": "1"}]})
    page = await visit((await serve()).url, "ada", f"inbox?q={name}", width=360)

    async def shows(*numbers):
        await expect(questions(page)).to_have_text([f"Pay invoice {n}?" for n in numbers])

    await shows(7003, 7002, 7001)
    await expect(page.locator(".request").first).to_contain_text("Expires in 37 hours")
    await page.get_by_label("Order").select_option("deadline")
    await shows(7001, 7003, 7002)
    await page.get_by_label("For me").check()
    await shows(7003, 7002)
    await page.get_by_label("Strategy").select_option(f"{name}-never")
    await page.wait_for_url(f"**strategy={name}-never**")
    await page.reload()
    await shows(7002)
    await page.get_by_label("Strategy").select_option("")
    await page.get_by_label("Search").fill(f"kettle {name}")
    await shows(7003)
    await page.get_by_label("Search").fill(f"teapot {name}")
    await expect(page.locator(".empty")).to_contain_text("No request matches")


async def test_older_cards_are_kept_true_and_new_ones_move_no_button(
    serve, client, asking, name, visit
):
    runs = await asking(range(22))
    page = await visit((await serve()).url, "ada", f"inbox?strategy={name}", width=360)
    await button(page, "Show more requests").click()
    await expect(questions(page)).to_have_count(22)
    await page.locator(".request").last.scroll_into_view_if_needed()
    below = await page.locator(".request").last.bounding_box()
    await runs[1].reject(by="bob")
    await expect(page.locator(".request").nth(20)).to_contain_text("was rejected by bob")
    assert await page.locator(".request").last.bounding_box() == below
    await until_in_inbox(client, await client.start(name, {"number": 99}))
    await expect(button(page, "Show 1 new request")).to_be_visible()
    await expect(questions(page).first).to_have_text("Pay invoice 21?")
    await button(page, "Show 1 new request").click()
    await expect(questions(page).first).to_have_text("Pay invoice 99?")


async def test_an_older_request_shows_though_the_newer_were_decided_with_no_worker(
    serve, client, name, bank, visit
):
    async with perdure.Worker(client, [strategy := office.invoices(name)]):
        runs = []
        for number in range(22):
            runs.append(await client.start(strategy, {"number": number}))
            await runs[-1].wait()
    await until_in_inbox(client, *runs)
    for run in runs[1:]:
        await run.reject()
    page = await visit((await serve()).url, "ada", f"inbox?strategy={name}")
    await expect(questions(page)).to_have_text(["Pay invoice 0?"])
    await expect(page.locator(".empty")).to_have_count(0)


@pytest.mark.parametrize("place", ["inbox?q=none-such", "runs", "blocked", "usage", "versions"])
async def test_a_page_says_so_while_the_api_is_down(serve, visit, place):
    page = await visit((await serve()).url, "ada", place)
    await expect(page.locator("main:not([aria-busy]) h1")).to_be_visible()
    await freeze(page, "**/api/**")
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(page.get_by_role("alert")).to_contain_text("may be out of date")
    if place.startswith("inbox"):
        await expect(page.locator(".empty")).to_be_hidden()
    await page.unroute("**/api/**")
    await expect(page.get_by_role("alert")).to_have_count(0)


async def test_a_quorum_says_who_has_voted_and_who_is_needed(serve, asking, name, bank, visit):
    [run] = await asking([1], quorum=2, approvers=["ada", "bob", "cy"])
    url = (await serve()).url
    ada, bob = [await visit(url, who, f"inbox?strategy={name}") for who in ("ada", "bob")]
    await expect(bob.locator(".tally")).to_contain_text("needs 2 more, from ada, bob or cy")
    await button(ada, "Approve").click()
    for page in (ada, bob):
        await expect(page.locator(".tally")).to_have_text(
            "1 of 2 approvals. Approved by ada. It needs 1 more, from bob or cy."
        )
    await expect(button(ada, "Approve")).to_have_count(0)
    assert bank.calls() == []
    await button(bob, "Approve").click()
    await expect(ada.locator(".request")).to_contain_text("approved by ada and bob")
    await run.result()
    assert bank.names() == ["pay"]


async def test_a_quorum_is_shown_an_edit_of_a_field_that_is_not_shown(serve, asking, name, visit):
    [run] = await asking([1], quorum=2)
    await run.approve(by="ada", edit={"address.city": "Elsewhere"})
    page = await visit((await serve()).url, "bob", f"runs/{run.id}")
    await expect(page.locator(".request")).to_contain_text("address.cityElsewhere")


async def test_an_edit_shows_old_and_new_and_keeps_every_digit(serve, asking, name, bank, visit):
    large, price = 2**63 + 1, "0.10000000000000000001"
    await asking([large], given={"lines": [{"sku": "tea", "price": "1.10"}]})
    page = await visit((await serve()).url, "ada", f"inbox?strategy={name}", width=360)
    await button(page, "Edit").click()
    await page.get_by_label("price", exact=True).fill(price)
    await page.get_by_label("address.city").fill("York")
    await page.get_by_label("cents", exact=True).fill("9000")
    await button(page, "Review the edits").click()
    await button(page, "Approve with 3 changes").dispatch_event("click", {"detail": 2})
    for text in ("1.10", price, "Leeds", "York"):
        await expect(page.locator(".form-changes")).to_contain_text(text)
    await button(page, "Approve with 3 changes").click()
    cents = page.get_by_label("cents", exact=True)
    await expect(cents).to_have_accessible_description(re.compile("over the limit"))
    await cents.fill("100")
    await button(page, "Review the edits").click()
    await button(page, "Approve with 2 changes").click()
    [paid] = await eventually(lambda: bank.calls("pay"))
    assert (paid["number"], paid["lines"][0]["price"]) == (large, price)
    assert paid["address"] == {"street": "1 Elm St", "city": "York"}
