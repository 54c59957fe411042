"""What a timeline keeps of the changes that it fetched from the store is bounded."""

from collections import Counter

import pytest

from perdure_protocol.values import Handle, StoredValue
from perdure_workflows.history import timeline, values
from perdure_workflows.history.fold import Fold

ROOM = 10_000


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(timeline, "_REMEMBERED_BYTES", ROOM)
    monkeypatch.setattr(values, "_REMEMBERED_VALUES", 0)


def stored(changes_by_ref):
    """Reads values from a run whose store has these, by address and name, and counts fetches."""
    fold, fetches = Fold("run"), Counter()
    for address, changes in changes_by_ref.items():
        fold.changes_by_ref |= dict.fromkeys(changes, (StoredValue(address=address),))

    async def unpack(address):
        fetches[address] += 1
        return [
            {"ref": ref, "patch": [["set", [], v]]} for ref, v in changes_by_ref[address].items()
        ]

    past = timeline.Timeline(fold, fetch=None, unpack=unpack)
    return lambda ref: past.value(Handle(ref=ref)), fetches


async def test_the_changes_used_longest_ago_are_let_go_and_fetched_again_when_needed():
    names = "abcdefgh"
    value, fetches = stored({name: {name: name * (ROOM // 4)} for name in names})
    for name in names:
        await value(name)
        await value("a")
    assert [await value(name) for name in "hb"] == [name * (ROOM // 4) for name in "hb"]
    assert fetches == Counter(names + "b")


async def test_a_snapshot_that_is_larger_than_the_bound_is_fetched_once_for_all_its_values():
    steps = {name: {name: "small"} for name in "xyz"}
    value, fetches = stored({"snapshot": {name: name * ROOM for name in "abc"}, **steps})
    for name in "axbycz":
        await value(name)
    assert fetches["snapshot"] == 1
