"""A graph is the same under any pydantic and any release, and a real change to it is still seen.

As a program, it prints what it finds, so that it can be run under another pydantic.
"""

import json
import shutil
from datetime import datetime, timedelta
from decimal import Decimal
from enum import IntEnum, StrEnum
from typing import Annotated, Literal

import pydantic
import pytest
from pydantic import AwareDatetime, BaseModel, Field, create_model

from perdure import END, START, Message, Strategy
from perdure_protocol.manifest import Manifest
from perdure_protocol.normal_form import normalized, shape
from perdure_strategies.graph.compiler import compile_strategy
from perdure_workflows.versions import offline_check
from tests.compatibility import fields, pydantics, tapes
from tests.compatibility.pydantics import ALLOWED, LEAST, ROOT

RECORDED = {
    version: Manifest.model_validate(manifest)
    for version, manifest in tapes.load(
        ROOT / "tests/compatibility/format-1/manifests.json.xz"
    ).items()
}
# What a manifest of format 1 does not say cannot be seen to have changed.
UNRECORDED = {"2.12.0": [], "2.13.5": [], "2.14.4": ["price", "rate", "total"]}


def survey(*changes):
    program = compile_strategy(fields.strategy())
    changed = {name: compile_strategy(fields.strategy(name)) for name in changes}
    olds = RECORDED | {"today": program.manifest}
    next_version = compile_strategy(fields.strategy(version=2))
    return {
        "pydantic": pydantic.VERSION,
        "fingerprint": program.manifest.fingerprint,
        "fingerprint in format 1": program.manifest_in(1).fingerprint,
        "recognised": [name for name, old in olds.items() if program.matches(old)],
        "findings": [
            f.reason for old in olds.values() for f in offline_check.against(old, next_version)
        ],
        "unseen": {
            name: [field for field, each in changed.items() if each.matches(old)]
            for name, old in olds.items()
        },
    }


def assert_sound(found, unseen):
    assert found["fingerprint"] == compile_strategy(fields.strategy()).manifest.fingerprint
    assert found["recognised"] == [*RECORDED, "today"]
    assert found["findings"] == []
    assert found["unseen"] == unseen | {"today": []}
    # So a worker of the release, under the same pydantic, takes the graph for its own.
    minor = found["pydantic"].rpartition(".")[0]
    [released] = (old for version, old in RECORDED.items() if version.startswith(f"{minor}."))
    assert found["fingerprint in format 1"] == released.fingerprint


@pytest.mark.parametrize("every", [5, pytest.param(1, marks=pytest.mark.slow)])
def test_released_manifests_are_recognised_and_a_change_to_any_field_is_seen(every):
    assert len({old.fingerprint for old in RECORDED.values()}) > 1
    changed = {*[*fields.FIELDS][::every], *(name for each in UNRECORDED.values() for name in each)}
    assert_sound(survey(*filter(changed.__contains__, fields.FIELDS)), UNRECORDED)


@pytest.mark.slow
@pytest.mark.parametrize("end", ["oldest", "newest"])
def test_it_is_so_under_each_end_of_the_pydantics_that_we_allow(end, tmp_path):
    folder = pydantics.install(f"=={LEAST}" if end == "oldest" else ALLOWED, tmp_path)
    found = pydantics.python(folder, "-m", __name__, *fields.FIELDS)
    assert found["pydantic"].startswith(LEAST) == (end == "oldest")
    assert_sound(found, UNRECORDED)


@pytest.mark.slow
def test_validators_count_once_under_the_oldest_pydantic_that_we_allow(tmp_path):
    folder = pydantics.install(f"=={LEAST}", tmp_path)
    files = (
        "strategies/test_validators.py",
        "strategies/test_any_state.py",
        "agents/test_arguments.py",
    )
    tests = pydantics.run(folder, "-m", "pytest", "-q", *(ROOT / "tests" / file for file in files))
    assert tests.returncode == 0, tests.stdout


