"""The machine's rules about formats, and the fold's check of a history against them."""

import pytest
from pydantic import BaseModel, field_validator

from perdure import END, START, Strategy, Unavailable
from perdure.testing import Harness
from perdure_protocol import format1_manifests, jobs, limits, sizes, wire
from perdure_protocol.events import Archive
from perdure_protocol.formats import FORMAT
from perdure_workflows.machine import summary, walk
from perdure_workflows.machine.core import Machine
from perdure_workflows.machine.outputs import Schedule
from tests.compatibility import tapes
from tests.compatibility.record import RELEASED


class Order(BaseModel):
    notes: list[str] = []


def shop(paid, version=1, state=Order):
    strategy = Strategy("shop", state, version=version)
    strategy.node(name="look")(lambda state: state.notes.append("looked"))
    strategy.effect(name="pay")(lambda state, ctx: paid.append(ctx.key))
    gates = [strategy.approval(name, question="On?") for name in ("review", "close")]
    strategy.chain(START, "look", gates[0], "pay", gates[1], END)
    return strategy


@pytest.fixture
async def harness():
    async with Harness() as harness:
        yield harness


async def waiting(harness, strategy, format=FORMAT):
    harness._connection.format = harness._server.writes = format
    run = await harness.start(strategy, Order(), id="run")
    await run.wait()
    return run


def signal(harness, name, body):
    harness._server.latest["run"].signal(name, [wire.encode(body).payload])


@pytest.mark.parametrize(
    ("format", "written", "refusal"),
    [
        (2, {}, None),
        (2, {"format": 1}, None),
        (2, {"format": 2}, None),
        (2, {"format": 3}, "takes no command of format 3"),
        (2, {"format": "2"}, "takes no command of format 2"),
        (1, {}, None),
        (1, {"format": 2}, "malformed"),
    ],
)
async def test_a_command_of_a_later_format_than_its_run_is_refused(
    harness, format, written, refusal
):
    run = await waiting(harness, shop(paid := []), format)
    signal(harness, "approve", written)
    await run.wait()
    refused = [entry.detail for entry in await run.log() if entry.summary == "approve refused"]
    assert (len(paid), len(refused)) == ((0, 1) if refusal else (1, 0))
    assert all(refusal in detail for detail in refused)


async def test_an_upgrade_waits_for_the_jobs_in_flight_and_holds_back_the_rest(harness):
    strategy = Strategy("shop", Order)
    for name in "abc":
        strategy.node(name=name)(lambda state, name=name: state.notes.append(name))
    strategy.chain(START, strategy.approval("review", question="On?"), "c", END)
    both = strategy.parallel("both", "a", "b")
    strategy.edge("c", both, when=lambda state: True)
    strategy.edge(both, END)
    run = await waiting(harness, strategy, 1)
    await run.approve()
    execution = harness._server.latest["run"]
    while len(execution.activities) < 2:
        await harness._move()
    harness._server.writes = FORMAT
    await run.result()
    log = [(entry.kind, entry.node) for entry in await run.log()]
    assert log[-5:-1] == [
        ("step", "both/a"),
        ("step", "both/b"),
        ("upgrade", None),
        ("step", "both"),
    ]


async def test_a_verdict_that_an_upgrade_would_change_is_pending_until_a_worker_comes(harness):
    """A resume starts an effect, which a rollback behind it has not seen. An upgrade delays it."""
    strategy = Strategy("shop", Order, max_steps=1)
    strategy.node(name="look")(lambda state: None)
    strategy.effect(name="pay")(lambda state: None)
    strategy.chain(START, "look", "pay", END)
    run = await waiting(harness, strategy, 1)
    signal(harness, "resume", {"id": "first"})
    signal(harness, "rollback", {"id": "second", "to": 0, "intents": 0})
    view = await run._reader().view()
    assert [view.verdict(id).outcome for id in ("first", "second")] == ["accepted", "pending"]


async def test_a_resolved_effect_is_recorded_after_the_upgrade(harness):
    strategy, keys = Strategy("shop", Order), []

    @strategy.effect
    def pay(state, ctx):
        keys.append(ctx.key)
        raise TimeoutError

    strategy.chain(START, pay, END)
    run = await waiting(harness, strategy, 1)
    harness._server.writes = FORMAT
    await run.resolve(done=True)
    await run.result()
    kinds = [entry.kind for entry in await run.log()]
    assert (kinds.index("upgrade") < kinds.index("step"), len(keys)) == (True, 1)


async def test_a_run_that_ends_while_it_drains_is_upgraded_first(harness):
    """Only the upgrade's report tells an older client that the history is not for it to read."""
    run = await waiting(harness, shop([]), 1)
    harness._server.writes = FORMAT
    await run.cancel()
    assert (await run.wait()).status == "canceled"
    assert [entry.kind for entry in await run.log()][-3:] == ["upgrade", "request", "end"]


