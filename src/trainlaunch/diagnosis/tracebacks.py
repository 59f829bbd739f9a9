"""Reads what Python and its libraries print: tracebacks, crash dumps and progress bars.

Every pattern here meets whatever a script has printed, so none may take more than linear time.
"""

from __future__ import annotations

import re
import signal
from typing import Iterable, Sequence

from trainlaunch.inject.lines import COLOUR
from trainlaunch.model.facts import Error, Frame

HEADER = "Traceback (most recent call last):"
CRASH_HEADER = "Fatal Python error: "

_FRAME = r'\s+File "(.+)", line (\d+)(?:,? in (.+))?'
_LINKS = ("The above exception was the direct cause", "During handling of the above exception")
_CRASHES = {
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating": "SIGFPE",
    "Illegal instruction": "SIGILL",
    "Segmentation fault": "SIGSEGV",
}
_UNPRINTED = rf"{COLOUR.pattern}|[\0\b]"
# tqdm's bar ends with its times. Keras's and rich's fill their lines.
_TQDM_END = r"\[[\d:]{4,12}[<,][^\[\]]*\]"
_WHOLE_LINE_BAR = r"\[[=>.]{10}|[━█]{5}"
_LONGEST_LINE = 2000


def frames_of(reported: Iterable[tuple[str, int, str]]) -> tuple[Frame, ...]:
    return tuple(Frame(*frame) for frame in reported)


def plain_lines(text: str) -> list[str]:
    """The lines that say something, without colours, progress bars and rulers."""
    lines = []
    for line in re.sub(_UNPRINTED, "", text).splitlines():
        *bars, rest = re.split(_TQDM_END, line[:_LONGEST_LINE])
        if bars and not re.search(r"\d%\||it/s|s/it|B/s", line):
            rest = line[:_LONGEST_LINE]
        if rest.strip(" \t-=*") and not re.search(_WHOLE_LINE_BAR, rest):
            lines.append(rest.rstrip())
    return lines


def unquoted(error: Error) -> list[Error]:
    """The exception and its causes, where its message quotes a worker's traceback.

    Data loaders, pools and ``mp.spawn`` all raise a worker's error again in that way.
    """
    *outer, innermost = parse_printed(error.text) or [error]
    if innermost is error:
        return [error]
    return [*outer, innermost.replace(frames=(*error.frames, *innermost.frames))]


def parse_printed(text: str) -> list[Error]:
    """The last exception that the text shows, and then its causes."""
    # PyTorch puts the rank before each line.
    before, *blocks = re.sub(r"(?m)^\[rank\d+\]: ", "", text).split(HEADER + "\n")
    chain: list[Error] = []
    for block in blocks:
        error = _parse_block(block)
        if any(link in before[-200:] for link in _LINKS):
            chain.insert(0, error)
        elif chain and before.endswith("Original "):
            chain = [error.replace(frames=(*chain[0].frames, *error.frames))]
        else:
            chain = [error]
        before = block
    return [error for error in chain if error.text]


def parse_output(text: str) -> list[Error]:
    """As ``parse_printed``, for output, in which a message's further lines may be anything."""
    chain = parse_printed(text)
    return [chain[0].replace(text=chain[0].text.splitlines()[0]), *chain[1:]] if chain else []


def error_of_a_process(output: str) -> Error | None:
    """The last traceback, if ``multiprocessing`` has printed it for one of its processes."""
    for error in parse_output(output)[:1]:
        if error.frames and error.frames[0].path.endswith("/multiprocessing/process.py"):
            return error
    return None


def _parse_block(block: str) -> Error:
    lines = block.splitlines()
    margin = max(len(block) - len(block.lstrip(" ")) - 2, 0)
    end = next((n for n, line in enumerate(lines) if line[margin:][:1].strip()), len(lines))
    # What follows an empty line is more likely other output than the message.
    message = "\n".join(lines[end:]).partition("\n\n")[0].strip()
    text = message.strip('"').strip() if message.endswith('"""') else message
    return Error(text, _parse_frames(lines[:end]))


def _parse_frames(lines: Iterable[str]) -> tuple[Frame, ...]:
    found = filter(None, (re.fullmatch(_FRAME, line[:_LONGEST_LINE]) for line in lines))
    return tuple(Frame(match[1], int(match[2]), match[3] or "?") for match in found)


def parse_stacks(dump: str) -> tuple[tuple[Frame, ...], ...]:
    """Each thread's frames in faulthandler's dump, innermost last. The main thread is last."""
    threads: list[list[str]] = []
    for line in dump.splitlines():
        if re.match(r"(Current t|T)hread 0x|Stack \(most", line):
            threads.append([])
        elif threads:
            threads[-1].append(_unescape(line))
    stacks = tuple(map(_without_watcher, map(_parse_frames, threads)))
    if dump.endswith("\n...\n"):
        # It stops after the 100 newest threads.
        return (*stacks, (Frame("<over 100 threads>", 0, "an unknown place"),))
    return stacks


def _without_watcher(innermost_first: Sequence[Frame]) -> tuple[Frame, ...]:
    """Outside the watcher's ``try`` there is only the frame that it took the program from."""
    frames: list[Frame] = []
    for frame in innermost_first:
        if not frame.path.endswith("/inject/watcher.py"):
            frames.insert(0, frame)
        elif frame.function == "_run":
            break
    return tuple(frames)


def parse_crash(text: str) -> tuple[int | None, tuple[Frame, ...]]:
    """The signal and the frames that faulthandler has printed for a Python that crashed."""
    _, found, dump = text.rpartition(CRASH_HEADER)
    if not found:
        return None, ()
    number = next(
        (int(signal.Signals[name]) for said, name in _CRASHES.items() if dump.startswith(said)),
        None,
    )
    _, current, rest = dump.partition("Current thread 0x")
    crashed = parse_stacks(current + rest)[:1] or parse_stacks(dump)[-1:]
    return number, crashed[0] if crashed else ()


def format_chain(chain: Sequence[Error]) -> str:
    """Writes an exception and its causes much as Python prints them."""
    lines = []
    for error in reversed(chain):
        lines.append(HEADER)
        lines += [f'  File "{f.path}", line {f.line}, in {f.function}' for f in error.frames]
        lines.append(error.text)
    return "\n".join(lines)


def _unescape(text: str) -> str:
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)


def read_own_reason(path: str) -> str:
    """The failure reason that a script has written to that file, if it has."""
    try:
        with open(path, encoding="utf-8", errors="replace", newline="") as file:
            text = file.read(1 << 20)
    except OSError:
        return ""
    return text if text.strip() else ""
