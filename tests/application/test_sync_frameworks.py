"""The blocking client under gunicorn and Celery, which connect and then fork."""

import asyncio
import json
import re
import sys
import urllib.request

import pytest

import perdure
from tests.application.blocking.shop import build, paid
from tests.support.processes import Process
from tests.support.waiting import eventually

APPS = "tests.application.blocking"
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@pytest.fixture
async def spawn(project, client):
    """Runs a Python module beside a worker. It gets SIGTERM, so that it ends its children too."""

    def spawn(*arguments):
        command, log = [sys.executable, "-m", *arguments], project.folder / "server.log"
        project.processes.append(Process(command, project.env, project.folder, log))
        return project.processes[-1]

    async with perdure.Worker(client, [build(project.name)]):
        yield spawn
        for process in project.processes:
            await process.stop()


async def gunicorn(spawn, *options):
    options = ("--preload", "--bind=127.0.0.1:0", "--no-control-socket", *options)
    server = spawn("gunicorn", *options, f"{APPS}.web:application")
    await eventually(lambda: "Booting worker" in server.output or not server.alive, timeout=60)
    [url] = re.findall(r"Listening at: (\S+)", server.output)

    async def get(path):
        with await asyncio.to_thread(DIRECT.open, f"{url}/{path}") as response:
            return json.load(response)

    return server, get


@pytest.mark.parametrize(
    "options",
    [["--max-requests=2"], pytest.param(["--threads=4"], marks=pytest.mark.slow)],
    ids=["workers that are replaced", "threads"],
)
async def test_django_under_preloading_gunicorn(spawn, project, bank, options):
    server, get = await gunicorn(spawn, "--workers=2", *options)
    ids = [f"{project.name}-{id}" for id in ("a", "b", "early")]

    async def refund(id):
        asked = await get(f"wait/{id}")
        return await get(f"approve/{id}?request={asked['request']}")

    await asyncio.gather(*(get(f"start/{id}") for id in ids[:2]))
    answers = await asyncio.gather(*map(refund, ids))
    assert all(each["accepted"] and each["pid"] != server.popen.pid for each in answers)
    assert {each["receipt"] for each in answers} == {each["receipt"] for each in bank.done()}
    assert paid(bank) == ids
    assert await server.stop() == 0
    assert not re.search("Traceback|ERROR|WARNING|Warning", server.output)


@pytest.mark.slow
async def test_a_gevent_worker_says_at_once_what_to_use(spawn, project):
    _, get = await gunicorn(spawn, "--worker-class=gevent")
    assert "sync or gthread workers" in (await get(f"start/{project.name}"))["error"]


async def celery(spawn, project, *calls):
    """Sends each (task, id) to a prefork pool, and returns the worker and the tasks' records."""
    from celery import Celery

    options = ["--pool=prefork", "--concurrency=2", "--without-mingle", "--without-gossip"]
    server = spawn("celery", f"--app={APPS}.tasks", "worker", "--loglevel=INFO", *options)
    await eventually(lambda: " ready." in server.output or not server.alive, timeout=60)
    assert server.alive, server.output
    queue = str(project.folder / "queue")
    with Celery(broker="filesystem://", backend=f"file://{project.folder}/results") as app:
        app.conf.broker_transport_options = {"data_folder_in": queue, "data_folder_out": queue}
        sent = [app.send_task(task, [id]) for task, id in calls]
        await eventually(lambda: all(each.ready() for each in sent), timeout=90)
        return server, [each.result for each in sent]


@pytest.mark.slow
async def test_a_celery_task_in_a_prefork_pool(spawn, project, bank):
    ids = [f"{project.name}-{n}" for n in range(3)]
    server, results = await celery(spawn, project, *(("refund", id) for id in ids))
    assert {each["receipt"] for each in results} == {each["receipt"] for each in bank.done()}
    assert server.popen.pid not in [each["pid"] for each in results]
    assert paid(bank) == ids
    assert await server.stop() == 0


@pytest.mark.slow
async def test_celerys_soft_time_limit_ends_a_wait_and_the_child_goes_on(spawn, project, bank):
    waits = [("give_up", f"{project.name}-{n}") for n in range(2)]
    _, results = await celery(spawn, project, *waits, ("refund", project.name))
    assert [type(each).__name__ for each in results] == [*["SoftTimeLimitExceeded"] * 2, "dict"]
    assert paid(bank) == [project.name]
