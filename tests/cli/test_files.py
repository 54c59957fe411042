"""TARGETs and JSON files, as people really name and save them; and the graph of a strategy."""

import json
import re
from pathlib import Path

import pytest

from perdure import InvalidValue
from perdure.cli.inputs import read_json
from perdure.cli.targets import load_targets

APP = """
from pydantic import BaseModel
from perdure import END, START, Strategy

class State(BaseModel):
    city: str = "Tromsø"

inner = Strategy("inner", State)
inner.chain(START, inner.sleep("end", 1), END)

outer = Strategy("trip", State, version=VERSION)
each = outer.map("each", inner, over=lambda state: [state])
ask = outer.approval("ask", question="Go?")
outer.chain(START, ask, each, END)
outer.edge(ask, END, on="rejected")
outer.edge(each, ask, when=lambda state: not state.city)
"""
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]

pytestmark = pytest.mark.usefixtures("perdure")


def write(name, source=f"VERSION = 1{APP}", **options):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(source, **{"encoding": "utf-8"} | options)


@pytest.mark.parametrize(
    ("target", "name"),
    [
        ("trips.py", "trip"),
        ("trips", "trip"),
        ("trips.py:inner", "inner"),
        ("trips:outer", "trip"),
        ("trips.py:trip", "trip"),
    ],
)
def test_a_target_is_a_file_or_a_module_and_leaves_out_bodies(target, name):
    write("trips.py")
    assert [strategy.name for strategy in load_targets([target])] == [name]


def test_files_of_one_name_load_side_by_side_each_with_its_neighbours():
    for version in (1, 2):
        write(f"v{version}/app.py", f"from release import VERSION{APP}")
        write(f"v{version}/release.py", f"VERSION = {version}")
    loaded = load_targets(["v1/app.py", "v2/app.py", "v1/app.py"])
    assert [strategy.version for strategy in loaded] == [1, 2]


def test_a_file_in_a_package_may_import_relatively():
    write("trips/__init__.py", "VERSION = 3")
    write("trips/app.py", f"from . import VERSION{APP}")
    assert load_targets(["trips/app.py"])[0].version == 3


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_files_read_alike_however_they_were_saved(encoding):
    write("my trip.py", f"\n\nVERSION = 1{APP}\n", encoding=encoding, newline="\r\n")
    write("input.json", '\n{"city":\n\n"Tromsø"}\n\n', encoding=encoding, newline="\r\n")
    assert load_targets(["my trip.py"])[0].state().city == "Tromsø"
    assert read_json("@input.json", "--input") == {"city": "Tromsø"}


def test_a_file_that_is_too_large_or_in_a_guessed_encoding_is_refused():
    write("input.json", '"Tromsø"', encoding="cp1252")
    with pytest.raises(InvalidValue, match="Save it as UTF-8"):
        read_json("@input.json", "--input")
    write("input.json", " " * 2**20 + "1")
    with pytest.raises(InvalidValue, match="over the limit of 1 MB"):
        read_json("@input.json", "--input", most=2**20)


@pytest.mark.parametrize(
    ("target", "source", "cause"),
    [
        ("absent.py", "", "There is no file absent.py"),
        ("absent.module", "", "There is no module 'absent.module'"),
        ("app.py", "", "has no Strategy"),
        ("app.py", "def (", "SyntaxError"),
        ("app.py", "\nimport absent", r"No module named 'absent' \(.*app\.py, line 2\)"),
        ("app.py", "raise SystemExit(3)", "SystemExit"),
        ("app.py:other", f"VERSION = 1{APP}", "It has: inner, outer"),
        ("app.py", f"VERSION = 1{APP}more = Strategy('more', State)", "app.py:outer"),
        ("app.py", f"VERSION = 1{APP}outer.sleep('lost', 1)", "'lost'"),
    ],
    ids=lambda value: value[-20:],
)
async def test_a_bad_target_is_explained(perdure, target, source, cause):
    write("app.py", source)
    assert re.search(cause, await perdure.refusal("graph", target))


@pytest.mark.parametrize(
    "command",
    [
        "graph new.py",
        "manifest new.py",
        "check new.py --against old.py",
        "diff new.py --against old.py",
        "check new.py",
        "migrate new.py",
        "versions new.py",
    ],
)
async def test_what_a_target_prints_is_no_part_of_the_json(cli, command):
    for version, name in enumerate(("old.py", "new.py"), start=1):
        write(name, f"print('loading')\nVERSION = {version}{APP}")
    done = await cli(*command.split(), "--json")
    assert json.loads(done.out) and "loading" in done.err


async def test_the_graph_nests_blocks_and_labels_edges(perdure):
    write("app.py")
    assert (await perdure("graph", "app.py")).out.splitlines() == [
        "flowchart TD",
        '    n0_in(["START"])',
        '    subgraph n1 ["each (map)"]',
        '        n1_in(["START"])',
        '        n2("end (sleep)")',
        '        n1_out(["END"])',
        "        n1_in --> n2",
        "        n2 --> n1_out",
        "    end",
        '    n3{{"ask (approval)"}}',
        '    n0_out(["END"])',
        "    n0_in --> n3",
        "    n1 -->|else| n0_out",
        "    n1 -->|when| n3",
        "    n3 --> n1",
        "    n3 -.->|rejected| n0_out",
    ]
