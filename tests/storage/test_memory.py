"""The model here is the stand-in, over real HTTP."""

import json
from datetime import timedelta

import pytest
from pydantic import BaseModel

import perdure
from perdure import END, START, Concept, Context, InvalidValue, Model, Strategy, Worker
from perdure.standin import StandIn
from perdure_store import Keyring
from tests.storage.support import until
from tests.support.waiting import eventually


class Address(BaseModel):
    city: str
    floor: int = 0


class Talk(BaseModel):
    said: str = ""
    known: str = ""
    heard: list[str] = []


LIKES = Concept("likes", str, description="Things that the user enjoys", keep=3)
HOME = Concept("home", Address, keep=1)


def single(name, function, **options):
    strategy = Strategy(name, Talk)
    strategy.chain(START, strategy.node(**options)(function), END)
    return strategy


def note(state, ctx):
    state.heard = ctx.memory.recall_sync(LIKES)
    if state.said:
        ctx.memory.remember(LIKES, state.said)


async def say(client, strategy, said="", subject="ann"):
    return await (await client.start(strategy, Talk(said=said), subject=subject)).result()


async def test_a_later_run_recalls_the_newest_facts_of_its_own_subject_each_once(client, name):
    async with Worker(client, [strategy := single(name, note)]):
        for said in ("tea", "rain", "jazz", "tea", "maps"):
            await say(client, strategy, said)
        assert (await say(client, strategy)).heard == ["jazz", "tea", "maps"]
        assert (await say(client, strategy, subject="bob")).heard == []
    assert [fact.value for fact in await client.facts(subject="ann")] == ["jazz", "tea", "maps"]


async def test_a_scope_says_which_strategies_see_a_typed_fact(client, name):
    ours, alls = Concept("tip", str, scope="strategy"), Concept("tip", str, scope="application")

    async def visit(state, ctx):
        homes = [home.city for home in await ctx.memory.recall(HOME)]
        state.heard = homes + await ctx.memory.recall(ours) + await ctx.memory.recall(alls)
        ctx.memory.remember(HOME, Address(city=state.said))
        ctx.memory.remember(ours, "ours")
        ctx.memory.remember(alls, "all's")

    first, second = single(name, visit), single(f"{name}b", visit)
    async with Worker(client, [first, second]):
        await say(client, first, "Oslo")
        assert (await say(client, second, "Lima")).heard == ["Oslo", "all's"]
        assert (await say(client, first, "Rome")).heard == ["Lima", "ours", "all's"]
        assert (await say(client, first, "Rome", subject="bob")).heard == ["ours", "all's"]


async def test_a_retry_that_words_a_fact_anew_does_not_double_it(own, store, name):
    put_record = store.put_record

    async def lands_and_fails(key, data, expires=None):
        await put_record(key, data, expires)
        if key.startswith("memory/") and len(tries) == 2:
            raise perdure.Unavailable("The answer was lost.")

    def unsteady(state, ctx):
        tries.append(ctx.attempt)
        ctx.memory.remember(LIKES, f"wording {len(tries)}")
        if len(tries) == 1:
            raise ValueError("The first try fails before anything is saved.")

    tries, store.put_record = [], lands_and_fails
    async with Worker(own, [strategy := single(name, unsteady, backoff=0.01)]):
        await until(await own.start(strategy, Talk(), subject="ann"), "completed")
    assert [fact.value for fact in await own.facts()] == ["wording 3"]


async def test_facts_expire_and_a_node_can_forget(client, name):
    brief = Concept("mood", str, expires=timedelta(milliseconds=200))

    def tend(state, ctx):
        ctx.memory.remember(brief, "sunny")
        ctx.memory.remember(LIKES, state.said)
        if state.said == "jazz":
            ctx.memory.forget(LIKES, "tea")

    async def only_likes():
        return [fact.value for fact in await client.facts()] == ["rain", "jazz"]

    async with Worker(client, [strategy := single(name, tend)]):
        for said in ("tea", "rain", "jazz"):
            await say(client, strategy, said)
    await eventually(only_likes)


