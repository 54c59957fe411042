"""Asks for the manifests of `fields.py` under another version of pydantic."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def install(version, folder):
    """Returns a folder that holds that pydantic, to go first on a process's PYTHONPATH."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--target", folder / version]
    done = subprocess.run([*command, f"pydantic=={version}"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder / version


def manifests(pydantic, *flags):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (pydantic, ROOT)))}
    command = [sys.executable, "-m", "tests.compatibility.fields", *flags]
    return json.loads(subprocess.check_output(command, env=env))
