"""Reads the cause of a blocked run from its summary in format 1, which has only a reason.

The sentences of that format no longer change. The summary may cut one short.
"""

import re

from perdure_protocol import limits
from perdure_protocol.causes import Cause, CauseKind
from perdure_protocol.events import Summary
from perdure_protocol.position import node_at

_WHO = r"(?:(?:Node|Effect|The undo of) '(?P<path>[^']+)'|Run )"
_ERROR = r"(?P<error>\w+)(?:: (?P<message>.*?))?"
_FAILED = rf" failed(?: \d+ times)?: {_ERROR}(?:\. (?:Mend the cause|It may have happened all)|$)"
_SENTENCES: list[tuple[CauseKind, str]] = [
    ("undo_failed", rf"The undo of '(?P<path>[^']+)'{_FAILED}"),
    ("failed", rf"{_WHO}{_FAILED}"),
    ("in_doubt", rf"{_WHO} may or may not have happened \(key \w+; {_ERROR}(?:\)\. Look it up|$)"),
    ("kept", rf"{_WHO} was kept"),
    ("lost_workers", rf"{_WHO} lost its worker"),
    ("loop", r"Run  took \d+ steps .* loop at '(?P<path>[^']+)'"),
    ("budget", r"Run  has used"),
    ("migration", r"Run  (?:cannot move|is to move)"),
    ("held", r"(?:Catching up on|The new decision at) '"),
]


def cause_in(summary: Summary, run_id: str) -> Cause:
    reason = (summary.reason or "").replace(f"Run {run_id} ", "Run  ", 1)
    matches = ((kind, re.match(sentence, reason, re.DOTALL)) for kind, sentence in _SENTENCES)
    kind, said = next(((k, found.groupdict()) for k, found in matches if found), (None, {}))
    path, message = said.get("path") or next(iter(summary.at), None), said.get("message")
    return Cause(
        kind=kind or "stalled",
        node=path and node_at(path),
        error=said.get("error"),
        message=message and message[: limits.SUMMARY_MESSAGE_CHARS],
    )
