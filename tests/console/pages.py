"""Finds things on the console's pages."""

from tests.support.waiting import eventually

MARKUP = "<img src=x onerror=document.title=1><b id=marked>\"'</b>"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def status_of(page):
    return page.locator(".title .badge")


async def until_in_inbox(client, run):
    async def listed():
        strategy = (await run.status()).strategy
        runs = client.runs(strategy=strategy, only_open=True)
        return any([each.id == run.id and each.status != "working" async for each in runs])

    await eventually(listed)
