"""Makes runs take turns step by step, so that the machine's changing speed hits them all alike.

Each contender's step awaits `between_steps`. In a relay, that holds the step until its next turn.
"""

import asyncio
import random
import time

_held = {}


async def between_steps(name):
    if name in _held:
        turn = asyncio.get_running_loop().create_future()
        _held[name].put_nowait(turn)
        await turn


async def relay(runners, steps):
    """By name, the milliseconds from the end of each step to the start of the next."""
    _held.update({name: asyncio.Queue() for name in runners})
    times_ms = {name: [] for name in runners}
    async with asyncio.TaskGroup() as group:
        runs = [group.create_task(run(steps + 1, "")) for run in runners.values()]
        turns = {name: await _held[name].get() for name in runners}
        for _ in range(steps):
            for name in random.sample(list(runners), len(runners)):
                began = time.perf_counter()
                turns[name].set_result(None)
                turns[name] = await _held[name].get()
                times_ms[name].append(1000 * (time.perf_counter() - began))
        _held.clear()
        for turn in turns.values():
            turn.set_result(None)
    assert [run.result() for run in runs] == [steps + 1] * len(runners)
    return times_ms


async def whole_runs(runners):
    """By name, a run's result and its milliseconds from start to result, less its waits."""
    _held.update({name: asyncio.Queue() for name in runners})
    runs, turns, spent_ms = {}, dict.fromkeys(runners), dict.fromkeys(runners, 0)
    async with asyncio.TaskGroup() as group:
        while turns:
            for name in random.sample(list(turns), len(turns)):
                began = time.perf_counter()
                if turn := turns.pop(name):
                    turn.set_result(None)
                else:
                    runs[name] = group.create_task(runners[name]())
                    runs[name].add_done_callback(_held[name].put_nowait)
                if (turn := await _held[name].get()) is not runs[name]:
                    turns[name] = turn
                spent_ms[name] += 1000 * (time.perf_counter() - began)
    _held.clear()
    return {name: (runs[name].result(), spent_ms[name]) for name in runners}
