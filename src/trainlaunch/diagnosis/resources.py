"""What the samples add to the reason, when a process was killed or a disk has filled."""

from __future__ import annotations

from typing import Mapping, Sequence

from trainlaunch.model.samples import Sample

_WORTH_MENTIONING = 50e6


def memory_line(samples: Sequence[Sample], task: str, peak: int, limit: int) -> str:
    """``peak`` is what the kernel saw of its largest process, which a quick rise cannot escape."""
    used = max([peak, *(sample.memory.get(task, 0) for sample in samples[-3:])])
    if used < _WORTH_MENTIONING:
        return ""
    # Pages that its processes share have been counted for each.
    line = f"Before that, its memory had grown to {_part(min(used, limit), limit)}"
    together = sum(samples[-1].memory.values()) if samples else 0
    if together > 1.5 * used:
        line += f", and that of all tasks on this host to {_part(min(together, limit), limit)}"
    return line


def full_disk(
    samples: Sequence[Sample], disks: Mapping[str, tuple[int, int]], *, is_suspected: bool
) -> str:
    """``disks`` has the free and total bytes now. A failed write may have been cleaned up since."""
    rooms = [
        (min([free, *(sample.free.get(folder, free) for sample in samples[-3:])]), total, folder)
        for folder, (free, total) in disks.items()
        if total
    ]
    if not rooms:
        return ""
    free, total, folder = min(rooms, key=lambda room: room[0] / room[1])
    # Some libraries report a full disk only as a write that has failed.
    is_full = free < total / 10 if is_suspected else free < min(total / 100, 10e6)
    return f"the disk of {folder} had filled to {_part(total - free, total)}" if is_full else ""


def _part(used: float, total: float) -> str:
    unit, name = (1e9, "GB") if total >= 1e9 else (1e6, "MB")
    return f"{used / unit:.1f} of {round(total / unit, 1):g} {name}"
