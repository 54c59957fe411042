"""A change to the context is kept, or else refused by name."""

import threading
from dataclasses import dataclass, field

import pytest
from agents import RunContextWrapper, function_tool

from perdure.adapters import from_openai_agents
from tests.adapters.openai_agents_sdk.scripts import GO, calls, desk, start, turns


@dataclass
class Data:
    user: str = ""


@dataclass
class Deps:
    lock: object = field(default_factory=threading.Lock)
    user: str = ""
    notes: list = field(default_factory=list)
    tags: set = field(default_factory=set)
    cart: Data = field(default_factory=Data)


class Client:
    def __init__(self):
        self.user = ""


def changing(change, **options):
    @function_tool
    def act(context: RunContextWrapper) -> str:
        change(context.context)
        return "Changed."

    return desk(act, **options)


@pytest.fixture(autouse=True)
def acts_twice(model):
    model.script = turns(calls(("act", {})), calls(("act", {})), "Done.")


@pytest.mark.parametrize("source", ["option", "lifespan"])
async def test_each_run_has_its_own_data_beside_the_shared_clients(harness, model, source):
    def note(deps):
        assert deps.lock is shared.lock
        deps.notes.append(deps.user)

    shared = Deps()
    agent = changing(note, instructions=lambda context, agent: " ".join(context.context.notes))
    strategy = from_openai_agents("desk", agent, context=shared if source == "option" else None)
    if source == "lifespan":

        @strategy.lifespan
        async def connect():
            yield shared

    for user in ("Ada", "Bo"):
        final = await (await harness.start(strategy, GO | {"context": {"user": user}})).result()
        assert final.context == {"user": user, "notes": [user, user]}
        assert model.requests[-1].instructions == f"{user} {user}"
    assert (shared.user, shared.notes) == ("", [])


async def test_with_no_other_context_it_is_the_dict_of_the_input(harness):
    agent = changing(lambda context: context.update(count=context["count"] + 1))
    run = await start(harness, agent, GO | {"context": {"count": 0}})
    assert (await run.result()).context == {"count": 2}


@pytest.mark.parametrize(
    ("context", "change", "cause"),
    [
        (Deps(), lambda deps: deps.tags.add("vip"), "'tags' of the context, which is not plain"),
        (Deps(), lambda deps: setattr(deps, "lock", None), "'lock' of the context"),
        (Deps(), lambda deps: setattr(deps.cart, "user", "Ada"), "'cart' of the context"),
        (Client(), lambda client: setattr(client, "user", "Ada"), "a Client that all runs share"),
        (Data, lambda data: setattr(data, "usr", "Ada"), "'usr' on the context"),
    ],
)
async def test_a_change_that_cannot_be_kept_blocks_the_run(harness, context, change, cause):
    status = await (await start(harness, changing(change), context=context)).wait()
    assert status.status == "blocked" and cause in status.reason


async def test_an_input_cannot_replace_a_client(harness, model):
    run = await start(harness, desk(), GO | {"context": {"lock": "open"}}, context=Deps())
    assert "'lock', which is no field of plain data" in (await run.wait()).reason
    assert model.requests == []
