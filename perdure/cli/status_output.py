"""Prints statuses, approval requests and verdicts for a terminal."""

import shlex
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from perdure.cli import output
from perdure.cli.base import fail
from perdure.cli.labels import in_words
from perdure.cli.output import Cell, one_line, text

if TYPE_CHECKING:
    from perdure import ApprovalRequest, Decision, Status, Usage, Verdict
    from perdure_workflows.runs.holdups import Holdup

_COLORS = {
    "working": "cyan",
    "waiting": "yellow",
    "paused": "yellow",
    "blocked": "bold red",
    "completed": "green",
    "rejected": "magenta",
    "failed": "red",
    "canceled": "magenta",
}
_SPANS = [("d", 86_400), ("h", 3_600), ("min", 60), ("s", 1)]
_NAMES_SHOWN = 5
_REQUESTS_SHOWN = 10
_UNRESOLVED_SHOWN = 10
_MESSAGES_SHOWN = 5
_MESSAGE_CHARS = 120
# By kind: what is asked, and what --done and --retry say.
_UNRESOLVED = {
    "effect": ("Effect {} may have happened", "If it did", "If not"),
    "kept": ("Effect {} may be one that a rollback kept", "If it is", "If not"),
    "undo": ("The undo of {} failed, but may have happened", "If it did", "If not"),
}


def colored(status: str) -> Cell:
    return text(status, _COLORS.get(status, ""))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def relative(moment: datetime) -> str:
    """Such as "3 min ago" or "in 2 d"."""
    ahead = (moment - datetime.now(UTC)).total_seconds()
    unit, length = next((span for span in _SPANS if abs(ahead) >= span[1]), _SPANS[-1])
    amount = f"{int(abs(ahead) / length)} {unit}"
    return f"in {amount}" if ahead > 0 else f"{amount} ago"


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more


def spending(usage: "Usage") -> str:
    parts = [count(usage.requests, "model request")] if usage.requests else []
    shares = {
        "cached": usage.cached_tokens,
        "written to the cache": usage.cache_write_tokens,
        "reasoning": usage.reasoning_tokens,
    }
    among = ", ".join(f"{tokens:,} {kind}" for kind, tokens in shares.items() if tokens)
    parts += [count(usage.tokens, "token") + (among and f" ({among})")] if usage.tokens else []
    parts += [f"cost {usage.cost:.6g}"] if usage.cost else []
    return ", ".join([*parts, f"{usage.seconds:.2f} s in nodes"])


def show_status(status: "Status", holdups: Sequence["Holdup"] = ()) -> None:
    version = "" if status.version is None else f", version {status.version}"
    rows: list[tuple[str, Cell]] = [
        ("Run", text(one_line(status.id), "bold")),
        ("Strategy", status.strategy + version + (", pinned" if status.pinned else "")),
        *family_rows(status),
        ("Labels", in_words(status.labels)),
        ("Status", colored(status.status)),
        ("At", some(status.at)),
        ("Step", str(status.step)),
        ("Reason", status.reason and text(status.reason)),
        ("Raised", status.traceback and text(status.traceback, "dim")),
        *(("Warning", text(warning, "bold red")) for warning in status.warnings),
        ("Usage", spending(status.usage)),
    ]
    for request in status.approvals[:_REQUESTS_SHOWN]:
        rows += [("", " "), *request_rows(request)]
    if len(status.approvals) > _REQUESTS_SHOWN:
        rows += [("", " "), ("", "`perdure approvals` lists the other requests.")]
    rows += [*_unresolved_rows(status), *_queued_rows(status)]
    if advice := advice_for(status, holdups):
        rows += [("", " "), ("Next", advice)]
    fields([row for row in rows if row[1]])


def family_rows(status: "Status") -> Iterator[tuple[str, str]]:
    if status.parent:
        yield "Parent", status.parent
    if status.children:
        yield "Children", some(status.children[::-1])


def _unresolved_rows(status: "Status") -> Iterator[tuple[str, Cell]]:
    for each in status.unresolved[:_UNRESOLVED_SHOWN]:
        asked, done, retry = _UNRESOLVED[each.kind]
        resolve = f"perdure resolve {shlex.quote(status.id)} --attempt {each.attempt}"
        yield "", " "
        yield "Resolve", f"{asked.format(each.node)} (key {each.key})"
        yield done, f"{resolve} --done"
        yield retry, f"{resolve} --retry"
    if (more := len(status.unresolved) - _UNRESOLVED_SHOWN) > 0:
        yield from [("", " "), ("", f"--json lists the {more:,} more that wait to be resolved.")]


