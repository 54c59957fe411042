"""A resolve counts for the attempt that was seen, and a rollback for its preview, and each once."""

import asyncio

import pytest

from perdure import END, START, Budget, Strategy
from tests.runs.helpers import Order


@pytest.fixture(autouse=True, params=[1, 2], ids="format{}".format)
def format(request, harness):
    harness._connection.format = harness._server.writes = request.param


class World:
    """Counts what is done outside the run. A call that fails has gone through all the same."""

    def __init__(self, **failures):
        self.calls, self.keys, self._failures = [], {}, failures

    def function(self, name):
        def call(state, ctx):
            self.calls.append(name)
            self.keys[name] = ctx.key
            if self.calls.count(name) <= self._failures.get(name, 0):
                raise TimeoutError("no answer")

        return call

    async def run(self, harness, *effects, open=True):
        strategy = Strategy("shop", Order)
        for name in effects:
            strategy.effect(name=name, undo=self.function(f"un{name}"))(self.function(name))
        strategy.approval("gate", question="Close?")
        strategy.chain(START, *effects, "gate", END)
        run = await harness.start(strategy, Order())
        if (await run.wait()).approvals and not open:
            await run.approve()
            await run.result()
        return run


async def waiting(run):
    [only] = (await run.wait()).unresolved
    return only


async def test_a_stale_resolve_does_not_pay_again(harness):
    run = await (world := World(pay=2)).run(harness, "pay")
    first = await waiting(run)
    assert (first.kind, first.node, first.key) == ("effect", "pay", world.keys["pay"])
    assert (await run.resolve(done=False, attempt=first.attempt)).accepted
    assert "has resolved" in (await run.resolve(done=False, attempt=first.attempt)).reason
    second = await waiting(run)
    assert "another attempt" in (await run.resolve(done=False, attempt=first.attempt)).reason
    assert (await run.resolve(done=True, attempt=second.attempt)).accepted
    await run.wait()
    assert "recorded as done" in (await run.resolve(done=False, attempt=second.attempt)).reason
    assert world.calls == ["pay", "pay"]


async def test_an_attempts_token_fits_no_other_effect(harness):
    run = await (world := World(pay=1, ship=1)).run(harness, "pay", "ship")
    pay = await waiting(run)
    await run.resolve(done=True)
    assert (await waiting(run)).node == "ship"
    for token in (pay.attempt, "", "nonsense"):
        assert (await run.resolve(done=False, attempt=token)).outcome == "refused"
    await run.wait()
    assert world.calls == ["pay", "ship"]


async def test_a_failed_undo_is_reported_as_that_undo(harness):
    run = await (world := World(unpay=1)).run(harness, "pay")
    await run.rollback("pay")
    undo = await waiting(run)
    assert (undo.kind, undo.node, undo.key) == ("undo", "pay", world.keys["unpay"])
    [doubt] = (await run.preview_rollback(0)).in_doubt
    assert (doubt.kind, doubt.key, doubt.effect_key) == ("undo", undo.key, world.keys["pay"])
    assert (await run.resolve(done=True, attempt=undo.attempt)).accepted
    assert (await run.wait()).unresolved == []
    assert world.calls == ["pay", "unpay", "pay"]


async def test_a_kept_outcome_that_fits_no_item_waits_for_a_ruling(harness):
    strategy, item, mailed = Strategy("mail", Order), Strategy("item", Order), []
    item.chain(START, item.effect(name="mail")(lambda state: mailed.append(state.amount)), END)
    strategy.map("each", item, over=lambda state: [Order(amount=state.amount)])
    strategy.chain(START, "each", END)
    await (run := await harness.start(strategy, Order(amount=1))).result()
    await run.rollback(0, keep=["mail"], set={"amount": 2})
    kept = await waiting(run)
    assert (kept.kind, kept.node) == ("kept", "each[0]/mail")
    assert (await run.resolve(done=True, attempt=kept.attempt)).accepted
    await run.result()
    assert mailed == [1]


@pytest.mark.parametrize("paused", [False, True])
async def test_resume_tries_an_undo_that_raised_once_more(harness, paused):
    run = await (world := World(unpay=2)).run(harness, "pay")
    if paused:
        await run.pause()
    await run.rollback("pay")
    await waiting(run)
    first = await run.resume(command_id="go")
    await waiting(run)
    assert first.accepted and await run.resume(command_id="go") == first
    await waiting(run)
    assert world.calls == ["pay", "unpay", "unpay"]
    folded = (await run._reader().view()).run
    assert not folded.paused
    assert ("undo" in (first.reason or "")) == bool(folded.undos[0].doubt)


@pytest.mark.parametrize("open", [True, False])
async def test_two_people_with_one_preview_cause_one_rollback(harness, open):
    run = await (world := World()).run(harness, "pay", open=open)
    plan = await run.preview_rollback("pay")
    racers = [run.rollback("pay", preview=plan.token, by=name) for name in ("ada", "bob")]
    assert sorted(each.outcome for each in await asyncio.gather(*racers)) == ["accepted", "refused"]
    await run.wait()
    assert "was rolled back" in (await run.rollback("pay", preview=plan.token)).reason
    await run.wait()
    assert world.calls == ["pay", "unpay", "pay"]


