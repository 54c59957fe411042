"""The console runs in headless Chromium, which is found on PATH or in PERDURE_TEST_CHROMIUM."""

import os
import shutil
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

import perdure
from tests.agents.conftest import standin  # noqa: F401
from tests.api.callers import secret
from tests.api.conftest import api, issuer, serve, spawn_api, world  # noqa: F401

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=30_000)


@pytest.fixture
async def tab():
    """Opens an address in a browser profile of its own. No page may throw or break its policy."""
    names = (
        os.environ.get("PERDURE_TEST_CHROMIUM"),
        "chromium",
        "chromium-browser",
        "google-chrome",
    )
    path = next(filter(None, map(shutil.which, filter(None, names))), None)
    assert path, "Install Chromium (`apt-get install chromium`), or set PERDURE_TEST_CHROMIUM."
    faults = []

    async def tab(url, width=1200):
        page = await browser.new_page(viewport={"width": width, "height": 800})
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
        await page.goto(url)
        return page

    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield tab
        await browser.close()
    assert faults == []


@pytest.fixture
def visit(tab):
    async def visit(url, name, place, **options):
        page = await tab(f"{url}/#token={secret(name)}", **options)
        await expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
        await page.goto("about:blank")  # Or the inbox would stay until the next page is there.
        await page.goto(f"{url}/#/{place}")
        return page

    return visit


@pytest.fixture
async def working(client, bank):
    """Serves these strategies in this process, until the test ends."""
    async with AsyncExitStack() as stack:
        yield lambda *strategies: stack.enter_async_context(
            perdure.Worker(client, strategies, graceful_timeout=0)
        )
