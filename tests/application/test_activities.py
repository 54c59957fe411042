"""Calls of existing activities, in the Harness. `test_real_activities.py` has a real worker."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel
from temporalio.activity import defn, heartbeat, info
from temporalio.api.workflowservice.v1 import SignalWorkflowExecutionRequest
from temporalio.exceptions import ApplicationError

from perdure import END, START, DefinitionError, Fail, Strategy
from perdure.testing import crash_everywhere, migrate_everywhere
from perdure_protocol import limits, wire
from perdure_strategies.graph.compiler import compile_strategy
from tests.application.apps.billing import REFUNDED, Bill, billing, keep


class CardDeclined(Exception):
    pass


class Gateway:
    """The two activities. Each call is noted, and then raises the next of `errors`, if any."""

    def __init__(self, harness):
        self.calls, self.errors = [], []
        harness.activities = {"Charge": self.charge, "Refund": self.refund}

    def charge(self, *arguments):
        self._note("Charge", *arguments)
        return {"receipt": f"r{len(self.calls)}"}

    def refund(self, *arguments):
        self._note("Refund", *arguments)

    def _note(self, *call):
        self.calls.append(call)
        if self.errors:
            raise self.errors.pop(0)


@pytest.fixture
def gateway(harness):
    return Gateway(harness)


async def ledger(run):
    return [effect.status for effect in await run.effects()]


async def resting(harness, strategy, status):
    run = await harness.start(strategy, Bill())
    found = await run.wait()
    assert found.status == status, found.reason
    return run, found


@pytest.mark.parametrize("effect", [False, True])
@pytest.mark.parametrize(
    ("input", "arguments"),
    [
        (None, ()),
        (lambda state: None, (None,)),
        (lambda state: [1, 2], ([1, 2],)),
        (lambda state: (state.cents, "EUR"), (100, "EUR")),
        (lambda state: state, ({"cents": 100, "receipt": None, "error": None},)),
    ],
)
async def test_a_tuple_is_several_arguments(harness, gateway, input, arguments, effect):
    run = await harness.start(billing(input=input, effect=effect), Bill())
    assert (await run.result()).receipt == "r1"
    assert gateway.calls == [("Charge", *arguments)] and await ledger(run) == ["done"] * effect


async def test_returns_gives_the_result_its_type(harness, gateway):
    class Receipt(BaseModel):
        receipt: str

    output = lambda state, result: setattr(state, "receipt", result.receipt)  # noqa: E731
    run = await harness.start(billing(returns=Receipt, output=output), Bill())
    assert (await run.result()).receipt == "r1"


@pytest.mark.parametrize(
    "input", [object(), "x" * limits.PAYLOAD_BYTES, "\ud800", b"\xff"], ids=lambda each: type(each)
)
async def test_an_input_that_cannot_be_sent_blocks_with_nothing_in_doubt(harness, gateway, input):
    _, status = await resting(harness, billing(input=lambda state: input), "blocked")
    assert "its input is" in status.reason and not (status.unresolved or gateway.calls)


@pytest.mark.parametrize("options", [{"effect": False}, {"not_done": ["CardDeclined"]}])
async def test_retries_and_the_error_edge_see_the_activitys_own_error(harness, gateway, options):
    gateway.errors = [CardDeclined("no funds")] * 3
    run = await harness.start(billing(on_error=True, retries=2, **options), Bill())
    assert (await run.result()).error == "CardDeclined: no funds" and len(gateway.calls) == 3
    assert await ledger(run) == ([] if "effect" in options else ["not_done"])


@pytest.mark.parametrize("options", [{"effect": False}, {"not_done": "Stolen"}])
async def test_a_non_retryable_error_is_not_retried(harness, gateway, options):
    gateway.errors = [ApplicationError("hot card", type="Stolen", non_retryable=True)]
    run, status = await resting(harness, billing(**options), "blocked")
    assert "Stolen: hot card" in status.reason and not status.unresolved
    assert "unknown" not in await ledger(run)
    await run.resume()
    assert (await run.result()).receipt == "r2"


@pytest.mark.parametrize("done", [False, True])
async def test_any_other_error_leaves_an_effect_in_doubt(harness, gateway, done):
    gateway.errors = [ConnectionError("reset")]
    run, status = await resting(harness, billing(on_error=True), "blocked")
    assert "may or may not have happened" in status.reason and "reset" in status.reason
    await run.resume()
    assert (await run.wait()).unresolved and await ledger(run) == ["unknown"]
    await run.resolve(done=done, set={"receipt": "found"} if done else None)
    assert (await run.result()).receipt == ("found" if done else "r2")
    assert await ledger(run) == ["done"]


async def test_an_idempotent_one_is_called_again_with_its_key(harness, gateway):
    harness.crash("charge")
    run = await harness.start(billing(idempotent=True, input=lambda s, ctx: ctx.key), Bill())
    await run.result()
    assert gateway.calls == [("Charge", (await run.effects())[0].key)] * 2


async def test_a_refusal_does_not_clear_an_earlier_calls_doubt(harness, gateway):
    gateway.errors = [ConnectionError(), CardDeclined()]
    strategy = billing(idempotent=True, not_done=["CardDeclined"], retries=1, on_error=True)
    run, status = await resting(harness, strategy, "blocked")
    assert status.unresolved and await ledger(run) == ["unknown"]


@pytest.mark.parametrize(("moment", "receipt"), [("before", "r1"), ("after", "found")])
async def test_reconcile_looks_up_a_call_that_timed_out(harness, gateway, moment, receipt):
    def find(state):
        state.receipt = "found"
        return bool(gateway.calls)

    harness.crash("charge", moment)
    run = await harness.start(billing(reconcile=find), Bill())
    assert (await run.result()).receipt == receipt and len(gateway.calls) == 1


async def test_it_is_called_only_with_what_was_approved(harness, gateway):
    strategy = Strategy("bill", Bill)
    ok = strategy.approval("ok", question="?", show=["cents"])
    bump = strategy.node(name="bump")(lambda state: setattr(state, "cents", 900))
    charge = strategy.activity(
        "charge", "Charge", task_queue="billing", input=lambda state: state.cents, effect=True
    )
    strategy.chain(START, ok, bump, charge, END)
    run, _ = await resting(harness, strategy, "waiting")
    await run.approve()
    [request] = (await run.wait()).approvals
    assert request.shown == {"cents": 900} and not gateway.calls
    await run.approve(request.id)
    await run.result()
    assert gateway.calls == [("Charge", 900)]


def fail(state, result):
    raise Fail("declined")


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize(
    "faulty",
    [
        {"output": lambda state, result: result["reciept"]},
        {"output": lambda state, result: setattr(state, "cents", "many")},
        {"output": fail},
        {"returns": int},
    ],
)
async def test_an_output_that_raises_is_mended_without_a_second_call(
    harness, gateway, faulty, idempotent
):
    options = {"idempotent": idempotent, "on_error": True}
    run, status = await resting(harness, billing(**options, **faulty), "blocked")
    assert status.reason.startswith("Effect 'charge' did happen") and not status.unresolved
    assert "It did happen" in (await run.resolve(done=False)).reason
    assert "--repeat charge" in (await run.rollback(to=0)).reason
    harness.deploy(billing(**options))
    assert (await run.resume()).reason is None
    assert (await run.result()).receipt == "r1"
    assert len(gateway.calls) == 1 and await ledger(run) == ["done"]


async def test_such_a_run_may_also_be_resolved_or_canceled(harness, gateway):
    strategy = billing(returns=int, **REFUNDED)
    run, _ = await resting(harness, strategy, "blocked")
    await run.resolve(done=True, set={"receipt": "by hand"})
    assert (await run.result()).receipt == "by hand"
    run, _ = await resting(harness, strategy, "blocked")
    await run.cancel(undo=True)
    assert "Not undone: charge" in (await run.wait()).reason
    run, _ = await resting(harness, strategy, "blocked")
    await run.cancel()
    assert "charge did happen" in (await run.wait()).reason and len(gateway.calls) == 3


async def test_an_undo_may_be_a_function(harness, gateway):
    undone = []
    strategy = billing(asks=["after"], undo=lambda state: undone.append(state.receipt))
    run, _ = await resting(harness, strategy, "waiting")
    await run.cancel(undo=True)
    await run.wait()
    assert undone == ["r1"] and await ledger(run) == ["undone"]


async def test_an_undo_may_be_another_activity(harness, gateway):
    run, _ = await resting(harness, billing(not_done=["CardDeclined"], **REFUNDED), "completed")
    gateway.errors = [CardDeclined()]
    await run.rollback(to=0, set={"cents": 50})
    await run.result()
    assert gateway.calls[1:] == [("Refund", "r1"), ("Refund", "r1"), ("Charge", 50)]
    assert await ledger(run) == ["undone", "done"]


@pytest.mark.parametrize("then", ["resume", "resolve", "cancel"])
async def test_an_undo_that_fails_is_in_doubt_as_any_other(harness, gateway, then):
    run, _ = await resting(harness, billing(asks=["after"], **REFUNDED), "waiting")
    gateway.errors = [ConnectionError("reset")]
    await run.cancel(undo=True)
    status = await run.wait()
    assert "ConnectionError: reset" in status.reason and status.unresolved[0].kind == "undo"
    assert await ledger(run) == ["unknown"]
    await (run.resolve(done=True) if then == "resolve" else getattr(run, then)())
    assert (await run.wait()).status == "canceled"
    assert gateway.calls.count(("Refund", "r1")) == (2 if then == "resume" else 1)
    assert await ledger(run) == ["unknown" if then == "cancel" else "undone"]


async def test_an_undo_that_timed_out_waits_for_a_person_even_after_a_resume(harness, gateway):
    run, _ = await resting(harness, billing(asks=["after"], **REFUNDED), "waiting")
    harness.crash("charge")
    await run.cancel(undo=True)
    await run.wait()
    await run.resume()
    assert (await run.wait()).unresolved and gateway.calls.count(("Refund", "r1")) == 1


@pytest.mark.parametrize("command", ["cancel", "pause"])
async def test_a_call_that_no_worker_has_taken_is_taken_back(harness, command):
    run = await harness.start(billing(), Bill())
    await harness.advance()
    assert "No worker serves the queue 'billing-bill'" in (await run.status()).reason
    await getattr(run, command)()
    assert (await run.wait()).status in ("canceled", "paused")
    gateway = Gateway(harness)
    await harness.advance()
    assert not gateway.calls
    assert await ledger(run) == ["not_done" if command == "cancel" else "intended"]


async def test_a_second_cancel_takes_back_an_undos_call(harness, gateway):
    run, _ = await resting(harness, billing(asks=["after"], **REFUNDED), "waiting")
    del harness.activities["Refund"]
    await run.cancel(undo=True)
    await harness.advance()
    await run.cancel()
    assert (await run.wait()).status == "canceled" and await ledger(run) == ["done"]


async def in_flight(harness, gateway, strategy, meanwhile):
    """Does something while the first call is under way, and lets the run do what it then can."""

    async def charge(*arguments):
        harness.activities["Charge"] = gateway.charge
        await meanwhile(run)
        return gateway.charge(*arguments)

    harness.activities["Charge"] = charge
    run = await harness.start(strategy, Bill())
    await harness.advance()
    return run


async def test_a_cancel_with_undo_after_a_deploy_still_undoes_the_call_in_flight(harness, gateway):
    async def meanwhile(run):
        harness.deploy(billing(version=2, **REFUNDED))
        await run.cancel(undo=True)

    run = await in_flight(harness, gateway, billing(**REFUNDED), meanwhile)
    assert (await run.status()).status == "canceled"
    assert gateway.calls == [("Charge", 100), ("Refund", "r1")] and await ledger(run) == ["undone"]


async def test_a_rollback_after_a_deploy_never_forgets_the_call_in_flight(harness, gateway):
    async def meanwhile(run):
        harness.deploy(billing(version=2, **REFUNDED))
        await harness.temporal.workflow_service.signal_workflow_execution(rollback_of(run))

    run = await in_flight(harness, gateway, billing(**REFUNDED), meanwhile)
    assert "rollback refused" in [entry.summary for entry in await run.log()]
    assert gateway.calls == [("Charge", 100)] and await ledger(run) == ["done"]


def rollback_of(run):
    """As `run.rollback` sends it. That would wait for a verdict, which waits for the call."""
    return SignalWorkflowExecutionRequest(
        workflow_execution={"workflow_id": run.id},
        signal_name="rollback",
        input={"payloads": [wire.encode({"id": "back", "to": 0, "intents": 1}).payload]},
    )


@pytest.mark.parametrize("effect", [False, True])
async def test_a_result_is_not_given_to_the_output_of_another_activity(harness, gateway, effect):
    async def meanwhile(run):
        harness.deploy(billing(activity="Charge2", effect=effect))

    harness.activities["Charge2"] = lambda cents: {"receipt": "new"}
    run = await in_flight(harness, gateway, billing(effect=effect), meanwhile)
    if effect:
        reason = (await run.status()).reason
        assert "did happen" in reason and "no longer calls" in reason
    else:
        assert (await run.result()).receipt == "new"


async def test_a_function_that_replaces_the_activity_does_not_repeat_it(harness, gateway):
    new = Strategy("bill", Bill)
    pay = new.effect(name="charge", idempotent=True, queue="q")(lambda s: gateway.charge() and None)
    new.chain(START, pay, END)

    async def meanwhile(run):
        harness.deploy(new)

    run = await in_flight(harness, gateway, billing(idempotent=True), meanwhile)
    assert "did happen" in (await run.status()).reason and len(gateway.calls) == 1


async def test_large_results_that_come_at_once_go_into_jobs_a_few_at_a_time(harness):
    strategy, size = Strategy("bills", Bill), limits.PAYLOAD_BYTES - 100
    body = billing(output=lambda state, result: None)
    each = strategy.map("each", body, over=lambda state: [Bill()] * 6)
    strategy.chain(START, each, END)
    run = await harness.start(strategy, Bill())
    await harness.advance()
    execution = harness._server.latest[run.id]
    for activity in list(execution.activities.values()):
        execution.end_call(activity, "x" * size, None)
    harness._server.work(execution)
    assert len(execution.activities) == 2  # Temporal ends a run that schedules 4 MB at once.
    await run.result()
    assert await ledger(run) == ["done"] * 6


async def test_no_crash_charges_or_refunds_twice():
    async def scenario(harness):
        gateway = Gateway(harness)
        run = await harness.start(billing(asks=["after"], **REFUNDED), Bill())
        if (await run.wait()).status == "waiting":
            await run.cancel(undo=True)
        status = await run.wait()
        assert len(gateway.calls) == len(set(gateway.calls))
        made.append(gateway.calls)
        return status.status, gateway.calls

    made = []
    drill = await crash_everywhere(scenario)
    assert {name.split()[-1] for name in drill.in_doubt} == {"Charge", "Refund"}
    assert all(len(calls) == len(set(calls)) for calls in made)


async def test_a_deploy_between_any_two_of_its_jobs_calls_it_once():
    async def scenario(harness):
        gateway = Gateway(harness)
        run = await harness.start(billing(), Bill())
        return (await run.result()).receipt, gateway.calls

    assert len((await migrate_everywhere(scenario, to=billing(version=2))).passed) == 3


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"activity": ""}, "the activity of 'charge' must be a name"),
        ({"task_queue": None}, "the task_queue of 'charge' must be a name"),
        ({"effect": False, "undo": keep}, "takes undo only with effect=True"),
        ({"effect": False, "local": True}, "cannot take local="),
        ({"queue": "gpu"}, "cannot take queue="),
        ({"input": 5}, "the input of 'charge' must take"),
        ({"undo_input": lambda state: 1}, "goes with an activity's name"),
        ({"undo": ""}, "the undo of 'charge' must be a name"),
        ({"not_done": [CardDeclined]}, "types of error by name"),
        ({"not_done": CardDeclined}, "types of error by name"),
        ({"returns": Gateway}, "a type that JSON can hold"),
        ({"returns": int, "output": None}, "no output="),
        ({"timeout": 0}, "above zero"),
    ],
)
def test_a_bad_definition_is_refused(options, said):
    with pytest.raises(DefinitionError, match=said):
        compile_strategy(billing(**options))


@dataclass
class Cents:
    cents: int


@pytest.mark.parametrize("as_json", [True, False])
async def test_the_harness_calls_an_activity_as_its_worker_would(harness, as_json):
    @defn
    def charge(amount: Cents):
        heartbeat()
        return {"receipt": f"{info().task_queue} {amount.cents}"} if as_json else object()

    strategy, harness.activities = Strategy("bill", Bill), {"Charge": charge}
    call = {"input": lambda bill: {"cents": 7}, "output": keep, "effect": True}
    strategy.chain(START, strategy.activity("charge", "Charge", task_queue="q", **call), END)
    run, _ = await resting(harness, strategy, "completed" if as_json else "blocked")
    assert await ledger(run) == ["done" if as_json else "unknown"]
    assert (await run.state()).receipt == ("q 7" if as_json else Bill().receipt)
