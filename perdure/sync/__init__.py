"""The client, blocking: for Django, Celery, scripts and notebooks.

Each name is what `perdure` or `perdure.testing` has under that name, with no `await`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from perdure.sync._derived.client import Client
from perdure.sync._derived.connecting import connect, embedded
from perdure.sync._derived.run import Run

if TYPE_CHECKING:
    from perdure.sync._derived.harness import Harness
    from perdure.sync._derived.worker import Worker

__all__ = ["Client", "Harness", "Run", "Worker", "connect", "embedded"]

if not TYPE_CHECKING:  # Otherwise a type checker would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        """Loads the two that bring the worker's code only when they are used."""
        if name in ("Harness", "Worker"):
            return getattr(import_module(f"perdure.sync._derived.{name.lower()}"), name)
        raise AttributeError(f"module 'perdure.sync' has no attribute '{name}'")
