"""The blocking classes follow the async ones, and keep their types."""

import inspect
import subprocess
import sys
import textwrap

import pytest

import perdure
import perdure.client
import perdure.testing
from perdure import sync
from tests.application import derive_sync
from tests.conftest import ROOT
from tests.project.test_start_up import UNNEEDED, loaded_by


def test_the_derived_modules_are_up_to_date():
    assert derive_sync.committed() == derive_sync.derive(), f"Run `{derive_sync.COMMAND}`."


@pytest.mark.parametrize("name", ["Client", "Run", "Worker", "Harness"])
def test_each_public_member_is_there_with_its_arguments_and_blocks(name):
    original = getattr(perdure.testing if name == "Harness" else perdure, name)
    blocking = getattr(sync, name)
    members = [member for member in dir(original) if not member.startswith("_")]
    assert set(members) <= set(dir(blocking))
    for member in filter(lambda member: callable(getattr(original, member)), members):
        theirs, ours = (inspect.signature(getattr(cls, member)) for cls in (original, blocking))
        assert [(p.name, p.kind, p.default) for p in theirs.parameters.values()] == [
            (p.name, p.kind, p.default) for p in ours.parameters.values()
        ]
        assert not inspect.iscoroutinefunction(getattr(blocking, member))


PLANTED = {
    "depot": """
        from typing import TYPE_CHECKING

        if TYPE_CHECKING:
            from perdure.client.parcels import Parcels

        class Depot:
            async def close(self) -> None: ...

            @property
            def parcels(self) -> "Parcels":
                from perdure.client.parcels import Parcels
                return Parcels()

        async def open_depot() -> Depot:
            return Depot()
        """,
    "parcels": """
        from collections.abc import AsyncIterator

        class Parcels:
            async def weigh(self, grams: int, /, *, times: int = 2) -> int:
                return grams * times

            async def split(self) -> AsyncIterator["Parcels"]:
                yield Parcels()
        """,
}


def test_a_new_class_behind_a_property_needs_no_hand_work(tmp_path, monkeypatch):
    from perdure.sync import _derived

    for package, folder in ((perdure.client, "async"), (_derived, "blocking")):
        (tmp_path / folder).mkdir()
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / folder)])
    for module, source in PLANTED.items():
        (tmp_path / "async" / f"{module}.py").write_text(textwrap.dedent(source))
    for file, text in derive_sync.derive({"perdure.client.depot": ["open_depot"]}).items():
        (tmp_path / "blocking" / file).write_text(text)

    from perdure.sync._derived.depot import open_depot

    assert [each.weigh(3, times=5) for each in open_depot().parcels.split()] == [15]


@pytest.mark.slow
def test_it_loads_no_more_than_the_async_client():
    loaded = loaded_by("perdure.sync")
    assert [each for each in loaded if each.startswith((*UNNEEDED, "perdure_worker"))] == []


TYPED = """
from collections.abc import Generator
from typing import Any, assert_type

from pydantic import BaseModel

from perdure import RunSummary, Strategy, Verdict, sync

class Order(BaseModel):
    cents: int

client = sync.connect()
run = client.start(Strategy("order", Order), {"cents": 1})
assert_type(run, sync.Run[Order])
assert_type(run.fork(1, id="copy").result(), Order)
assert_type(run.approve(), Verdict)
assert_type(client.start("order", {}).result(), dict[str, Any])
assert_type(client.run("id", state=Order).state(), Order)
assert_type(client.runs(), Generator[RunSummary, None, None])
with sync.Harness() as harness:
    assert_type(harness, sync.Harness)
run.approve(bye="me")  # type: ignore[call-arg]
sync.conect()  # type: ignore[attr-defined]
"""


@pytest.mark.slow
def test_a_strict_type_checker_sees_overloads_and_generics(tmp_path):
    (program := tmp_path / "program.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", program]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
