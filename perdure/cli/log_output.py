"""A run's log as a table, as lines of progress, and as Markdown."""

import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from perdure.cli import output, status_output
from perdure.cli.output import one_line, text

if TYPE_CHECKING:
    from rich.text import Text

    from perdure import LogEntry, Status

_STYLES = {
    "try": "red",
    "blocked": "bold red",
    "effect": "magenta",
    "undo": "magenta",
    "request": "yellow",
    "decision": "green",
    "migration": "blue",
    "upgrade": "blue",
    "rollback": "blue",
    "end": "bold",
}
_VALUE_CHARS = 200
_CHANGES_SHOWN = 20

# Markdown's own marks, and what a site such as GitHub would turn into a link or a mention.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&#$@!]|(?<!\w)_|_(?!\w)|:(?=//)|(?<=www)\.")


def show_table(entries: Sequence["LogEntry"]) -> None:
    from perdure.cli import long_table

    shown: set[str] = set()

    def row(entry: "LogEntry") -> list["Text"]:
        event = _event(entry)
        for line in _notes(entry, shown):
            event.append(f"\n{line}", "dim")
        return [
            text(entry.step),
            text(f"{entry.at.astimezone():%Y-%m-%d %H:%M:%S}", "dim"),
            text(entry.kind, "dim" if entry.abandoned else _STYLES.get(entry.kind, "")),
            text(one_line(entry.node or "")),
            event,
        ]

    long_table.show(["step", "time", "kind", "node", "what"], map(row, entries))


def show_links(status: "Status", *, redacted: bool) -> None:
    if rows := _links(status, redacted):
        output.say()
        status_output.fields(rows)


def _links(status: "Status", redacted: bool) -> list[tuple[str, str]]:
    """What no entry tells. A reason may hold a key, which is a value from the state."""
    waits = status.reason if status.status == "waiting" and not redacted else None
    return [*status_output.family_rows(status), *([("Waiting", waits)] if waits else [])]


def show_progress(entry: "LogEntry", *, stderr: bool = True) -> None:
    line = text(f"{entry.step:>4}  ", "")
    line.stylize("dim")
    if entry.node:
        line.append(f"{one_line(entry.node)}  ", "bold")
    line.append(_event(entry))
    if entry.detail and entry.kind != "request":
        line.append(f"  {one_line(entry.detail, _VALUE_CHARS)}", "dim")
    output.console(stderr=stderr).print(line, soft_wrap=True)


def markdown(status: "Status", entries: Sequence["LogEntry"], *, redacted: bool) -> Iterator[str]:
    version = "" if status.version is None else f", version {status.version}"
    yield f"# Run {_escaped(status.id)}"
    yield ""
    yield f"Strategy {_escaped(status.strategy)}{version}: **{status.status}**."
    yield from (f"{label}: {_escaped(value)}" for label, value in _links(status, redacted))
    if redacted:
        yield "Values from the state, prompts, comments and the text of errors are left out."
    yield ""
    yield "| Step | Time (UTC) | Kind | Node | What |"
    yield "|---:|---|---|---|---|"
    shown: set[str] = set()
    for entry in entries:
        what = "<br>".join(map(_escaped, [_event(entry).plain, *_notes(entry, shown)]))
        cells = [entry.step, f"{entry.at:%Y-%m-%d %H:%M:%S}", entry.kind]
        yield f"| {' | '.join(map(str, cells))} | {_escaped(entry.node or '')} | {what} |"


def changes(patch: Sequence[Sequence[Any]], most: int | None = _VALUE_CHARS) -> Iterator[str]:
    """One line for each operation of a patch, with its value cut to `most` characters."""
    from perdure_protocol.records import dotted

    for kind, path, *rest in patch:
        name = one_line(dotted(path) or "state")
        value = one_line(output.to_json(rest[-1]), most) if rest else ""
        if kind == "splice":
            yield f"{name}[{rest[0]}:{rest[0] + rest[1]}] = {value}"
        else:
            yield {"set": f"{name} = {value}", "append": f"{name} += {value}"}.get(
                kind, f"{name} removed"
            )


def _event(entry: "LogEntry") -> "Text":
    event = text("")
    style = "dim strike" if entry.abandoned else _STYLES.get(entry.kind, "")
    event.append(one_line(entry.summary), style)
    if entry.by:
        event.append(f" (by {one_line(entry.by)})")
    if entry.usage and entry.usage.tokens:
        event.append(f" ({entry.usage.tokens:,} tokens)", "dim")
    if entry.abandoned:
        event.append(" (abandoned)", "blue")
    return event


def _notes(entry: "LogEntry", shown: set[str]) -> Iterator[str]:
    """Retries repeat a traceback, so `shown` collects them, and each is given once."""
    if entry.detail:
        yield one_line(entry.detail)
    if entry.traceback and entry.traceback not in shown:
        shown.add(entry.traceback)
        yield from map(one_line, entry.traceback.split("\n"))
    if entry.checkpoint:
        yield f"checkpoint {one_line(entry.checkpoint)}"
    patch = entry.changes or []
    yield from changes(patch[:_CHANGES_SHOWN])
    if len(patch) > _CHANGES_SHOWN:
        yield f"and {len(patch) - _CHANGES_SHOWN} more changes, which --json lists"


def _escaped(value: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", one_line(value))
