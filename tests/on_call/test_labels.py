"""Labels, given at the start or derived from the state."""

import time
from enum import Enum
from uuid import UUID

import pytest

from perdure import END, START, DefinitionError, InvalidValue, Strategy
from perdure_protocol import limits
from tests.on_call.support import Job, ids, line, started


def count_up(job):
    job.number += 1


def waiting(labels, **options):
    strategy = Strategy("job", Job, labels=labels, **options)
    strategy.node(count_up)
    strategy.chain(START, count_up, strategy.approval("review", question="?"), END)
    return strategy


async def test_a_run_is_found_by_its_given_and_its_derived_labels(harness):
    strategy = waiting(lambda job: {"order": job.number})
    await started(harness, strategy, [1, 2], labels={"tenant": "acme", "order": "given"})
    await started(harness, strategy, [3], labels={"tenant": "Acme"})
    assert await ids(harness, labels={"tenant": "acme"}) == ["job-1", "job-2"]
    assert await ids(harness, labels={"tenant": "acme", "order": 3}) == ["job-2"]
    assert await ids(harness, labels={"order": 1}) == []
    assert (await harness.run("job-3").status()).labels == {"tenant": "Acme", "order": "4"}


async def test_a_run_that_no_worker_has_taken_is_found(harness):
    await harness.start("unserved", {}, id="early", labels={"tenant": "acme"})
    assert await ids(harness, labels={"tenant": "acme"}) == ["early"]


async def test_labels_follow_a_rollback_a_migration_a_fork_and_an_import(harness):
    [run] = await started(harness, waiting(lambda job: {"n": job.number}), [1], labels={"a": "b"})
    await run.pause()
    await run.rollback(0, set={"number": 7})
    assert (await run.wait()).labels == {"a": "b", "n": "7"}
    harness.deploy(newer := waiting(lambda job: {"twice": job.number * 2}, version=2))
    await harness.migrate(newer)
    fork = await run.fork((await run.status()).step, id="fork")
    copy = await harness.import_checkpoint(await run.export(), id="copy")
    for each in (run, fork, copy):
        assert (await each.wait()).labels == {"a": "b", "twice": "14"}
    harness.deploy(waiting(None, version=2))
    await run.resume()
    assert (await run.wait()).labels == {"a": "b"}


async def test_the_exit_from_a_block_changes_them_and_an_item_does_not(harness):
    outer = Strategy("outer", Job, labels=lambda job: {"n": job.number})

    def add_up(job, items):
        job.number = sum(item.number for item in items)

    items = outer.map("items", line(count_up), over=lambda job: [Job(number=4)] * 2, into=add_up)
    outer.chain(START, items, END)
    [run] = await started(harness, outer, [1])
    assert (await run.status()).labels == {"n": "10"}


async def test_a_child_starts_with_its_parents_labels(harness):
    child = line(count_up, name="child", labels=lambda job: {"own": job.number})
    parent = Strategy("parent", Job, labels=lambda job: {"order": job.number})
    parent.chain(START, parent.child("go", child, input=lambda job: Job()), END)
    [run] = await started(harness, parent, [5], labels={"tenant": "acme"})
    [id] = (await run.status()).children
    assert (await harness.run(id).status()).labels == {"tenant": "acme", "order": "5", "own": "1"}


@pytest.mark.parametrize(
    ("broken", "said"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: {"n": 1.5}, "'n' is a float"),
        (list, "a list"),
    ],
)
async def test_a_function_that_fails_stops_no_payment_and_says_so(harness, broken, said):
    strategy = Strategy("job", Job, labels=lambda j: broken() if j.number == 2 else {"n": j.number})
    paid = strategy.effect(name="pay")(count_up)
    strategy.node(name="last")(lambda job: count_up(job))
    strategy.chain(START, paid, strategy.approval("review", question="?"), "last", END)
    [run] = await started(harness, strategy, [1])
    status = await run.status()
    assert (status.status, status.labels) == ("waiting", {"n": "1"})
    assert said in status.warnings[0]
    await run.approve()
    status = await run.wait()
    assert (status.labels, status.warnings) == ({"n": "3"}, [])


async def test_values_are_compared_as_text(harness):
    tier = Enum("Tier", {"GOLD": "gold"})
    given = {"id": UUID(int=1), "tier": tier.GOLD, "vip": True, "none": None, "odd": "it's \\ =ü"}
    [run] = await started(harness, line(count_up), [1], labels=given)
    texts = {"id": str(UUID(int=1)), "tier": "gold", "vip": "true", "odd": "it's \\ =ü"}
    assert (await run.status()).labels == texts
    assert await ids(harness, labels=texts) == [run.id]


@pytest.mark.parametrize(
    ("labels", "said"),
    [
        ({"a b": "c"}, "is not a label's name"),
        ({"a": "x" * 256}, "at most 255"),
        ({"a": "two\nlines"}, "one line"),
        ({f"n{n}": n for n in range(17)}, "the limit is 16"),
        (["a"], "Labels are a dict"),
    ],
)
async def test_a_bad_label_is_refused(harness, labels, said):
    with pytest.raises(InvalidValue, match=said):
        await harness.start(line(count_up), {}, labels=labels)


async def test_an_empty_value_never_selects_every_run(harness):
    for wanted in ({"labels": {"tenant": None}}, {"labels": {"tenant": ""}}, {"strategy": ""}):
        with pytest.raises(InvalidValue):
            await harness.cancel_all(**wanted)


async def test_labels_must_be_a_function(harness):
    with pytest.raises(DefinitionError, match="labels= of 'job' must be a plain function"):
        harness.deploy(waiting({"tenant": "acme"}))


async def test_labels_that_hang_hold_up_no_effects_outcome(harness, monkeypatch):
    monkeypatch.setattr(limits, "LABELS_SECONDS", 0.05)

    def pay(job):
        job.text = "paid"

    def labels(job):
        while job.text:
            time.sleep(0.01)
        return {}

    [run] = await started(harness, line(pay, effects=["pay"], labels=labels), [1])
    status = await run.status()
    assert (status.status, status.warnings) == (
        "completed",
        ["Its labels= failed: It took over 0.05 s."],
    )
