"""docs/testing.md is a user's test file. It runs in a pytest of its own, through the plugin."""

import os
import re
import subprocess
import sys
import tomllib

from tests.conftest import ROOT


def test_the_examples_pass_as_a_users_tests(tmp_path):
    page = (ROOT / "docs/testing.md").read_text()
    source = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    (tmp_path / "test_page.py").write_text(source)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    plugin = project["entry-points"]["pytest11"]["perdure"]
    options = ["-p", plugin, "-p", "pytest_asyncio.plugin", "--asyncio-mode=auto"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *options],
        env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert f"{source.count('async def test_')} passed" in done.stdout, done.stdout + done.stderr