def test_a_field_added_to_our_own_models_or_widened_there_changes_no_graph(tmp_path):
    package = shutil.copytree(
        ROOT / "strategies/perdure_strategies", tmp_path / "perdure_strategies"
    )
    edited = 0
    for module in (package / "agents").glob("*.py"):
        source = module.read_text()
        edited += source.count("    __perdure__ =")
        added = "    reasoning: list[dict[str, int]] = []\n    __perdure__ ="
        source = source.replace("tool_call_id: str | None", "tool_call_id: str | int | None")
        module.write_text(source.replace("    __perdure__ =", added))
    assert edited == 6
    has_it = "from perdure import Message; print(int('reasoning' in Message.model_fields))"
    assert pydantics.python(tmp_path, "-c", has_it) == 1
    found = pydantics.python(tmp_path, "-m", __name__, "conversation", "scored")
    assert_sound(found, {version: [] for version in RECORDED})


def program_with(kind, **options):
    strategy = Strategy("one", create_model("State", field=(kind, Field(**options))))
    strategy.chain(START, strategy.sleep("nap", 1), END)
    return compile_strategy(strategy)


class Documented(BaseModel):
    """Prose."""

    b: str = Field("other", description="More prose.", json_schema_extra={"widget": "area"})
    a: int


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (create_model("Plain", a=(int, ...), b=(str, "")), Documented),
        (int | str | None, None | str | int),
        (Literal["a", "b"], StrEnum("Letter", ["b", "a"])),
        (IntEnum("Kind", {"A": 1, "B": 2}), IntEnum("Sort", {"B": 2, "A": 1})),
        (list[Message], list[create_model("Mine", __base__=Message)]),
        (Annotated[float, Field(ge=0)], Annotated[float, Field(ge=0.0)]),
    ],
)
def test_another_way_to_write_a_type_is_the_same_graph(before, after):
    assert program_with(before).manifest.fingerprint == program_with(after).manifest.fingerprint


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (dict[str, int], dict[int, int]),
        (Decimal, float | str),
        (datetime, AwareDatetime),
        tuple(Annotated[timedelta, Field(le=timedelta(days=days))] for days in (30, 14)),
        (IntEnum("Kind", {"CHARGE": 1, "REFUND": 2}), IntEnum("Kind", {"REFUND": 1, "CHARGE": 2})),
        (list[Message], list[create_model("Mine", __base__=Message, role=(Literal["user"], ...))]),
    ],
)
def test_a_change_that_pydantics_own_schema_hides_is_seen(before, after):
    assert not program_with(after).matches(program_with(before).manifest)


def like_a_plan(answer):
    types = {"done": list[str], "todo": list[str], "messages": list[Message], "answer": answer}
    return fields.model(**types)


def with_content(kind):
    return create_model("Mine", __base__=Message, content=(kind, ...))


@pytest.mark.parametrize("format", [1, 2])
@pytest.mark.parametrize(
    "kind",
    [like_a_plan, with_content, lambda kind: list[Message | fields.model(content=kind)]],
)
def test_a_users_field_is_not_taken_for_one_of_ours(kind, format):
    old, same, changed = (program_with(kind(each)) for each in (int, int, str))
    old = old.manifest_in(format).model_copy(update={"fingerprint": "another's"})
    assert same.matches(old) and not changed.matches(old)
    assert [each.kind for each in offline_check.against(old, changed)] == ["same_number", "state"]


def test_a_state_whose_schema_is_written_for_serialization_compiles():
    config = {"json_schema_mode_override": "serialization"}
    program = program_with(fields.model(config, amount=Decimal))
    assert program.matches(program.manifest_in(1).model_copy(update={"fingerprint": "another's"}))


def test_types_that_all_refer_to_each_other_are_told_apart_by_one_field():
    def web(last):
        refs = [{"$ref": f"#/$defs/{number}"} for number in range(40)]
        kinds = ["string"] * 39 + [last]
        properties = ({f"f{n}": {"type": t}, "next": {"anyOf": refs}} for n, t in enumerate(kinds))
        return refs[0] | {"$defs": {str(n): {"properties": p} for n, p in enumerate(properties)}}

    assert shape(normalized(web("string"))) != shape(normalized(web("integer")))


if __name__ == "__main__":
    import sys

    print(json.dumps(survey(*sys.argv[1:])))