async def test_a_run_counts_as_upgraded_once_no_older_worker_can_replay_it(harness):
    strategy = shop([])
    harness._connection.format = harness._server.writes = 1
    run = await harness.start(strategy, Order(), id="run", pinned=True)
    await run.wait()
    harness.deploy(shop([], version=2))
    await run.approve()
    assert (await run.wait()).status == "blocked"

    harness._server.writes, execution = FORMAT, harness._server.latest["run"]
    await run.pause()
    harness._server.work(execution)
    assert (execution.summary.format, execution.machine.run.format) == (2, 1)
    await harness.advance()
    assert execution.machine.run.format == 2


async def test_a_run_does_not_go_back_to_a_graph_that_it_left_under_another_name(
    harness, monkeypatch
):
    """Another pydantic gave the release's fingerprints, so a new worker knows neither."""
    written = format1_manifests.written
    first, second = shop([]), shop([])
    second.edge("pay", END, when=lambda state: False)
    with monkeypatch.context() as released:
        released.setattr(format1_manifests, "written", lambda *given: renamed(written(*given)))
        run = await waiting(harness, first, 1)
        harness.deploy(second)
        await run.approve()
        assert (await run.wait()).at == ["close"]
    harness.deploy(first := shop([]))
    assert [each.verdict for each in (await harness.check(first)).runs] == ["blocked"]
    await run.approve()
    assert "a later graph, also numbered 1" in (await run.wait()).reason


@pytest.mark.parametrize("format", [1, FORMAT])
async def test_check_tries_the_state_of_a_run_whose_graph_is_the_same(harness, format):
    def checked(allowed):
        class Checked(Order):
            @field_validator("notes")
            @classmethod
            def known(cls, notes):
                assert {*notes} <= allowed, "an unknown note"
                return notes

        return shop([], state=Checked)

    run = await waiting(harness, shop([]), format)
    assert (await harness.check(checked({"looked"}))).runs[0].verdict == "current"
    report = await harness.check(stricter := checked(set()))
    [warning] = report.findings
    assert report.ok and "an unknown note" in warning.reason
    harness.deploy(stricter)
    await run.approve()
    assert (await run.wait()).status != "blocked"  # Its notes do not change again.


def renamed(manifest):
    return manifest.named(manifest.fingerprint[::-1])


def recorded_jobs():
    for name in ("schedules", "corner_cases"):
        for tape in tapes.load(RELEASED[0] / f"{name}.json.xz"):
            machine = Machine(tape["id"])
            for event in Archive(format=1, events=[given for given, _ in tape["turns"]]).events:
                yield from (each for each in machine.handle(event) if isinstance(each, Schedule))


def test_a_job_counts_as_no_less_than_its_bytes_and_not_far_more():
    tasks = set()
    for output in recorded_jobs():
        tasks.add(output.job.task.tag)
        assert len(output.data) <= sizes.of(output.job) <= 3 * len(output.data) + 1_000
    assert len(tasks) == 16


async def test_a_field_added_to_every_job_moves_no_continue_as_new(monkeypatch):
    async def lengths():
        strategy = Strategy("shop", Order)
        strategy.node(name="note")(lambda state: state.notes.append("x"))
        strategy.chain(START, "note", "note")
        strategy.edge("note", END, when=lambda state: len(state.notes) == 40)
        async with Harness() as harness:
            await (await harness.start(strategy, Order())).result()
            return [each.machine.run.step for each in harness._server.executions.values()]

    monkeypatch.setattr(limits, "SEGMENT_BYTES", 15_000)
    before = await lengths()
    to_json = jobs.Job.to_json
    monkeypatch.setattr(jobs.Job, "to_json", lambda job: to_json(job) | {"trace": "x" * 1_000})
    assert len(before) > 2 and await lengths() == before


def another_key(monkeypatch):
    monkeypatch.setattr(walk, "digest", lambda *parts: "another")


def no_job(monkeypatch):
    monkeypatch.setattr(walk.Walk, "approval", lambda *_: None)


def another_job(monkeypatch):
    monkeypatch.setattr(walk.Walk, "approval", lambda *_: jobs.EndSleep())


def a_job_more(monkeypatch):
    monkeypatch.setattr(walk.Walk, "approval", lambda *_: jobs.Ask())


def another_status(monkeypatch):
    sound = summary.status_of

    def renamed(run):
        return ("paused", None) if sound(run)[0] == "waiting" else sound(run)

    monkeypatch.setattr(summary, "status_of", renamed)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (another_key, "job 2, 'look', where .* give 'look', with another key"),
        (no_job, "job 3, 'review:ask', where .* give no such job"),
        (another_job, "job 3, 'review:ask', where .* give 'review:wake'"),
        (a_job_more, "has no job, where .* give job 4, 'review:ask'"),
        (another_status, "the status 'waiting', where .* give the status 'paused'"),
    ],
)
async def test_a_reader_whose_rules_differ_stops_and_says_where(
    harness, monkeypatch, change, complaint
):
    run = await waiting(harness, shop([]))
    change(monkeypatch)
    reader = run._reader()
    for _ in range(2):  # Reading on gets no further.
        with pytest.raises(Unavailable, match=f"Run run cannot be read: after event .*{complaint}"):
            await reader.view()
    [checked] = (await harness.check(shop([]))).runs
    assert checked.verdict == "blocked"
