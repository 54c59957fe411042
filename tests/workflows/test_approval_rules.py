"""Open requests follow the rule that is deployed, and the log tells of each queued decision."""

import pytest

from perdure import END, START, Strategy
from perdure.testing.worker import LocalWorker
from perdure_protocol.decisions import Terms
from perdure_strategies.graph.compiler import compile_strategy
from tests.runs.helpers import Order
from tests.workflows.helpers import machine_run, signal, upgrade_workers, write_format

LATE = {"approvers": ["cfo"], "escalate_after": 10}


def paying(paid, version=1, **rule):
    strategy = Strategy("pay", Order, version=version)
    strategy.effect(name="pay")(lambda state: paid.append(state.amount))
    strategy.chain(START, strategy.approval("ok", question="Pay?", **rule), "pay", END)
    return strategy


async def asked(harness, strategy):
    run = await harness.start(strategy, Order(amount=5))
    await harness.advance(20)
    return run, (await run.wait()).approvals[0].id


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ({}, {"approvers": ["cfo"]}, {}),
        ({}, {"quorum": 2}, {}),
        ({"editable": ["amount"]}, {}, {"edit": {"amount": 9000}}),
        ({"editable": ["amount"], "quorum": 2}, {"quorum": 2}, {"edit": {"amount": 9000}}),
        ({"answer": int}, {"answer": float}, {"answer": 1}),
        ({}, {"answer": int}, {}),
        (LATE | {"escalate_to": ["intern"]}, LATE | {"escalate_to": ["ceo"]}, {}),
        (
            LATE | {"escalate_to": ["intern"]},
            LATE | {"escalate_to": ["intern"], "escalate_after": 99},
            {},
        ),
    ],
)
async def test_a_yes_that_todays_rule_does_not_admit_is_asked_for_again(
    harness, format, old, new, said
):
    write_format(harness, format)
    run, first = await asked(harness, paying(paid := [], **old))
    harness.deploy(paying(paid, **new))
    upgrade_workers(harness)
    await run.approve(by="intern", **said)
    [request] = (await run.wait()).approvals
    assert (paid, (await run.state()).amount, request.votes) == ([], 5, [])
    assert request.id != first
    told = [f"{e.summary} {e.detail}" for e in await run.log() if e.by == "intern"]
    assert "has changed" in told[-1]


async def test_in_format_1_such_a_yes_blocks_until_the_run_can_ask_again(harness):
    write_format(harness, 1)
    run, first = await asked(harness, paying(paid := []))
    harness.deploy(paying(paid, approvers=["cfo"]))
    await run.approve(by="intern")
    status = await run.wait()
    assert (status.status, paid) == ("blocked", [])
    assert "only cfo may decide" in status.reason and "PERDURE_FORMAT" in status.reason
    upgrade_workers(harness)
    await run.resume()
    assert (await run.wait()).approvals[0].id != first and not paid
    await run.approve(by="cfo")
    assert ((await run.wait()).status, paid) == ("completed", [5])


async def test_unnamed_decisions_answer_the_new_request(harness):
    run, _ = await asked(harness, paying(paid := []))
    harness.deploy(paying(paid, approvers=["cfo", "ceo"], quorum=2))
    for name, accepted in [("intern", True), ("intern", False), ("cfo", True), ("ceo", True)]:
        assert (await run.approve(by=name)).accepted == accepted
        await run.wait()
    assert paid == [5]


async def test_an_earlier_vote_must_be_admitted_too_through_a_migration(harness):
    rule = LATE | {"approvers": ["cfo", "ceo"], "quorum": 2}
    run, _ = await asked(harness, paying(paid := [], escalate_to=["intern"], **rule))
    await run.approve(by="intern")
    harness.deploy(paying(paid, version=2, **rule))
    await run.approve(by="cfo")
    assert ((await run.wait()).status, paid) == ("waiting", [])


@pytest.mark.parametrize(
    ("old", "new", "edit"),
    [
        ({"approvers": ["cfo"]}, {}, None),
        ({"approvers": ["cfo", "intern"]}, {"approvers": ["cfo"]}, None),
        ({"editable": ["amount"], "quorum": 2}, {"editable": ["amount"]}, {"amount": 7}),
    ],
)
async def test_a_yes_that_it_admits_stands(harness, old, new, edit):
    run, _ = await asked(harness, paying(paid := [], **old))
    harness.deploy(paying(paid, **new))
    await run.approve(by="cfo", edit=edit)
    await run.wait()
    assert paid == [7 if edit else 5]


