"""Listings are kept, and no trouble on a connection harms the calls in flight on it."""

import asyncio
import os
import signal
from contextlib import suppress
from dataclasses import replace

import pytest

from perdure_activities.mcp import connection, listing, wire
from perdure_protocol.errors import NotDone, RetryAfter
from tests.agents.remote.conftest import both_eras
from tests.agents.remote.raw_server import (
    CHANGED,
    DROP,
    LOOK,
    PAY,
    Http,
    events,
    fails,
    page,
    says,
    usual,
)
from tests.support.waiting import eventually


@pytest.fixture
def never_fresh(monkeypatch):
    monkeypatch.setattr(listing, "MAX_FRESH_SECONDS", 0)


def be_hasty(monkeypatch):
    monkeypatch.setattr(connection, "PING_SECONDS", 0.02)
    monkeypatch.setattr(connection, "LIST_SECONDS", 0.1)


async def names(gateway, server):
    return [tool.name for tool in await gateway.list_tools(server)]


async def in_flight(gateway, raw):
    """Starts a call that lasts until the server's `release` is set."""
    raw.on["tools/call"] = raw.held
    call = asyncio.create_task(gateway.call_tool(raw.tools, "pay", {}))
    await eventually(lambda: raw.count("tools/call"))
    return call


@both_eras("raw")
async def test_many_calls_share_one_listing(gateway, raw):
    calls = [gateway.call_tool(raw.tools, "pay", {}) for _ in range(4)]
    assert await asyncio.gather(*calls) == ["Paid."] * 4
    await gateway.list_tools(raw.tools)
    await gateway.call_tool(raw.tools, "pay", {})
    assert (raw.count("tools/list"), raw.count("tools/call")) == (1, 5)


@pytest.mark.parametrize(
    ("hint", "age", "fresh"),
    [
        ({"ttlMs": 0}, 2, False),
        ({"ttlMs": 20_000}, 15, True),
        ({"ttlMs": 20_000}, 25, False),
        ({"ttlMs": 10**400}, 61, False),
        ({}, 50, True),
        ({}, 61, False),
    ],
)
def test_a_listing_is_fresh_for_its_time_to_live_within_bounds(hint, age, fresh):
    found = listing.Listing()
    found.add("bank", {"tools": [], **hint})
    found.received -= age
    assert found.is_fresh == fresh


async def test_a_server_that_says_its_tools_changed_is_listed_again(gateway, raw):
    raw.on["tools/call"] = events(CHANGED, says("Paid."))
    await gateway.call_tool(raw.tools, "pay", {})
    raw.on["tools/list"] = page(PAY)
    assert await names(gateway, raw.tools) == ["pay"]


@pytest.mark.parametrize("raw", ["modern"], indirect=True)
async def test_a_server_without_sessions_is_asked_to_say_so(gateway, raw):
    def listen(request):
        raw.release.wait()
        meta = {"_meta": {"io.modelcontextprotocol/subscriptionId": request["id"]}}
        return events(CHANGED | {"params": meta})

    about = usual({"method": "server/discover"}, modern=True)
    about["result"]["capabilities"] = {"tools": {"listChanged": True}}
    raw.on = {"server/discover": about, "subscriptions/listen": listen}
    assert await names(gateway, raw.tools) == ["pay", "look"]
    raw.on["tools/list"] = page(PAY)
    raw.release.set()

    async def changed():
        return await names(gateway, raw.tools) == ["pay"]

    await eventually(changed)


async def test_pages_are_followed_within_a_bound(gateway, raw, never_fresh, monkeypatch):
    def paged(pages):
        return lambda request: pages[request.get("params", {}).get("cursor")]

    for pages in [
        {None: page(PAY, nextCursor=""), "": page(LOOK)},
        {None: page(PAY, LOOK, nextCursor=""), "": fails(-32602)},
        {None: page(PAY, nextCursor="again"), "again": page(LOOK, nextCursor="again")},
    ]:
        raw.on["tools/list"] = paged(pages)
        assert await names(gateway, replace(raw.tools)) == ["pay", "look"]
    monkeypatch.setattr(listing, "PAGES", 3)
    raw.on["tools/list"] = lambda request: page(nextCursor=str(request["id"]))
    with pytest.raises(NotDone, match="more than 3 pages"):
        await gateway.list_tools(raw.tools)


@both_eras("raw")
async def test_a_malformed_tool_costs_only_itself(gateway, raw):
    odd = {"name": "odd", "description": 7, "annotations": {"readOnlyHint": "yes"}}
    twin = PAY | {"name": "look"}
    broken = [None, {"name": 7}, {"name": "bad", "inputSchema": "text"}]
    raw.on["tools/list"] = page(*broken, odd, LOOK, twin, LOOK | {"name": "see", "outputSchema": 1})
    marks = {tool.name: tool.marked_read_only for tool in await gateway.list_tools(raw.tools)}
    assert marks == {"odd": False, "look": False, "see": True}
    raw.on["tools/list"] = page(PAY | {"description": "Cut \ud83d"})
    assert (await gateway.list_tools(replace(raw.tools)))[0].description == "Cut ?"


async def test_a_failed_listing_keeps_the_last_one_for_a_time(
    gateway, raw, never_fresh, monkeypatch
):
    await gateway.list_tools(raw.tools)
    raw.on["tools/list"] = fails(-32603)
    assert await names(gateway, raw.tools) == ["pay", "look"]
    assert raw.count("initialize") == 1
    monkeypatch.setattr(listing, "STALE_SECONDS", 0)
    with pytest.raises(NotDone, match="out of reach"):
        await gateway.list_tools(raw.tools)


