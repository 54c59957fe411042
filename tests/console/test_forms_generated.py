"""Properties of forms, over generated models. A failure names its seed."""

# ruff: noqa: F811

import json
from random import Random

import pytest
from pydantic import TypeAdapter

from tests.console.forms_models import Types, exactly
from tests.console.forms_page import schema_of, stage  # noqa: F401

pytestmark = [
    pytest.mark.browser,
    pytest.mark.filterwarnings("ignore::pydantic.json_schema.PydanticJsonSchemaWarning"),
    pytest.mark.parametrize(
        "seeds",
        [
            pytest.param(range(24), id="few"),
            pytest.param(range(24, 200), id="many", marks=pytest.mark.slow),
        ],
    ),
]

MISFITS = [None, True, "a\r\nb\rc\n", "NaN", " 1,5 ", "2030-02-30", 10**40, 1.0, [], [[1]], {}]
MISFITS += [{"__proto__": {"x": 1}}, "2030-01-01T00:00:00.123456789+0200", "\0", "\ud800"]


class Case:
    """Even seeds have a state's schema, and odd seeds have a message's."""

    def __init__(self, seed, *, any_root=False):
        types = Types(seed)
        self.type = types.any_type(3) if any_root and seed % 3 == 0 else types.model(3)
        self.adapter = TypeAdapter(self.type.annotation)
        self.schema = json.dumps(schema_of(self.type.annotation, plain=seed % 2 == 1))

    def stored(self):
        return self.adapter.dump_json(self.type.draw()[0]).decode()

    def loaded(self, text):
        return exactly(self.adapter.validate_json(text))


def as_written(text):
    return json.loads(
        text, parse_int=lambda digits: (digits,), parse_float=lambda digits: (digits,)
    )


def damaged(value, random):
    """The value with some parts of the wrong type, some keys gone, and some keys made up."""
    if isinstance(value, dict):
        kept = {key: part for key, part in value.items() if random.random() > 0.15}
        extra = {"stray": 1} if random.random() < 0.2 else {}
        return {key: misfit(part, random) for key, part in (kept | extra).items()}
    return [misfit(item, random) for item in value] if isinstance(value, list) else value


def misfit(value, random):
    return random.choice(MISFITS) if random.random() < 0.25 else damaged(value, random)


async def test_a_new_form_that_is_filled_in_gives_the_wanted_value(stage, seeds):
    for seed in seeds:
        case = Case(seed, any_root=True)
        wanted, plan = case.type.draw()
        got = await stage.call("filled", case.schema, None, json.dumps(plan))
        assert None not in got["reads"], (seed, got)
        for read in got["reads"]:
            assert case.loaded(read) == exactly(wanted), seed


async def test_the_edits_of_a_form_turn_the_old_value_into_the_wanted_one(stage, seeds):
    for seed in seeds:
        case = Case(seed)
        old = case.stored()
        wanted, plan = case.type.draw()
        got = await stage.call("filled", case.schema, old, json.dumps(plan))
        assert None not in got["reads"], (seed, got)
        edited = json.dumps(json.loads(old) | json.loads(got["edits"]))
        assert case.loaded(edited) == case.loaded(got["reads"][-1]), seed
        assert case.adapter.validate_json(edited) == wanted, seed


async def test_an_untouched_form_changes_nothing_even_if_its_value_does_not_fit(stage, seeds):
    for seed in seeds:
        case = Case(seed)
        sound = case.stored()
        for text in (sound, json.dumps(damaged(json.loads(sound), Random(seed)))):
            got = await stage.call("untouched", case.schema, text)
            assert (got["edits"], got["changes"]) == ("{}", "[]"), seed
            assert list(map(as_written, got["reads"])) == [as_written(text)] * 4, seed


async def test_a_valid_value_can_be_typed_as_json(stage, seeds):
    for seed in seeds:
        case = Case(seed, any_root=True)
        text = case.stored()
        got = await stage.call("pasted", case.schema, None, text)
        assert got["errors"] == {}, seed
        assert case.loaded(got["read"]) == case.loaded(text), seed
