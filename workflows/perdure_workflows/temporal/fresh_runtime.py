"""Gives a forked child a Temporal runtime that owes nothing to its parent's.

A new `Runtime` is not enough. The SDK's native library has one table of its waiting threads (that
of Rust's `parking_lot`), which in a child points into the memory of threads that are gone. New
threads then crash the process now and then. A second copy of the library has a table of its own.
"""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import Any, TypeVar

from temporalio.runtime import Runtime, TelemetryConfig

from perdure_protocol.errors import Unavailable
from perdure_store.forks import PerProcess

T = TypeVar("T")

_LIBRARY = "temporalio.bridge.temporal_sdk_bridge"
_FILE = str(sys.modules[_LIBRARY].__file__)

_renewing = PerProcess(threading.Lock)
_renewed = PerProcess(threading.Event)
_shutdowns: list[Callable[[], object]] = []


def is_inherited(error: AssertionError) -> bool:
    """The SDK notices a parent's runtime before it sends anything, whoever made that runtime."""
    return "across forks" in str(error)


async def on_own_runtime(connect: Callable[[], Awaitable[T]]) -> T:
    """Calls `connect`. If Temporal's default runtime is a parent's, it first gets a new one."""
    try:
        return await connect()
    except AssertionError as error:
        if not is_inherited(error):
            raise
    renew_runtime()
    return await connect()


def renew_runtime() -> None:
    """Replaces the library and the default runtime, once in a process."""
    with _renewing.get():
        if _renewed.get().is_set():
            return
        try:
            library = _load_copy()
        except (OSError, ImportError) as error:
            raise Unavailable(
                f"This process was forked from one that had connected to Temporal, and cannot "
                f"load its own copy of Temporal's library: {error}. Set TMPDIR to a folder with "
                "room, where programs may run, or connect only after the fork."
            ) from error
        _put_in_place(library)
        Runtime.set_default(Runtime(telemetry=TelemetryConfig()), error_if_already_set=False)
        _renewed.get().set()


def _load_copy() -> ModuleType:
    """The system loads each file only once, so it takes a real copy."""
    try:
        with tempfile.TemporaryDirectory(prefix="perdure-") as folder:
            return _load(shutil.copy(_FILE, folder))
    except (OSError, ImportError):  # A container may have no folder to write to and run from.
        if not hasattr(os, "memfd_create"):
            raise
    with open(os.memfd_create("temporal"), "wb") as file:
        return _load(shutil.copyfile(_FILE, f"/proc/{os.getpid()}/fd/{file.fileno()}"))


def _load(path: str) -> ModuleType:
    """The copy registers an exit handler, which would run before the application's own."""
    register = atexit.register

    def defer(handler: Any, *arguments: Any, **keywords: Any) -> Any:
        if getattr(handler, "__name__", None) != "shutdown_runtimes":
            return register(handler, *arguments, **keywords)
        return _shutdowns.append(handler)

    spec = importlib.util.spec_from_loader(_LIBRARY, loader := ExtensionFileLoader(_LIBRARY, path))
    assert spec is not None
    in_use = sys.modules[_LIBRARY]
    atexit.register = defer  # type: ignore[assignment]
    try:
        loader.exec_module(library := importlib.util.module_from_spec(spec))
    finally:
        atexit.register, sys.modules[_LIBRARY] = register, in_use
    return library


def _put_in_place(library: ModuleType) -> None:
    """Points the SDK's modules at the copy, and at its classes where they import those by name."""
    old = sys.modules[_LIBRARY]
    classes = {id(value): name for name, value in vars(old).items() if isinstance(value, type)}
    for name, module in list(sys.modules.items()):
        if not name.startswith("temporalio.") or module is old:
            continue
        for key, value in list(vars(module).items()):
            earlier = value if type(value) is tuple and value else (value,)
            if value is old:
                setattr(module, key, library)
            elif id(earlier[0]) in classes:
                new = getattr(library, classes[id(earlier[0])])
                # The SDK only catches these errors. A client that the application has made in
                # this child, on a runtime of its own, still raises the old ones.
                setattr(module, key, (new, *earlier) if issubclass(new, Exception) else new)
    sys.modules[_LIBRARY] = library


@atexit.register
def _shut_down() -> None:
    for shutdown in _shutdowns:
        shutdown()
