"""Estimates the size of a job or a decision, in a way that is stable across releases.

Sizes decide when a job must wait and when a run continues as new, so a replay must compute the same
ones. They therefore count only the fields listed here, whatever else a record has and however it is
encoded. An estimate is close to the bytes sent to Temporal, and seldom lower.
"""

import json

from perdure_protocol import jobs, outbox
from perdure_protocol.causes import Cause
from perdure_protocol.decisions import Answer, Ballot, Decision, Grant, Request, Terms
from perdure_protocol.ledger import LedgerEntry
from perdure_protocol.manifest import EdgeSpec, GraphSpec, Manifest, NodeSpec
from perdure_protocol.position import (
    Block,
    CallEnd,
    ChildResult,
    Frame,
    NodeError,
    Outcome,
    Resolution,
    Visit,
)
from perdure_protocol.records import View
from perdure_protocol.values import Handle, StoredValue

# For each record: an allowance for its keys and its small fields, and the fields that may be large.
_COUNTED: dict[type, tuple[int, str]] = {
    jobs.Job: (500, "task place exits subject parked"),
    jobs.Place: (300, "node path state outer decision error last_error answers base"),
    jobs.Exit: (50, "place source others"),
    jobs.RunNode: (50, "passed call_end"),
    jobs.RunEffect: (150, "grants resolved kept late call_end labels"),
    jobs.Call: (300, "arguments"),
    jobs.CallEffect: (300, "arguments"),
    jobs.FindTurn: (150, "state key"),
    jobs.RunErrands: (50, "errands"),
    outbox.TakePlace: (350, ""),
    jobs.LookAtChild: (300, "outcome"),
    outbox.ChildOutcome: (200, "reason final"),
    outbox.GiveUpPlace: (250, "after"),
    CallEnd: (50, "value error"),
    jobs.Undo: (100, "versions"),
    jobs.Notify: (50, "request"),
    jobs.ApplyDecision: (150, "decision answer_schema"),
    jobs.Deliver: (100, "message type"),
    jobs.Open: (50, "grants"),
    jobs.Join: (50, "source results error"),
    jobs.Interrupt: (100, "at back"),
    jobs.Bind: (50, "input versions"),
    jobs.Migrate: (100, "manifest root owed kept"),
    jobs.Plan: (50, "order"),
    jobs.RollbackOrder: (50, "set keep repeat"),
    jobs.Validate: (50, "before state"),
    jobs.ContinueAsNew: (50, "refs"),
    jobs.Probe: (50, "needs message"),
    Handle: (10, "value ref"),
    StoredValue: (20, "value address"),
    ChildResult: (10, "state error"),
    NodeError: (100, "node message"),
    LedgerEntry: (200, "node path items before after versions"),
    Decision: (150, "request node by comment edit answer approvers"),
    Answer: (50, "decision"),
    Ballot: (30, "command decision"),
    Grant: (100, "node question guards route"),
    Terms: (300, "question shown editable answer_schema approvers escalate_to"),
    Request: (300, "id terms votes ballots decision"),
    Resolution: (30, "command set late"),
    Outcome: (50, "before after versions"),
    Visit: (
        500,
        "node trouble last_error traceback cause resolution abandons request message block "
        "call_end answers new_routes",
    ),
    Cause: (100, "node message"),
    Block: (150, "source firsts marks frames results failing error"),
    Frame: (150, "graph state stack keyed passed acted grants decision error"),
    Manifest: (250, "graphs nodes"),
    GraphSpec: (100, "name entry state"),
    NodeSpec: (200, "edges show subject accepts arguments editable approvers escalate_to"),
    EdgeSpec: (50, "to"),
}
_OTHER_RECORD_BYTES = 20

_compact = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def of(part: object) -> int:
    if isinstance(part, View):
        allowance, fields = _COUNTED.get(type(part), (_OTHER_RECORD_BYTES, ""))
        values = (getattr(part, name) for name in fields.split())
        return allowance + sum(of(value) for value in values if value is not None)
    if isinstance(part, dict) and isinstance(next(iter(part.values()), None), View):
        return sum(of(str(key)) + of(value) + 2 for key, value in part.items())
    if isinstance(part, list) and part and isinstance(part[0], View):
        return sum(of(item) + 1 for item in part)
    return len(_compact(part).encode(errors="surrogatepass"))
