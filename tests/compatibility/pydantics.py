"""Runs a program under another version of pydantic."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install(specifier, folder):
    """Returns a folder that holds that pydantic, to go first on a process's PYTHONPATH."""
    target = tempfile.mkdtemp(dir=folder)
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", target]
    done = subprocess.run([*command, f"pydantic{specifier}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return target


def python(first, *arguments):
    """What a program prints as JSON, with that folder first on its path."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (first, ROOT)))}
    return json.loads(subprocess.check_output([sys.executable, *arguments], env=env))