async def test_a_rejection_stands_even_behind_a_yes_that_is_set_aside(harness):
    run, _ = await asked(harness, paying([], editable=["amount"]))
    harness.deploy(paying([], approvers=["cfo"]))
    signal(harness, run, "approve", by="intern", edit={"amount": 9000})
    signal(harness, run, "reject", by="clerk")
    assert (await run.wait()).status == "rejected"


@pytest.mark.parametrize(("approvers", "kept"), [(["ceo"], False), (["cfo", "ceo"], True)])
async def test_a_migrate_job_brings_an_open_request_under_the_rule(harness, approvers, kept):
    run, first = await asked(harness, paying([], approvers=["cfo"]))
    harness.deploy(paying([], approvers=approvers))
    signal(
        harness, run, "migrate", version=1, fingerprint=machine_run(harness, run).graph.fingerprint
    )
    [request] = (await run.wait()).approvals
    assert (request.approvers, request.id == first) == (approvers, kept)


def each_paying(**rule):
    strategy = Strategy("each", Order)
    each = strategy.map("each", paying([], **rule), over=lambda _: [Order()] * 3)
    strategy.chain(START, each, END)
    return strategy


async def test_any_job_brings_the_other_open_requests_under_it(harness):
    run, first = await asked(harness, each_paying())
    harness.deploy(each_paying(approvers=["cfo"]))
    await run.approve(first, by="cfo")
    assert [each.approvers for each in (await run.wait()).approvals] == [["cfo"]] * 2


async def test_workers_that_disagree_do_not_keep_asking(harness):
    run, first = await asked(harness, each_paying())
    programs = [compile_strategy(each_paying(approvers=[name])) for name in "ab"]
    workers = [LocalWorker(harness._server, [each], harness._services) for each in programs]
    signal(harness, run, "approve", request=first, by="intern")
    execution = harness._server.latest[run.id]
    for _ in range(100):
        harness._server.work(execution)
        for activity in list(execution.activities.values())[:1]:
            workers.reverse()
            await workers[0].serve(activity)
    assert not (execution.activities or execution.arrived)


def test_only_a_manifest_of_format_2_holds_the_rule():
    rule = LATE | {"escalate_to": ["ceo"], "quorum": 2, "editable": ["amount"]}
    plain, strict = (compile_strategy(paying([], **each)) for each in ({}, rule))
    assert plain.manifest_in(1).to_json() == strict.manifest_in(1).to_json()
    assert plain.manifest.options != strict.manifest.options


def test_the_same_rule_is_about_who_decides_and_how():
    terms = Terms(question="?", approvers=["a", "b"], editable=["x"])
    assert terms.same_rule(Terms(question="!", approvers=["b", "a"], editable=["x"], notify=True))
    changes = {"approvers": None, "quorum": 2, "editable": [], "answer_schema": {"type": "string"}}
    for name, value in changes.items():
        assert not terms.same_rule(terms.model_copy(update={name: value})), name
    assert not terms.same_rule(
        terms.model_copy(update={"escalate_to": ["c"], "escalate_seconds": 1})
    )


@pytest.mark.parametrize(
    ("amount", "cancels", "fates"),
    [
        (
            9000,
            False,
            [
                ("ann", "request ID approved with an edit"),
                ("bob", "queued rejection of ID refused"),
            ],
        ),
        ("many", False, [("ann", "queued approval of ID refused"), ("bob", "request ID rejected")]),
        (
            9000,
            True,
            [("ann", "queued approval of ID refused"), ("bob", "queued rejection of ID refused")],
        ),
    ],
)
async def test_the_log_tells_of_each_queued_decision_and_its_fate(harness, amount, cancels, fates):
    run, request = await asked(harness, paying([], editable=["amount"]))
    signal(harness, run, "approve", by="ann", edit={"amount": amount})
    signal(harness, run, "reject", by="bob", comment="Fraud.")
    if cancels:
        signal(harness, run, "cancel")
    await run.wait()
    log = [entry for entry in await run.log() if entry.by]
    assert [(entry.by, entry.summary.replace(request, "ID")) for entry in log] == [
        ("ann", "approval of ID queued for a worker"),
        ("bob", "rejection of ID queued for a worker"),
        *fates,
    ]
    assert str(amount) in log[0].detail and "Fraud." in log[1].detail


@pytest.mark.parametrize("again", ["ann lee ", "Ann Lee", "ann  lee"])
@pytest.mark.parametrize("format", [1, 2])
async def test_another_spelling_of_a_name_is_not_another_person(harness, format, again):
    write_format(harness, format)
    run, _ = await asked(harness, paying(paid := [], quorum=2))
    await run.approve(by="ann lee")
    assert (await run.approve(by=again)).accepted == (format == 1)
    await run.wait()
    assert bool(paid) == (format == 1)
