"""What two graphs alone can tell: manifest files, `check --against`, and `diff`."""

import copy
import json
import random
from collections import Counter
from typing import Literal

import pytest
from pydantic import BaseModel, Field, create_model

from perdure import InvalidValue
from perdure_protocol import manifest_file
from perdure_protocol.formats import FORMAT
from perdure_protocol.normal_form import normalized
from perdure_strategies.graph.compiler import compile_strategy
from perdure_strategies.migration import draft, field_diff, graph_diff
from perdure_strategies.migration.chain import Chain, Unmovable
from perdure_workflows.versions.offline_check import check
from tests.versions.building import Cents, Order, each, shared, to_cents
from tests.versions.driving import finished, moved, parked, refusal
from tests.versions.shapes import Case


def filed(strategy):
    return json.loads(
        json.dumps(manifest_file.write([compile_strategy(strategy).manifest], FORMAT))
    )


def findings(old, new):
    report = check([compile_strategy(new)], manifest_file.read(filed(old), "old.json"))
    return [(finding.kind, finding.level, finding.at) for finding in report.findings]


def compared(old, new):
    manifest = compile_strategy(old).manifest
    chain = Chain(manifest.versions, compile_strategy(new))
    found = graph_diff.compare(manifest, chain)
    return found, draft.draft(manifest, chain, found)


def test_every_position_of_the_old_graph_is_tried(world):
    old = world.graph(1, "lookup", each("all", world.graph(1, "ask?", "pay!", name="item")), "note")
    new = world.graph(2, each("all", world.graph(1, "ask?", "fraud", "pay!", name="item")), "note")
    assert [at for _, _, at in findings(old, new)] == [["lookup"], ["all/pay", "all/END"], ["note"]]
    new.migration(from_version=1, nodes={"lookup": "all"}, catch_up=["all/fraud"], skip=["all"])
    assert findings(old, new) == []


def test_what_depends_on_a_state_is_noted_and_not_held_against_the_deploy(world):
    new = world.graph(2, "review?", state=Cents)
    assert ("state", "blocks", []) in findings(world.graph(1, "review?"), new)
    new.migration(from_version=1, nodes={"ask": lambda old: "review"})(to_cents)
    assert findings(world.graph(1, "ask?"), new) == [
        ("position", "note", ["ask"]),
        ("state", "note", []),
    ]


def test_an_older_graph_or_another_strategy_does_not_pass(world):
    assert findings(world.graph(2, "ask?"), world.graph(1, "ask?")) == [("position", "blocks", [])]
    with pytest.raises(InvalidValue, match="must keep its name"):
        findings(world.graph(1, "ask?"), world.graph(2, "ask?", name="other"))


class Tree(BaseModel):
    label: str
    children: list["Tree"] = []


class Shrub(BaseModel):
    children: list["Shrub"] = []


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (int, float, [("retyped", "x", True)]),
        (float, int, [("retyped", "x", False)]),
        (str, str | None, [("retyped", "x", True)]),
        (Literal["a"], Literal["a", "b"], [("retyped", "x", True)]),
        (Literal["a", "b"], Literal["a"], [("retyped", "x", False)]),
        (int, (int, Field(gt=0)), [("retyped", "x", False)]),
        (dict[str, list[Tree]], dict[str, list[Shrub]], [("removed", "x{}[].label", False)]),
        (Shrub | None, Tree | None, [("added", "x.label", False)]),
        (Tree, Tree, []),
    ],
)
def test_two_schemas_tell_whether_old_values_fit(old, new, expected):
    schemas = (normalized(create_model("State", x=kind).model_json_schema()) for kind in (old, new))
    assert [
        (each.change, each.name, each.fits) for each in field_diff.compare(*schemas)
    ] == expected


