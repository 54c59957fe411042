"""The rules of format 1 that differ from the current ones. Existing histories depend on each.

`Rule` names each rule that format 1 lacks. The functions are those of its own that need code.
"""

from enum import Enum, auto
from typing import Protocol

from pydantic_core import to_json

from perdure_protocol.decisions import Ballot
from perdure_protocol.position import NodeError
from perdure_protocol.records import Json
from perdure_protocol.usage import Usage

NEWER_KEYS = ("type", "validated", "built", "interrupt", "from_parent")
_BEFORE_AN_UNDO = ("it has no undo= now", "the state that it left cannot be converted")


class _HasFormat(Protocol):
    @property
    def format(self) -> int: ...


class Rule(Enum):
    """A rule that came with format 2. Each docstring says what format 1 does instead."""

    DOUBT_WITHOUT_FATE = auto()
    """A result with no fate leaves no doubt, and no report says that it was untried."""
    DOUBT_IF_UNDO_RAISED = auto()
    """An undo that raised is recorded as not done. See `undo_raised`."""
    UNDO_DOUBTS_IN_LEDGER = auto()
    """The ledger shows an undo's doubt only at a cancel."""
    DOUBT_CAUSES = auto()
    """A doubt does not keep the error that left it."""
    DOUBT_OUTLIVES_REOPENING = auto()
    """An effect in doubt that is resolved in a reopened run is first logged as intended anew."""
    PLAIN_UNDO_FAILURES = auto()
    """Any undo that failed is said to have perhaps happened."""
    DOUBT_BLOCKS_FAIL = auto()
    """`Fail` reaches a map that skips failed items even while an effect is in doubt."""
    LAST_RESOLVE_COUNTS = auto()
    """A second `resolve` leaves an earlier one in place."""
    DETOURS_OUTLIVE_OUTCOMES = auto()
    """An effect that is resolved under a detour is recorded at once, and the detour is lost."""
    DISTINCT_TWINS = auto()
    """Changed items of a map are all asked about the same kept outcome."""
    STALL_LIMITS = auto()
    """Stalls, interruptions and a parked job's reports are not counted."""
    ALL_STALLS_BACK_OFF = auto()
    """Only the visit that parks the run backs off, and a stalled undo does not."""
    PAUSE_HIDES_STALLS = auto()
    """A paused run whose last attempt stalled is blocked, and said to go on by itself."""
    EXACT_PROBES = auto()
    """A parked job waits for its visit's state, and not for what the attempt lacked."""
    SHORT_WAIT_LIMIT = auto()
    """Short waits are not counted."""
    MESSAGE_DETAILS = auto()
    """A queued message has no sender, time or class."""
    MESSAGES_WAIT_FOR_TAKERS = auto()
    """A message that does not fit the first receive node that it meets is refused."""
    MESSAGES_RESTART_MIGRATION = auto()
    """A message does not make a migration in flight start over."""
    BALLOTS_LOGGED = auto()
    """A queued decision is not logged, and its refusal only as that of an invalid command."""
    DEPLOYED_APPROVAL_RULES = auto()
    """A request keeps the rule under which it opened."""
    SETTLED_ANSWERS = auto()
    """A decision's answer is recorded as it was given, and not as it was validated."""
    EDITS_CLEAR_VOTES = auto()
    """Votes that were given before a final edit are still listed as its approvers."""
    VOTERS_BY_PERSON = auto()
    """Names that differ only in case or spaces are two people in a quorum."""
    FAILED_APPROVALS_WITHDRAW = auto()
    """An approval that takes its error edge does not withdraw its request."""
    REDEPLOYS_RECHECK = auto()
    """New options or types are adopted with no check of what the run holds."""
    CLOSES_AS_CANCELED = auto()
    """A canceled run closes as Completed in Temporal, with its status in the result."""
    LATE_INDEXING = auto()
    """A run that began before the search attributes were registered never gets them."""
    FULL_STOPS = auto()
    """A sentence is added to a run's reason with no full stop before it."""
    LOSSES_COUNTED = auto()
    """Every attempt has the same heartbeat timeout."""
    LATE_RESULTS = auto()
    """The result of an attempt that passed its heartbeat timeout is dropped."""
    RIDERS = auto()
    """Each entry to a block and each exit from one is a job of its own."""
    TOKEN_DETAILS = auto()
    """Cached and reasoning tokens are not told apart. See `without_token_details`."""
    REPLY_ORIGINS = auto()
    """A model's reply does not name its provider."""
    CALLS_OUTLIVE_ERRORS = auto()
    """An agent that takes an error edge loses the results of the reply's other tool calls."""
    PASSED_IN_ORDER = auto()
    """A frame lists the nodes that it has passed by their first visit, and not their latest."""
    CAUSES = auto()
    """Only its reason says why a run is blocked. See `format1_causes`."""
    USAGE_IN_SUMMARY = auto()
    """A summary has no usage."""
    APPROVALS_IN_SUMMARY = auto()
    """A summary does not say what its run asks."""
    EDITS_SHOWN = auto()
    """A request that an edit opened does not say what was edited."""
    DERIVED_LABELS = auto()
    """No labels are made of the state."""
    TRACEBACKS = auto()
    """A failure is recorded without its traceback."""
    OUTAGES = auto()
    """A run that a model's outage has blocked waits for `resume`."""
    PROMPTS = auto()
    """Nothing is recorded of a request to a model."""
    LOG_LENGTHS = auto()
    """A link to a segment does not say how long the log was by then."""
    REPEATS_FORETOLD = auto()
    """A route that leaves an effect behind is not said to lead to it again, or to another."""
    BYPASSES_BY_THE_LAP = auto()
    """A catch-up that another one has gone around still runs, if a loop leads back to it."""
    SETTLED_EFFECTS_NOT_LEFT = auto()
    """A catch-up's route is said to leave an effect behind that was found not to have happened."""
    KEPT_EFFECTS_WEIGHED = auto()
    """A migration is not told of the effects that a rollback has kept."""
    FIXED_SIZES = auto()
    """Sizes are encoded lengths. See `job_size` and `ballots_size`."""

    def applies(self, to: _HasFormat) -> bool:
        """Whether a run or a job is under this rule."""
        return to.format > 1


def job_size(data: bytes) -> int:
    """A job's size is its encoded length, so no field may be added to the jobs of format 1."""
    return len(data)


def ballots_size(ballots: list[Ballot]) -> int:
    return len(to_json([ballot.to_json() for ballot in ballots]))


def without_token_details(usage: Usage) -> Usage:
    details = ("cached_tokens", "cache_write_tokens", "reasoning_tokens")
    return usage.model_copy(update=dict.fromkeys(details, 0))


def addressed(body: dict[str, Json]) -> dict[str, Json]:
    """Format 1 commands carry no `format` key, nor any of the newer ones."""
    return {key: value for key, value in body.items() if key not in NEWER_KEYS}


def command_fields(body: Json) -> Json:
    """Leaves any `format` key in place, so that it is refused like any other unknown key."""
    return body


def undo_raised(last_error: NodeError | None, *, idempotent: bool) -> bool:
    """Whether an undo's function raised. Format 1 records that as not done, so the error tells.

    Its workers wrap the exception in a PermanentError, unless the effect is idempotent.
    """
    if last_error is None:
        return False
    if last_error.type == "PermanentError":
        return not last_error.message.startswith(_BEFORE_AN_UNDO)
    return idempotent and last_error.type not in ("NotDone", "RetryAfter", "InvalidValue")
