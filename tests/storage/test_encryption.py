"""What is sealed or erased is in no file. The model here is the stand-in, over real HTTP."""

import json
import sqlite3
import zlib
from contextlib import closing

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Concept, Message, Model, Strategy, Worker, tool
from perdure.standin import StandIn, calls
from perdure_store import Keyring
from perdure_workflows.temporal.embedded import EmbeddedServer
from tests.storage.support import noise, until

PLACES = ["input", "prompt", "result", "answer", "error", "comment", "reason"]
PLACES += ["fact", "subject", "emitted", "large"]
CANARY = {place: f"canary-in-{place}" for place in PLACES}
SECRETS = Concept("secrets", str)


class Case(BaseModel):
    given: str
    messages: list[Message] = []
    attachment: str = ""


@tool
def look_up() -> str:
    """Looks it up."""
    return CANARY["result"]


def leaky(name, url):
    strategy = Strategy(name, Case)

    @strategy.node(backoff=0.01)
    def prepare(state, ctx):
        if ctx.attempt == 1:
            raise ValueError(CANARY["error"])
        ctx.emit(CANARY["emitted"])
        ctx.memory.remember(SECRETS, CANARY["fact"])
        state.messages.append(Message.user(CANARY["prompt"]))
        state.attachment = noise(10_000) + CANARY["large"]

    @strategy.node
    def give_up(state):
        raise perdure.Fail(CANARY["reason"])

    agent = strategy.agent("agent", model=Model("m", base_url=url), tools=[look_up], stream=True)
    review = strategy.approval("review", question=lambda state: state.given, show=["given"])
    strategy.chain(START, prepare, agent, review, give_up, END)
    return strategy


def script(request):
    return CANARY["answer"] if request.results else calls(("look_up", {}))


def leaked(folder, *more):
    """The canaries in any file under the folder, or in a value of the store once unzipped."""
    contents = [path.read_bytes() for path in folder.rglob("*") if path.is_file()]
    with closing(sqlite3.connect(folder / "kept.db")) as database:
        for (data,) in database.execute("SELECT data FROM perdure_values"):
            contents.append(data if data[1] else zlib.decompress(data[2:]))
    everything = b"".join([*contents, *more])
    return {place for place, canary in CANARY.items() if canary.encode() in everything}


@pytest.mark.parametrize("keyed", [True, False], ids=["with keys", "control"])
async def test_no_canary_is_in_the_files_of_temporal_or_the_store(
    tmp_path, name, monkeypatch, keyed
):
    folder, old = tmp_path / "home", Keyring.generate("old")

    async def embedded(keys):
        monkeypatch.setenv("PERDURE_KEYS", keys if keyed else "")
        return await perdure.embedded(folder, store=f"sqlite:///{folder}/kept.db")

    try:
        with StandIn(script) as standin:
            client, strategy = await embedded(old), leaky(name, standin.url)
            async with Worker(client, [strategy], segment_events=6):
                given = Case(given=CANARY["input"])
                run = await client.start(strategy, given, subject=CANARY["subject"])
                await until(run, "waiting")
        exported = await run.export()

        client = await embedded(f"{Keyring.generate('new')},{old}")
        async with Worker(client, [strategy]):
            run = client.run(run.id, state=Case)
            await run.approve(comment=CANARY["comment"])
            await until(run, "failed", CANARY["reason"])
        assert (await run.state()).attachment.endswith(CANARY["large"])
        assert CANARY["error"] in [entry.detail for entry in await run.log()]
        assert CANARY["emitted"] in [e.text async for e in run.stream() if e.type == "text"]
        assert [fact.value for fact in await client.facts()] == [CANARY["fact"]]
        await client.import_checkpoint(exported, id="copy")
    finally:
        EmbeddedServer(folder).stop()
    assert leaked(folder, json.dumps(exported).encode()) == (set() if keyed else set(PLACES))


async def test_what_is_erased_is_gone_from_the_files_of_a_sqlite_store(client, name, tmp_path):
    def contents():
        return b"".join(path.read_bytes() for path in tmp_path.glob("store.db*"))

    with StandIn(script) as standin:
        async with Worker(client, [strategy := leaky(name, standin.url)]):
            run = await client.start(strategy, Case(given=""), subject=CANARY["subject"])
            await until(run, "waiting")
    assert all(CANARY[place].encode() in contents() for place in ("fact", "subject", "emitted"))
    await client.erase_subject(CANARY["subject"], end=True)
    assert b"canary" not in contents()
