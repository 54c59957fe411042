"""Checkpoint and manifest files, after `jq` or JavaScript has read and written them."""

import json
import shutil
import subprocess
from enum import Enum
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from perdure import END, START, InvalidValue, Strategy
from perdure.cli.inputs import read_json_file
from perdure.testing import Harness
from perdure_protocol import checkpoint_file, manifest_file
from perdure_protocol.formats import FORMAT
from perdure_protocol.json_layout import layout_of, restored
from perdure_strategies.graph.compiler import compile_strategy
from tests.strategies.test_patches import SEEDED

STRINGIFY = "console.log(JSON.stringify(JSON.parse(require('fs').readFileSync(0))))"
WRITERS = [["jq", "."], ["jq", "-S", "."], ["jq", "-c", "."], ["node", "-e", STRINGIFY]]
NUMBERS = [9.0, 9, 0.0, -0.0, 0, 1e20, 10**20, 1e22, 10**23, 1.2345678901234567e20, 0.1, 1e-7]


class Rate(float, Enum):
    FULL = 1.0
    HALF = 0.5


class Price(BaseModel):
    rate: Rate = Rate.FULL
    dollars: float = 9.0
    anything: Any = None


def pricing():
    strategy = Strategy("pricing", Price)
    strategy.chain(START, strategy.approval("ok", question="Go on?", expires=60.0), END)
    return strategy


async def exported(state):
    async with Harness() as harness:
        run = await harness.start(pricing(), state)
        await run.wait()
        return await run.export()


async def imported(document):
    async with Harness(pricing()) as harness:
        return await (await harness.import_checkpoint(document, id="copy")).state()


def plain_writer(value):
    """Like `jq -S`, for a machine that has none: each number is a double, and keys are sorted."""

    def number(text):
        return int(double) if (double := float(text)).is_integer() and double < 1e17 else double

    return json.loads(json.dumps(value, sort_keys=True), parse_float=number, parse_int=number)


@pytest.fixture(params=[None, *WRITERS], ids=["plain", "jq", "jq -S", "jq -c", "node"])
def rewritten(request):
    if request.param is None:
        return plain_writer
    if not shutil.which(request.param[0]):
        pytest.skip(f"{request.param[0]} is not installed")
    return lambda value: json.loads(
        subprocess.check_output(request.param, input=json.dumps(value), text=True)
    )


@pytest.mark.parametrize("ballast", ["", "x" * 5_000], ids=["small", "large"])
async def test_a_checkpoint_comes_back_with_its_exact_numbers_and_order(rewritten, ballast):
    state = Price(anything={"z": NUMBERS, "10": None, "2": {"é": True, "a": 2.0}, "": ballast})
    document = await exported(state)
    assert json.dumps(await imported(rewritten(document))) == json.dumps(document["state"])


@pytest.mark.parametrize(
    "change",
    [{"dollars": 10}, {"dollars": 9.5}, {"dollars": "9"}, {"dollars": None}, {"anything": 1}],
    ids=str,
)
async def test_a_changed_value_is_still_refused(rewritten, change):
    document = rewritten(await exported(Price(anything=-0.0)))
    for damaged in ({"state": document["state"] | change}, {"layout": "f"}, {"more": "text"}):
        with pytest.raises(InvalidValue, match="altered"):
            await imported(document | damaged)


async def test_an_integer_that_a_writer_rounded_is_refused():
    with pytest.raises(InvalidValue, match="altered"):
        await imported(plain_writer(await exported(Price(anything=2**63 - 1))))


async def test_a_checkpoint_with_an_infinity_is_read_from_its_file():
    document = await exported(Price(dollars=float("inf")))
    for text in (json.dumps(document), json.dumps(document).replace("Infinity", "null")):
        Path("run.json").write_text(text)
        checkpoint = checkpoint_file.read(read_json_file("run.json", most=10**6), None)
        assert checkpoint.state == document["state"]


@pytest.mark.parametrize("format", [1, FORMAT])
def test_a_manifest_comes_back_as_it_was_written(rewritten, format):
    manifest = compile_strategy(pricing()).manifest_in(format)
    [read] = manifest_file.read(rewritten(manifest_file.write([manifest], format)), "old.json")
    assert json.dumps(read.to_json()) == json.dumps(manifest.to_json())


@SEEDED
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(-1e17) | st.text(),
        lambda inner: st.lists(inner) | st.dictionaries(st.text(max_size=2), inner),
        max_leaves=20,
    )
)
def test_a_layout_restores_any_value(value):
    assert json.dumps(restored(plain_writer(value), layout_of(value))) == json.dumps(value)
