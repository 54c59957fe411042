"""The blocking client in threads and event loops, when interrupted, and at exit."""

import _thread
import asyncio
import signal
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pytest
from pydantic import BaseModel, field_validator

import perdure
from perdure import END, START, Context, Strategy, sync
from perdure.sync._calls import call
from tests.application.blocking.shop import Refund, approved, build, paid
from tests.support.waiting import eventually


class Note(BaseModel):
    text: str = ""


def one_node(function, state=Note):
    strategy = Strategy("one", state)
    strategy.chain(START, strategy.node(function), END)
    return strategy


@pytest.fixture
def blocking(temporal, store_url):
    return sync.connect(temporal.address, store=store_url)


def tasks():
    """Those on the loop that does the blocking calls' work."""

    async def others():
        return asyncio.all_tasks() - {asyncio.current_task()}

    return call(others())


def test_a_harness_runs_through_a_crash_and_a_fork(bank):
    with sync.Harness() as harness:
        harness.crash(at="pay", moment="before")
        run = harness.start(build("refund"), {"cents": 5}, id="a")
        assert approved(run) == Refund(cents=5, receipt="receipt-0")
        assert [each.id for each in harness.runs()] == ["a"]
        copy = run.fork("review", id="b", repeat=["pay"])
        assert isinstance(copy, sync.Run) and repr(copy) == "<Run 'b'>"
    assert paid(bank) == ["a"]


def test_what_leaving_a_block_raises_reaches_the_caller():
    with pytest.raises(AssertionError, match="never happened"), sync.Harness() as harness:
        harness.crash(at="nowhere")
    with pytest.raises(KeyError), sync.Harness() as harness:
        harness.crash(at="nowhere")
        raise KeyError


def test_many_threads_share_a_client(blocking, name, bank):
    refund, ids = build(name), [f"{name}-{n}" for n in range(8)]
    with sync.Worker(blocking, [refund]), ThreadPoolExecutor(8) as threads:
        finals = threads.map(lambda id: approved(blocking.start(refund, {"cents": 1}, id=id)), ids)
        assert len({each.receipt for each in finals}) == 8
    assert paid(bank) == ids


def test_one_task_opens_and_closes_a_workers_lifespan_and_its_fault_is_raised(blocking, name):
    seen, refund = [], build(name)

    @refund.lifespan
    async def connect():
        seen.append(asyncio.current_task())
        if len(seen) > 2:
            raise OSError("no database")
        try:
            yield
        finally:
            seen.append(asyncio.current_task())

    with sync.Worker(blocking, [refund]):
        assert len(seen) == 1
    assert seen[0] is seen[1]
    with pytest.raises(perdure.PerdureError, match="no database"), sync.Worker(blocking, [refund]):
        pytest.fail("It served.")


async def test_it_works_inside_a_running_event_loop(blocking, client, name):
    run = blocking.start(name, {"cents": 1}, id=name)
    assert (await client.run(name).status()).id == run.status().id == name


def test_a_call_sees_the_callers_context_variables():
    trace, seen = ContextVar("trace"), []

    class Traced(BaseModel):
        text: str

        @field_validator("text")
        @classmethod
        def note(cls, text):
            seen.append((text, trace.get()))
            return text

    def idle(state: Traced) -> None: ...

    with sync.Harness() as harness:
        strategy = one_node(idle, Traced)
        for text in ("first", "second"):
            trace.set(text)
            harness.start(strategy, {"text": text})
    assert set(seen) == {("first", "first"), ("second", "second")}


def test_progress_runs_in_the_callers_thread_and_may_use_the_client():
    seen = []

    def progress(done, total):
        seen.append((done, total, threading.current_thread(), run.status().id))

    with sync.Harness() as harness:
        (run := harness.start(build("refund"), {"cents": 1}, id="a")).wait()
        harness.deploy(newer := build("refund", version=2))
        with pytest.raises(ZeroDivisionError):
            harness.migrate(newer, progress=lambda done, total: 1 / 0)
        assert harness.migrate(newer, progress=progress).ok
    assert seen == [(1, 1, threading.current_thread(), "a")]


