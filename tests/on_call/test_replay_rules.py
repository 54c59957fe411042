"""Changes to options and validators, which no function shows. The model is a stand-in."""

import pytest
from pydantic import BaseModel, field_validator

from perdure import END, START, Concept, Message, NotDone, PerdureError, Strategy, Usage, tool
from perdure.standin import calls
from perdure.testing import Harness, replay
from tests.on_call.support import Job, line

CASES = {}


def case(verdict, said, act=None):
    """The function builds the old strategy for False, and the new one for True."""

    def add(build):
        CASES[build.__name__] = build, verdict, said, act
        return build

    return add


class Desk(BaseModel):
    messages: list[Message] = [Message.user("Hello")]
    draft: str = ""
    final: str = ""
    basket: list[str] = []


class Note(BaseModel):
    text: str = ""


class PaymentTimeout(Exception):
    pass


def only(state, add):
    strategy = Strategy("job", state)
    strategy.chain(START, add(strategy), END)
    return strategy


def script(request):
    return calls(("add", {"item": "tea"})) if request.tools and len(request.messages) < 2 else "hi"


async def approve(harness, run):
    await run.approve(by="ada")


async def reject(harness, run):
    await run.reject(by="ada")


async def edit(harness, run):
    await run.approve(edit={"number": 5})


async def send(harness, run):
    await run.send(Note())


async def publish_late(harness, run):
    await harness.advance(100)
    await harness.publish("job", Note(), key="k")


@case("differs", 'final was "hi"')
def a_reply_goes_into_another_field(new):
    output = "draft" if new else "final"
    return only(Desk, lambda s: s.llm("ask", model="m", prompt="?", output=output))


@case("differs", 'final was "hi"')
def an_agents_answer_goes_into_another_field(new):
    return only(Desk, lambda s: s.agent("help", model="m", output="draft" if new else "final"))


@case("differs", "wrote 'basket'")
def a_tool_may_no_longer_write(new):
    @tool(writes=[] if new else ["basket"])
    def add(item: str, desk: Desk) -> None:
        """Adds an item."""
        desk.basket.append(item)

    return only(Desk, lambda s: s.agent("help", model="m", tools=[add]))


def checked(check):
    class Checked(Desk):
        _final = field_validator("final")(check)

    return Checked


@case("differs", 'is now "HI"')
def a_validator_changes_a_reply(new):
    state = checked(lambda text: text.upper() if new else text)
    return only(state, lambda s: s.llm("ask", model="m", prompt="?", output="final"))


@case("differs", "no receipt")
def a_validator_refuses_an_effects_outcome(new):
    def check(text):
        assert not (new and text), "no receipt"
        return text

    def pay(desk):
        desk.final = "paid"

    return line(pay, effects=["pay"], state=checked(check))


@case("same", "")
def a_validator_that_adds_something_is_not_run_twice(new):
    def pay(desk):
        desk.final = "paid"

    return line(pay, effects=["pay"], state=checked(lambda text: text and f"{text}!"))


@case("differs", "goes on without the item")
def a_map_no_longer_skips(new):
    def pay(job):
        raise NotDone("down")

    body, on_error = line(pay, name="item", effects=["pay"]), "block" if new else "skip"
    return only(Job, lambda s: s.map("all", body, over=lambda job: [job], on_error=on_error))


@case("differs", "does not wait")
def a_child_is_no_longer_awaited(new):
    child = only(Job, lambda s: s.approval("review", question="?"))
    child.name = "child"
    return only(Job, lambda s: s.child("go", child, input=lambda job: job, wait=not new))


@case("differs", "It now succeeds")
def a_childs_output_is_mended(new):
    def output(job, final):
        job.text = {"sum": "1"}["sum" if new else "total"]

    def work(job):
        pass

    child = line(work, name="child")
    return only(Job, lambda s: s.child("go", child, input=lambda job: job, output=output))


@case("differs", "now asks again", approve)
def an_approval_shows_a_field_that_changes(new):
    def fee(job):
        job.number += 5

    strategy = Strategy("job", Job)
    review = strategy.approval("review", question="?", show=["number" if new else "text"])
    strategy.effect(name="pay")(lambda job: None)
    strategy.chain(START, review, strategy.node(fee), "pay", END)
    return strategy


@case("same", "", approve)
def a_recheck_refreshes_the_state_before_a_map(new):
    def pay(job):
        pass

    def refresh(job):
        job.text = "fresh"

    strategy, body = Strategy("job", Job), line(pay, name="item", effects=["pay"])
    review = strategy.approval("review", question="?", show=["number"], recheck=refresh)
    strategy.chain(START, review, strategy.map("all", body, over=lambda job: [job]), END)
    return strategy


