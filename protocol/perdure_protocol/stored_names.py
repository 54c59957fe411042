"""The names under which data is found again, in Temporal and in the store. None may change."""

BYTES_PREFIX = "\x00base64:"  # In a state, marks text that stands for bytes.
ENCRYPTED_ENCODING = b"binary/perdure-sealed"
STORED_ENCODING = b"json/perdure-stored"

# Keys in the store
NAMESPACE_PREFIX = "home.1/"
SUBJECTS = "subjects"
FACTS = "memory"

# A claim is a workflow that reserves a name, and does nothing else.
CLAIM_TYPE = "perdure.claim"
CLAIM_QUEUE = "perdure.claims"
CLAIM_HOLDER = "holder"
IMPORT_CLAIM_PREFIX = "perdure.import."

# The workflows of keys. An event and a registration are records, which no worker ever runs.
WAITLIST_TYPE = "perdure.waitlist"
EVENT_TYPE = "perdure.event"
REGISTRATION_TYPE = "perdure.strategy"
RECORD_MEMO = "record"
WAITLIST_SIGNAL = "letter"

# Task queues, each before a name
WAITLISTS_QUEUE = "perdure.waitlists."
NAMED_QUEUE = "perdure.queue."

SCHEDULE_MEMO = "perdure-schedule"  # Tells Perdure's schedules from others.
