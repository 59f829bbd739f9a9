"""After the verdict: ends every process, and passes on the last of their output."""

from __future__ import annotations

import signal
import threading
import time
from typing import Callable, Iterable, Sequence

from trainlaunch.host.policy import Role
from trainlaunch.host.tracked import Tracked
from trainlaunch.system.relay import join_while_output_flows


def end_children(children: Sequence[Tracked]) -> None:
    """No script gets a SIGTERM now: a checkpoint cut off half way could replace a good one."""
    graceful = []
    for tracked in reversed(children):
        if tracked.retirement:
            tracked.retirement.answer()
            graceful.append(tracked.child)
        elif tracked.raised:
            # It may still be printing its traceback.
            graceful.append(tracked.child)
        elif tracked.role in (Role.SERVICE, Role.FINITE_SERVICE):
            tracked.child.signal(signal.SIGTERM)
            graceful.append(tracked.child)
        else:
            tracked.child.kill()
    _wait_for_all((child.ended for child in graceful), 1)
    for child in graceful:
        child.kill()
    _wait_for_all((tracked.child.ended for tracked in children), 1)
    # A filter that a shell script left behind, such as tee, has a moment to finish.
    _wait_for_all((t.child.stdout.ended for t in children if t.is_script), 0.2)
    for tracked in children:
        tracked.child.kill_survivors()


def finish_output(children: Sequence[Tracked], hurry: Callable[[], bool]) -> None:
    relays = [relay for t in children for relay in (t.child.stdout, t.child.stderr)]
    for relay in relays:
        relay.finish()
    for relay in relays:
        if not join_while_output_flows(relay.thread, hurry):
            break


def _wait_for_all(events: Iterable[threading.Event], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for event in events:
        event.wait(deadline - time.monotonic())
