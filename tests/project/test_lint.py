"""`make lint` fails on a type error in any package, and on an import that points the wrong way.

It runs with the real Makefile and settings, over a copy whose modules are empty, which is quick.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.conftest import ROOT

SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())
PACKAGES = SETTINGS["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]


@pytest.fixture
def lint(tmp_path):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for module in (path for package in PACKAGES for path in (ROOT / package).rglob("*.py")):
        empty = tmp_path / module.relative_to(ROOT)
        empty.parent.mkdir(parents=True, exist_ok=True)
        empty.touch()
    roots = os.pathsep.join(str((tmp_path / package).parent) for package in PACKAGES)
    return lambda: subprocess.run(
        ["make", "lint", "--old-file=.venv/.dev", f"BIN={Path(sys.executable).parent}"],
        env=os.environ | {"PYTHONPATH": roots, "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )


def test_a_type_error_in_each_package_fails(lint):
    assert (clean := lint()).returncode == 0, clean.stdout + clean.stderr
    for package in PACKAGES:
        Path(package, "planted.py").write_text('count: int = "three"\n')
    done = lint()
    assert done.returncode != 0 and len(PACKAGES) == 7
    assert all(f"{package}/planted.py:1: error" in done.stdout for package in PACKAGES)


def test_imports_that_point_the_wrong_way_fail(lint):
    wrong = {
        "perdure/client": "perdure_worker",
        "worker/perdure_worker": "perdure",
        "workflows/perdure_workflows": "perdure_worker",
        "workflows/perdure_workflows/machine": "perdure_strategies",
        "activities/perdure_activities": "perdure_workflows",
        "strategies/perdure_strategies": "perdure_store",
        "store/perdure_store": "perdure_strategies",
        "protocol/perdure_protocol": "perdure_store",
    }
    for package, imported in wrong.items():
        Path(package, "planted.py").write_text(f"import {imported}\n\nprint({imported})\n")
    done = lint()
    assert done.returncode != 0
    for package, imported in wrong.items():
        assert f"{Path(package).name}.planted -> {imported} " in done.stdout


def test_ci_runs_the_lint_and_the_tests():
    script = ROOT / ".ci/run"
    planned = subprocess.check_output([script], env=os.environ | {"MAKEFLAGS": "n"}, text=True)
    assert all(tool in planned for tool in ("ruff check", "lint-imports", "mypy", "pytest"))
