"""axe-core finds no serious fault on any page, and none scrolls sideways. The model is a stand-in.

With PERDURE_TEST_SCREENSHOTS set to a folder, it saves what it looks at there.
"""

import os

import pytest
from axe_playwright_python.async_playwright import Axe
from playwright.async_api import expect

from perdure.standin import calls
from tests.console import office
from tests.console.pages import MARKUP, button, until_in_inbox

pytestmark = pytest.mark.browser

FOLDER = os.environ.get("PERDURE_TEST_SCREENSHOTS")
AWKWARD = [{"sku": MARKUP, "price": "1.10"}, {"sku": "שלום " + "x" * 90, "price": "1" * 30}]


@pytest.mark.parametrize(("width", "scheme"), [(1200, "light"), (360, "dark")])
async def test_each_page(serve, client, name, bank, standin, working, visit, tab, width, scheme):
    standin.script = lambda request: calls(("ask_user", {"question": "Which order?"}))
    invoices, desk = office.invoices(name, quorum=2), office.desks(f"{name}-desk")
    await working(invoices, desk, lookups := office.lookups(f"{name}-lookups"))
    bank.fail("pay")
    bank.fail("look")
    given = {"number": 2**63, "lines": AWKWARD, "due": "2031-01-31"}
    asking, doubted, blocked = [await client.start(s, given) for s in (invoices, invoices, lookups)]
    chat = await client.start(desk, {}, send={"text": "Refund me."}, labels={"tenant": MARKUP})
    for run, voters in ((asking, ["bob"]), (doubted, ["ada", "bob"]), (blocked, []), (chat, [])):
        await run.wait()
        for voter in voters:
            await run.approve(by=voter)
        await run.wait()
        await until_in_inbox(client, run)
    await chat.send({"text": "Are you there?"}, by="otto")
    url, faults = (await serve(invoices, desk)).url, []

    async def look(page, title, ready):
        await expect(page.locator(ready).first).to_be_visible()
        await expect(page.locator("main[aria-busy]")).to_have_count(0)
        await page.emulate_media(color_scheme=scheme)
        if FOLDER:
            whole = not ready.startswith("dialog")
            await page.screenshot(path=f"{FOLDER}/{title}-{width}.png", full_page=whole)
        for each in (await Axe().run(page)).response["violations"]:
            if each["impact"] in ("serious", "critical"):
                faults.append((title, each["id"], [node["html"][:200] for node in each["nodes"]]))
        wide = "[document.documentElement, ...document.querySelectorAll('dialog')]"
        if await page.evaluate(f"{wide}.some((each) => each.scrollWidth > each.clientWidth)"):
            faults.append((title, "scrolls sideways"))

    await look(await tab(url, width=width), "sign-in", ".sign-in")
    page = await visit(url, "root", "inbox", width=width)
    for title, place, clicks, ready in [
        ("inbox", f"inbox?q={name}", [], ".tally"),
        ("runs", f"runs?prefix={name}", [], "td.lead"),
        ("blocked", "blocked", [], ".cause"),
        ("group", None, ["Resume them…"], "dialog .primary"),
        ("usage", "usage", [], ".chart"),
        ("versions", "versions", [], ".version"),
        ("start", f"start?strategy={name}", [f"Start {name}"], "[aria-invalid]"),
        ("missing", "runs/none-such", [], ".empty"),
        ("failure", f"runs/{blocked.id}", [], ".graph"),
        ("edit", f"runs/{asking.id}", ["Edit"], ".editor .form"),
        ("cancel", None, ["Cancel"], "dialog"),
        ("resolve", f"runs/{doubted.id}", ["Resolve pay"], "dialog .choice"),
        ("rollback", None, ["Close", "Back to 0…"], "dialog .choice"),
        ("chat", f"runs/{chat.id}", [], ".questions .request"),
        ("prompt", None, ["Prompt"], "dialog .messages"),
    ]:
        if place:
            await page.goto(f"{url}/#/{place}")
        for label in clicks:
            await button(page, label).first.click()
        await look(page, title, ready)
    assert faults == []
