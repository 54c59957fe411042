"""A progress bar on standard error, for work on many runs."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure.cli import output

_LINE_EVERY_SECONDS = 2.0


@contextmanager
def progress_bar(doing: str) -> Iterator[Callable[[int, int], None]]:
    """Yields what to call with the count so far and the total. A log gets a line now and then."""
    if not sys.stderr.isatty():
        due = time.monotonic() + _LINE_EVERY_SECONDS

        def say(done: int, total: int) -> None:
            nonlocal due
            if time.monotonic() >= due:
                due = time.monotonic() + _LINE_EVERY_SECONDS
                output.note(f"{doing}: {done:,} of {total:,}")

        yield say
        return
    from rich import progress as rich

    columns = rich.BarColumn(), rich.MofNCompleteColumn(), rich.TimeRemainingColumn()
    with rich.Progress(doing, *columns, console=output.console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
