"""Worker processes of several graphs serve one queue, and some are killed."""

import asyncio
import random
import signal
from collections import Counter

import pytest

from tests.support.waiting import eventually
from tests.versions.driving import reaches


def migrations(log):
    return [entry.summary for entry in log if entry.kind == "migration"]


async def test_an_effect_whose_worker_died_is_not_repeated_by_another_version(
    client, project, source, bank
):
    old = await project.worker(source('s = refund(1, "lookup pay email")'))
    bank.hold("pay")
    run = await client.start(project.name, {})
    await eventually(lambda: bank.calls("pay"))
    [intended] = await run.effects()
    old.kill()
    await project.worker(
        source("""
        s = refund(2, "lookup send_money email")
        s.migration(from_version=1, nodes={"pay": "send_money"})
        """)
    )
    status = await reaches(run, "blocked")
    assert (status.version, status.at) == (2, ["send_money"])
    assert f"may or may not have happened (key {intended.key}" in status.reason

    await run.resolve(done=True)
    await run.result()
    assert bank.names() == ["lookup", "pay", "email"]


BRANCHES = """
class Totals(BaseModel):
    {field}: int = 0
    fee: int = 0

s = Strategy(os.environ["STRATEGY"], Totals, version={version})

@s.node
def price(state):
    bank.call("price", version={version})
    state.{field} = {price}

@s.receive(Dollars)
def fee(state, message):
    bank.call("fee", version={version})
    state.fee = 1

s.chain(START, s.parallel("both", price, fee), END)
"""


async def test_a_branch_on_an_old_worker_lands_before_its_sibling_moves_the_run(
    client, project, source, bank
):
    # With one slot, which `price` holds, the old worker cannot take the other branch.
    first = source(BRANCHES.format(version=1, field="dollars", price=12))
    second = source(
        BRANCHES.format(version=2, field="cents", price=0)
        + "s.migration(from_version=1)(lambda o: {'cents': o['dollars'] * 100, 'fee': o['fee']})"
    )
    bank.hold("price")
    old = await project.worker(first, "--max-concurrent-steps=1", "--graceful-timeout=120")
    run = await client.start(project.name, {})
    await eventually(lambda: bank.calls("price"))
    await project.worker(second)
    await run.send({})

    async def met_the_new_worker():
        return (await run._reader().view()).run.outdated

    await eventually(met_the_new_worker)
    assert ((await run.status()).version, bank.calls("fee")) == (1, [])

    old.signal(signal.SIGTERM)
    await eventually(lambda: "Stopping" in old.output)
    bank.release("price")
    assert await run.result() == {"cents": 1200, "fee": 1}
    assert [(call["name"], call["version"]) for call in bank.done()] == [("price", 1), ("fee", 2)]


TWINS = """
s = Strategy(os.environ["STRATEGY"], Dollars)

@s.receive(Dollars)
def listen(state, message):
    bank.call({last!r})

s.node(name={last!r})(lambda state: None)
s.chain(START, "listen", {last!r}, END)
s.edge("listen", "listen", when=lambda state: True)
"""


@pytest.mark.slow
async def test_two_graphs_under_one_number_send_no_run_back_and_forth(
    client, project, source, bank
):
    left, right = source(TWINS.format(last="left")), source(TWINS.format(last="right"))
    worker = await project.worker(left)
    run = await client.start(project.name, {})
    await run.wait()
    worker.kill()
    await project.worker(right)
    await run.send({})
    await eventually(lambda: bank.calls("right"))
    await run.wait()

    await project.worker(left)
    for _ in range(8):  # Each time the run has come to rest, either worker may get the next step.
        await run.send({})
        await reaches(run, "waiting")
    assert len(bank.calls()) == 9
    assert set(bank.names()) == {"right"}
    assert len(migrations(await run.log())) == 1


VERSIONS = [
    's = refund(1, "lookup approve score pay email", idempotent=True)',
    """
    s = refund(2, "lookup fraud review score pay email", idempotent=True)
    s.migration(from_version=1, nodes={"approve": "review"}, catch_up=["fraud"])
    """,
    """
    s = refund(3, "lookup fraud review score send_money email", Cents, idempotent=True)
    s.migration(from_version=1, nodes={"approve": "review"}, catch_up=["fraud"])
    s.migration(from_version=2, nodes={"pay": "send_money"})(to_cents)
    """,
]


@pytest.mark.parametrize(
    "count", [10, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])]
)
async def test_runs_at_mixed_positions_come_through_two_rolling_deploys_with_kills(
    client, project, source, bank, count
):
    first, second, third = map(source, VERSIONS)
    patience, few = 60 + 3 * count, asyncio.Semaphore(10)
    # Many steps are held open, and on a busy machine their heartbeats must not pass for deaths.
    options = f"--max-concurrent-steps={count}", f"--heartbeat-timeout={max(4, count / 8)}"

    async def each(runs, action):
        async def one(run):
            async with few:
                return await action(run)

        return await asyncio.gather(*map(one, runs))

    async def approve(run):
        assert (await reaches(run, "waiting", patience)).approvals
        assert (await run.approve()).outcome != "refused"

    async def start(number):
        return await client.start(project.name, {"amount": number, "order": f"A{number}"})

    async def arrived(name, runs):
        ids = {run.id for run in runs}
        async with asyncio.timeout(patience):
            while not ids <= {call["run"] for call in bank.calls(name)}:
                await asyncio.sleep(count / 200)  # The list of calls is long.

    # A fifth each: inside an effect, inside the node before it, inside the first node, and twice
    # at the approval. No worker of version 1 will finish the step that it is in.
    old = await project.worker(first, *options)
    numbers = list(range(1, count + 1))
    random.Random(count).shuffle(numbers)
    fifth = count // 5
    runs = await each(numbers[fifth:], start)
    paying, scoring, early, late = (runs[i * fifth : (i + 1) * fifth] for i in range(4))
    await each(runs, lambda run: reaches(run, "waiting", patience))
    for name, group in (("pay", paying), ("score", scoring)):
        bank.hold(name)
        await each(group, approve)
        await arrived(name, group)
    bank.hold("lookup")
    starting = await each(numbers[:fifth], start)
    await arrived("lookup", starting)

    middle = await project.worker(second, *options)
    await each(early, approve)  # These meet workers of both versions.
    await arrived("score", early)
    old.kill()
    bank.release("lookup")
    bank.release("score")
    await arrived("pay", scoring + early)  # Now inside the effect, on version 2.

    await project.worker(third, *options)
    await each(starting, approve)
    middle.kill()
    bank.release("pay")
    await each(late, approve)  # These go from 1 to 3 at once.

    runs += starting
    statuses = await each(runs, lambda run: reaches(run, "completed", patience))
    assert {status.version for status in statuses} == {3}
    calls = bank.calls()
    for run, number in zip(runs, numbers[fifth:] + numbers[:fifth], strict=True):
        own = [call for call in calls if call["run"] == run.id]
        done = Counter(call["name"] for call in own if call["done"])
        assert (done["pay"], done["email"]) == (1, 1)
        payments = [call for call in own if call["name"] == "pay"]
        assert payments[-1]["state"]["amount_cents"] == number * 100
        # Only a payment that version 1 had begun comes before the new check.
        assert (payments[0]["version"] == 1) == (run in paying)
        names = [call["name"] for call in own if call["version"] > 1]
        assert names.index("fraud") < names.index("pay")
