"""Whether a LangGraph graph's cost grows faster than its job: `python -m benchmarks.large_graphs`.

A cost is the CPU time of a worker process on a real Temporal server, as the graph's nodes read it.
Each size has a fresh worker.
"""

import argparse
import asyncio
import operator
import statistics
import sys
import time
from typing import Annotated

from langchain_core.messages import AIMessage
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import Send
from typing_extensions import TypedDict

import perdure
from benchmarks.growth import ANSWER, costs_ms, verdict
from benchmarks.scratch import scratch_server, worker_process
from benchmarks.storage import MB, peak_bytes
from perdure.adapters import from_langgraph

SENDS, SEND_RATIO = (1000, 10_000), 1.25
MESSAGES, STEPS = (50, 500), 40


class Squares(TypedDict, total=False):
    count: int
    squares: Annotated[list[int], operator.add]
    clock: Annotated[list[float], operator.add]
    peak: int


def read_meters(state: Squares):
    return {"clock": [time.process_time()], "peak": peak_bytes()}


def send_each(state: Squares):
    return [Send("square", {"number": number}) for number in range(state["count"])]


squares = StateGraph(Squares).add_node("before", read_meters).add_node("after", read_meters)
squares.add_node("square", lambda sent: {"squares": [sent["number"] ** 2]})
squares.add_edge(START, "before").add_edge("square", "after")
squares.add_conditional_edges("before", send_each, ["square"])
fan_out = from_langgraph("fan_out", squares.compile())


class Talk(MessagesState):
    clock: Annotated[list[float], operator.add]


talk = StateGraph(Talk).add_edge(START, "reply")
talk.add_node("reply", lambda _: {"messages": [AIMessage(ANSWER)], "clock": [time.process_time()]})
talk.add_conditional_edges("reply", lambda state: "reply" if len(state["clock"]) < STEPS else END)
conversation = from_langgraph("conversation", talk.compile())


async def sends(client, environment):
    print("One superstep of Sends, each of which adds to a list")
    each_ms = []
    for count in SENDS:
        async with worker_process(__file__, environment):
            began = time.perf_counter()
            final = await (await client.start(fan_out, {"count": count})).result()
        assert final["squares"] == [number**2 for number in range(count)]
        each_ms.append(costs_ms(final["clock"])[0] / count)
        print(
            f"  {count:,}: {each_ms[-1]:.1f} ms each, {time.perf_counter() - began:.0f} s in all, "
            f"and a peak of {final['peak'] / MB:.0f} MB",
            flush=True,
        )
    ratio = each_ms[1] / each_ms[0]
    print(f"  {ratio:.2f}x each, and at most {SEND_RATIO}x: {verdict(ratio <= SEND_RATIO)}")
    return ratio <= SEND_RATIO


async def messages(client, environment):
    print(f"A step that adds a message, and its router (median of {STEPS - 1})")
    for count in MESSAGES:
        earlier = [AIMessage(ANSWER) for _ in range(count - STEPS // 2)]
        async with worker_process(__file__, environment):
            final = await (await client.start(conversation, {"messages": earlier})).result()
        assert len(final["messages"]) == len(earlier) + STEPS
        print(f"  at {count} messages: {statistics.median(costs_ms(final['clock'])):.1f} ms")
    return True


async def main():
    trials = {"messages": messages, "sends": sends}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=trials, nargs="+", default=[*trials])
    chosen = parser.parse_args().only
    async with scratch_server() as server:
        client = await perdure.embedded(server.folder)
        environment = server.environment(PERDURE_STORE=server.store_url)
        met = [await trials[name](client, environment) for name in chosen]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
