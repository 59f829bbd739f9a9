"""Exit statuses, which are negative for a signal, as numbers and in words."""

from __future__ import annotations

import signal

# By name, because `attach` loads this on Windows too.
_CRASHES = ("SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL", "SIGSEGV")


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def exit_code(status: int) -> int:
    """As a shell reports it."""
    return 128 - status if status < 0 else status


def in_words(status: int) -> str:
    if status < 0:
        return f"was killed by {signal_name(-status)}"
    suffix = f" ({signal_name(status - 128)})" if 128 < status < 128 + 32 else ""
    return f"exited with status {status}{suffix}"


def crash_signal(status: int | None) -> int | None:
    """The signal by which a process crashed or was killed, if the status tells of one.

    A shell passes signal n on as 128 + n, and a Python that calls ``sys.exit(-n)`` as 256 - n.
    """
    code = exit_code(status or 0)
    numbers = (n for n in (code - 128, 256 - code) if 0 < n < 32)
    return next((number for number in numbers if signal_name(number) in _CRASHES), None)
