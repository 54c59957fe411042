"""Starts runs, reads them and sends them commands. None of it needs a worker."""

# The CLI's help prints these defaults, so they live in a module that imports nothing.
MIGRATE_BATCH = 50
MIGRATE_WAIT_SECONDS = 30
REPLAY_RUNS = 20
