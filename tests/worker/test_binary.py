import asyncio
import os
from pathlib import Path
from unittest.mock import AsyncMock

import pytest
from temporalio.testing import WorkflowEnvironment

from perdure_protocol.errors import Unavailable
from perdure_workflows.temporal import binary
from perdure_workflows.temporal.binary import ensure_temporal, find_temporal

INSTALL = f"""
PATH={os.defpath}
echo "$@" >> "$0.calls"
mkdir -p "$5/bin" && touch "$5/bin/temporal" && chmod +x "$5/bin/temporal"
"""


def program(path, script=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}")
    path.chmod(0o755)
    return path


@pytest.fixture(autouse=True)
def download(tmp_path, monkeypatch):
    """A machine with nothing installed, and a stand-in for the SDK's download, which fails."""
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("PERDURE_TEMPORAL_BIN", raising=False)
    monkeypatch.setattr(binary, "cache_folder", lambda: tmp_path / "cache")
    download = AsyncMock(side_effect=RuntimeError("no network"))
    monkeypatch.setattr(WorkflowEnvironment, "start_local", download)
    return download


def test_the_setting_comes_before_path_and_path_before_the_cache(tmp_path, monkeypatch):
    assert find_temporal() is None
    assert program(tmp_path / "cache/temporal") == find_temporal()
    assert program(tmp_path / "bin/temporal") == find_temporal()
    monkeypatch.setenv("PERDURE_TEMPORAL_BIN", str(tmp_path / "mine"))
    assert program(tmp_path / "mine") == find_temporal()


def test_a_wrong_setting_is_an_error_and_not_passed_over(tmp_path, monkeypatch):
    program(tmp_path / "bin/temporal")
    monkeypatch.setenv("PERDURE_TEMPORAL_BIN", str(tmp_path / "typo"))
    with pytest.raises(Unavailable, match=r"PERDURE_TEMPORAL_BIN.*typo"):
        find_temporal()


async def test_callers_at_once_install_from_conda_forge_once(tmp_path):
    program(tmp_path / "bin/mamba", INSTALL)
    assert await asyncio.gather(ensure_temporal(), ensure_temporal()) == [find_temporal()] * 2
    [call] = (tmp_path / "bin/mamba.calls").read_text().splitlines()
    assert call.endswith("--override-channels --channel conda-forge temporalio-cli")


async def test_an_install_that_broke_off_is_never_used(tmp_path):
    program(tmp_path / "bin/conda", f"{INSTALL}\necho 'disk is full' >&2; exit 1")
    with pytest.raises(Unavailable, match="disk is full"):
        await ensure_temporal()
    assert find_temporal() is None

    program(tmp_path / "bin/conda", INSTALL)
    assert await ensure_temporal() == find_temporal()


async def test_with_no_installer_the_sdk_downloads_it_into_the_cache(tmp_path, download):
    def succeed(download_dest_dir):
        program(Path(download_dest_dir, "temporal-sdk-python"))
        return AsyncMock()

    download.side_effect = succeed
    assert await ensure_temporal() == find_temporal() == tmp_path / "cache/temporal"


async def test_when_nothing_works_the_error_says_how_to_install_it():
    with pytest.raises(Unavailable, match=r"(?s)micromamba.*no network.*PERDURE_TEMPORAL_BIN"):
        await ensure_temporal()