def test_a_call_from_the_loop_is_refused_and_one_from_a_plain_node_works():
    async def on_the_loop(state: Note) -> None:
        with pytest.raises(perdure.PerdureError) as refused:
            harness.facts()
        state.text = str(refused.value)

    def in_a_thread(state: Note) -> None:
        state.text = f"{harness.facts()}"

    for node, expected in ((on_the_loop, "make the node a plain `def`"), (in_a_thread, "[]")):
        with sync.Harness() as harness:
            assert expected in harness.start(one_node(node), {}).result().text


def test_an_error_is_the_async_clients_own_with_a_short_way_to_it(blocking):
    with pytest.raises(perdure.RunNotFound) as raised:
        blocking.run("missing").status()
    names = [frame.name for frame in traceback.extract_tb(raised.tb)]
    assert names[1:5] == ["status", "call", "result", "status"]


def test_a_timeout_leaves_nothing_running(blocking, name):
    run, before = blocking.start(name, {}), tasks()
    with pytest.raises(TimeoutError, match="Its status"):
        run.result(0.1)
    asyncio.run(eventually(lambda: tasks() <= before))


@pytest.mark.parametrize(
    "interrupt",
    [lambda: signal.raise_signal(signal.SIGINT), _thread.interrupt_main],
    ids=["a signal to another thread", "as an IDE does it"],
)
def test_ctrl_c_cancels_the_call_before_it_is_raised(interrupt):
    ended = []

    async def wait(state: Note, ctx: Context) -> None:
        interrupt()
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(ctx.run_id)

    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with sync.Harness() as harness:
            run = harness.start(one_node(wait), {})
            with pytest.raises(KeyboardInterrupt):
                run.result()
            assert ended == [run.id] == [run.status().id]
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_an_iterator_that_is_left_early_releases_what_it_holds(closed):
    from perdure.sync._wrapping import Items

    released = threading.Event()

    async def numbers():
        try:
            yield 1
            yield 2
        finally:
            await asyncio.sleep(0)
            released.set()

    items = Items(numbers())
    assert next(items) == 1 and not released.is_set()
    if closed:
        items.close()
        assert released.is_set() and list(items) == []
    else:
        del items
        assert released.wait(30)


def test_a_stream_that_is_closed_leaves_no_poll_behind(blocking, name):
    before = tasks()
    events = blocking.start(name, {}).stream()
    assert next(events).type in ("log", "status")
    events.close()
    asyncio.run(eventually(lambda: tasks() <= before))


async def test_python_exits_cleanly_and_late_callers_are_served(project):
    program = """
        import atexit, os, threading
        from perdure import sync
        from tests.application.blocking.shop import LARGE

        client, name = sync.connect(), os.environ["STRATEGY"]
        run = client.start(name, {})
        next(events := run.stream())

        def poll():
            while True:
                run.status()

        def late(id):
            client.start(name, {"note": LARGE}, id=f"{name}-{id}")
            print(id)

        for target in (run.result, poll):
            threading.Thread(target=target, daemon=True).start()
        threading.Thread(target=lambda: (threading.main_thread().join(), late("thread"))).start()
        atexit.register(late, "handler")
        """
    done = await project.python(project.write("program.py", program))
    assert (done.code, done.out.split(), done.err) == (0, ["thread", "handler"], "")


@pytest.mark.slow
async def test_a_validator_that_queries_djangos_database_is_told_where_to_do_that(project):
    program = """
        from django.conf import settings
        from django.db import connection
        from pydantic import BaseModel, field_validator
        from perdure import END, START, Strategy, sync

        engine = "django.db.backends.sqlite3"
        settings.configure(DATABASES={"default": {"ENGINE": engine, "NAME": "site.db"}})

        def query(value):
            return connection.cursor().execute("SELECT 7").fetchone()[0]

        class Order(BaseModel):
            cents: int = 0

        class Checked(Order):
            known = field_validator("cents")(query)

        def look_up(state):
            state.cents = query(state)

        for state in (Order, Checked):
            order = Strategy("order", state)
            order.chain(START, order.node(look_up), END)
            with sync.Harness() as harness:
                print(harness.start(order, {"cents": 1}).result().cents)
        """
    done = await project.python(project.write("program.py", program))
    assert done.out == "7\n" and "in a plain `def` node" in done.err, done.err


def test_what_a_property_returns_blocks_too(blocking, name):
    assert blocking.schedules.add(build(name), {"cents": 1}, id=name, every=3600).id == name
    blocking.schedules.remove(name)
    with pytest.raises(perdure.PerdureError, match=name):
        blocking.schedules.pause(name)
