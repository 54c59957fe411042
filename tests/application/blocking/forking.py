"""Programs that fork. `python -m tests.application.blocking.forking NAME` runs one."""

import asyncio
import atexit
import itertools
import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import temporalio.client

import perdure
from perdure import sync
from perdure_store import open_store
from tests.application.blocking.shop import LARGE, Refund, approved, refund


def in_child(work):
    """The child leaves by an ordinary exit, with its exit handlers and garbage collection."""
    if (pid := os.fork()) == 0:
        signal.alarm(60)  # So that a child which hangs does not outlive the test.
        work()
        sys.exit()
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert code == 0, f"The child ended with {code}."


@contextmanager
def meanwhile(work, threads=3):
    """Other threads call `work` over and over, and none of them may fail."""
    parent, enough, count = os.getpid(), threading.Event(), itertools.count()

    def repeat():
        while not enough.is_set():
            work(next(count))

    pool = ThreadPoolExecutor(threads)
    repeating = [pool.submit(repeat) for _ in range(threads)]
    try:
        yield
    finally:
        if os.getpid() == parent:
            enough.set()
            [each.result() for each in repeating]


def start(client, id):
    return client.start(refund, Refund(cents=1, note=LARGE), id=f"{refund.name}-{id}")


def everything_goes_on():
    client = sync.connect()
    with sync.Worker(client, [refund]):
        early, late = start(client, "early"), start(client, "late")
        waiting = ThreadPoolExecutor().submit(late.result, 60)
        next(events := early.stream())

        def child():
            atexit.register(lambda: print("At exit:", early.status().status))
            assert approved(early).note == LARGE
            assert client.temporal.identity.startswith(f"{os.getpid()}@")
            assert approved(start(sync.connect(), "child")).receipt
            in_child(lambda: approved(start(client, "grandchild")))
            try:
                next(events)
            except perdure.PerdureError as error:
                print(error)

        in_child(child)
        assert list(events)[-1].status.status == "completed"
        assert approved(late) == waiting.result()


def async_clients():
    inherited = asyncio.run(perdure.connect())
    own = asyncio.run(temporalio.client.Client.connect(os.environ["TEMPORAL_ADDRESS"]))
    run = asyncio.run(start(inherited, "early"))

    async def serve(client, id):
        async with perdure.Worker(client, [refund]):
            other = await start(client, id)
            await other.wait(60)
            await other.approve()
            await other.result(60)

    async def connect_again():
        client = await perdure.connect()
        assert (await client.run(run.id).status()).id == run.id
        with pytest.raises(perdure.RunNotFound):
            await client.run("missing").status()
        with pytest.raises(AssertionError, match="across forks"):
            await perdure.Client(own).run(run.id).status()

    in_child(lambda: asyncio.run(connect_again()))
    in_child(lambda: asyncio.run(serve(inherited, "child")))
    assert asyncio.run(run.status()).id == run.id


def while_the_client_holds_a_lock():
    from perdure_workflows.runs import connection

    client, asking, workers = sync.connect(), threading.Event(), connection.workers

    async def never_answered(*_):
        asking.set()
        await asyncio.Event().wait()

    connection.workers = never_answered
    threading.Thread(target=start, args=(client, "stuck"), daemon=True).start()
    asking.wait()
    connection.workers = workers
    in_child(lambda: print(start(client, "child").status().id))


def without_a_server():
    client = sync.embedded()
    from perdure_workflows.temporal.embedded import EmbeddedServer

    def child():
        try:
            client.run("any").status()
        except perdure.Unavailable as error:
            print(error)
        sync.embedded()
        assert list(client.runs()) == []

    EmbeddedServer().stop()
    in_child(child)


def without_a_folder_to_copy_to():
    run = start(sync.connect(), "early")
    tempfile.tempdir = "missing"

    def without_memory_files():
        del os.memfd_create
        try:
            run.status()
        except perdure.Unavailable as error:
            print(error)

    in_child(lambda: (run.status(), in_child(run.status)))
    in_child(without_memory_files)


def under_load():
    client = sync.connect()
    with meanwhile(lambda n: start(client, f"parent-{n}").status()):
        for n in range(int(sys.argv[2])):
            in_child(lambda n=n: start(client, f"child-{n}").status())


def store_under_load():
    store = open_store(os.environ["PERDURE_STORE"])

    def write(name):
        values = {f"value-{name}": LARGE.encode()}
        asyncio.run(store.put("owner", values))
        assert asyncio.run(store.get(values)) == values

    write("first")
    with meanwhile(write):
        for n in range(3):
            in_child(lambda n=n: write(f"child-{n}"))
    write("last")


def store_outlives_the_parents_connection():
    """A child that inherited SQLite's note of a lock takes none, so its log could be deleted."""
    store, (heard, told) = open_store(os.environ["PERDURE_STORE"]), os.pipe()
    written, wrote = os.pipe()
    asyncio.run(store.put_record("parent", b""))
    if (pid := os.fork()) == 0:
        asyncio.run(store.put_record("first", b""))
        os.write(wrote, b".")
        os.read(heard, 1)
        asyncio.run(store.put_record("second", b""))
        os._exit(0)
    os.read(written, 1)
    asyncio.run(store.records(""))
    store.close()
    os.write(told, b".")
    os.waitpid(pid, 0)
    print(*asyncio.run(store.records("")))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
