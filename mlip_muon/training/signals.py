"""Stop between two steps when asked to."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Stopped(SystemExit):
    """The run was saved after a signal. The exit status is the shell's for that signal."""


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield a list that collects SIGINT and SIGTERM, in place of their usual effect."""
    received: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()  # no other may handle them
    previous = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in ((signal.SIGINT, signal.SIGTERM) if in_main else ())
    }
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
