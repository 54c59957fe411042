"""Records for approvals: the request, the decision, and the grant that a yes gives."""

from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice
from typing import Literal

from pydantic import Field

from perdure_protocol import format1_manifests, limits, normal_form
from perdure_protocol.patches import pick
from perdure_protocol.records import Json, Record, View, digest


class Decision(View):
    """The outcome of an approval request: a person approved or rejected it, or it expired."""

    outcome: Literal["approved", "rejected", "expired"]
    request: str
    node: str
    at_ms: int
    by: str | None = None
    """Who decided, as claimed by the sender. Perdure does not verify it."""
    comment: str | None = None
    edit: dict[str, Json] | None = None
    answer: Json = None
    approvers: list[str] = []
    """Everyone whose yes made up the quorum."""
    validated: bool = Field(default=False, exclude_if=lambda validated: not validated, repr=False)
    """The answer has been through its validators, as one that was sent as a model has."""

    @property
    def approved(self) -> bool:
        return self.outcome == "approved"

    @property
    def at(self) -> datetime:
        return moment(self.at_ms)


def person(name: str) -> str:
    """The form in which a quorum compares names: case and spaces make no second person."""
    return " ".join(name.split()).casefold()


class Terms(Record):
    """What an approval node asks and shows, who may decide, and what they may edit or answer."""

    question: str
    shown: dict[str, Json] = {}
    editable: list[str] = []
    answer_schema: Json = None
    approvers: list[str] | None = None
    quorum: int = 1
    expires_seconds: float | None = None
    escalate_seconds: float | None = None
    escalate_to: list[str] = []
    notify: bool = False

    @property
    def binding(self) -> str:
        """Identifies what a person saw. `Grant.for_terms` stores the same terms, apart."""
        return digest(self.question, self.shown)

    def same_rule(self, other: "Terms") -> bool:
        """Whether both agree on who may decide and when, and on what they may edit or answer."""
        return self.admits_all_of(other) and other.admits_all_of(self)

    def admits_all_of(self, other: "Terms") -> bool:
        """Whether every yes that `other` admits is one that these terms admit."""
        if self.quorum > other.quorum or not self.takes_answer(other.answer_schema):
            return False
        if not all(map(self.lets_edit, other.editable)):
            return False
        if self.approvers is None or other.approvers is None:
            return self.approvers is None
        moments = (0, other.escalates_after_ms or 0)
        return all({*other._deciders(ms)} <= {*self._deciders(ms)} for ms in moments)

    def objection(self, yes: Decision, waited_ms: int, answer_schema: Json) -> str | None:
        """Why these terms do not admit a yes that was given under others. The quorum is checked
        apart, since it concerns the request and not one decision."""
        if self.approvers is not None:
            allowed = self._deciders(waited_ms)
            # The times of earlier votes are not kept, so they may have come after an escalation.
            strangers = {*yes.approvers} - {*self.approvers, *self.escalate_to}
            if strangers or yes.by not in allowed:
                return f"only {', '.join(allowed)} may decide"
        for name in yes.edit or {}:
            if not self.lets_edit(name):
                return f"field '{name[:100]}' may not be edited"
        return None if self.takes_answer(answer_schema) else "it takes another type of answer"

    def lets_edit(self, name: str) -> bool:
        return any(f"{name}.".startswith(f"{field}.") for field in self.editable)

    def takes_answer(self, schema: Json) -> bool:
        """Whether the answer has that type, whichever pydantic wrote either schema."""
        if self.answer_schema is None or schema is None:
            return self.answer_schema is schema
        own, given = map(format1_manifests.read_without_decimals, (self.answer_schema, schema))
        return own == given or normal_form.shape(own) == normal_form.shape(given)

    @property
    def escalates_after_ms(self) -> int | None:
        return None if self.escalate_seconds is None else round(self.escalate_seconds * 1000)

    def _deciders(self, waited_ms: int) -> list[str]:
        late = self.escalates_after_ms is not None and waited_ms >= self.escalates_after_ms
        return [*(self.approvers or []), *(self.escalate_to if late else [])]


class Ballot(Record):
    """A queued decision. A worker must validate its edit or answer, or an earlier ballot's."""

    command: str
    decision: Decision
    built: list[str] = []
    """The classes of the models that its edit was given as."""

    @property
    def kind(self) -> str:
        return "approval" if self.decision.approved else "rejection"


class Answer(Record):
    """A yes to a question that a node asked from inside. It holds only for the same terms."""

    binding: str
    decision: Decision


class Request(Record):
    """An approval request. If its question or shown values change, a new request replaces it."""

    id: str
    terms: Terms
    opened_ms: int
    expires_ms: int | None = None
    escalates_ms: int | None = None
    escalated: bool = False
    notice_due: bool = False
    supersedes: bool = False
    votes: list[str] = []
    ballots: list[Ballot] = []
    decision: Decision | None = None
    edited: dict[str, Json] = {}
    """What earlier approvers of a quorum have set. It need not be among the shown values."""

    def allowed(self, at_ms: int) -> list[str] | None:
        """Who may decide at that time. None if anyone may."""
        if self.terms.approvers is None:
            return None
        late = self.escalates_ms is not None and at_ms >= self.escalates_ms
        return self.terms.approvers + (self.terms.escalate_to if late else [])


