"""A rollback undoes what it can, says what it did not, and repeats nothing unasked."""

import asyncio

import pytest

import perdure
from perdure import END, START
from perdure_protocol.jobs import RollbackOrder
from perdure_protocol.run import Rollback
from perdure_workflows.runs.rollback import reopen
from tests.runs.helpers import REFUND, Order, arrives, logged, named
from tests.support.bank import call
from tests.support.waiting import eventually


def shop(*effects, gate=False):
    """`price`, then effects; those whose name begins with 'e' have no undo."""
    strategy = named()

    @strategy.node
    def price(state, ctx):
        state.amount *= 2
        ctx.checkpoint("priced")

    for name in effects:

        def act(state, ctx, name=name):
            state.notes.append(call(name, key=ctx.key, amount=state.amount))

        def undo(state, ctx, name=name):
            call(f"undo {name}", key=ctx.key, of=state.notes[-1])

        strategy.effect(name=name, undo=None if name.startswith("e") else undo)(act)
    last = [strategy.approval("hold", question="Close?")] if gate else []
    strategy.chain(START, price, *effects, *last, END)
    return strategy


async def finished(serve, client, strategy):
    await serve(strategy)
    run = await client.start(strategy, Order(amount=5))
    await run.wait()
    return run


def nodes(effects):
    return [effect.node for effect in effects]


@pytest.mark.parametrize("still_open", [True, False])
async def test_an_effect_with_no_undo_stops_a_rollback_until_it_is_kept(
    serve, client, bank, still_open
):
    run = await finished(serve, client, shop("pay", "email", gate=still_open))
    before, first = await run.status(), await run.state()
    plan = await run.preview_rollback("priced")
    assert (plan.to, nodes(plan.undo), nodes(plan.undecided)) == (1, ["pay"], ["email"])
    assert "--keep email" in (await run.rollback("priced")).reason
    assert (await run.status(), bank.names()) == (before, ["pay", "email"])

    assert (await run.rollback("priced", keep=["email"], set={"amount": 7})).accepted
    assert (await run.wait()).status == before.status
    assert bank.names() == ["pay", "email", "undo pay", "pay"]
    old, new = bank.calls("pay")
    assert (bank.calls("undo pay")[0]["of"], new["amount"]) == (old["receipt"], 7)
    assert len({each["key"] for each in bank.calls()}) == 4
    assert (await run.state()).notes == [new["receipt"], first.notes[1]]

    log = await run.log()
    assert [e.node for e in log if e.kind == "step" and e.abandoned] == ["pay", "email"]
    assert [e.node for e in log if e.summary == "not undone: kept"] == ["email"]
    assert (await run.state(at=3)).notes == first.notes


async def test_repeat_does_an_effect_again_under_a_new_key(serve, client, bank):
    run = await finished(serve, client, shop("email"))
    assert (await run.rollback("email", repeat=["email"])).accepted
    await run.result()
    assert bank.names() == ["email", "email"]
    assert [effect.status for effect in await run.effects()] == ["left", "done"]


async def test_a_kept_effect_must_be_accounted_for_again_once_it_was_reused(serve, client, bank):
    run = await finished(serve, client, shop("email"))
    await run.rollback("price", keep=["email"])
    await run.result()
    assert "--keep email" in (await run.rollback("price")).reason
    assert bank.names() == ["email"]


async def test_an_undo_that_fails_blocks_there_and_resume_does_not_redo_the_one_before(
    serve, client, bank
):
    run = await finished(serve, client, shop("a", "b", "c", gate=True))
    bank.fail("undo b", times=1)
    await run.pause()
    assert (await run.rollback("a")).accepted
    status = await run.wait()
    assert (status.status, status.at) == ("blocked", ["b"])
    assert "undo b is down" in status.reason and "perdure resume" in status.reason

    await run.resume()
    await run.wait()
    assert bank.names() == ["a", "b", "c", "undo c", "undo b", "undo a", "a", "b", "c"]
    assert len(bank.calls("undo c")) == 1


@pytest.mark.parametrize("to", [0, "price", "START"])
async def test_rolling_back_to_the_start_restores_an_overwritten_input(serve, client, bank, to):
    run = await finished(serve, client, shop(gate=True))
    assert (await run.state()).amount == 10
    await run.pause()
    assert (await run.rollback(to)).accepted
    assert ((await run.wait()).at, (await run.state()).amount) == (["price"], 5)


@pytest.mark.parametrize("still_open", [True, False])
async def test_a_bad_target_or_set_is_refused_before_any_undo(serve, client, bank, still_open):
    run = await finished(serve, client, shop("pay", gate=still_open))
    before, state = await run.status(), await run.state()
    assert "priced" in (await run.rollback("nowhere")).reason
    assert "no step 99" in (await run.rollback(99)).reason
    assert "No effect 'typo'" in (await run.rollback("pay", keep=["typo"])).reason
    assert "field 'amount'" in (await run.rollback("pay", set={"amount": "lots"})).reason
    assert "no field 'amuont'" in (await run.rollback("pay", set={"amuont": 1})).reason
    assert (await run.wait(), await run.state(), bank.names()) == (before, state, ["pay"])

    assert (await run.rollback("pay")).accepted


async def test_a_step_on_an_abandoned_branch_is_no_target(serve, client, bank):
    run = await finished(serve, client, shop("pay"))
    await run.rollback("price")
    await run.result()
    assert "abandoned" in (await run.rollback(2)).reason


