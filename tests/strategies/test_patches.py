import copy
import random
import string

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from perdure_protocol.errors import InvalidValue
from perdure_protocol.patches import apply, diff, growth, merge, overlay, same
from perdure_store.states import StateCache, States

# Few distinct leaves and keys, so that two values often have much in common.
LEAVES = st.sampled_from(
    [None, True, False, 0, 1, 1.0, 0.0, -0.0, float("nan"), "", "a", "x" * 70, "x" * 80, "x" * 200]
)
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=6) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=20,
)
ALPHABETS = ["ab", 'a"\né😀', string.ascii_letters]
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


@st.composite
def edited_texts(draw):
    """A long text, perhaps repetitive, and the text after some edits."""
    rng, alphabet = random.Random(draw(st.integers())), draw(st.sampled_from(ALPHABETS))
    unit = "".join(rng.choices(alphabet, k=draw(st.sampled_from([1, 7, 300, 6000]))))
    new = old = (unit * (6000 // len(unit)))[: draw(st.integers(200, 6000))]
    edits = st.tuples(st.integers(0, 6000), st.integers(0, 300), st.text(alphabet, max_size=40))
    for at, count, text in draw(st.lists(edits, max_size=6)):
        new = new[:at] + text + new[at + count :]
    return old, new


@SEEDED
@given(edited_texts(), VALUES, VALUES)
def test_a_spliced_text_is_exact_and_is_measured(texts, old_rest, new_rest):
    old, new = {"a": [texts[0]], "b": old_rest}, {"a": [texts[1]], "b": new_rest}
    patch = diff(old, new, splice_text=True)
    assert to_json(apply(old, patch)) == to_json(new)
    assert abs(growth(old, patch) - (len(to_json(new)) - len(to_json(old)))) <= 10 * len(patch)
    assert len(to_json(patch)) <= len(to_json(diff(old, new)))


@SEEDED
@given(edited_texts())
def test_a_patch_that_may_meet_another_text_has_no_offsets(texts):
    old, new = texts
    assert all(kind != "splice" for kind, *_ in diff(old, new))


PROSE = "".join(random.Random(0).choices(string.ascii_lowercase + " ", k=1_000_000))
EDITS = {
    "insert": lambda text: text[:500_000] + "new" + text[500_000:],
    "delete": lambda text: text[:200_000] + text[700_001:],
    "replace": lambda text: text[:500_000] + "NEW" + text[500_010:],
    "prefix": lambda text: "new" + text,
    "both ends": lambda text: f"<{text}>",
    "window": lambda text: text[1_001:] + "new",
    "far apart": lambda text: "NEW".join(
        text[at : at + 199_990] for at in range(0, 10**6, 200_000)
    ),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize(
    "text", [PROSE, "a" * 10**6, "to be 😀 " * 125_000], ids=["any", "a", "be"]
)
def test_a_state_stores_only_the_edits_of_a_long_text(text, edit):
    states = States("run", None, StateCache(), None)
    base = states.save({"text": text}, None)
    states.discard()
    states.save({"text": edit(text)}, base)
    [change] = states.pending()
    assert apply({"text": text}, change["patch"]) == {"text": edit(text)}
    assert len(to_json(change)) < 500


def test_a_wholly_different_text_is_set():
    assert diff(PROSE, PROSE.upper(), splice_text=True) == [["set", [], PROSE.upper()]]


def test_branches_that_edit_one_text_in_different_places_are_refused():
    with pytest.raises(InvalidValue, match="both changed 'x'"):
        merge({"x": PROSE}, {name: {"x": EDITS[name](PROSE)} for name in ("insert", "prefix")})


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
