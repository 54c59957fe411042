"""A run's priority and fairness key, which Temporal passes on to its activities and executions."""

from temporalio.api.common.v1 import Priority
from temporalio.api.workflow.v1 import WorkflowExecutionInfo

from perdure_protocol import limits
from perdure_protocol.errors import InvalidValue
from perdure_store.keys import Keyring


def priority_for(
    priority: int | None, fairness_key: str | None, keys: Keyring | None, key_id: str | None = None
) -> Priority | None:
    """Temporal keeps a fairness key in plain text, so with `keys` it gets only a digest of it."""
    if priority is not None and not (type(priority) is int and 1 <= priority <= limits.PRIORITIES):
        raise InvalidValue(
            f"A priority is a whole number from 1, which goes first, to {limits.PRIORITIES}. "
            "The default is 3."
        )
    if fairness_key is None:
        return None if priority is None else Priority(priority_key=priority)
    printable = isinstance(fairness_key, str) and fairness_key.isprintable()
    if not (printable and 0 < len(fairness_key.encode()) <= limits.FAIRNESS_KEY_BYTES):
        raise InvalidValue(
            f"A fairness key is printable text of 1 to {limits.FAIRNESS_KEY_BYTES} bytes in "
            "UTF-8, such as a tenant's id."
        )
    if keys is not None:
        fairness_key = keys.digest(f"fairness {fairness_key}".encode(), key_id).hex()[:32]
    return Priority(priority_key=priority or 0, fairness_key=fairness_key)


def priority_of(info: WorkflowExecutionInfo) -> Priority | None:
    return info.priority if info.priority != Priority() else None
