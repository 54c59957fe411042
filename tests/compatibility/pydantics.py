"""Runs a program under another version of pydantic."""

import json
import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
_NEEDED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
[ALLOWED] = (each.specifier for each in map(Requirement, _NEEDED) if each.name == "pydantic")
[LEAST] = (each.version for each in ALLOWED if each.operator == ">=")


def install(specifier, folder):
    """Returns a folder that holds that pydantic, to go first on a process's PYTHONPATH."""
    target = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
    done = subprocess.run([*command, f"pydantic{specifier}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return target


def run(first, *arguments):
    """Runs Python with that folder first on its path."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (first, ROOT)))}
    return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)


def python(first, *arguments):
    """What a program prints as JSON."""
    done = run(first, *arguments)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
