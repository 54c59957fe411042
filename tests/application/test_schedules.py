"""Schedules in the harness: when they fire, what they refuse, and how their input migrates."""

import uuid
from datetime import UTC, datetime, timedelta

import pytest
from pydantic import BaseModel, Field

from perdure import END, START, Budget, InvalidValue, Strategy
from perdure.testing import Harness
from tests.application.reports import Report, in_cents, report, statuses

HOUR = timedelta(hours=1)


@pytest.fixture
async def harness():
    """Its clock stands a minute past noon on Friday 1 March 2080."""
    async with Harness() as made:
        await made.advance(datetime(2080, 3, 1, 12, 1, tzinfo=UTC) - made.now)
        yield made


async def test_each_firing_is_a_run_with_its_own_id_and_effect_keys(harness):
    strategy = report(keys=(keys := []))
    added = await harness.schedules.add(
        strategy, {}, id="daily", cron="0 9 * * mon-fri", timezone="Asia/Kolkata"
    )
    assert added.next_at == datetime(2080, 3, 4, 3, 30, tzinfo=UTC)
    await harness.advance(timedelta(days=4))
    assert await statuses(harness) == {
        "daily-2080-03-04T03:30:00Z": "completed",
        "daily-2080-03-05T03:30:00Z": "completed",
    }
    assert len(set(keys)) == len(keys) == 2
    [listed] = await harness.schedules.list()
    assert (listed.started, listed.last_run) == (2, "daily-2080-03-05T03:30:00Z")
    assert await harness.schedules.list(strategy="other") == []


@pytest.mark.parametrize(
    ("overlap", "before", "after", "skipped"),
    [
        ("skip", {13: "waiting"}, {}, 2),
        ("wait", {13: "waiting"}, {14: "waiting"}, 1),
        ("queue", {13: "waiting"}, {14: "waiting"}, 0),
        ("cancel", {13: "canceled", 14: "canceled", 15: "waiting"}, {}, 0),
        ("allow", {13: "waiting", 14: "waiting", 15: "waiting"}, {}, 0),
    ],
)
async def test_overlap_while_a_run_waits_for_a_person(harness, overlap, before, after, skipped):
    async def by_hour():
        return {int(id[13:15]): status for id, status in (await statuses(harness)).items()}

    await harness.schedules.add(report(), {"asks": True}, id="s", every=HOUR, overlap=overlap)
    await harness.advance(3 * HOUR)
    assert await by_hour() == before
    [listed] = await harness.schedules.list()
    await harness.run(listed.last_run).approve()
    await harness.advance()
    assert await by_hour() == before | {max(before): "completed"} | after
    assert listed.skipped == skipped


async def test_a_pause_is_not_made_up_for_and_outlasts_a_deploy(harness):
    await harness.schedules.add(strategy := report(), {}, id="s", every=HOUR)
    paused = await harness.schedules.pause("s")
    assert (paused.paused, paused.next_at) == (True, None)
    await harness.advance(2 * HOUR)
    assert (await harness.schedules.add(strategy, {}, id="s", every=HOUR)).paused
    assert (await harness.schedules.add(strategy, {}, id="s", cron="@hourly", replace=True)).paused
    await harness.schedules.resume("s")
    await harness.advance(HOUR)
    await harness.schedules.remove("s")
    await harness.advance(HOUR)
    assert list(await statuses(harness)) == ["s-2080-03-01T15:00:00Z"]
    for change in (harness.schedules.pause, harness.schedules.resume, harness.schedules.remove):
        with pytest.raises(InvalidValue, match="There is no schedule 's'"):
            await change("s")


async def test_a_budget_is_for_each_run(harness):
    await harness.schedules.add(report(), {}, id="s", every=HOUR, budget=Budget(tokens=7))
    await harness.advance(HOUR)
    assert (
        await harness._connection.reader("s-2080-03-01T13:00:00Z").view()
    ).run.budget.tokens == 7


@pytest.mark.parametrize(
    ("change", "what"),
    [
        ({"strategy": report("other")}, "strategy"),
        ({"input": {"dollars": 2}}, "input"),
        ({"cron": "0 10 * * *"}, "times"),
        ({"timezone": "Asia/Tokyo"}, "times"),
        ({"overlap": "wait"}, "overlap"),
        ({"budget": Budget(tokens=1)}, "budget"),
        ({"fairness_key": "acme"}, "priority or fairness key"),
    ],
)
async def test_another_definition_replaces_it_only_when_asked(harness, change, what):
    given = {"strategy": report(), "input": {}, "id": "s", "cron": "0 0 * * *"}
    first = await harness.schedules.add(**given)
    for same in ({}, {"strategy": "report"}, {"input": Report()}):
        assert await harness.schedules.add(**given | same) == first
    with pytest.raises(InvalidValue, match=f"differs in its {what}. .* --replace"):
        await harness.schedules.add(**given | change)
    assert await harness.schedules.list() == [first]
    replaced = await harness.schedules.add(**given | change, replace=True)
    assert await harness.schedules.add(**given | change) == replaced


async def test_a_budget_may_be_a_dict_each_time(harness):
    given = {"strategy": report(), "input": {}, "id": "s", "every": HOUR, "budget": {"tokens": 1}}
    assert await harness.schedules.add(**given) == await harness.schedules.add(**given)
    for wrong, cause in ({"budget": "x"}, "budget= takes"), ({"every": True}, "whole number"):
        with pytest.raises(InvalidValue, match=cause):
            await harness.schedules.add(**given | wrong)