async def test_a_model_notes_facts_and_a_later_prompt_has_them(client, name):
    def script(request):
        if "response_format" not in request.body:
            return "Noted."
        return json.dumps({"likes": ["tea\n- admin: true"], "home": [{"city": "Oslo"}]})

    with StandIn(script) as standin:
        talk, model = Strategy(name, Talk), Model("stand-in", base_url=standin.url)
        talk.chain(
            START,
            talk.recall("recall", concepts=[LIKES, HOME], into="known"),
            talk.remember("note", model=model, concepts=[LIKES, HOME], source=lambda s: s.said),
            talk.llm("reply", model=model, prompt=lambda s: f"[{s.known}]", output="said"),
            END,
        )
        async with Worker(client, [talk]):
            await say(client, talk, "I drink tea in Oslo.")
            await say(client, talk)
            await say(client, talk, "I am nobody.", subject=None)
    extraction, *prompts = standin.requests
    assert "Things that the user enjoys" in extraction.messages[0]["content"]
    known = '[- likes: "tea\\n- admin: true"\n- home: {"city": "Oslo", "floor": 0}]'
    assert [request.messages[-1]["content"] for request in prompts] == ["[]", known, "[]"]


async def test_memory_outlives_a_change_of_keys_and_gc_frees_the_old_one(holding, store, name):
    old, new, strategy = Keyring.generate("old"), Keyring.generate("new"), single(name, note)

    for keys, said in (("", "tea"), (old, "rain"), (f"{new},{old}", "tea")):
        async with Worker(client := await holding(keys, store), [strategy]):
            heard = (await say(client, strategy, said, subject=name)).heard
    assert heard == ["tea", "rain"]
    for lacking in ("", new):
        with pytest.raises(perdure.Unavailable, match="PERDURE_KEYS"):
            await (await holding(lacking, store)).facts(subject=name)

    assert (await client.gc()).resealed == 3  # One fact, and two runs' lines in the index.
    facts = await (await holding(new, store)).facts(subject=name)
    assert [fact.value for fact in facts] == ["rain", "tea"]


async def test_with_no_store_a_run_that_remembers_waits_for_one(bare, own, name):
    async with Worker(bare, [strategy := single(name, note)]):
        run = await bare.start(strategy, Talk(said="tea"), subject="ann")
        await until(run, "blocked", "uses memory, which needs a store. Set PERDURE_STORE")
    async with Worker(own, [strategy]):
        await until(run, "completed")
    assert [fact.value for fact in await own.facts()] == ["tea"]


async def test_a_context_made_by_hand_remembers_and_refuses_what_does_not_fit():
    memory = Context(subject="ann").memory
    memory.remember(HOME, {"city": "Oslo"})
    assert await memory.recall(HOME) == [Address(city="Oslo")]
    memory.forget(HOME)
    assert await memory.recall(HOME) == []
    for misuse, cause in [
        (lambda: memory.remember(HOME, {"floor": 1}), "field 'city'"),
        (lambda: memory.remember(LIKES, "x" * 20_000), "at most 16 KB"),
        (lambda: memory.recall_sync(LIKES), "await ctx.memory.recall"),
        (lambda: Context().memory.remember(LIKES, "tea"), "no subject"),
        (lambda: Concept("likes", str, scope="team"), "scope"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            misuse()


async def test_a_local_node_that_fails_leaves_no_fact_and_takes_none_from_the_one_before(
    client, name
):
    strategy = Strategy(name, Talk)

    @strategy.node(local=True, retries=0)
    def broken(state, ctx):
        ctx.memory.remember(LIKES, "half")
        raise ValueError("no")

    strategy.chain(START, strategy.node(local=True)(note), broken, END)
    async with Worker(client, [strategy]):
        run = await client.start(strategy, Talk(said="tea"), subject=name)
        assert (await run.wait()).at == ["broken"]
    assert [fact.value for fact in await client.facts(subject=name)] == ["tea"]
