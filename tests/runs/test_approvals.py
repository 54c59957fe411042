"""A decision counts once, for exactly what the person saw, and needs no worker."""

import asyncio
from datetime import UTC, datetime

import pytest
from pydantic import BaseModel, Field, field_validator

import perdure
from perdure import END, START
from tests.runs.helpers import REFUND, Order, arrives, closed, named, note
from tests.support.bank import call
from tests.support.waiting import eventually


async def parked(client, strategy, input):
    run = await client.start(strategy, input)
    assert (await run.wait()).status == "waiting"
    return run


async def race(run, temporal):
    """Twenty people, each with a connection of their own."""
    clients = [await perdure.connect(temporal.address) for _ in range(20)]
    people = [f"person-{n}" for n in range(20)]
    verdicts = await asyncio.gather(
        *(each.run(run.id).approve(by=name) for each, name in zip(clients, people, strict=True))
    )
    [winner] = [name for name, verdict in zip(people, verdicts, strict=True) if verdict.accepted]
    losers = [verdict for verdict in verdicts if verdict.outcome == "refused"]
    assert len(losers) == 19
    assert all(v.decided_by == winner and f"approved by {winner} " in v.reason for v in losers)
    return winner


@pytest.mark.parametrize("rounds", [2, pytest.param(10, marks=pytest.mark.slow)])
async def test_of_twenty_approvers_one_wins_with_a_worker_and_with_none(
    project, client, temporal, bank, rounds
):
    worker = await project.worker(REFUND)
    runs = [await parked(client, project.name, {"reviewed": True}) for _ in range(2 * rounds)]
    winners = [await race(run, temporal) for run in runs[:rounds]]
    for run in runs[:rounds]:
        await run.result()
    worker.kill()
    winners += [await race(run, temporal) for run in runs[rounds:]]
    assert len(bank.calls("pay")) == rounds

    await project.worker(REFUND)
    for run, winner in zip(runs, winners, strict=True):
        await run.result()
        assert [entry.by for entry in await run.log() if entry.kind == "decision"] == [winner]
    assert sorted(each["run"] for each in bank.calls("pay")) == sorted(run.id for run in runs)


@pytest.mark.slow
async def test_with_no_worker_a_wrong_answer_is_refused_and_a_right_one_counts_later(
    project, client, bank
):
    worker = await project.worker(REFUND, env={"TYPED": "1"})
    run = await parked(client, project.name, {"reviewed": True})
    await worker.stop()
    assert "needs an answer" in (await run.approve()).reason
    assert "not of type 'integer'" in (await run.approve(answer="seven")).reason
    assert (await run.status()).status == "waiting"
    assert (await run.approve(by="ana", answer=7)).outcome == "pending"
    assert (await run.status()).status == "working"

    await project.worker(REFUND, env={"TYPED": "1"})
    assert (await run.result())["reason"] == 7
    assert len(bank.calls("pay")) == 1


async def test_client_and_run_judge_a_yes_by_its_stamp_when_no_worker_is_up(project, client, bank):
    worker = await project.worker(REFUND, env={"EXPIRES": "8"})
    early, late = await asyncio.gather(
        *(parked(client, project.name, {"reviewed": True}) for _ in "12")
    )
    worker.kill()
    [request] = (await late.status()).approvals
    assert (await early.approve()).accepted
    await eventually(lambda: datetime.now(UTC) > request.expires_at)

    assert "expired at" in (await late.approve(request.id)).reason
    assert (await late.status()).approvals == []
    await client.temporal.get_workflow_handle(late.id).signal("approve", {"by": "no stamp"})
    await project.worker(REFUND)
    await early.result()
    with pytest.raises(perdure.RunRejected, match="Nobody decided 'review' in time"):
        await late.result()
    assert [each["run"] for each in bank.calls("pay")] == [early.id]


class Capped(Order):
    @field_validator("amount")
    @classmethod
    def capped(cls, amount):
        assert amount <= 500, "at most 500"
        return amount


