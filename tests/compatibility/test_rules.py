"""The machine still does with each recorded event just what the release that recorded it did."""

import json
from functools import cache

import pytest

from perdure_protocol import backoff, limits
from perdure_protocol.events import Archive
from perdure_workflows.machine import approvals, grants, walk
from perdure_workflows.machine.core import Machine
from tests.compatibility import tapes
from tests.compatibility.record import RELEASED


@cache
def recorded(folder, name):
    return tapes.load(folder / f"{name}.json.xz")


def replay(tape):
    machine = Machine(tape["id"])
    for number, (given, expected) in enumerate(tape["turns"]):
        [event] = Archive.model_validate({"format": 1, "events": [given]}).events
        _, written = tapes.play(machine, event)
        place = f"event {number} of {tape['name']}"
        assert [kind for kind, *_ in written] == [kind for kind, *_ in expected], place
        for now, then in zip(written, expected, strict=True):
            # The log is never stored whole, so its entries may come to say more.
            assert tapes.says_all_of(now[1], then[1]) if now[0] == "log" else now == then, place
    tape["run"].get("segment", {}).pop("published", None)  # It only spares a repeated summary.
    ended = json.loads(json.dumps(machine.run.to_json()))
    assert tapes.says_all_of(ended, tape["run"]), f"the end of {tape['name']}"


@pytest.mark.parametrize("folder", RELEASED, ids=lambda folder: folder.name)
@pytest.mark.parametrize(("name", "least"), [("schedules", 400), ("corner_cases", 25)])
def test_each_recorded_event_has_the_outcome_that_it_had(folder, name, least):
    assert len(recorded(folder, name)) >= least
    for tape in recorded(folder, name):
        replay(tape)


@pytest.mark.parametrize(
    ("module", "name", "changed"),
    [
        (backoff, "after_interruption_ms", lambda count: min(30_000, 50 << min(count, 12))),
        (limits, "HAND_BACKS", 13),
        (grants, "spend", lambda manifest, loc: None),
        pytest.param(
            approvals, "_objection", lambda request, decision: None, marks=pytest.mark.slow
        ),
        pytest.param(walk, "_fits_no_item", lambda effect, loc: False, marks=pytest.mark.slow),
        pytest.param(limits, "LOST_WORKERS", 6, marks=pytest.mark.slow),
        pytest.param(limits, "REMEMBERED_COMMANDS", 501, marks=pytest.mark.slow),
        pytest.param(limits, "HEAVY_JOBS_BYTES", 2 * limits.MB, marks=pytest.mark.slow),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_records_notice_a_changed_rule(monkeypatch, module, name, changed):
    monkeypatch.setattr(module, name, changed)
    with pytest.raises(AssertionError, match=r"^(event \d+|the end) of "):
        for file in ("corner_cases", "schedules"):
            for tape in recorded(RELEASED[0], file):
                replay(tape)
