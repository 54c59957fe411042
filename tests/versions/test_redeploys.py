"""A run waits for approval, its worker is killed, and a worker with another graph comes up."""

import pytest

from perdure import RunBlocked
from tests.versions.driving import reaches

FIRST = 's = refund(1, "lookup approve pay")'


@pytest.fixture
def park(client, project, source):
    async def park(*inputs, code=FIRST):
        worker = await project.worker(source(code))
        runs = [await client.start(project.name, each) for each in inputs]
        for run in runs:
            assert (await run.wait()).status == "waiting"
        worker.kill()
        return runs

    return park


async def test_a_renamed_approval_blocks_until_it_is_mapped_and_its_yes_then_counts(
    park, project, source, bank
):
    [run] = await park({})
    assert (await run.approve(by="ada")).accepted
    unmapped = await project.worker(source('s = refund(2, "lookup review pay")'))
    with pytest.raises(RunBlocked, match="stands at 'approve', and version 2 has no such node"):
        await run.result()
    assert bank.names() == ["lookup"]

    unmapped.kill()
    await project.worker(
        source("""
        s = refund(2, "lookup review pay")
        s.migration(from_version=1, nodes={"approve": "review"})
        """)
    )
    assert (await reaches(run, "completed")).version == 2
    assert bank.names() == ["lookup", "pay"]


async def test_a_check_inserted_before_the_approval_is_run_before_any_payment(
    park, project, source, bank
):
    honest, risky = await park({}, {"risky": True})
    await project.worker(
        source("""
        s = refund(2, "lookup fraud approve pay")
        s.migration(from_version=1, catch_up=["fraud"])
        """)
    )
    for run in (honest, risky):
        assert (await run.approve()).accepted
        await run.result()

    def did(run):
        return [call["name"] for call in bank.done() if call["run"] == run.id]

    assert (did(honest), did(risky)) == (["lookup", "fraud", "pay"], ["lookup", "fraud"])


async def test_a_renamed_field_with_a_default_never_pays_that_default(park, project, source, bank):
    [run] = await park({"amount": 12.5})
    await run.approve()
    unconverted = await project.worker(source('s = refund(2, "lookup approve pay", Cents)'))
    with pytest.raises(RunBlocked, match="field 'amount' holds a value"):
        await run.result()
    assert (await run.state())["amount"] == 12.5

    unconverted.kill()
    await project.worker(
        source("""
        s = refund(2, "lookup approve pay", Cents)
        s.migration(from_version=1)(to_cents)
        """)
    )
    await reaches(run, "completed")
    assert [call["state"]["amount_cents"] for call in bank.done("pay")] == [1250]


@pytest.mark.slow
async def test_a_yes_to_the_old_question_does_not_answer_the_new_one(park, project, source, bank):
    [run] = await park({})
    [old] = (await run.status()).approvals
    await run.approve(old.id)
    await project.worker(
        source("""
        s = refund(2, "lookup approve pay", question="Delete the account?")
        s.migration(from_version=1)(lambda old: old)
        """)
    )
    [new] = (await run.wait()).approvals
    assert (new.question, bank.done("pay")) == ("Delete the account?", [])
    assert not (await run.approve(old.id)).accepted
    assert (await run.approve(new.id)).accepted
    await run.result()
    assert len(bank.done("pay")) == 1


@pytest.mark.slow
async def test_deleting_a_node_that_the_run_has_passed_needs_no_migration(
    park, project, source, bank
):
    [run] = await park({})
    await project.worker(source('s = refund(2, "approve pay")'))
    await run.approve()
    await run.result()
    assert [(call["name"], call["version"]) for call in bank.done()] == [("lookup", 1), ("pay", 2)]


@pytest.mark.slow
async def test_a_change_in_a_nested_graph_alone_is_seen(park, project, source, bank):
    first = """
        inner = refund(1, "lookup approve pay", name="inner")
    """
    second = """
        inner = refund(2, "lookup fraud review pay", name="inner")
        inner.migration(from_version=1, nodes={"approve": "review"}, catch_up=["fraud"])
    """
    outer = """
        s = Strategy(os.environ["STRATEGY"], Dollars)
        s.chain(START, s.subgraph("inner", inner), END)
    """
    [run] = await park({}, code=first + outer)
    await project.worker(source(second + outer))
    await run.approve()
    await run.result()
    assert bank.names() == ["lookup", "fraud", "pay"]


@pytest.mark.slow
async def test_a_run_parked_on_version_1_wakes_on_version_3(park, project, source, bank):
    [run] = await park({})
    await project.worker(
        source("""
        s = refund(3, "lookup review pay", WithCurrency)
        s.migration(from_version=1, nodes={"approve": "review"})
        s.migration(from_version=2)(lambda old: {**old, "currency": "USD"})
        """)
    )
    await run.approve()
    assert (await run.result())["currency"] == "USD"
    assert [(call["name"], call["version"]) for call in bank.done()] == [("lookup", 1), ("pay", 3)]


@pytest.mark.slow
async def test_a_faulty_migration_blocks_its_own_run_alone_until_a_mended_one_is_deployed(
    park, project, source, bank
):
    *faulty, sound = await park(*({"order": o} for o in ("raises", "hangs", "invalid", "sound")))
    before = [await run.state() for run in faulty]
    broken = await project.worker(
        source("""
        import time

        s = refund(2, "lookup approve pay", Cents)

        @s.migration(from_version=1)
        def convert(old):
            new = to_cents(old)
            while new["order"] == "hangs":
                time.sleep(0.01)
            if new["order"] == "invalid":
                new["amount_cents"] = "plenty"
            return {}["raises"] if new["order"] == "raises" else new
        """),
        "--migration-timeout=2",
    )
    for run in (*faulty, sound):
        await run.approve()
    await sound.result()
    statuses = [await reaches(run, "blocked") for run in faulty]
    causes = ("raised KeyError", "did not finish in 2 s", "field 'amount_cents'")
    for status, cause in zip(statuses, causes, strict=True):
        assert cause in status.reason
        assert (status.version, status.at) == (1, ["approve"])
    assert [await run.state() for run in faulty] == before
    assert [call["run"] for call in bank.done("pay")] == [sound.id]

    broken.kill()
    await project.worker(
        source("""
        s = refund(2, "lookup approve pay", Cents)
        s.migration(from_version=1)(to_cents)
        """)
    )
    for run in faulty:
        await reaches(run, "completed")
    assert [call["state"]["amount_cents"] for call in bank.done("pay")] == [1250] * 4
