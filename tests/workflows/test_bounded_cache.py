"""The cache of what was read: its bound, its expiry, and the loads that callers share."""

import asyncio

import pytest

from perdure_workflows.history.bounded_cache import BoundedCache
from tests.support.waiting import eventually


async def test_past_the_bound_the_entries_used_longest_ago_go_first():
    cache = BoundedCache(30, 60)
    for name in "abc":
        cache.put(("run", name), name, 10)
    cache.get(("run", "a"))
    cache.put(("other", "d"), "d", 10)
    cache.put(("run", "e"), "too large to keep", 31)
    assert [cache.get(("run", name)) for name in "abce"] == ["a", None, "c", None]
    cache.forget("run")
    assert (cache.size, cache.get(("other", "d"))) == (10, "d")


async def test_entries_expire_though_nobody_asks():
    cache = BoundedCache(30, 0.01)
    for _ in range(2):
        cache.put(("run", "a"), "a", 10)
        cache.put(("run", "b"), "b", 10)
        await eventually(lambda: cache.size == 0)


async def test_callers_share_one_load_which_outlives_them():
    cache, gate, loads = BoundedCache(30, 60), asyncio.Event(), []

    async def load():
        loads.append("began")
        await gate.wait()
        return "value"

    leaving = asyncio.create_task(cache.once(("run", "a"), load))
    await eventually(lambda: loads)
    leaving.cancel()
    await asyncio.wait([leaving])
    staying = asyncio.gather(*(cache.once(("run", "a"), load) for _ in range(2)))
    asyncio.get_running_loop().call_soon(gate.set)
    assert (await staying, loads) == (["value"] * 2, ["began"])


async def test_a_failed_load_is_not_kept():
    cache, outcomes = BoundedCache(30, 60), [1, 0]

    async def load():
        return 1 / outcomes.pop()

    with pytest.raises(ZeroDivisionError):
        await cache.once(("run", "a"), load)
    assert await cache.once(("run", "a"), load) == 1