class Brief(Record):
    """What a run's summary has of an open request: enough to find it, and to put it in order."""

    id: str
    text: str
    """The start of its question and its shown values."""
    opened_ms: int
    expires_ms: int | None = None
    approvers: list[str] | None = None
    escalates_ms: int | None = None
    escalate_to: list[str] = []
    votes: list[str] = []
    pending: list[str] = []
    """Those whose decisions wait for a worker."""

    @classmethod
    def of(cls, request: Request) -> "Brief":
        terms, most = request.terms, limits.SEARCHED_CHARS
        values = " ".join(islice(_texts(terms.shown), most))
        question = terms.question[: max(most // 2, most - len(values) - 1)]
        return cls(
            id=request.id,
            text=f"{question} {values}"[:most],
            opened_ms=request.opened_ms,
            expires_ms=request.expires_ms,
            approvers=terms.approvers,
            escalates_ms=request.escalates_ms,
            escalate_to=terms.escalate_to,
            votes=[*request.votes],
            pending=[ballot.decision.by or "" for ballot in request.ballots],
        )

    def waits_for(self, name: str, at_ms: int) -> bool:
        late = self.escalates_ms is not None and at_ms >= self.escalates_ms
        may = (
            self.approvers is None or name in self.approvers or (late and name in self.escalate_to)
        )
        return may and person(name) not in map(person, [*self.votes, *self.pending])

    def is_overdue(self, at_ms: int) -> bool:
        """It takes no decision, though no worker may yet have let it expire."""
        return not self.pending and self.expires_ms is not None and self.expires_ms <= at_ms


def _texts(value: Json) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _texts(each)
    elif value is not None:
        yield str(value)[: limits.SEARCHED_CHARS]


class Grant(Record):
    """A yes from an approval, kept so that later effects can be checked against it."""

    node: str
    question: str = ""
    shown: str | None = None
    """A digest of the approved values. None if the grant is void: the run must ask again."""
    guards: list[str] | None = None
    """The effects that the grant guards. None means the next effect."""
    route: str | None = None
    """The node that the yes led to."""

    def for_terms(self, terms: Terms) -> "Grant":
        return self.model_copy(update={"question": terms.question, "shown": digest(terms.shown)})

    def holds(self, terms: Terms) -> bool:
        """Whether the person saw exactly what these terms show."""
        return self == self.for_terms(terms)

    def void(self) -> "Grant":
        return Grant(node=self.node, guards=self.guards, route=self.route)


class ApprovalRequest(View):
    """An open request, as users and notify hooks see it."""

    id: str
    run: str
    node: str
    question: str
    shown: dict[str, Json]
    opened_at: datetime
    expires_at: datetime | None = None
    editable: list[str] = []
    answer_schema: Json = None
    approvers: list[str] | None = None
    """Who may decide now. None if anyone may."""
    quorum: int = 1
    votes: list[str] = []
    escalated: bool = False
    pending: list[Decision] = []
    """The decisions that wait for a worker, which takes them in this order and may refuse any."""
    edited: dict[str, Json] = Field(default={}, exclude_if=lambda edited: not edited)
    """The fields that earlier approvers of a quorum have set. A yes is also a yes to these."""

    @classmethod
    def of(cls, request: Request, run: str, path: str, now_ms: int) -> "ApprovalRequest":
        return cls(
            id=request.id,
            run=run,
            node=path,
            question=request.terms.question,
            shown=request.terms.shown,
            opened_at=moment(request.opened_ms),
            expires_at=None if request.expires_ms is None else moment(request.expires_ms),
            editable=request.terms.editable,
            answer_schema=request.terms.answer_schema,
            approvers=request.allowed(now_ms),
            quorum=request.terms.quorum,
            votes=request.votes,
            escalated=request.escalates_ms is not None and now_ms >= request.escalates_ms,
            pending=[ballot.decision for ballot in request.ballots],
            edited=request.edited,
        )


def shown_values(state: Json, show: list[str] | None, subject: str | None) -> dict[str, Json]:
    """The part of a state that an approval shows: the named fields, or all of its subject."""
    values = pick(state, subject) if subject else state
    if not isinstance(values, dict):
        return {}
    if show is None:
        return values if subject else {}
    return {name: pick(values, name) for name in show}


def moment(at_ms: int) -> datetime:
    return datetime.fromtimestamp(at_ms / 1000, UTC)


def time_text(at_ms: int) -> str:
    return f"{moment(at_ms):%Y-%m-%d %H:%M:%S} UTC"
