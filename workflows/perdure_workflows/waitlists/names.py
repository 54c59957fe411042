"""The workflow ids of waitlists and of events. Temporal keeps ids in plain text, so they hold only
digests of keys, under a secret that is encrypted like any other data."""

import hmac

from perdure_protocol import stored_names

_DIGITS = 32


def waitlist(strategy: str, salt: str, key: str, *, exclusive: bool = False) -> str:
    digest = _digest(salt, "turn" if exclusive else "events", key)
    return f"{stored_names.WAITLIST_TYPE}/{strategy}/{digest}"


def event(salt: str, id: str) -> str:
    return _digest(salt, "id", id)


def record(waitlist: str, event: str) -> str:
    """With an empty `event`, the start of the ids of all that waitlist's events."""
    return f"{stored_names.EVENT_TYPE}/{waitlist.partition('/')[2]}/{event}"


def records_of(strategy: str | None) -> str:
    return f"{stored_names.EVENT_TYPE}/{strategy}/" if strategy else f"{stored_names.EVENT_TYPE}/"


def of_record(record: str) -> tuple[str, str]:
    """The waitlist and the event."""
    _, strategy, digest, event = record.split("/")
    return f"{stored_names.WAITLIST_TYPE}/{strategy}/{digest}", event


def queue(strategy: str) -> str:
    """Waitlists have a task queue of their own, so that a worker full of long steps serves them."""
    return stored_names.WAITLISTS_QUEUE + strategy


def strategy_of(waitlist: str) -> str:
    return waitlist.split("/")[1]


def _digest(salt: str, purpose: str, text: str) -> str:
    return hmac.digest(salt.encode(), f"{purpose} {text}".encode(), "sha256").hex()[:_DIGITS]
