"""For `worker --reload`: finds the files that a worker's code comes from, and sees them change.

Only the files that a worker read are watched, and those that it looked for in vain. So nothing
else in a project causes a reload, and no large folder is ever walked.
"""

import asyncio
import os
import sys
import sysconfig
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import aclosing, suppress
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import TypeAlias

Stamps: TypeAlias = dict[str, str | None]
"""By path: what tells one save of the file from another, or None if it cannot be read."""

_SETTLE_SECONDS = 0.2  # Saves that are closer together than this count as one.
_LOOK_SECONDS = 1.0  # Some mounted folders send no events, so the files are also looked at.
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")
_LAYERS = ("activities", "protocol", "store", "strategies", "worker", "workflows")
_OWN_PACKAGES = {"perdure", *(f"perdure_{layer}" for layer in _LAYERS)}


def stamp(path: str) -> str | None:
    """It covers the content, since two saves may have the same time and size."""
    try:
        if not os.path.isfile(path):
            return "folder" if os.path.isdir(path) else None
        return f"{os.stat(path).st_mtime_ns} {zlib.crc32(Path(path).read_bytes())}"
    except OSError:
        return None


def stamps(paths: Iterable[str]) -> Stamps:
    return {path: stamp(path) for path in paths}


def follow_imports(reads: Callable[[str], None], misses: Callable[[list[str]], None]) -> None:
    """Calls `reads` before each local module is read, and `misses` with the paths at which a
    module that was not found could appear."""
    cached_code = SourceFileLoader.get_code

    def get_code(loader: SourceFileLoader, fullname: str) -> CodeType | None:
        if fullname.partition(".")[0] in _OWN_PACKAGES or not _is_local(loader.path):
            return cached_code(loader, fullname)
        reads(os.path.abspath(loader.path))
        # A .pyc file passes for current if its source has the same size and the same second.
        return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)

    class LastFinder:
        @staticmethod
        def find_spec(fullname: str, path: Sequence[str] | None, target: object = None) -> None:
            name, folders = fullname.rpartition(".")[2], [*map(os.path.abspath, path or sys.path)]
            endings = [f"{name}.py", name, f"{name}/__init__.py", *["__init__.py"] * bool(path)]
            misses([os.path.join(f, end) for f in folders if _is_local(f) for end in endings])

    # On the class, so that it also holds for editable installs and for modules loaded by path.
    SourceFileLoader.get_code = get_code  # type: ignore[assignment, method-assign]
    sys.meta_path.append(LastFinder)


def _is_local(path: str) -> bool:
    installed = {"site-packages", "dist-packages"}.intersection(Path(path).parts)
    return not (installed or os.path.join(path, "").startswith(_STANDARD_LIBRARY))


def changed(known: Stamps) -> Stamps:
    return {path: now for path, now in stamps(known).items() if now != known[path]}


async def until_changed(known: Stamps) -> list[str]:
    """Waits until files differ from `known`, which may grow meanwhile, and have come to rest."""
    before: Stamps = {}
    while not (found := changed(known)) or found != before:
        before = found
        await (asyncio.sleep(_SETTLE_SECONDS) if found else _until_stirred(known))
    return list(found)


async def _until_stirred(known: Stamps) -> None:
    """Returns at an event for one of the files, or else when it is time to look at them anyway."""
    from watchfiles import awatch

    # Folders, because an editor that saves by renaming would leave a watch on the old file.
    paths = {*known, *map(os.path.realpath, filter(known.get, known))}
    folders = [*filter(os.path.isdir, {os.path.dirname(path) for path in paths})]
    events = awatch(*folders, watch_filter=lambda _, path: path in paths, recursive=False)
    with suppress(TimeoutError):
        async with asyncio.timeout(_LOOK_SECONDS), aclosing(events):
            try:
                await anext(events)
            except Exception:  # A folder has just gone, or the system has no watches left.
                await asyncio.sleep(_LOOK_SECONDS)
