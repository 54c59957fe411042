"""Gives a forked child a Temporal runtime that owes nothing to its parent's.

A new `Runtime` is not enough. The SDK's native library has one table of its waiting threads (that
of Rust's `parking_lot`), which in a child points into the memory of threads that are gone. New
threads then crash the process now and then. A second copy of the library has a table of its own.

Even freeing one of the parent's connections would use the old table, so a child never does.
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
from typing import Any
from weakref import WeakSet

import temporalio.bridge.client
from temporalio.client import Client
from temporalio.runtime import Runtime, TelemetryConfig
from temporalio.service import ServiceClient

from perdure_protocol.errors import Unavailable
from perdure_store.forks import PerProcess, never_free, on_fork

_LIBRARY = "temporalio.bridge.temporal_sdk_bridge"
_FILE = str(sys.modules[_LIBRARY].__file__)

_renewing = PerProcess(threading.Lock)
_renewed = PerProcess(threading.Event)
_shutdowns: list[Callable[[], object]] = []
_services: WeakSet[ServiceClient] = WeakSet()


def is_inherited(error: AssertionError) -> bool:
    """The SDK notices a parent's runtime before it sends anything, whoever made that runtime."""
    return "across forks" in str(error)


async def on_own_runtime(connect: Callable[[], Awaitable[Client]]) -> Client:
    """Calls `connect`. If Temporal's default runtime is a parent's, it first gets a new one."""
    try:
        client = await connect()
    except AssertionError as error:
        if not is_inherited(error):
            raise
        renew_runtime()
        client = await connect()
    keep_in_children(client.service_client)
    return client


def keep_in_children(service: ServiceClient) -> None:
    """No forked child will free this connection, even one that never uses Perdure."""
    _services.add(service)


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
        _keep_older_connections(library)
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


def _keep_older_connections(library: ModuleType) -> None:
    """Covers the application's own connections, which `keep_in_children` was never told of."""
    import ctypes

    # These are bound now, since they are needed while Python is taking its modules apart.
    current, keep, pointer = library.ClientRef, ctypes.pythonapi.Py_IncRef, ctypes.py_object

    def keep_if_older(connection: temporalio.bridge.client.Client) -> None:
        if not isinstance(connection._ref, current):
            keep(pointer(connection._ref))

    temporalio.bridge.client.Client.__del__ = keep_if_older  # type: ignore[attr-defined]


@atexit.register
def _shut_down() -> None:
    for shutdown in _shutdowns:
        shutdown()


on_fork(after_in_child=lambda: never_free(list(_services)) if _services else None)