@pytest.mark.parametrize(
    "damage, cause",
    [
        (lambda d: d.update(kind="perdure.checkpoint"), "is not a manifest"),
        (lambda d: d.update(schema_version=99), "Upgrade Perdure"),
        (lambda d: d.update(schema_version=True), "no valid schema_version"),
        (lambda d: d["strategies"][0].pop("nodes"), "field 'strategies.0.nodes'"),
        (lambda d: d["strategies"][0]["nodes"].pop("pay"), "an edge leads to 'pay'"),
    ],
)
def test_a_file_that_is_no_sound_manifest_is_refused_with_the_cause(world, damage, cause):
    damage(document := filed(world.graph(1, "ask?", "pay!")))
    with pytest.raises(InvalidValue, match=cause):
        manifest_file.read(document, "old.json")


def test_no_damage_to_a_manifest_gives_a_traceback():
    def places(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    junk = [None, 0, "", "END", "map", "parallel", "subgraph", "node", [], {}, [{"to": "END"}]]
    outcomes = Counter()
    for seed in range(6):
        case, rng = Case(seed), random.Random(seed)
        sound, program = filed(case.first()), compile_strategy(case.second())
        for _ in range(40):
            holder, key = rng.choice(list(places(document := copy.deepcopy(sound))))
            if rng.random() < 0.3:
                del holder[key]
            else:
                holder[key] = rng.choice(junk)
            try:
                for old in manifest_file.read(document, "old.json"):
                    check([program], [old])
                    chain = Chain(old.versions, program)
                    draft.draft(old, chain, graph_diff.compare(old, chain))
            except (InvalidValue, Unmovable):
                outcomes["refused"] += 1
            else:
                outcomes["checked"] += 1
    assert min(outcomes["refused"], outcomes["checked"]) >= 40, outcomes


def test_likely_renames_are_found_by_spelling_place_and_kind(world):
    body = world.graph(1, "a", "b", name="w")
    old = world.graph(1, "lookup", "approve?", "log", "pay!", shared("wrap_up", body))
    new = world.graph(2, "look_up", "fraud", "review?", "pay!", shared("finish", body))
    found, _ = compared(old, new)
    assert found.renamed == {"lookup": "look_up", "approve": "review", "wrap_up": "finish"}
    assert (found.added, found.removed) == (["fraud"], ["log"])


async def test_the_drafted_migration_moves_a_run(harness, world):
    class Line(BaseModel):
        price: int

    class Priced(BaseModel):
        unit_price: int

    was = create_model("Old", __base__=Order, lines=list[Line])
    now = create_model("New", __base__=Order, lines=list[Priced])
    old = world.graph(1, "approve?", "pay!", state=was)
    run = await parked(harness, old, {"lines": [{"price": 3}]})
    body = world.graph(1, "pay!", name="sub", state=now)
    new = world.graph(3, "fraud", "review?", shared("sub", body), state=now)
    exec(compared(old, new)[1], {"order": new})
    assert (compared(old, new)[1], {level for _, level, _ in findings(old, new)}) == ("", {"note"})
    await moved(harness, new)
    final = await finished(run)
    assert (final["trail"], final["lines"]) == (["fraud", "pay"], [{"unit_price": 3}])


async def test_a_draft_does_not_guess_a_conversion(harness, world):
    old = world.graph(1, "ask?", state=create_model("Old", amount=(float, 5.0)))
    new = world.graph(2, "ask?", state=create_model("New", amount_cents=(int, 0)))
    await parked(harness, old)
    exec(compared(old, new)[1], {"order": new})
    assert "convert amount from number to integer" in await refusal(harness, new)


def test_a_name_in_a_file_stays_a_name_in_the_draft(world):
    name = 'ask": 1}); raise SystemExit\n#'
    text = json.dumps(filed(world.graph(1, "ask?"))).replace('"ask"', json.dumps(name))
    [old], new = manifest_file.read(json.loads(text), "old.json"), world.graph(2, "review?")
    chain = Chain(old.versions, compile_strategy(new))
    exec(draft.draft(old, chain, graph_diff.compare(old, chain)), {"order": new})
    assert new._migrations[0].nodes == {name: "review"}
