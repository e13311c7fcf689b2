"""Tells the user on standard error what a long command is doing."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from . import launch

SECONDS_BETWEEN_LINES = 5.0
Say = Callable[[str], object]


@contextmanager
def working(doing: str, *, in_logs: bool = True) -> Iterator[Say]:
    """Show what rank 0 is doing, and yield a function that changes the text.

    A terminal gets a spinner. Anything else gets a line every few seconds, if `in_logs` is set.
    """
    console, stages = Console(stderr=True), [doing]
    if not launch.is_leader() or not (in_logs or console.file.isatty()):
        yield stages.append
    elif console.file.isatty():
        with console.status(doing) as status:
            yield lambda text: status.update(Text(text))
    else:
        is_done, started = threading.Event(), time.monotonic()

        def report() -> None:
            while not is_done.wait(SECONDS_BETWEEN_LINES):
                print(f"{stages[-1]} ({time.monotonic() - started:.0f} s)", file=sys.stderr)

        reporter = threading.Thread(target=report, daemon=True)
        reporter.start()
        try:
            yield stages.append
        finally:
            is_done.set()
            reporter.join()