def gated(*between, state=Order, **options):
    strategy = named(state)
    options = {"question": "Refund?", "show": ["amount"]} | options
    for index, function in enumerate(between):
        strategy.node(name=f"step{index}")(function)

    @strategy.effect
    def pay(state, ctx):
        call("pay", amount=state.amount, by=ctx.decision.by, comment=ctx.decision.comment)

    steps = [f"step{index}" for index in range(len(between))]
    strategy.chain(START, strategy.approval("review", **options), *steps, pay, END)
    return strategy


def paid(bank):
    return [each["amount"] for each in bank.calls("pay")]


async def test_an_invalid_edit_reopens_the_request_and_a_valid_one_is_what_runs(
    serve, client, bank
):
    await serve(strategy := gated(state=Capped, editable=["amount"]))
    run = await parked(client, strategy, Capped(amount=100))
    before = await run.status()
    assert "may not be edited" in (await run.approve(edit={"receipt": "x"})).reason
    assert "at most 500" in (await run.approve(edit={"amount": 900})).reason
    after = await run.wait()
    assert (after.approvals, after.step) == (before.approvals, before.step)

    assert (await run.approve(by="ana", edit={"amount": 10}, comment="partial")).accepted
    await run.result()
    assert [(c["amount"], c["by"], c["comment"]) for c in bank.calls()] == [(10, "ana", "partial")]


async def test_a_decision_behind_an_edit_that_proves_invalid_counts(serve, client, bank):
    strategy = gated(state=Capped, editable=["amount"])
    async with perdure.Worker(client, [strategy]):
        run = await parked(client, strategy, Capped(amount=100))
    first, second = await asyncio.gather(
        run.approve(by="ana", edit={"amount": 900}, command_id="first"), behind(run)
    )
    assert (first.outcome, second.outcome) == ("pending", "pending")
    await serve(strategy)
    await run.result()
    assert [(each["amount"], each["by"]) for each in bank.calls()] == [(100, "bo")]
    assert "at most 500" in (await run.approve(command_id="first")).reason


async def behind(run):
    """A yes that is given once another has arrived."""

    async def working():
        return (await run.status()).status == "working"

    await eventually(working)
    return await run.approve(by="bo")


async def test_a_rejection_takes_its_edge_or_closes_the_run(serve, client, bank):
    plain, routed = gated(), gated()
    routed.node(name="explain")(lambda state, ctx: state.notes.append(ctx.decision.comment))
    routed.edge("review", "explain", on="rejected")
    routed.edge("explain", END)
    await serve(plain, routed)
    runs = [await parked(client, strategy, Order()) for strategy in (plain, routed)]
    for run in runs:
        assert (await run.reject(by="ana", comment="too much")).accepted
    with pytest.raises(perdure.RunRejected, match="rejected by ana: too much"):
        await runs[0].result()
    assert (await runs[1].result()).notes == ["too much"]
    assert (await runs[0].approve(by="bo")).decided_by == "ana"
    assert bank.calls() == []


async def test_an_expiry_takes_its_edge(serve, client, bank):
    strategy = gated(expires=0.2)
    strategy.edge("review", note(strategy, "lapsed"), on="expired")
    strategy.edge("lapsed", END)
    await serve(strategy)
    assert (await (await client.start(strategy, Order())).result()).notes == ["lapsed"]
    assert paid(bank) == []


async def test_a_value_that_changes_after_the_yes_is_asked_about_again(serve, client, bank):
    def inflate(state):
        call("inflate")
        state.amount *= 10

    await serve(strategy := gated(inflate))
    run = await parked(client, strategy, Order(amount=5))
    [first] = (await run.status()).approvals
    await run.approve()
    [second] = (await run.wait()).approvals
    assert (second.shown, paid(bank)) == ({"amount": 50}, [])
    assert second.id != first.id
    assert "--request" in (await run.approve()).reason
    assert (await run.approve(first.id)).outcome == "refused"

    assert (await run.approve(second.id)).accepted
    await run.result()
    assert (bank.names(), paid(bank)) == (["inflate", "pay"], [50])


