"""Writes the part of a traceback that is the user's, to be kept in history. It has no variables."""

import linecache
import sysconfig
import traceback
from collections.abc import Iterator
from types import FrameType

from perdure_activities.error_text import printable
from perdure_protocol import limits

_FRAMES = 12
_EXCEPTIONS = 3
_LINE_CHARS = 160
_MESSAGE_CHARS = 300
_PLUMBING = {"perdure", "perdure_activities", "perdure_protocol", "perdure_store"}
_PLUMBING |= {"perdure_strategies", "perdure_worker", "perdure_workflows", "pydantic"}
# What a library raised beneath these may quote a key or a password. They raise it again without.
_GATEWAYS = ("perdure_activities.models", "perdure_activities.mcp", "perdure_store")
_STANDARD = sysconfig.get_path("stdlib")

Frames = list[tuple[FrameType, int]]


def of(error: BaseException) -> str | None:
    """None if no code of the user's was running. The outermost exception comes last."""
    room, parts = limits.TRACEBACK_CHARS, list[str]()
    for each, frames in _chain(error):
        told = _told(each, frames) + ("\n\nThat led to this:\n" if parts else "")
        if parts and len(told) > room:
            break
        parts.append(told[-room:])
        room -= len(told) + 1
    return "\n".join(reversed(parts)).encode(errors="replace").decode() or None


def is_plumbing(frame: FrameType) -> bool:
    """Whether the frame is Perdure's own, or of what it calls the user's code through."""
    module = str(frame.f_globals.get("__name__"))
    standard = not _is_installed(frame) and frame.f_code.co_filename.startswith((_STANDARD, "<fro"))
    return standard or (module.partition(".")[0] in _PLUMBING and "perdure.demo" not in module)


def _is_installed(frame: FrameType) -> bool:
    return "-packages" in frame.f_code.co_filename


def _chain(outermost: BaseException) -> Iterator[tuple[BaseException, Frames]]:
    """Looks behind Perdure's own exceptions even where they hide their cause, as a timeout does."""
    error: BaseException | None = outermost
    seen, shown = set[int](), 0
    while error is not None and id(error) not in seen and shown < _EXCEPTIONS:
        seen.add(id(error))
        walked = list(traceback.walk_tb(error.__traceback__))
        if any(str(f.f_globals.get("__name__")).startswith(_GATEWAYS) for f, _ in walked):
            return
        if frames := [(frame, line) for frame, line in walked if not is_plumbing(frame)]:
            yield error, frames
            shown += 1
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            hidden = bool(frames) and error.__suppress_context__
            error = error.__cause__ or (None if hidden else error.__context__)


def _told(error: BaseException, frames: Frames) -> str:
    lines, previous = ["Traceback (most recent call last):"], -1
    for index in _kept(frames):
        frame, number = frames[index]
        if index - previous > 1:
            lines.append(f"  ... {index - previous - 1} more")
        code, previous = frame.f_code, index
        lines.append(
            f'  File "{code.co_filename[-_LINE_CHARS:]}", line {number}, in {code.co_name}'
        )
        if source := linecache.getline(code.co_filename, number or 0).strip():
            lines.append(f"    {source[:_LINE_CHARS]}")
    inner = error.exceptions[:_EXCEPTIONS] if isinstance(error, BaseExceptionGroup) else ()
    return "\n".join([*lines, _named(error), *(f"  + {_named(each)}" for each in inner)])


def _named(error: BaseException) -> str:
    message = printable(error)[:_MESSAGE_CHARS]
    return f"{type(error).__name__}: {message}" if message else type(error).__name__


def _kept(frames: Frames) -> list[int]:
    """Of too many frames, those of installed packages go first, and then those in the middle."""
    last = len(frames) - 1

    def worth(index: int) -> tuple[bool, bool, int]:
        return index in (0, last), not _is_installed(frames[index][0]), abs(2 * index - last)

    return sorted(sorted(range(len(frames)), key=worth)[-_FRAMES:])