@both_eras("raw")
async def test_a_call_outlives_the_failures_of_others(gateway, raw, never_fresh):
    first = await in_flight(gateway, raw)
    canceled = asyncio.create_task(gateway.call_tool(raw.tools, "pay", {}))
    await eventually(lambda: raw.count("tools/call") == 2)
    canceled.cancel()
    for reply in (DROP, Http(500)):
        raw.on["tools/call"] = reply
        with pytest.raises(ConnectionError):
            await gateway.call_tool(raw.tools, "pay", {})
    raw.on["tools/list"] = DROP
    with pytest.raises(NotDone):
        await gateway.list_tools(raw.tools)
    raw.release.set()
    assert await first == "Paid."


async def test_an_unanswered_cancellation_does_not_hold_up_later_calls(gateway, raw, monkeypatch):
    monkeypatch.setattr(wire, "NOTIFY_SECONDS", 0.2)
    raw.on["notifications/cancelled"] = raw.held
    (await in_flight(gateway, raw)).cancel()
    await eventually(lambda: raw.count("notifications/cancelled"))
    del raw.on["tools/call"]
    assert await gateway.call_tool(raw.tools, "pay", {}) == "Paid."
    assert raw.count("initialize") == 1


async def test_an_expired_session_is_replaced_and_its_call_in_flight_is_kept(gateway, raw):
    first = await in_flight(gateway, raw)
    raw.session = "second"
    del raw.on["tools/call"]
    assert await gateway.call_tool(raw.tools, "pay", {}) == "Paid."
    raw.release.set()
    assert (await first, raw.count("tools/call")) == ("Paid.", 2)


async def test_a_server_that_ignores_pings_is_still_called(gateway, raw, monkeypatch):
    monkeypatch.setattr(connection, "PING_SECONDS", 0.02)
    raw.on["ping"] = raw.held
    await gateway.list_tools(raw.tools)
    assert await gateway.call_tool(raw.tools, "pay", {}) == "Paid."


@both_eras("serial")
async def test_a_busy_server_is_not_taken_for_dead(gateway, serial, never_fresh, monkeypatch):
    slow = asyncio.create_task(gateway.call_tool(serial.tools, "pay", serial.slow))
    await eventually(lambda: serial.pids("tools/call"))
    be_hasty(monkeypatch)
    second = asyncio.create_task(gateway.call_tool(serial.tools, "pay", {}))
    assert await names(gateway, serial.tools) == ["pay", "look"]
    monkeypatch.setattr(listing, "STALE_SECONDS", 0)
    with pytest.raises(RetryAfter, match="too busy"):
        await gateway.list_tools(serial.tools)
    monkeypatch.undo()
    serial.gate.touch()
    assert [await slow, await second] == ["Paid."] * 2
    first, then = serial.pids("tools/call")
    assert first == then


async def test_a_call_that_cannot_get_its_turn_in_time_is_not_sent(gateway, serial):
    server = replace(serial.tools, timeout=1)
    await gateway.list_tools(server)
    slow = asyncio.create_task(gateway.call_tool(server, "pay", serial.slow))
    await eventually(lambda: serial.pids("tools/call"))
    with pytest.raises(RetryAfter, match="no call was sent"):
        await gateway.call_tool(server, "pay", {})
    serial.gate.touch()
    await slow
    await gateway.aclose()
    assert len(serial.pids("tools/call")) == 1


async def test_a_call_that_waited_behind_one_which_killed_the_server_is_in_no_doubt(
    gateway, serial
):
    fatal = asyncio.create_task(gateway.call_tool(serial.tools, "pay", serial.slow | {"die": 1}))
    await eventually(lambda: serial.pids("tools/call"))
    second = asyncio.create_task(gateway.call_tool(serial.tools, "pay", {}))
    await gateway.list_tools(serial.tools)
    serial.gate.touch()
    with pytest.raises(ConnectionError, match="during a call of 'pay'"):
        await fatal
    assert await second == "Paid."


@both_eras("serial")
async def test_a_process_that_died_unnoticed_is_restarted_before_the_call(gateway, serial):
    await gateway.list_tools(serial.tools)
    [old] = serial.pids("tools/list")
    os.kill(old, signal.SIGKILL)
    assert await gateway.call_tool(serial.tools, "pay", {}) == "Paid."


async def test_a_hung_process_is_stopped_and_replaced(gateway, serial, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.05)
    stuck = asyncio.create_task(gateway.call_tool(serial.tools, "pay", serial.slow))
    [old] = await eventually(lambda: serial.pids("tools/call"))
    stuck.cancel()
    be_hasty(monkeypatch)

    async def paid():
        with suppress(NotDone):  # On a loaded machine, such haste can condemn the new process too.
            return await gateway.call_tool(serial.tools, "pay", {})

    assert await eventually(paid) == "Paid."
    with pytest.raises(ProcessLookupError):
        os.kill(old, 0)


async def test_a_server_that_never_shakes_hands_is_given_up(gateway, raw, monkeypatch):
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 0.1)
    raw.on["server/discover"] = raw.held
    with pytest.raises(NotDone, match="out of reach"):
        await gateway.call_tool(raw.tools, "pay", {})
