"""A change to the context is kept, or else refused by name."""

import threading
from dataclasses import dataclass, field

import pytest
from agents import RunContextWrapper, function_tool

from perdure.adapters import from_openai_agents
from perdure_protocol.errors import InvalidValue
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
    with pytest.raises(InvalidValue, match=r"lock.*no field of plain data in Deps"):
        await start(harness, desk(), GO | {"context": {"lock": "open"}}, context=Deps())
    assert model.requests == []


@pytest.mark.parametrize(
    "find", [lambda deps: deps.cart, lambda deps: deps.notes[0], lambda deps: deps.notes[1][0]]
)
async def test_a_change_to_a_nested_record_does_not_reach_the_next_run(harness, find):
    shared = Deps(notes=[Data(), (Data(),)])
    agent = changing(lambda deps: setattr(find(deps), "user", "Ada"))
    status = await (await start(harness, agent, context=shared)).wait()
    assert "which is not plain data" in status.reason and find(shared) == Data()


async def test_a_private_attribute_is_the_runs_own_too(harness):
    shared = Deps()
    shared._paid = []
    run = await start(harness, changing(lambda deps: deps._paid.append(1)), context=shared)
    assert ((await run.result()).context, shared._paid) == ({"_paid": [1, 1]}, [])


async def test_check_refuses_a_renamed_field_that_the_input_has_set(harness):
    @dataclass
    class Renamed:
        customer: str = "house"

    def build(number, context):
        agent = changing(lambda deps: seen.append(deps.customer))
        effects = {"act": {"approval": True}}
        return from_openai_agents("desk", agent, context=context, effects=effects, version=number)

    run, seen = await harness.start(build(1, Deps()), GO | {"context": {"user": "Ada"}}), []
    await run.wait()
    renamed = build(2, Renamed())
    assert "context.user" in (await harness.check(renamed)).runs[0].reason
    renamed.migration(from_version=1)(lambda old: old | {"context": {"customer": "Ada"}})
    harness.deploy(renamed)
    await run.approve()
    await run.wait()
    assert seen == ["Ada"]
