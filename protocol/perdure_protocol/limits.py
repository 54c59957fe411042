"""Every bound of size, nesting and count. docs/limits.md says what happens past each."""

KB = 1024
MB = 1024 * KB

# Values
INLINE_STATE_BYTES = 2 * KB  # A larger state travels by reference, and changes by patch.
INLINE_ITEMS = 32  # In a map with more items, small states also travel by reference.
STORE_FROM_BYTES = 8 * KB  # With a store, a larger patch, input or message is kept there.
PAYLOAD_BYTES = 1 * MB  # The most that goes into one history event. Temporal's own limit is 2 MB.
EVENT_BYTES = 3 * MB // 2  # A larger job, result or opening goes to the store whole.
STATE_BYTES = 128 * MB
JSON_DEPTH = 64
RESULT_STATE_BYTES = 32 * KB  # A final state up to this size is in the workflow's result.
RIDER_BYTES = 256 * KB  # In one report. The nth job in flight may have 1/n of this.
SHOWN_BYTES = 64 * KB
ANSWERS = 50  # In one visit, for a node that asks from inside.
ANSWERS_BYTES = 512 * KB
REHEARSALS = 1_000  # The choices of routers that are tried, to see if branches stay in step.
ERROR_CHARS = 2_000
TRACEBACK_CHARS = 3_000
ERROR_CHARS_PER_BLOCK = 400_000  # Split among the children, so that the join fits one payload.
COMMAND_BYTES = 256 * KB
LIVE_BYTES = 4 * MB  # The most that one attempt of one node may emit.
IMAGE_BYTES = 15 * MB // 4  # As base64 that is 5 MB, the least that a provider takes.
IMAGES = 20  # In one tool result.
FACT_BYTES = 16 * KB
FACTS = 1_000  # Per concept and subject.
CHECKPOINT_FILE_BYTES = 256 * MB

# Graphs
NAME_CHARS = 100
ID_CHARS = 255
NODES = 1_000
BLOCK_DEPTH = 8
MAP_ITEMS = 10_000
ITEM_MARK_CHARS = 12
CONCURRENCY = 100  # Per map, and also the most activities that one run has in flight.

# Keys
KEY_CHARS = 255
PUBLISHED_BYTES = 256 * KB  # One event.
EVENTS_PER_KEY = 5_000  # Taken or not, within the time for which they are kept.
WAITERS_PER_KEY = 2_000
KEEP_SECONDS = 7 * 86_400  # By default.
LONGEST_KEEP_SECONDS = 366 * 86_400
SETTLE_MS = 1_000  # A run that was started by name waits this long for earlier ones to show up.
WAITLIST_SIGNALS = 200  # Before a waitlist continues as new.

# Labels
LABELS = 16  # Given at the start, and as many again from `labels=`.
LABEL_NAME_CHARS = 64
LABEL_CHARS = 255
LABELS_SECONDS = 5.0  # For one call of `labels=`.

# A model's outage. The wait before a try is a quarter of the time that the outage has lasted.
OUTAGE_SECONDS = 6 * 3_600  # By default.
LONGEST_OUTAGE_SECONDS = 7 * 86_400
SHORTEST_OUTAGE_WAIT_MS = 15_000
LONGEST_OUTAGE_WAIT_MS = 300_000

# Child runs
CHILD_DEPTH = 16
SHORTEST_LOOK_MS = 5_000  # A parent looks at its child after a quarter of the time it has waited.
HOLD_MS = 3_600_000
"""How long a child that was stopped stays open for its undo. After that it must be reopened."""
LONGEST_LOOK_MS = 3_600_000
CHILDREN_SHOWN = 100
CHILD_OUTCOME_BYTES = 8 * KB  # A final state up to this size is sent to a parent that waits.

RECHECK_SECONDS = 60  # How long a call may lie in its queue after its approval's `recheck`.

# Schedules and priorities
SCHEDULE_ID_BYTES = 200  # The id of a run adds a time to it.
SCHEDULE_INPUT_BYTES = 256 * KB
CRON_CHARS = 200  # The line is kept as the calendar's comment, and Temporal allows no more.
LONGEST_INTERVAL_DAYS = 366
PRIORITIES = 5
FAIRNESS_KEY_BYTES = 64

# Runs
LOST_WORKERS = 5  # Workers lost in a row during one step.
PATIENCE = 8  # A lost step's heartbeat timeout doubles, up to this many times the worker's.
WAITS = 50  # Times in a row that one step may raise RetryAfter.
WAIT_SECONDS = 100 * 365 * 86_400
INBOX_MESSAGES = 1_000
QUEUED_BYTES = 512 * KB  # Messages and decisions that wait for a worker.
UNDOS = 2_000  # In one rollback.
MIGRATION_SECONDS = 20.0
LOCAL_BATCH_NODES = 250  # A batch ends at the first checkpoint past this, or past its seconds.
LOCAL_BATCH_SECONDS = 0.5
REMEMBERED_COMMANDS = 500
REMEMBERED_REQUESTS = 100
REMEMBERED_GRAPHS = 8
REMEMBERED_LOSSES = 200  # Attempts whose late result a run can still place.
REMEMBERED_WARNINGS = 20
HAND_BACKS = 12  # Jobs that workers hand back in a row, before the run parks.
STALLS = 30  # Attempts in a row that come to nothing, through no fault of the node.
STALLS_BEFORE_PARKING = 5  # Jobs in a row that no worker began.
PARKED_REPORTS = 30  # New reasons that a parked run records, before it keeps to the last.
SHORT_WAIT_MS = 100
SHORT_WAITS = 1_000  # In a row, in one frame. A higher `max_steps` takes its place.
OPTION_CHANGES = 8  # Between two steps or commands. More mean that the workers disagree.
SUMMARY_PATHS = 5
SUMMARY_REASON_CHARS = 300
SUMMARY_MESSAGE_CHARS = 200
SUMMARY_APPROVALS = 10  # A search reads the history of a run that has more open.
SEARCHED_CHARS = 500  # Of a request's question and values.
SUMMARY_REQUESTS = 10  # A working run writes its usage again after so many model requests.

# Histories. One machine event is about six Temporal events, and Temporal allows 51,200 of those.
SEGMENT_EVENTS = 500
SEGMENT_BYTES = 8 * MB
POSTPONED_EVENTS = 100  # Before a continue-as-new that stalled is tried again.
LATE_ENTRIES = 100  # Logged during a continue-as-new, before it starts over.
HISTORY_EVENTS = 5_000
HISTORY_BYTES = 24 * MB  # Temporal allows 50 MB. The rest is room for results still in flight.
CROWD_BYTES = 4 * MB  # With no store, the nth step in flight may save 1/n of this.
HEAVY_JOB_BYTES = 8 * KB
HEAVY_JOBS_BYTES = 3 * MB // 2  # In flight. Temporal ends a run that schedules 4 MB at once.
