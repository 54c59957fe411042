"""Test strategies in process, with no server: through crashes, deploys and any length of time."""

from perdure.testing.drills import Drill, crash_everywhere, migrate_everywhere
from perdure.testing.harness import Harness
from perdure.testing.replays import replay

__all__ = ["Drill", "Harness", "crash_everywhere", "migrate_everywhere", "replay"]
