"""A fold that leaves out what only Temporal is told reads the same run."""

import pytest

from perdure_protocol.events import Archive
from perdure_workflows.history.fold import Fold
from tests.compatibility.record import RELEASED
from tests.compatibility.test_rules import recorded


def read(run_id, events, *, silent):
    fold = Fold(run_id, events, silent=silent)
    fold.run.segment.timers, fold.run.segment.published = [], None
    return fold.log, fold.steps, fold.events, fold.run


def assert_same_if_silent(run_id, events):
    assert read(run_id, events, silent=True) == read(run_id, events, silent=False)


@pytest.mark.parametrize("every", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_a_silent_fold_of_recorded_events_has_the_same_log_and_run(every):
    for tape in recorded(RELEASED[0], "schedules")[::every]:
        given = {"format": 1, "events": [event for event, _ in tape["turns"]]}
        assert_same_if_silent(tape["id"], Archive.model_validate(given).events)
