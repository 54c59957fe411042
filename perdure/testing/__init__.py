"""Test strategies in process, with no server: through crashes, deploys and any length of time.

harness     a client that runs what it starts
drills      one scenario, crashed or migrated at every job
models      the scripted model
worker      the real executor, which can die mid-job
server      Temporal's calls, answered from memory
execution   the workflow's part, and its history
"""

from perdure.testing.drills import Drill, crash_everywhere, migrate_everywhere
from perdure.testing.harness import Harness

__all__ = ["Drill", "Harness", "crash_everywhere", "migrate_everywhere"]
