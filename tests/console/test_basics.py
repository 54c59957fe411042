"""Signing in, the plain paths through the console, and text that stays text."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import pytest
from playwright.async_api import expect

import perdure
from tests.api.callers import secret
from tests.api.test_application import family
from tests.console.pages import MARKUP, button, status_of, until_in_inbox

pytestmark = pytest.mark.browser


async def test_a_person_edits_and_approves_and_other_tabs_are_told_who(
    project, spawn_api, client, bank, tab, visit
):
    await project.worker("tests.api.shop:refund")
    url = (await spawn_api())[1]["url"]
    run = await client.start(project.name, {"order_id": "A1"})
    await until_in_inbox(client, run)
    inbox = f"inbox?strategy={project.name}"
    watching, stale = [await visit(url, "bob", inbox) for _ in range(2)]
    for other in (watching, stale):
        await expect(other.locator(".request")).to_have_count(1)
    await stale.route("**/api/approvals/search*", lambda route: route.abort())

    page = await tab(f"{url}/#/{inbox}")
    await page.get_by_label("Token").fill("not-the-token")
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("alert")).to_contain_text("not one of this server's")
    await page.get_by_label("Token").fill(secret("ada"))
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name=run.id).press("Enter")
    await expect(page.locator("[data-node=review]")).to_have_attribute("data-is", "waiting")
    await button(page, "Edit").press("Enter")
    await expect(page.get_by_label("amount_cents")).to_be_focused()
    await page.get_by_label("amount_cents").fill("0")
    await button(page, "Review the edits").press("Enter")
    await expect(page.get_by_label("amount_cents")).to_have_attribute("aria-invalid", "true")
    await page.get_by_label("amount_cents").fill("1000")
    bank.hold("email")
    await button(page, "Review the edits").press("Enter")
    await button(page, "Approve with 1 change").press("Enter")
    await expect(page.locator("[data-node=email]")).to_have_attribute("data-is", "working")
    bank.release("email")
    await expect(status_of(page)).to_have_text("completed")
    await expect(page.locator(".timeline")).to_contain_text("amount_cents=1000")

    await expect(watching.locator(".request")).to_contain_text("approved by ada")
    await expect(watching.locator(".request")).to_contain_text('edit: {"amount_cents":1000}')
    await button(stale, "Approve").click()
    await expect(stale.locator(".request")).to_contain_text("already approved by ada")
    assert [call["cents"] for call in bank.calls("pay")] == [1000]


async def test_markup_shows_as_text_and_every_page_fits_a_phone(api, world, visit):
    name = world.refund.name
    said = [{"role": "user", "content": MARKUP}]
    asking, _ = await world.park(name + MARKUP, order_id=MARKUP, note=MARKUP, messages=said)
    blocked, _ = await world.park(note=MARKUP, broken=True)
    exact, _ = await world.park(amount_cents=2**53 + 1, note="pay\u202eevil" + "x" * 300)
    for run in (asking, blocked, exact):
        await until_in_inbox(world.client, run)
    page = await visit(api.url, "root", "inbox", width=360)
    places = {
        f"inbox?strategy={name}": {
            ".request h2": MARKUP,
            ".request .id": MARKUP,
            ".request dd": MARKUP,
            ".request dd code": str(2**53 + 1),
            ".request dd span": "pay\\u202eevil",
        },
        f"runs?strategy={name}": {"td.lead": MARKUP, "td.wide": MARKUP},
        f"runs/{quote(asking.id, safe='')}": dict.fromkeys(
            ("h1", ".bubble", ".side dd", ".timeline"), MARKUP
        ),
        f"runs/{blocked.id}": {".notice": MARKUP},
        f"runs/{quote(MARKUP, safe='')}": {".empty": MARKUP},
        "versions": {".panel h2": name},
    }
    for place, texts in places.items():
        await page.goto(f"{api.url}/#/{place}")
        for selector, text in texts.items():
            await expect(page.locator(selector, has_text=text).first).to_be_visible()
        assert await page.locator("main img, #marked").count() == 0
        assert await page.evaluate("document.documentElement.scrollWidth") <= 360, place


async def test_a_form_on_another_site_cannot_approve(api, world, visit, tmp_path):
    run, request = await world.park()
    page = await visit(api.url, "ada", "inbox")
    (tmp_path / "index.html").write_text(
        f'<form method=post enctype="text/plain" action="{api.url}/api/runs/{run.id}/approve">'
        f"""<input name='{{"request": "{request}", "comment": "' value='"}}'><button>Go</button>"""
    )
    files = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), files) as loc:
        threading.Thread(target=loc.serve_forever, daemon=True).start()
        await page.goto(f"http://127.0.0.1:{loc.server_port}/")
        async with page.expect_response("**/approve") as posted:
            await button(page, "Go").click()
        loc.shutdown()
    assert (await posted.value).status == 401
    assert [each.id for each in (await run.status()).approvals] == [request]


async def test_single_sign_on_comes_back_to_the_page_that_was_asked_for(serve, world, issuer, tab):
    api = await serve(**issuer.env, PERDURE_OIDC_CLIENT_ID="perdure")
    run, _ = await world.park()
    page = await tab(f"{api.url}/?code=planted&state=planted#/runs")
    await expect(page.get_by_role("alert")).to_contain_text("did not begin here")
    await page.goto(f"{api.url}/#/runs/{run.id}")
    await button(page, "Use single sign-on").click()
    await button(page, "Reject").click()
    await expect(status_of(page)).to_have_text("rejected")
    assert [line.by for line in await run.log() if line.kind == "decision"] == ["carol"]
    await button(page, "Sign out").click()
    await page.reload()
    await expect(page.get_by_label("Token")).to_be_visible()


async def test_an_operator_talks_to_a_run_and_rolls_another_back(api, world, bank, visit):
    chat = await world.client.start(world.chat, {})
    bank.hold("think")
    page = await visit(api.url, "otto", f"runs/{chat.id}")
    await page.get_by_label("text", exact=True).fill("hello")
    await button(page, "Send").click()
    await expect(page.locator(".conversation .bubble:visible .text")).to_have_text(
        ["hello", "You said: "]
    )
    bank.release("think")
    await expect(page.locator(".conversation .bubble:visible .text")).to_have_text(
        ["hello", "You said: hello"]
    )

    run, request = await world.park()
    await run.approve(request)
    await run.result()
    await page.goto(f"{api.url}/#/runs/{run.id}")
    await expect(status_of(page)).to_have_text("completed")
    await button(page, "Back to 1…").click()
    await page.get_by_label("Keep it.").check()
    await button(page, "Preview").click()
    await expect(page.get_by_role("dialog")).to_contain_text("pay will be undone")
    await button(page, "Roll back").click()
    await expect(page.locator(".request")).to_contain_text("needs the role")
    await expect(page.locator(".side .ledger .badge")).to_have_text(["kept", "undone"])
    assert bank.names()[1:] == ["pay", "email", "reverse"]


async def test_a_parent_says_why_it_waits_and_links_to_its_child_and_back(
    visit, serve, client, project, bank
):
    order, shipping = family(project.name)
    api = await serve()
    async with perdure.Worker(client, [order, shipping]):
        run = await client.start(order, {"order_id": "1"})
        [child] = (await run.wait()).children
        page = await visit(api.url, "vera", f"runs/{run.id}")
        await expect(page.get_by_text(f"waits for its child, run {child}")).to_be_visible()
        await page.get_by_role("link", name=child).first.click()
        await page.get_by_role("link", name=run.id).click()
        await expect(page.get_by_role("heading", name=run.id)).to_be_visible()
