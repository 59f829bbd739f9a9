"""Exceptions and stacks as records, from the watcher's reports or from printed text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Iterable, Sequence

from trainlaunch.model.record import Record

HEADER = "Traceback (most recent call last):"
_FRAME = r'\s+File "(.+)", line (\d+)(?:,? in (.+))?'
_LINKS = ("The above exception was the direct cause", "During handling of the above exception")


@dataclass(frozen=True)
class Frame(Record):
    path: str
    line: int
    function: str


@dataclass(frozen=True)
class Error(Record):
    #: Its class and message. A plain ``sys.exit(3)`` has none.
    text: str
    #: Innermost last.
    frames: Sequence[Frame] = ()
    #: Where it was raised, if that may be on another host than the one that reports it.
    origin: str = ""


@dataclass(frozen=True)
class Raised(Record):
    """How one Python's program ended badly."""

    status: int
    #: The exception, and then its causes.
    chain: Sequence[Error] = ()
    #: That Python is the launcher's own child, so no shell or wrapper can have dealt with it.
    is_root: bool = True
    #: If the script's own launcher started it.
    rank: int | None = None
    program: str = ""
    time: float = 0

    @property
    def text(self) -> str:
        return self.chain[0].text if self.chain else ""


def is_users(path: str) -> bool:
    """False for a file of a library, or of Python itself."""
    return not re.search(r"^<(?!string|stdin)|-packages/|/lib(64)?/python\d", path)


def chain_of(reported: Iterable[tuple[str, Iterable[tuple[str, int, str]]]]) -> tuple[Error, ...]:
    """An exit that an exception led to, as Hydra's, is that exception."""
    errors = (Error(text, tuple(Frame(*frame) for frame in frames)) for text, frames in reported)
    return tuple(inner for error in errors if error.text for inner in _unwrapped(error))


def _unwrapped(error: Error) -> Sequence[Error]:
    """Data loaders, pools and ``mp.spawn`` quote a worker's traceback in their own message."""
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


def of_a_process(printed: str, time: float = 0) -> list[Raised]:
    """A ``multiprocessing.Process`` catches its own exception, and only prints it."""
    chain = parse_printed(printed)
    outermost = next(iter(chain[0].frames), None) if chain else None
    if not (outermost and outermost.path.endswith("/multiprocessing/process.py")):
        return []
    # A message's further lines cannot be told from later output.
    error = chain[0].replace(text=chain[0].text.splitlines()[0])
    return [Raised(1, [error], is_root=False, time=time)]


def of_a_process_just_before(output: str, time: float) -> list[Raised]:
    """The same, where the parent's own traceback is the very next thing in the output."""
    before = output.rpartition(HEADER)[0].rstrip()
    return [raised for raised in of_a_process(before, time) if before.endswith(raised.text)]


def _parse_block(block: str) -> Error:
    lines = block.splitlines()
    margin = len(block) - len(block.lstrip(" ")) - 2
    end = next(
        (n for n, line in enumerate(lines) if line[max(margin, 0) :][:1].strip()), len(lines)
    )
    found = filter(None, (re.fullmatch(_FRAME, line) for line in lines[:end]))
    frames = tuple(Frame(match[1], int(match[2]), match[3] or "?") for match in found)
    # What follows an empty line is more likely other output than the message.
    message = "\n".join(lines[end:]).partition("\n\n")[0]
    return Error(
        message.strip().strip('"').strip() if message.endswith('"""') else message.strip(), frames
    )


def parse_stacks(dump: str) -> list[list[Frame]]:
    """Each thread's frames in faulthandler's format, innermost last. The main thread is last."""
    if dump.endswith("\n...\n"):
        # It stops after the 100 newest threads.
        dump += 'Thread 0x:\n  File "<over 100 threads>", line 0 in an unknown place\n'
    return [
        _frames_of(body) for body in re.findall(r"(?:hread 0x|Stack \(most).*\n((?:  .*\n)*)", dump)
    ]


def _frames_of(stack: str) -> list[Frame]:
    # Outside the watcher there is only the frame that it took the program from.
    found = re.findall(_FRAME, re.split(r'  File ".*/standalone/watch\.py"', stack)[0])
    return [Frame(_unescape(path), int(line), _unescape(name)) for path, line, name in found[::-1]]


def parse_crash(text: str) -> list[Frame]:
    """The frames that faulthandler printed when a Python crashed."""
    _, found, dump = text.rpartition("Fatal Python error: ")
    crashed = parse_stacks(dump.partition("Current t")[2])[:1] or parse_stacks(dump)[-1:]
    return crashed[0] if found and crashed else []


def format_chain(chain: Sequence[Error]) -> str:
    """Much as Python prints it."""
    lines = []
    for error in reversed(chain):
        lines.append(HEADER)
        lines += [f'  File "{f.path}", line {f.line}, in {f.function}' for f in error.frames]
        lines.append(error.text)
    return "\n".join(lines)


def _unescape(text: str) -> str:
    escape = r"\\(x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})"
    return re.sub(escape, lambda match: chr(int(match[1][1:], 16)), text)
