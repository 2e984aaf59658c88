"""Faults at a chosen moment. As a script: faults.py FAULT MESSAGE COUNT ARGUMENTS... runs the command
line, and strikes at the first file stored after the COUNT-th log line that starts with MESSAGE."""

import logging
import os
import signal
import sys
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def at_message(start, action, count=1):
    """Call `action` when the fit logs its `count`-th line that begins with `start`."""
    seen = []

    class Trigger(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith(start):
                seen.append(record)
                if len(seen) == count:
                    action()

    log, trigger = logging.getLogger("eigenfold"), Trigger()
    level = log.level
    log.setLevel(logging.INFO)
    log.addHandler(trigger)
    try:
        yield
    finally:
        log.removeHandler(trigger)
        log.setLevel(level)
    assert len(seen) >= count, f"the fit never logged {start!r}"


def kill(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_while_storing():
    """Between writing a file and putting it in its place."""
    sys.addaudithook(lambda event, _: event in ("os.rename", "os.link") and kill())


def fill_the_disk():
    """From now on every new file leads to /dev/full."""

    def redirect(event, arguments):
        if event == "open" and str(arguments[0]).endswith(".partial"):
            with suppress(FileExistsError):
                Path(arguments[0]).symlink_to("/dev/full")

    sys.addaudithook(redirect)


if __name__ == "__main__":
    from eigenfold.cli import main

    fault, message, count, *sys.argv[1:] = sys.argv[1:]
    with at_message(message, globals()[fault], int(count)):
        main()