async def test_recheck_reads_outside_truth_before_the_effect(serve, client, bank):
    truth = iter([(70, True), (70, False), (70, True)])

    def recheck(state):
        state.amount, still_open = next(truth)
        return still_open

    await serve(strategy := gated(recheck=recheck))
    run = await parked(client, strategy, Order(amount=100))
    for shown in (100, 70, 70):
        [request] = (await run.wait()).approvals
        assert (request.shown, paid(bank)) == ({"amount": shown}, [])
        await run.approve(request.id)
    await run.result()
    assert paid(bank) == [70]


async def test_one_yes_does_not_cover_a_named_effect_twice(serve, client, bank):
    strategy = gated(guards=["pay"])
    strategy.edge("pay", "pay", when=lambda state: len(bank.calls()) < 2)
    await serve(strategy)
    run = await parked(client, strategy, Order(amount=5))
    await run.approve()
    assert ((await run.wait()).status, paid(bank)) == ("waiting", [5])
    await run.approve()
    await run.result()
    assert paid(bank) == [5, 5]


async def test_a_quorum_is_of_distinct_allowed_people_who_saw_the_same_values(serve, client, bank):
    await serve(strategy := gated(approvers=["ana", "bo", "cy"], quorum=2, editable=["amount"]))
    run = await parked(client, strategy, Order(amount=100))
    assert "Only ana, bo, cy" in (await run.approve(by="dee")).reason
    assert "1 of 2" in (await run.approve(by="ana")).reason
    assert "already approved" in (await run.approve(by="ana")).reason

    assert "1 of 2" in (await run.approve(by="bo", edit={"amount": 60})).reason
    [request] = (await run.wait()).approvals
    assert (request.shown, request.votes, paid(bank)) == ({"amount": 60}, ["bo"], [])
    assert (await run.approve(request.id, by="ana")).accepted
    await run.result()
    assert paid(bank) == [60]


async def test_a_request_notifies_durably_when_it_opens_and_when_it_escalates(serve, client, bank):
    def notify(request, ctx):
        call("notify", key=ctx.key, to=request.approvers, request=request.id)

    options = {"approvers": ["ana"], "escalate_to": ["boss"], "notify": notify, "backoff": 0.01}
    soon, never = gated(escalate_after=4, **options), gated(escalate_after=3600, **options)
    bank.fail("notify", times=1)
    await serve(soon, never)
    waiting = await parked(client, never, Order())
    await arrives(bank, "notify", 2)
    assert "Only ana may" in (await waiting.approve(by="boss")).reason

    run = await parked(client, soon, Order())
    await eventually(lambda: bank.done("notify")[-1]["to"] == ["ana", "boss"])
    assert [each["to"] for each in bank.done()] == [["ana"], ["ana"], ["ana", "boss"]]
    assert (await run.approve(by="boss")).accepted
    assert (await closed(run)).status == "completed"


async def test_a_typed_answer_reaches_the_next_node_as_its_type(serve, client, bank):
    class Why(BaseModel):
        code: int

    strategy = gated(lambda state, ctx: state.notes.append(repr(ctx.decision.answer)), answer=Why)
    await serve(strategy)
    run = await parked(client, strategy, Order())
    assert (await run.approve(answer=Why(code=4))).accepted
    assert (await run.result()).notes == ["Why(code=4)"]


async def test_an_edit_is_left_to_the_worker_where_only_pydantic_can_read_its_pattern(
    serve, client
):
    class Letter(BaseModel):
        to: str = Field(default="Zoë", pattern=r"^\p{L}+$")

    strategy = named(Letter)
    strategy.chain(START, strategy.approval("review", question="Send?", editable=["to"]), END)
    await serve(strategy)
    run = await client.start(strategy, Letter())
    await run.wait()
    assert (await run.approve(edit={"to": "42"})).outcome == "refused"
    assert (await run.approve(edit={"to": "Åsa"})).accepted
    assert (await run.result()).to == "Åsa"
