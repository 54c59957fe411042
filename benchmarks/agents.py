"""What an agent loop costs: `python -m benchmarks.agents [--peers]`.

A loop is 11 model requests and 10 tool calls. The model is a stand-in that replies at once, so the
time is all overhead. Contenders take turns in this one process, at each tool call. A loop's time
runs from its start to its result, without its waits for a turn.
"""

import argparse
import asyncio
import os
import statistics
import sys
from contextlib import AsyncExitStack
from functools import partial

from temporalio.client import Client

from benchmarks import agent_loops, stand_in_model
from benchmarks.agent_loops import OPENAI_AGENTS, OURS_EFFECTS, PYDANTIC_AI
from benchmarks.contenders import HAND, OURS, unique
from benchmarks.relay import whole_runs
from benchmarks.scratch import scratch_server

TARGETS = {HAND: 1.10, PYDANTIC_AI: 1, OPENAI_AGENTS: 1}
"""For each rival, the most that our time with read-only tools may be as a multiple of theirs."""
MOST_ACTIVITIES = 23
WARM_UP_ROUNDS = 2
NO_CALLS_OUT = (
    "OPENAI_AGENTS_DISABLE_TRACING",
    "PYDANTIC_AI_NO_BANNER",
    "PYDANTIC_AI_NO_VERSION_CHECK",
)
REPLY = str(sum(number**2 for number in range(1, stand_in_model.CALLS + 1)))


async def line_up(stack, server, *, with_peers):
    address, url = server.address, await stack.enter_async_context(stand_in_model.serving())
    os.environ |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": "stand-in"}
    entrants = {
        OURS: agent_loops.ours(address, server.store_url, url),
        OURS_EFFECTS: agent_loops.ours(address, server.store_url, url, effects=True),
        HAND: agent_loops.hand_written(address, url),
    }
    if with_peers:
        os.environ |= dict.fromkeys(NO_CALLS_OUT, "1")
        from benchmarks import agent_peers

        entrants[PYDANTIC_AI] = agent_peers.on_pydantic_ai(address, url)
        entrants[OPENAI_AGENTS] = agent_peers.on_openai_agents(address, url)
    return {name: await stack.enter_async_context(each) for name, each in entrants.items()}


async def activities(temporal, run_id, execution=None):
    """How many a run scheduled, by its history, over all its executions."""
    events = (await temporal.get_workflow_handle(run_id, run_id=execution).fetch_history()).events
    earlier = events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    count = sum(event.HasField("activity_task_scheduled_event_attributes") for event in events)
    return count + (await activities(temporal, run_id, earlier) if earlier else 0)


async def measure(runners, temporal, rounds):
    """By name: the milliseconds of each loop, and the activities of the last."""
    times_ms = {name: [] for name in runners}
    for number in range(-WARM_UP_ROUNDS, rounds):
        ids = {name: unique() for name in runners}
        async with asyncio.timeout(120):
            timed = await whole_runs({n: partial(run, ids[n]) for n, run in runners.items()})
        for name, (reply, elapsed_ms) in timed.items():
            assert reply == REPLY, f"{name} replied {reply!r}"
            if number >= 0:
                times_ms[name].append(elapsed_ms)
    return times_ms, {name: await activities(temporal, ids[name]) for name in runners}


def report(times_ms, counts):
    """Returns whether every target was met."""
    verdicts = []

    def judged(figure, target):
        verdicts.append(figure <= target)
        return f"; target {target:g}: {'met' if verdicts[-1] else 'MISSED'}"

    print("11 requests to a stand-in model and 10 tool calls: ms, median (least to most)")
    for name, times in times_ms.items():
        spread = f"{statistics.median(times):5.0f} ({min(times):.0f} to {max(times):.0f})"
        verdict = "" if name in TARGETS else judged(counts[name], MOST_ACTIVITIES)
        print(f"  {name:26} {spread:20} {counts[name]} activities{verdict}")
    for ours in (OURS, OURS_EFFECTS):
        print(f"{ours}, as a multiple of each rival in the same round: median")
        for rival in (name for name in TARGETS if name in times_ms):
            pairs = zip(times_ms[ours], times_ms[rival], strict=True)
            ratio = statistics.median(mine / theirs for mine, theirs in pairs)
            print(
                f"  {rival:26} {ratio:5.2f}{judged(ratio, TARGETS[rival]) if ours == OURS else ''}"
            )
    return all(verdicts)


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", action="store_true", help="needs what `make bench` installs")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    async with scratch_server() as server, AsyncExitStack() as stack:
        runners = await line_up(stack, server, with_peers=options.peers)
        measured = await measure(runners, await Client.connect(server.address), options.rounds)
    return 0 if report(*measured) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
