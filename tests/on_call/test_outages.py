"""A run that a model's outage has blocked goes on by itself. The model is a stand-in."""

import threading
from datetime import timedelta
from itertools import pairwise

import pytest

from perdure import END, START, Budget, InvalidValue, Model, RunBlocked, Strategy
from perdure.standin import Raw, Stream
from perdure_protocol import limits
from tests.on_call.support import Job, started

DOWN = Raw('{"error": {"message": "overloaded"}}', status=503)


class Server:
    def __init__(self, harness, reply=DOWN):
        self.harness, self.reply, self.times = harness, reply, []
        harness.model = self

    def __call__(self, request):
        self.times.append(self.harness.now)
        return self.reply


def asking(model="m", output="text", retries=1, stream=False, **options):
    strategy = Strategy("job", Job, **options)
    ask = strategy.llm(
        "ask", model=model, prompt="?", output=output, retries=retries, stream=stream
    )
    strategy.chain(START, ask, END)
    return strategy


async def test_it_says_so_and_goes_on_once_the_model_is_back(harness):
    server = Server(harness)
    [run] = await started(harness, asking(budget=Budget(requests=3)), [1])
    status, until = await run.status(), server.times[-1] + timedelta(hours=6)
    assert status.status == "blocked" and "tries again by itself" in status.reason
    assert f"until {until:%Y-%m-%d %H:%M:%S} UTC" in status.reason
    with pytest.raises(RunBlocked):
        await run.result()
    await harness.advance(timedelta(hours=1))
    waits = [(b - a).total_seconds() for a, b in pairwise(server.times[1:])]
    assert 7.5 <= waits[0] <= 15 and 150 <= waits[-1] <= 300 and waits == sorted(waits)
    [cause] = await harness.causes()
    assert (cause.error, cause.retrying) == ("ModelFault", 1)
    assert [entry.kind for entry in await run.log()].count("blocked") == 1
    server.reply = "fine"
    await harness.advance(300)
    assert (await run.result()).text == "fine"


async def test_it_gives_up_after_the_stated_time(harness):
    server = Server(harness)
    [run] = await started(harness, asking(Model("m", wait_out=timedelta(minutes=2))), [1])
    await harness.advance(timedelta(days=1))
    assert server.times[-1] - server.times[1] == timedelta(minutes=2)
    assert "has stopped trying" in (await run.status()).reason
    assert (await harness.causes())[0].retrying == 0
    server.reply = "fine"
    await run.resume()
    await run.result()


async def test_runs_do_not_all_try_at_once(harness):
    server, strategy = Server(harness), asking(retries=0)
    for _ in range(8):
        await harness.start(strategy, {})
    await harness.advance(15)
    assert len(set(server.times[8:])) > 3


async def test_a_pause_stops_the_tries_and_a_resume_tries_at_once(harness):
    server = Server(harness)
    [run] = await started(harness, asking(), [1])
    await run.pause()
    await harness.advance(timedelta(hours=1))
    assert ((await run.status()).status, len(server.times)) == ("paused", 2)
    server.reply, now = "fine", harness.now
    await run.resume()
    await run.result()
    assert server.times[-1] == now


async def test_it_survives_a_crash_and_a_migration_and_then_has_its_retries(harness):
    server = Server(harness)
    [run] = await started(harness, asking(output="number"), [1])
    harness.crash("ask")
    harness.deploy(asking(output="number", version=2))
    await harness.advance(60)
    assert ((await run.status()).version, (await harness.causes())[0].retrying) == (2, 1)
    replies = iter(["no number", '{"number": 5}'])
    harness.model = lambda request: next(replies)
    await harness.advance(60)
    assert (await run.result()).number == 5 and server.times


async def test_a_server_that_keeps_asking_for_a_wait_is_waited_for_as_long(harness, monkeypatch):
    monkeypatch.setattr(limits, "WAITS", 2)
    server = Server(harness, Raw("{}", status=429, headers={"Retry-After": "1800"}))
    await started(harness, asking(), [1])
    await harness.advance(timedelta(hours=2))
    assert {(b - a).total_seconds() for a, b in pairwise(server.times)} == {1800}
    assert len(server.times) == 7


@pytest.mark.parametrize(
    ("reply", "options"),
    [
        (Raw('{"error": {"message": "bad key"}}', status=401), {}),
        (Raw('{"error": {"code": "tool_use_failed"}}', status=400), {}),
        (Raw("<html>Sign in</html>", status=200), {}),
        ("no number", {"output": "number"}),
        (Stream([{"content": "half a"}], finish_reason=None), {"stream": True}),
        (DOWN, {"model": Model("m", wait_out=0)}),
    ],
)
async def test_what_no_wait_would_mend_stays_blocked(harness, reply, options):
    server = Server(harness, reply)
    [run] = await started(harness, asking(**options), [1])
    asked = len(server.times)
    await harness.advance(timedelta(hours=1))
    assert len(server.times) == asked and "Mend the cause" in (await run.status()).reason


async def test_a_model_that_is_only_slow_is_not_asked_again_and_again(harness):
    done, strategy = threading.Event(), Strategy("job", Job)
    harness.model = lambda request: done.wait() and "late"
    ask = strategy.llm("ask", model="m", prompt="?", output="text", retries=0, timeout=0.05)
    strategy.chain(START, ask, END)
    [run] = await started(harness, strategy, [1])
    done.set()
    await harness.advance(timedelta(hours=1))
    assert "TimeoutError" in (await run.status()).reason


async def test_an_error_edge_comes_first(harness):
    Server(harness)
    (strategy := asking()).edge("ask", END, on="error")
    [run] = await started(harness, strategy, [1])
    assert (await run.status()).status == "completed"


@pytest.mark.parametrize("source", ["inner", "ask"])
async def test_an_error_edge_that_is_deployed_in_an_outage_is_taken(harness, source):
    def nested(version):
        outer, inner = Strategy("outer", Job, version=version), asking(version=version)
        outer.chain(START, outer.subgraph("inner", inner), END)
        if version == 2:
            {"inner": outer, "ask": inner}[source].edge(source, END, on="error")
        return outer

    Server(harness)
    [run] = await started(harness, nested(1), [1])
    harness.deploy(nested(2))
    await harness.advance(60)
    assert (await run.status()).status == "completed"


@pytest.mark.parametrize("length", [-1, timedelta(days=8), "1h", float("nan")])
def test_a_bad_length_is_refused(length):
    with pytest.raises(InvalidValue, match="wait_out takes"):
        Model("m", wait_out=length)
