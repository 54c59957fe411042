"""Finds the `temporal` binary, and installs it for this user when there is none."""

import asyncio
import logging
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from perdure_protocol.errors import Unavailable

logger = logging.getLogger("perdure.server")

SETTING = "PERDURE_TEMPORAL_BIN"
PACKAGE = "temporalio-cli"
INSTALLERS = ("micromamba", "mamba", "conda")
INSTALL_TIMEOUT_S = 600


def cache_folder() -> Path:
    return user_cache_path("perdure")


def find_temporal() -> Path | None:
    """The binary from the setting, PATH or the cache, in that order. It installs nothing."""
    if setting := os.environ.get(SETTING):
        if found := shutil.which(os.path.expanduser(setting)):
            return Path(found).absolute()
        raise Unavailable(
            f"{SETTING} is '{setting}', which is not an executable file. "
            "Point it at the `temporal` binary, or unset it."
        )
    for folders in (None, _installed(cache_folder() / PACKAGE), cache_folder()):
        if found := shutil.which("temporal", path=folders):
            return Path(found).absolute()
    return None


async def ensure_temporal() -> Path:
    """The binary, from conda-forge or Temporal's own download if this machine has none."""
    if found := find_temporal():
        return found
    try:
        return await asyncio.to_thread(install_from_conda_forge, PACKAGE) / "temporal"
    except (Unavailable, OSError) as error:
        conda_fault = str(error)
    try:
        return await _download_with_sdk()
    except (RuntimeError, OSError) as error:
        raise Unavailable(
            "The `temporal` binary was not found and could not be installed.\n"
            f"  - conda-forge: {conda_fault}\n"
            f"  - Temporal's download: {error}\n"
            "Install it (`brew install temporal`, or see https://docs.temporal.io/cli) and put it "
            f"on PATH or in {SETTING}. Or set TEMPORAL_ADDRESS to a server that you already have."
        ) from error


def install_from_conda_forge(package: str, cache: Path | None = None) -> Path:
    """Installs a package into the per-user cache, once, and returns the folder of its programs."""
    prefix = (cache or cache_folder()) / package
    if programs := _installed(prefix):
        return programs
    installer = next(filter(None, map(shutil.which, INSTALLERS)), None)
    if installer is None:
        raise Unavailable(f"None of {', '.join(INSTALLERS)} is on PATH to install {package}.")

    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if not _installed(prefix):
            logger.warning("Installing %s from conda-forge into %s (once).", package, prefix)
            shutil.rmtree(prefix, ignore_errors=True)
            _create_environment(installer, prefix, package)
            # A conda environment cannot be renamed into place, so a marker commits the install.
            (prefix / ".complete").touch()
    return prefix / "bin"


def _installed(prefix: Path) -> Path | None:
    return prefix / "bin" if (prefix / ".complete").exists() else None


def _create_environment(installer: str, prefix: Path, package: str) -> None:
    command = [installer, "create", "--yes", "--quiet", "--prefix", str(prefix)]
    command += ["--override-channels", "--channel", "conda-forge", package]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=INSTALL_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{installer} did not install {package} in time.") from None
    if done.returncode:
        last_words = (done.stderr or done.stdout).strip().rpartition("\n")[2]
        raise Unavailable(f"{installer} could not install {package}: {last_words}")


async def _download_with_sdk() -> Path:
    from temporalio.testing import WorkflowEnvironment

    cache = cache_folder()
    cache.mkdir(parents=True, exist_ok=True)
    logger.warning("Downloading the Temporal CLI into %s (once).", cache)
    with tempfile.TemporaryDirectory(dir=cache) as scratch:
        # The SDK downloads only while starting a server, which also shows that the binary works.
        server = await WorkflowEnvironment.start_local(download_dest_dir=scratch)
        await server.shutdown()
        binary = max(Path(scratch).iterdir(), key=lambda file: file.stat().st_size)
        return binary.replace(cache / "temporal")