async def test_a_random_default_does_not_make_it_another_definition(harness):
    class Batch(BaseModel):
        id: str = Field(default_factory=lambda: uuid.uuid4().hex)

    strategy = Strategy("batch", Batch)
    strategy.chain(START, strategy.sleep("nap", 1), END)
    first = await harness.schedules.add(strategy, {}, id="s", every=60)
    assert await harness.schedules.add(strategy, {}, id="s", every=60) == first


async def test_an_input_for_version_1_is_converted_for_as_long_as_the_schedule_holds_it(harness):
    async def needs():
        uses = (await harness.versions(third)).migrations
        return [(use.schedules, use.deletable) for use in uses]

    await harness.schedules.add(report(), {"dollars": 2.5}, id="s", every=HOUR)
    [finding] = (await harness.check(in_cents(since=2))).findings
    assert finding.level == "blocks" and "Each run of schedule s would be blocked" in finding.reason
    harness.deploy(third := in_cents())
    assert (await harness.check(third)).ok
    await harness.advance(HOUR)
    assert await harness.run("s-2080-03-01T13:00:00Z").result() == {"cents": 250}
    assert await needs() == [(["s"], False)] * 2
    with pytest.raises(InvalidValue, match="differs in its input"):
        await harness.schedules.add(third, {"cents": 3}, id="s", every=HOUR)
    await harness.schedules.add(third, {"cents": 250}, id="s", every=HOUR)
    assert await needs() == [([], True)] * 2


async def test_check_tries_an_input_that_was_given_with_only_a_name(harness):
    harness.deploy(strategy := report())
    await harness.schedules.add("report", {"dollars": 2}, id="s", every=HOUR)
    assert (await harness.check(strategy)).ok
    [finding] = (await harness.check(in_cents())).findings
    assert "would fail, as its input is not a valid InCents" in finding.reason


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"cron": "* * * *"}, "does not have five fields"),
        ({"cron": "0 0 9 * * *"}, "does not have five fields"),
        ({"cron": "60 * * * *"}, "'60' as its minute, which is 0 to 59"),
        ({"cron": "0 0 * * fry"}, "'fry' as its day of the week, .* sun to sat"),
        ({"cron": "0 0 L * *"}, "as its day of the month"),
        ({"cron": "0,,5 * * * *"}, "'' as its minute"),
        ({"cron": "٣ * * * *"}, "as its minute"),
        ({"cron": "0 22-2 * * *"}, "runs backwards"),
        ({"cron": "*/0 * * * *"}, "a step of 0"),
        ({"cron": "*/90 * * * *"}, "give an interval"),
        ({"cron": "0 0 30 feb *"}, "never fires"),
        ({"cron": "0 0 31 4,6 *"}, "never fires"),
        ({"cron": "0 0 13 * fri"}, "Unix cron would fire when either fits"),
        ({"cron": "CRON_TZ=UTC 0 0 * * *"}, "--timezone"),
        ({"cron": "0," * 100 + "0 * * * *"}, "at most 200 characters"),
        ({"timezone": "berlin"}, "Did you mean Europe/Berlin"),
        ({"timezone": "../etc/passwd"}, "no time zone"),
        ({"timezone": ""}, "no time zone"),
        ({"cron": None}, "either a cron line or an interval"),
        ({"every": 60}, "either a cron line or an interval"),
        ({"cron": None, "every": 60, "timezone": "UTC"}, "same in every time zone"),
        *(
            ({"cron": None, "every": every}, "whole number of seconds")
            for every in (0, -1, 0.5, 1.5, float("nan"), float("inf"), "60", 10**400)
        ),
        *(({"id": id}, "A schedule's id") for id in ("", "x" * 201, "a\nb", " a", "\ud800", None)),
        ({"overlap": "terminate"}, "one of skip, wait, queue, cancel, allow"),
        ({"priority": 9}, "A priority"),
        ({"input": {"dollars": "many"}}, "not a valid Report"),
        ({"input": {"pad": "x" * 256 * 1024}}, "at most 256 KB"),
        ({"strategy": "reprot"}, "No worker serves a strategy 'reprot'"),
        ({"strategy": ""}, "No worker serves"),
    ],
    ids=lambda value: ascii(value)[:30],
)
async def test_bad_input_is_refused_with_its_cause(harness, given, cause):
    with pytest.raises(InvalidValue, match=cause):
        await harness.schedules.add(
            **{"strategy": report(), "input": {}, "id": "s", "cron": "@daily"} | given
        )
    assert await harness.schedules.list() == []


@pytest.mark.parametrize(
    ("cron", "timezone", "warned"),
    [
        ("30 2 * * *", "America/New_York", ["2080-03-10", "once less"]),
        ("30 1 * * *", "America/New_York", ["2080-11-03", "once more"]),
        ("30 1 * * *", "Europe/Berlin", ["2080-10-27", "once more"]),
        ("30 4 * * *", "Europe/Berlin", []),
        ("30 2 * * mon", "Europe/Berlin", []),
        ("@hourly", "Europe/Berlin", []),
    ],
)
async def test_it_warns_of_a_time_that_the_clocks_skip_or_repeat(
    harness, caplog, cron, timezone, warned
):
    await harness.schedules.add(report(), {}, id="s", cron=cron, timezone=timezone)
    assert len(caplog.records) == bool(warned) and all(each in caplog.text for each in warned)
