"""Starts runs, reads them and sends them commands. None of it needs a worker."""

# The command's help prints these defaults, so they stand where nothing else is imported.
MIGRATE_BATCH = 50
MIGRATE_WAIT_SECONDS = 30
