"""Finds things on the console's pages."""

from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=document.title=1><b id=marked>\"'</b>"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def status_of(page):
    return page.locator(".title .badge")


async def until_in_inbox(client, *runs):
    """They are all of one strategy."""
    strategy = (await runs[0].status()).strategy

    async def listed():
        found = client.runs(strategy=strategy, only_open=True)
        return {run.id for run in runs} <= {e.id async for e in found if e.status != "working"}

    await eventually(listed)


def dialog(page):
    return page.get_by_role("dialog")


async def lose_answer(page, pattern):
    """The next such request reaches the API, and then its connection drops."""

    async def drop(route):
        await route.fetch()
        await route.abort()

    await page.route(pattern, drop, times=1)


async def freeze(page, pattern="**/api/runs/*/overview*"):
    """The page learns nothing more of that."""
    await page.route(pattern, lambda route: route.abort())