@case("differs", "only bo may decide", reject)
def who_rejected_may_no_longer_decide(new):
    approvers = ["bo" if new else "ada"]
    return only(Job, lambda s: s.approval("review", question="?", approvers=approvers))


@case("unknown", "an old version's fields", edit)
def an_edited_field_is_renamed(new):
    class Renamed(BaseModel):
        cents: int = 0

    strategy = Strategy("job", Renamed if new else Job, version=1 + new)
    editable = ["cents" if new else "number"]
    strategy.chain(START, strategy.approval("review", question="?", editable=editable), END)
    if new:
        strategy.migration(from_version=1)(lambda old: {"cents": old["number"]})
    return strategy


def hearing(function, **options):
    strategy = Strategy("job", Job)
    strategy.receive(Note, name="hear", retries=0, **options)(function)
    strategy.chain(START, "hear", END)
    return strategy


@case("differs", "It waited 100 s", publish_late)
def an_event_would_come_too_late(new):
    return hearing(lambda job, note: None, key=lambda job: "k", timeout=50 if new else 500)


@case("unknown", "did not take an event", publish_late)
def an_event_that_made_its_node_fail(new):
    return hearing(lambda job, note: None if new else 1 / 0, key=lambda job: "k")


@case("unknown", "may call a model", send)
def a_receive_function_asks_a_model(new):
    return hearing(lambda job, note, ctx: 1 / 0 if new else ctx.spend(Usage(requests=1)))


@case("unknown", "reads memory")
def facts_are_recalled(new):
    concepts = [Concept("other" if new else "diet", str, scope="application")]
    return only(Job, lambda s: s.recall("recall", concepts=concepts, into="text"))


def raising(error):
    def fetch(job):
        if error:
            raise error

    return line(fetch)


@case("differs", "PaymentTimeout")
def an_error_of_the_business_has_the_name_of_one_of_the_world(new):
    return raising(PaymentTimeout() if new else None)


@case("unknown", "where it said: 'total'")
def another_key_is_missing(new):
    return raising(KeyError("sum" if new else "total"))


@case("differs", "any of the local nodes first, second")
def a_local_node_writes_no_longer(new):
    def first(job):
        job.number = 1

    def second(job):
        job.text = "" if new else "done"

    return line(first, second, node_options={name: {"local": True} for name in ("first", "second")})


async def recording_of(build, act=None):
    async with Harness(model=script) as harness:
        await (run := await harness.start(build(False), {})).wait()
        if act:
            await act(harness, run)
            await run.wait()
        return await run.recording()


@pytest.mark.parametrize("name", CASES)
async def test_it_is_seen_or_said_to_be_unknown(name):
    build, verdict, said, act = CASES[name]
    recording = await recording_of(build, act)
    assert (await replay(build(False), recording)).verdict != "differs"
    found = await replay(build(True), recording)
    assert found.verdict == verdict and said in (found.reason or ""), found.reason


async def test_a_local_node_from_history_does_not_hide_its_neighbor():
    recording = await recording_of(build := a_local_node_writes_no_longer)
    assert (await replay(build(True), recording, recorded_nodes=["first"])).verdict == "unknown"
    both = ["first", "second"]
    assert (await replay(build(True), recording, recorded_nodes=both)).verdict == "same"


async def test_a_new_field_does_not_hide_a_nested_one_of_its_name():
    class Old(BaseModel):
        note: Note = Note()

    class New(Old):
        text: str = ""

    def build(new):
        def added(state):
            state.text = "new"

        def write(state):
            state.note.text = str(new)

        return line(*[added] * new, write, state=New if new else Old)

    found = await replay(build(True), await recording_of(build), added_nodes=["added"])
    assert [each.field for each in found.differences] == ["note.text"]


async def test_a_lifespan_that_fails_is_no_verdict():
    def build(new):
        def read(job, ctx):
            job.text = ctx.deps

        @(strategy := line(read, deps=str)).lifespan
        async def connect():
            yield str(1 / (not new))

        return strategy

    with pytest.raises(PerdureError, match=r"lifespan .* give --recorded-node read"):
        await replay(build(True), await recording_of(build))


async def test_a_checkpoint_and_a_recording_are_told_apart(harness):
    strategy = who_rejected_may_no_longer_decide(False)
    await (run := await harness.start(strategy, {})).wait()
    with pytest.raises(PerdureError, match="another kind of file, and not a recording"):
        await replay(strategy, await run.export())
    with pytest.raises(PerdureError, match="another kind of file, and not a checkpoint"):
        await harness.import_checkpoint(await run.recording(), id="copy")
