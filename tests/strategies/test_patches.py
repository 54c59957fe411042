import copy

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.patches import apply, diff, growth, merge, overlay, same

# Few distinct leaves and keys, so that two values often have much in common.
LEAVES = st.sampled_from(
    [None, True, False, 0, 1, 1.0, 0.0, -0.0, float("nan"), "", "a", "x" * 70, "x" * 80, "x" * 200]
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=20,
)
SEEDED = settings(
    derandomize=True,
    max_examples=300,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@SEEDED
@given(VALUES, VALUES)
def test_a_patch_gives_exactly_the_new_value_and_leaves_the_old_alone(old, new):
    before = to_json(old)
    assert to_json(apply(old, diff(old, new))) == to_json(new)
    assert to_json(old) == before


@SEEDED
@given(VALUES, VALUES)
def test_a_state_is_compared_and_measured_without_being_written_out(old, new):
    assert same(old, new) == (to_json(old) == to_json(new))
    patch = diff(old, new)
    assert abs(growth(old, patch) - (len(to_json(new)) - len(to_json(old)))) <= 10 * len(patch)


@SEEDED
@given(st.lists(st.integers(0, 3), max_size=8), st.lists(st.integers(0, 3), max_size=8))
def test_lists_with_repeated_items_are_patched_exactly(old, new):
    assert apply(old, diff(old, new)) == new


@SEEDED
@given(VALUES)
def test_an_unchanged_value_has_an_empty_patch(value):
    assert diff(value, copy.deepcopy(value)) == []


MESSAGES = [{"text": f"{n}" * 500} for n in range(50)]
NEW = {"text": "new"}


@pytest.mark.parametrize(
    "changed",
    [
        [*MESSAGES, NEW],
        [*MESSAGES[10:], NEW],
        [NEW, *MESSAGES[30:]],
        [NEW, *MESSAGES, NEW],
        [*MESSAGES[:-1], {"text": MESSAGES[-1]["text"] + " more"}],
        MESSAGES[:20],
    ],
    ids=["append", "window", "summary", "both ends", "longer text", "truncate"],
)
def test_a_patch_is_as_small_as_the_change_at_any_depth(changed):
    patch = diff({"a": {"b": [MESSAGES]}}, {"a": {"b": [changed]}})
    assert len(to_json(patch)) < 150


def test_branches_append_in_order_and_may_set_different_fields():
    base = {"found": [0], "a": None, "b": None, "done": False}
    merged = merge(
        base,
        {
            "first": base | {"found": [0, 1], "a": 1, "done": True},
            "second": base | {"found": [0, 1, 2], "b": 2, "done": True},
        },
    )
    assert merged == {"found": [0, 1, 1, 2], "a": 1, "b": 2, "done": True}


@pytest.mark.parametrize(
    ("one", "other"),
    [(1, 2), ([1, 2, 3], []), ([1, 9], [2]), (None, [1, 2, 3])],
)
def test_branches_that_disagree_are_refused_by_name(one, other):
    with pytest.raises(InvalidValue, match=r"'first' and 'second' both changed 'x"):
        merge({"x": [1, 2]}, {"first": {"x": one}, "second": {"x": other}})


def test_a_dotted_name_sets_a_value_inside_a_field():
    assert overlay({"a": [{"b": 1, "c": 2}]}, {"a.0.b": 5}) == {"a": [{"b": 5, "c": 2}]}
    with pytest.raises(InvalidValue, match=r"no field 'a\.7\.b'"):
        overlay({"a": []}, {"a.7.b": 5})