async def test_of_two_rollbacks_of_a_closed_run_one_wins(serve, client, bank):
    run = await finished(serve, client, shop("a", "b"))
    looks = [(reader := run._reader(), await reader.view()) for _ in range(4)]

    def reopen_as(n):
        rollback = Rollback(command=f"c{n}", order=RollbackOrder(to=1), reopens=True)
        return reopen(client.temporal, *looks[n], rollback)

    verdicts = await asyncio.gather(reopen_as(0), reopen_as(1))
    assert sorted(verdict.outcome for verdict in verdicts) == ["accepted", "refused"]
    await run.result()
    assert (
        "came first" in (await reopen_as(2)).reason
    )  # It looked before the winner, and comes after.
    assert bank.names() == ["a", "b", "undo b", "undo a", "a", "b"]

    # Two rollbacks later the server no longer knows the stale one by its request. The worker does.
    assert (await run.rollback("b")).accepted
    final = await run.result()

    async def listed():
        found = client.temporal.list_workflows(f"WorkflowId = '{run.id}'")
        return len([each async for each in found]) == 3

    await eventually(listed)
    assert "came first" in (await reopen_as(3)).reason
    assert await run.result() == final
    assert bank.names()[6:] == ["undo b", "b"]
    assert [effect.status for effect in await run.effects()].count("done") == 2


async def test_a_rollback_checked_before_an_effect_began_does_not_miss_it(serve, client, bank):
    strategy = named()
    strategy.node(name="think")(lambda state: state.notes.append(call("think")))
    strategy.effect(name="email")(lambda state: state.notes.append(call("email")))
    strategy.chain(START, "think", "email", END)
    await serve(strategy)
    bank.hold("think")
    bank.hold("email")
    run = await client.start(strategy, Order())
    await arrives(bank, "think")
    checked = await run._reader().view()
    bank.release("think")
    await arrives(bank, "email")

    stale = {"to": 0, "intents": checked.run.intents}
    await client.temporal.get_workflow_handle(run.id).signal("rollback", stale)
    bank.release("email")
    await run.result()
    [refusal] = [entry for entry in await run.log() if entry.summary == "rollback refused"]
    assert "began an effect" in refusal.detail
    assert bank.names() == ["think", "email"]


async def test_a_rollback_waits_for_an_effect_in_flight_and_undoes_it(serve, client, bank):
    await serve(strategy := shop("pay", gate=True))
    bank.hold("pay")
    run = await client.start(strategy, Order(amount=5))
    await arrives(bank, "pay")
    rolling = asyncio.create_task(run.rollback("price"))
    await logged(run, "rollback")
    bank.release("pay")
    assert (await rolling).accepted
    await run.wait()
    assert bank.names() == ["pay", "undo pay", "pay"]


async def test_a_crash_just_after_a_rollback_resumes_the_new_branch_and_asks_again(
    project, client, bank
):
    worker = await project.worker(REFUND, env={"KIND": "idempotent"})
    run = await client.start(project.name, {"reviewed": True})
    await run.wait()
    await run.approve(by="ana")
    await run.result()
    bank.hold("reverse")
    assert (await run.rollback("pay", set={"amount": 30})).accepted
    await arrives(bank, "reverse")
    worker.kill()
    bank.release("reverse")

    await project.worker(REFUND, env={"KIND": "idempotent"})
    [request] = (await run.wait()).approvals
    assert request.shown == {"amount": 30}
    await run.approve(by="bo")
    await run.result()
    assert [each["amount"] for each in bank.done("pay")] == [100, 30]
    assert (len(bank.done("reverse")), len(bank.calls("lookup"))) == (1, 1)


async def test_a_fork_starts_paused_and_never_undoes_its_parents_effects(serve, client, bank):
    run = await finished(serve, client, shop("pay", "ship", gate=True))
    parent = await run.status()
    with pytest.raises(perdure.InvalidValue, match="--keep"):
        await run.fork("priced", id=f"{run.id}-fork")
    fork = await run.fork(
        "priced", id=f"{run.id}-fork", keep=["pay"], repeat=["ship"], set={"amount": 1}
    )
    assert (await fork.wait()).status == "paused"
    await fork.resume()
    await fork.wait()
    assert [(each["name"], each["amount"]) for each in bank.done()] == [
        ("pay", 10),
        ("ship", 10),
        ("ship", 1),
    ]

    await fork.cancel(undo=True)
    await fork.wait()
    assert bank.names()[3:] == ["undo ship"]
    assert bank.calls("undo ship")[0]["of"] == bank.calls("ship")[1]["receipt"]
    assert await run.status() == parent


async def test_a_cancel_does_not_make_a_stale_reopening_the_runs_past(client, bank):
    strategy = shop("pay")
    async with perdure.Worker(client, [strategy], heartbeat_timeout=20):
        run = await client.start(strategy, Order(amount=5))
        await run.result()
        stale = (reader := run._reader(), await reader.view())
        for amount in (6, 7):
            await run.rollback("pay", set={"amount": amount})
            final = await run.result()
    rollback = Rollback(command="stale", order=RollbackOrder(to=1), reopens=True)
    assert (await reopen(client.temporal, *stale, rollback)).outcome == "pending"
    await run.cancel(undo=True)
    async with perdure.Worker(client, [strategy]):
        assert await run.result() == final
    assert len(bank.calls("undo pay")) == 2