def _queued_rows(status: "Status") -> Iterator[tuple[str, Cell]]:
    if status.queued:
        yield from [("", " "), ("Queued", count(len(status.queued), "message"))]
    for each in status.queued[:_MESSAGES_SHOWN]:
        body = "(in the store)" if each.message is None else output.to_json(each.message)
        parts = [
            one_line(body, _MESSAGE_CHARS),
            each.by and f"from {each.by}",
            each.at and relative(each.at),
            each.takers and f"waits for {some(each.takers)}",
        ]
        yield "", ", ".join(str(part) for part in parts if part)
    if (more := len(status.queued) - _MESSAGES_SHOWN) > 0:
        yield "", f"--json lists the {more:,} more."


def fields(rows: Sequence[tuple[str, Cell]], *, stderr: bool = False) -> None:
    output.table(["", ""], ([text(label, "dim"), value] for label, value in rows), stderr=stderr)


def request_rows(request: "ApprovalRequest") -> Iterator[tuple[str, Cell]]:
    """A request's rows. Nothing is truncated, since an approval covers all that was shown."""
    yield "Request", f"{request.id} at {request.node}, opened {relative(request.opened_at)}"
    yield "Question", text(one_line(request.question), "bold")
    for index, (name, value) in enumerate(request.shown.items()):
        yield "" if index else "Shown", f"{name} = {output.to_json(value)}"
    for index, (name, value) in enumerate(request.edited.items()):
        yield "" if index else "Edited", f"{name} = {output.to_json(value)}"
    if request.editable:
        yield "Editable", ", ".join(request.editable)
    if request.answer_schema is not None:
        yield "Answer", output.to_json(request.answer_schema)
    if request.approvers is not None:
        yield "Approvers", ", ".join(request.approvers) + " (escalated)" * request.escalated
    if request.quorum > 1:
        voters = f": {', '.join(request.votes)}" if request.votes else ""
        yield "Votes", f"{len(request.votes)} of {request.quorum}{voters}"
    if request.expires_at:
        yield "Expires", relative(request.expires_at)
    for index, decision in enumerate(request.pending):
        yield "" if index else "Pending", f"{decided(decision)} ({relative(decision.at)})"
    if request.pending:
        yield "", "A worker checks pending decisions in this order, and may refuse any."


def decided(decision: "Decision") -> str:
    """Such as `ada approved, edit {"cents": 9000}`."""
    given = {"edit": decision.edit, "answer": decision.answer, "comment": decision.comment}
    parts = (
        f"{name} {output.to_json(value)}" for name, value in given.items() if value is not None
    )
    return ", ".join([f"{decision.by or 'Someone'} {decision.outcome}", *parts])


def next_command(status: "Status") -> str | None:
    """The command that continues a waiting or paused run. A blocked run's reason names its own."""
    run = shlex.quote(status.id)
    if status.status == "paused" and status.reason:  # Temporal paused it, and the reason says so.
        return None
    if first := next((request for request in status.approvals if not request.pending), None):
        answer = "" if first.answer_schema is None else " --answer JSON"
        by = "" if first.approvers is None else " --by WHO"
        return f"perdure approve {run} --request {shlex.quote(first.id)}{by}{answer}"
    if status.status == "waiting" and status.reason:  # It waits for a key, or for another run.
        return None
    commands = {"waiting": f"perdure send {run} JSON", "paused": f"perdure resume {run}"}
    return commands.get(status.status)


def advice_for(status: "Status", holdups: Sequence["Holdup"]) -> str | None:
    """Like `next_command`, but it may be a command to a run for which this one waits."""
    commands = (_command_for(holdup) for holdup in holdups if not holdup.moves)
    return next_command(status) or next(filter(None, commands), None)


def _command_for(holdup: "Holdup") -> str | None:
    status, key = holdup.status, holdup.key
    if command := next_command(status):
        return command
    if key is None:
        return f"perdure send {shlex.quote(status.id)} JSON" if holdup.accepts else None
    word = shlex.quote(key) if key.isprintable() else "KEY"  # An escape would be another key.
    return f"perdure publish {status.strategy} {'-- ' * key.startswith('-')}{word} JSON"


def report(run_id: str, verdict: "Verdict", done: str, *, json: bool, **more: object) -> None:
    """Prints a command's verdict, and exits with 1 if it was refused."""
    if json:
        output.print_json({"id": run_id, **verdict.model_dump(), **more})
    if verdict.outcome == "refused":
        fail(verdict.reason or f"Run {run_id} refused the command.")
    if json:
        return
    if verdict.accepted:
        output.say(f"{done} {verdict.reason or ''}".rstrip())
    else:
        output.say(pending(run_id, verdict))


def pending(run_id: str, verdict: "Verdict") -> str:
    parts = [
        f"Delivered to run {run_id}, and pending until a worker settles it. It may yet be refused.",
        verdict.reason and one_line(verdict.reason),
        f"`perdure log {shlex.quote(run_id)}` will show the outcome.",
    ]
    return " ".join(filter(None, parts))