@pytest.mark.parametrize("open", [True, False])
async def test_a_rollback_that_is_sent_again_undoes_once(harness, open):
    run = await (world := World()).run(harness, "pay", "ship", open=open)
    assert (await run.rollback(1, command_id="x" * 257)).outcome == "refused"
    assert (await run.rollback(1, command_id="back")).accepted
    await run.wait()
    assert (await run.rollback(1, command_id="back")).accepted
    assert (await run.rollback(0)).accepted
    await run.wait()
    await run.approve()
    await run.result()
    assert (await run.rollback(1, command_id="back")).accepted  # Step 1 is abandoned by now.
    assert (await run.wait()).status == "completed"
    assert (world.calls.count("unship"), world.calls.count("unpay")) == (2, 1)


@pytest.mark.parametrize("open", [True, False])
async def test_with_no_worker_a_rollback_is_pending_and_a_second_is_refused(harness, open):
    run = await (world := World()).run(harness, "pay", open=open)
    token, workers = (await run.preview_rollback("pay")).token, dict(harness._workers)
    harness._workers.clear()
    for _ in range(2):
        assert (await run.rollback("pay", preview=token, command_id="a")).outcome == "pending"
    assert "being rolled back" in (await run.rollback("pay", preview=token)).reason
    harness._workers.update(workers)
    await run.wait()
    assert world.calls == ["pay", "unpay", "pay"]


async def test_a_stale_preview_is_refused_with_what_changed(harness):
    run = await (world := World(pay=2)).run(harness, "pay", "ship")

    async def preview():
        return (await run.preview_rollback(0, repeat=["pay"])).token

    async def refusal(token, **other):
        return (await run.rollback(0, repeat=["pay"], preview=token, **other)).reason

    token = await preview()
    assert "other arguments" in await refusal(token, set={"amount": 1})
    assert "not a preview's token" in await refusal("")
    await run.resolve(done=False)
    await run.wait()
    assert "tried again" in await refusal(token)
    token = await preview()
    await run.resolve(done=True)
    await run.wait()
    assert "moved from step 0 to 2, and an effect began" in await refusal(token)
    token = await preview()
    await run.cancel()
    await run.wait()
    assert "ended as canceled" in await refusal(token)
    assert world.calls == ["pay", "pay", "ship"]


async def test_a_preview_says_what_is_in_doubt_and_what_is_done_again(harness):
    run = await (world := World(ship=1)).run(harness, "pay", "mail", "ship")
    plan = await run.preview_rollback(0, keep=["mail"])
    assert [(each.kind, each.key) for each in plan.in_doubt] == [("effect", world.keys["ship"])]
    assert [each.node for each in plan.again] == ["pay"]
    plan = await run.preview_rollback(0, repeat=["ship"])
    assert [each.node for each in plan.again] == ["ship", "mail", "pay"]
    await run.cancel()
    await run.wait()
    reason = (await run.rollback(0)).reason
    assert "--repeat ship" in reason and "resolve" not in reason


async def test_an_effect_that_the_new_version_lacks_is_not_done_again(harness):
    def version(number, *effects):
        strategy = Strategy("shop", Order, version=number)
        for name in effects:
            strategy.effect(name=name)(lambda state: None)
        strategy.chain(START, *effects, strategy.approval("gate", question="Close?"), END)
        return strategy

    await (run := await harness.start(version(1, "pay", "fax"), Order())).wait()
    harness.deploy(new := version(2, "pay"))
    assert (await harness.migrate(new)).ok
    plan = await run.preview_rollback(0, repeat=["pay", "fax"])
    assert [each.node for each in plan.again] == ["pay"]


async def test_a_closed_run_with_an_undo_in_doubt_is_told_what_it_can_do(harness):
    run = await (world := World()).run(harness, "pay")
    harness.crash("pay", "after")
    await run.rollback("pay")
    await waiting(run)
    await run.cancel()
    assert (await run.wait()).unresolved == []
    [doubt] = (await run.preview_rollback(0)).in_doubt
    reason = (await run.rollback(0)).reason
    assert (doubt.kind, doubt.key) == ("undo", world.keys["unpay"])
    assert doubt.key in reason and "resolve" not in reason
    assert (await run.rollback(0, repeat=["pay"])).accepted


async def test_a_steering_command_that_is_sent_again_changes_nothing(harness):
    run = await World().run(harness, "pay")
    await run.pause(command_id="pause")
    await run.resume(command_id="resume")
    assert (await run.pause(command_id="pause")).accepted
    assert (await run.wait()).status == "waiting"
    await run.pause()
    assert (await run.resume(command_id="resume")).accepted
    assert (await run.wait()).status == "paused"
    for tokens, id in ((1, "first"), (2, "second"), (1, "first")):
        await run.set_budget(Budget(tokens=tokens), command_id=id)
    assert (await run._reader().view()).run.budget.tokens == 2
    await run.cancel(command_id="cancel")
    await run.wait()
    await run.rollback("gate")
    assert (await run.cancel(command_id="cancel")).accepted
    assert (await run.wait()).status == "paused"


@pytest.mark.parametrize("decision", ["approve", "reject"])
async def test_a_decision_that_no_worker_has_acted_on_makes_a_preview_stale(harness, decision):
    run = await (world := World()).run(harness, "pay")
    await run.pause()
    await run.wait()
    plan = await run.preview_rollback(0)
    assert (await getattr(run, decision)(by="boss")).accepted
    verdict = await run.rollback(0, preview=plan.token)
    assert verdict.outcome == "refused" and "by boss" in verdict.reason
    await run.wait()
    assert world.calls == ["pay"]
