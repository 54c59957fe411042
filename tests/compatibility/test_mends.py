"""Runs that the release began get today's mends. Only the model is faked, over real HTTP."""

import shutil

import pytest

from perdure.standin import StandIn, calls
from tests.compatibility.test_upgrade import HERE, PATIENT, released_python, sides  # noqa: F401

pytestmark = pytest.mark.slow


def script(request):
    return "Bought." if request.results else calls(("buy", {"purchase": {}}))


@pytest.fixture
def standin():
    with StandIn(script) as standin:
        yield standin


async def test_a_run_that_the_release_began(sides, bank, client, standin):  # noqa: F811
    old, new = sides
    for side, approvers in ((old, "intern"), (new, "cfo")):
        shutil.copy(HERE / "released/ordinary.py", side.folder)
        side.env |= standin.env | {"APPROVERS": approvers}
    early, late, undone = (client.run(old.id(name)) for name in ("early", "late", "undone"))
    paid, shipped = '{"payment": "m1"}', '{"parcel": "p1"}'

    async def on_the_release(run, command, *arguments):
        assert (await old.perdure(command, run.id, *arguments)).code == 0
        return await run.wait()

    worker = await old.worker("ordinary.py", *PATIENT)
    for run in (early, late, undone):
        given = '{"cents": 100, "due": "02/01/2026"}'
        await old.perdure("start", old.prefix, "--id", run.id, "--input", given)
        await run.wait()
    for message in (shipped, paid):
        await on_the_release(early, "send", message)
    for message in (paid, shipped):
        await on_the_release(late, "send", message)
    [request] = (await on_the_release(late, "approve", "--by", "intern")).approvals
    assert request.shown == {"purchase": {}}
    assert (await on_the_release(undone, "rollback", "--to", "hold")).status == "blocked"
    left = await early.state()
    await worker.stop()
    await new.worker("ordinary.py", *PATIENT)

    await early.approve(by="intern")
    assert (await early.wait()).approvals[0].approvers == ["cfo"]
    await early.approve(by="cfo")
    await early.wait()
    state = await early.state()
    assert (state["cents"], state["due"]) == (left["cents"], "02/01/2026")
    assert state["heard"] == ["m1", "p1"]

    await late.approve(request.id)
    [again] = (await late.wait()).approvals
    await late.approve(again.id)
    await late.result()
    assert [each["reference"] for each in bank.done("buy")] == [
        again.shown["purchase"]["reference"]
    ]

    await undone.cancel()
    await undone.wait()
    assert (await undone.rollback("hold")).outcome == "refused"
    assert len(bank.done("release")) == 1
