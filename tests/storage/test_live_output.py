"""The model here is the stand-in, over real HTTP."""

import asyncio
import threading
from datetime import date

from pydantic import BaseModel

from perdure import END, START, Model, Strategy, Unavailable, Worker
from perdure.standin import StandIn, Stream
from perdure_activities import live_output
from perdure_protocol import limits


class Note(BaseModel):
    text: str = ""


def line(name, *functions, **options):
    strategy = Strategy(name, Note)
    strategy.chain(START, *(strategy.node(**options)(each) for each in functions), END)
    return strategy


async def watch(client, strategy, **options):
    async with Worker(client, [strategy], **options):
        run = await client.start(strategy, Note())
        return run, [event async for event in run.stream()]


def screen(events):
    """What a watcher is left with, for each visit."""
    texts = {}
    for event in events:
        if event.type == "text":
            texts[event.id] = texts.get(event.id, "") + event.text
        elif event.type == "reset":
            del texts[event.id]
    return list(texts.values())


async def test_a_stream_cut_halfway_leaves_one_answer_and_no_tokens_in_history(client, name):
    seen = threading.Event()

    def half():
        yield {"content": "The first half"}
        assert seen.wait(60)

    replies = iter([Stream(half(), finish_reason=None), "The whole answer."])
    with StandIn(lambda request: next(replies)) as standin:
        strategy, model = Strategy(name, Note), Model("stand-in", base_url=standin.url)
        write = strategy.llm("write", model=model, prompt="Go", output="text", stream=True)
        strategy.chain(START, write, END)
        async with Worker(client, [strategy]):
            run, events = await client.start(strategy, Note()), []
            async for event in run.stream():
                events.append(event)
                if event.type == "text":
                    seen.set()
    assert next(event.text for event in events if event.type == "text") == "The first half"
    assert screen(events) == screen([e async for e in run.stream()]) == ["The whole answer."]
    assert events[-1].status.status == "completed"
    history = await client.temporal.get_workflow_handle(run.id).fetch_history()
    raw = b"".join(event.SerializeToString() for event in history.events)
    assert b"The whole answer." in raw
    assert b"The first half" not in raw


async def test_output_stands_in_its_place_in_the_log_across_histories(client, name):
    strategy = Strategy(name, Note)

    @strategy.node
    def count(state, ctx):
        ctx.emit({"visit": ctx.visit, "on": date(2030, 1, 1)})
        state.text += "."

    strategy.chain(START, count, END)
    strategy.edge(count, count, when=lambda state: len(state.text) < 7)

    def told(events):
        return [
            event.data if event.type == "data" else event.entry.step
            for event in events
            if event.type == "data" or (event.type == "log" and event.entry.kind == "step")
        ]

    run, events = await watch(client, strategy, segment_events=5)
    expected = [each for n in range(1, 8) for each in ({"visit": n, "on": "2030-01-01"}, n)]
    assert told(events) == told([event async for event in run.stream()]) == expected
    assert told([event async for event in run.stream(after=5)]) == expected[10:]


async def test_many_tokens_from_threads_are_all_there_in_few_writes(own, store, name):
    def chatter(state, ctx):
        def say(letter):
            for _ in range(2000):
                ctx.emit(letter)

        threads = [threading.Thread(target=say, args=(letter,)) for letter in "abc"]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    run, events = await watch(own, line(name, chatter))
    assert sorted(screen(events)[0]) == sorted("abc" * 2000)
    assert len(store.feeds[run.id]) < 200


async def test_output_is_cut_at_its_limit_and_nothing_emitted_fails_a_node(own, name, monkeypatch):
    monkeypatch.setattr(limits, "LIVE_BYTES", 1000)

    async def odd(state, ctx):
        loop = []
        loop.append(loop)
        for each in (loop, object(), float("nan"), b"\xff", "\ud800"):
            ctx.emit(each)
        for _ in range(1000):
            ctx.emit("x" * 100)

    _, events = await watch(own, line(name, odd))
    [text] = screen(events)
    assert text.endswith("x" + live_output.CUT)
    assert len(text) < 1000 + len(live_output.CUT)
    assert events[-1].status.status == "completed"


async def test_a_store_that_hangs_holds_up_no_node(own, store, name, monkeypatch):
    monkeypatch.setattr(live_output, "_LAST_WRITE_SECONDS", 0.05)
    store.append = lambda owner, entries: asyncio.Event().wait()

    def speak(state, ctx):
        ctx.emit("lost")

    _, events = await watch(own, line(name, speak))
    assert (screen(events), events[-1].status.status) == ([], "completed")


async def test_a_write_whose_outcome_was_unknown_is_shown_once(own, store, name):
    append, repeated = store.append, asyncio.Event()

    async def unsure(owner, entries):
        first = not store.feeds
        await append(owner, entries)
        if first:
            raise Unavailable("The answer was lost.")
        repeated.set()

    async def speak(state, ctx):
        ctx.emit("once")
        await repeated.wait()

    store.append = unsure
    run, events = await watch(own, line(name, speak))
    assert (screen(events), len(store.feeds[run.id])) == (["once"], 2)


async def test_with_no_store_a_stream_has_the_log_and_the_status(bare, name):
    def speak(state, ctx):
        ctx.emit("unheard")

    _, events = await watch(bare, line(name, speak))
    assert {event.type for event in events} == {"log", "status"}
    assert events[-1].status.status == "completed"
