"""An effect that an ending run could not undo is never done again without a person's word."""

import pytest

from perdure import END, START, Fail, InvalidValue, Strategy
from tests.runs.helpers import Order


@pytest.fixture(autouse=True, params=[1, 2], ids="format{}".format)
def format(request, harness):
    harness._connection.format = harness._server.writes = request.param


def shop(calls, *, undo=True, lost=None, fails=False):
    """The first call named `lost` goes through, and then raises."""

    def function(name):
        def call(state):
            calls.append(name)
            if name == lost and calls.count(name) == 1:
                raise TimeoutError("no answer")

        return call

    def check(state):
        if fails:
            raise Fail("no stock")

    strategy = Strategy("shop", Order, undo_on_failure=True)
    strategy.effect(name="pay", undo=function("unpay") if undo else None)(function("pay"))
    strategy.node(check)
    strategy.chain(START, "pay", "check", strategy.approval("gate", question="Close?"), END)
    return strategy


async def started(harness, strategy):
    run = await harness.start(strategy, Order())
    await run.wait()
    return run


async def unwound(run):
    await run.cancel(undo=True)
    return await run.wait()


async def statuses(run):
    return [effect.status for effect in await run.effects()]


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"lost": "pay"}, "unknown"),
        ({"undo": False}, "left"),
        ({"undo": False, "fails": True}, "left"),
    ],
)
async def test_only_repeat_lets_it_be_done_again(harness, options, status):
    run = await started(harness, shop(calls := [], **options))
    assert "Not undone: pay" in (await unwound(run)).reason
    assert await statuses(run) == [status]
    assert [effect.node for effect in (await run.preview_rollback(0)).undecided] == ["pay"]
    assert "--repeat pay" in (await run.rollback(0)).reason
    with pytest.raises(InvalidValue, match="--repeat pay"):
        await run.fork(0, id="fork")
    assert calls == ["pay"]
    assert (await run.rollback(0, repeat=["pay"])).accepted
    await run.wait()
    assert calls == ["pay", "pay"]
    await unwound(run)  # The ruling on the first payment outlasts this.
    assert len((await run.preview_rollback(0)).undecided) == ("undo" in options)


async def test_it_can_be_kept_and_stays_kept_through_another_unwinding(harness):
    run = await started(harness, shop(calls := [], undo=False))
    await unwound(run)
    for keep in (["pay"], []):
        if not keep:
            await run.pause()
            assert (await run.rollback(0, keep=["pay"])).accepted
            await unwound(run)
        assert (await run.rollback(0, keep=keep)).accepted
        await run.resume()
        assert (await run.wait()).approvals
    assert (calls, await statuses(run)) == (["pay"], ["done"])


async def test_an_import_has_the_doubt(harness):
    run = await started(harness, shop([], lost="pay"))
    await unwound(run)
    assert await statuses(await harness.import_checkpoint(await run.export(), id="i")) == [
        "unknown"
    ]


async def test_a_preview_says_that_an_undone_effect_is_done_again(harness):
    run = await started(harness, shop(calls := []))
    await unwound(run)
    assert [(e.node, e.status) for e in (await run.preview_rollback(0)).again] == [
        ("pay", "undone")
    ]
    await run.rollback(0)
    await run.wait()
    assert calls == ["pay", "unpay", "pay"]
    assert [effect.status for effect in (await run.preview_rollback(0)).again] == ["done"]


async def test_an_unwinding_goes_by_the_undos_that_are_deployed(harness):
    run = await started(harness, shop(calls := []))
    harness.deploy(shop(calls, undo=False))
    status = await unwound(run)
    assert status.status == "canceled" and "Not undone: pay" in status.reason
    assert (calls, await statuses(run)) == (["pay"], ["left"])
    harness.deploy(shop(calls))
    await run.rollback(1)
    await unwound(run)
    assert (calls, await statuses(run)) == (["pay", "unpay"], ["undone"])


async def test_an_undo_that_was_added_runs(harness):
    run = await started(harness, shop(calls := [], undo=False))
    harness.deploy(shop(calls))
    await unwound(run)
    assert calls == ["pay", "unpay"]


async def test_a_rollback_past_a_removed_undo_needs_a_ruling(harness):
    run = await started(harness, shop(calls := []))
    harness.deploy(shop(calls, undo=False))
    assert "--keep pay" in (await run.rollback(0)).reason
    assert (await run.rollback(0, keep=["pay"])).accepted
    assert (await run.wait()).approvals
    assert (calls, await statuses(run)) == (["pay"], ["done"])


@pytest.mark.parametrize("done", [True, False])
async def test_resuming_an_import_does_not_repeat_an_undo_that_raised(harness, done):
    run = await started(harness, shop(calls := [], lost="unpay"))
    await unwound(run)
    copy = await harness.import_checkpoint(await run.export(), id="copy")
    await copy.resume()
    status = await copy.wait()
    assert "`perdure resolve copy --retry`" in status.reason and "resume" not in status.reason
    await copy.resume()
    await copy.wait()
    assert calls == ["pay", "unpay"]
    assert (await copy.resolve(done=done)).accepted
    assert (await copy.wait()).status == "canceled"
    assert (calls.count("unpay"), await statuses(copy)) == (1 if done else 2, ["undone"])
