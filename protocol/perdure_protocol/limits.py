"""Every bound of size, nesting and count. docs/limits.md says what happens past each."""

KB = 1024
MB = 1024 * KB

# Values
INLINE_STATE_BYTES = 2 * KB  # A larger state travels by reference, and changes by patch.
INLINE_ITEMS = 32  # In a larger map, even a small state does.
STORE_FROM_BYTES = 8 * KB  # With a store, a larger patch, input or message is kept there.
PAYLOAD_BYTES = 1 * MB  # The most that goes into one history event. Temporal's own limit is 2 MB.
EVENT_BYTES = 3 * MB // 2  # A larger job, answer or opening goes to the store whole.
STATE_BYTES = 128 * MB
JSON_DEPTH = 64
SHOWN_BYTES = 64 * KB
ERROR_CHARS = 2_000
COMMAND_BYTES = 256 * KB
LIVE_BYTES = 4 * MB  # What one try of one node may emit.
FACT_BYTES = 16 * KB
FACTS = 1_000  # Of one concept about one subject.
CHECKPOINT_FILE_BYTES = 256 * MB

# Graphs
NAME_CHARS = 100
ID_CHARS = 255
NODES = 1_000
BLOCK_DEPTH = 8
MAP_ITEMS = 10_000
CONCURRENCY = 100  # Of one map, and also the most activities that one run has in flight.

# Runs
LOST_WORKERS = 5  # In a row, during one step.
WAITS = 50  # Times in a row that one step may raise RetryAfter.
WAIT_SECONDS = 100 * 365 * 86_400
INBOX_MESSAGES = 1_000
QUEUED_BYTES = 512 * KB  # Messages and decisions that wait for a worker.
UNDOS = 2_000  # In one rollback.
MIGRATION_SECONDS = 20.0
LOCAL_BATCH_NODES = (
    250  # Local nodes in one job. It ends at the first checkpoint past either of these.
)
LOCAL_BATCH_SECONDS = 0.5
REMEMBERED_COMMANDS = 500
REMEMBERED_REQUESTS = 100

# Histories. An event of the machine is about six of Temporal's, which ends a history at 51,200.
SEGMENT_EVENTS = 500
SEGMENT_BYTES = 8 * MB
HISTORY_EVENTS = 5_000
HISTORY_BYTES = 24 * MB  # Temporal ends one at 50 MB. The rest is for the answers still to come.
CROWD_BYTES = 4 * MB  # With no store, the nth step in flight may save an nth of this.
HEAVY_JOB_BYTES = 8 * KB
HEAVY_JOBS_BYTES = 3 * MB // 2  # In flight. Temporal ends a run that schedules 4 MB at once.
