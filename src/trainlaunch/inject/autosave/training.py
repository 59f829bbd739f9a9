"""One call of ``train`` or ``fit`` under autosave, as far as it is the same in both frameworks."""

from __future__ import annotations

import abc
import atexit
import contextlib
import functools
import json
import os
import sys
import threading
import zlib
from typing import Any, NoReturn, Sequence, TypeVar

from .. import AUTOSAVE_VARIABLE, RANK_VARIABLES, control, layouts, stopping
from . import best
from .records import Places, Records, TrainingRecord

T = TypeVar("T")

#: Of autosave's own checkpoints. The newest may not have reached the platform's storage whole.
MOST_KEPT = 2
_PLACES = Places(**json.loads(os.environ[AUTOSAVE_VARIABLE]))
_RECORDS = Records(_PLACES)


class AutosaveError(RuntimeError):
    """The ranks cannot go on from one and the same checkpoint."""

    __module__ = "trainlaunch"


def say(text: str) -> None:
    print(f"trainlaunch: {text}", file=sys.stderr, flush=True)


@functools.lru_cache(maxsize=None)
def _counter(size: int, pid: int) -> stopping.CallCounter:
    """One for all of a process's trainings, because a stop may find its ranks in different ones."""
    return stopping.CallCounter("autosave", size)


def is_inside(path: str, folder: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(f"{os.path.realpath(folder)}/")


class Training(abc.ABC):
    """Chooses a checkpoint to resume from, and says when to save. All ranks make the same calls."""

    def __init__(self, rank: int, local_rank: int, size: int, output: str) -> None:
        """``output`` is where the script keeps checkpoints of its own."""
        self.rank, self.size = rank, size
        self._is_first_on_host = not local_rank
        self.output = output if "://" in output else os.path.abspath(output)
        self.counter: stopping.CallCounter | None = None
        #: Autosave's own folder for this training.
        self.folder = ""
        #: The script's own resume would look for a checkpoint of ours in ``output``.
        self.may_save_in_output = False
        self._record: TrainingRecord | None = None

    @abc.abstractmethod
    def checkpoints_in(self, folder: str) -> list[str]:
        """The paths of all, whole or not."""

    @abc.abstractmethod
    def step_of(self, checkpoint: str) -> int | None:
        """None if training cannot go on from it."""

    @abc.abstractmethod
    def best_checkpoints(self) -> list[str]:
        """The paths of those that the script keeps for their scores."""

    def begin(self, model: Any, own_resume: str | None, *, saves: bool) -> str | None:
        """Gives the checkpoint to resume from. Without ``saves``, the script handles a stop."""
        if not any(self.gather(not saves or stopping.is_scripts_to_handle())):
            with contextlib.suppress(OSError):
                self.counter = _counter(self.size, os.getpid())
        elif not self.rank:
            say("The script handles a stop by itself, so autosave only resumes")
        fields, owns_output = self.gather(((), False) if self.rank else self._claim(model))[0]
        self._record = record = TrainingRecord(*fields)
        self.folder = os.path.join(_RECORDS.folder, record.name)
        is_kept = is_inside(self.output, _PLACES.checkpoint_dir)
        self.may_save_in_output = is_kept and owns_output and not record.foreign
        scripts = self.checkpoints_in(self.output) if owns_output else []
        scripts = [path for path in scripts if path not in record.foreign]
        # From the checkpoint at which it has stopped early, it would train on.
        earlier = [path for path in scripts if (self.step_of(path) or 0) < record.early_end]
        scripts = earlier or scripts
        is_shared = is_kept or is_inside(self.output, _PLACES.model_dir)
        ours = self._newest([*self.checkpoints_in(self.folder), *(scripts if is_shared else ())])
        # Elsewhere, only some hosts may have them, and then they do not count.
        unshared = self._newest(() if is_shared else scripts)
        is_everywhere = len(set(self.gather(unshared[0]))) == 1
        step, path = unshared if is_everywhere and unshared[0] > ours[0] else ours
        news = f"autosave resumes at step {step}, from {path}" if path else ""
        if own_resume:
            # It may be anywhere, even in S3. Then the ranks compare their steps after the load.
            own_step = self.step_of(own_resume) or 0
            is_behind = 0 < own_step < step
            news = f"The script resumes by itself, though {path} is later" if is_behind else ""
            step, path = own_step, own_resume
        if path and self._is_first_on_host:
            best.restore(self._best_folder, self.output, tuple(_PLACES.markers))
        # Now, because the load may itself need all ranks.
        self.agree_on(step, path)
        if news and not self.rank:
            say(news)
        if path and not self.rank:
            control.tell_launcher(control.Resumed(str(path)))
        return path or None

    def agree_on(self, step: int, source: str | None) -> None:
        """Raises unless all ranks would begin at that step."""
        everyone = self.gather((step, source))
        starts = [f"at step {step} ({source or 'with no checkpoint'})" for step, source in everyone]
        for rank, (other_step, _) in enumerate(everyone):
            if other_step != everyone[0][0]:
                raise AutosaveError(
                    f"rank 0 would resume {starts[0]}, but rank {rank} {starts[rank]}. Every host "
                    f"must see the same checkpoints: keep them in {_PLACES.checkpoint_dir}, and "
                    "restart by the launcher's max_restarts"
                )

    def advise_if_unkept(self) -> None:
        """For a script that saves now and then by itself."""
        if not (self.rank or is_inside(self.output, _PLACES.checkpoint_dir)):
            say(
                f"The script's own checkpoints, in {self.output}, may not outlive its hosts. To "
                f"resume after one is lost with no warning, keep them in {_PLACES.checkpoint_dir}"
            )

    def must_stop(self) -> bool:
        """Is called once in every step."""
        if not (self.counter and self.counter.is_last_call()):
            return False
        # The script may have set a handler since the training began.
        if any(self.gather(stopping.is_scripts_to_handle())):
            self.counter = None
        return self.counter is not None

    def exit_saved(self, step: int, path: str) -> NoReturn:
        """Ends the script, so that it writes no final model."""
        assert self.counter
        self._note(is_finished=False)
        self.gather(None)
        if self._is_first_on_host and not is_inside(self.output, _PLACES.checkpoint_dir):
            best.store(self.best_checkpoints(), self.output, self._best_folder)
        self.gather(None)
        if not self.rank:
            done = f"has saved step {step} in {path}" if path else "has no new step to save"
            say(f"autosave {done}, and ends the script")
        can_exit = threading.current_thread() is threading.main_thread()
        self.counter.tell(control.Autosaved(os.getpid(), can_exit))
        if not can_exit:
            threading.Event().wait()
        atexit.register(_leave_process_group)
        sys.exit(0)

    def finish(self, early_end: int) -> None:
        """``early_end`` is its last step if it has stopped early, and else 0."""
        self._note(is_finished=True, early_end=early_end)

    def gather(self, value: T) -> list[T]:
        """Every rank's value."""
        values = [value] * self.size
        if self.size > 1:
            sys.modules["torch.distributed"].all_gather_object(values, value)
        return values

    def _claim(self, model: Any) -> tuple[tuple[Any, ...], bool]:
        """This training's record, and whether no later training has the same output."""
        # A lazy parameter refuses to give its shape.
        shapes = [(name, tuple(value.size())) for name, value in model.named_parameters()]
        # Hosts and ranks that each train alone have a training each.
        alone = [_PLACES.host, *map(os.environ.get, (*RANK_VARIABLES, "LOCAL_RANK"))]
        kind = f"{os.path.basename(sys.argv[0])} {_digest(shapes, self.size == 1 and alone)}"
        # A digest, because arguments may hold secrets.
        arguments = _digest(sys.argv[1:])
        record = _RECORDS.claim(TrainingRecord(kind, arguments, self.output, _PLACES.attempt))
        known, present = _RECORDS.read(), self.checkpoints_in(self.output)
        others = [old for old in known if old.output == self.output and old.name != record.name]
        is_new = all(old.name != record.name for old in known)
        if is_new and (others or not is_inside(self.output, _PLACES.checkpoint_dir)):
            record = record._replace(foreign=present)
        # Scripts take a folder that is not empty for one that has a checkpoint.
        is_untouched = not (known or present) and is_inside(_PLACES.checkpoint_dir, self.output)
        self._keep(record, on_disk=not is_untouched)
        return tuple(record), all(old.number < record.number for old in others)

    @property
    def _best_folder(self) -> str:
        return os.path.join(self.folder, f"best-of-host-{_PLACES.host}")

    def _note(self, **changes: Any) -> None:
        if self._record and not self.rank:
            self._keep(self._record._replace(**changes))

    def _keep(self, record: TrainingRecord, *, on_disk: bool = True) -> None:
        try:
            _RECORDS.keep(record, on_disk=on_disk)
        except OSError as error:
            say(f"autosave cannot write to {_RECORDS.folder}: {error.strerror}")

    def _newest(self, checkpoints: Sequence[str]) -> tuple[int, str]:
        """The step and path of the newest that is whole. Of two at one step, the first is taken."""
        steps = sorted(
            ((self.step_of(path) or 0, path) for path in checkpoints), key=lambda one: -one[0]
        )
        whole = (one for one in steps if layouts.condition_of(one[1], _PLACES.markers).is_whole)
        return next((one for one in whole if one[0]), (0, ""))


def _digest(*values: object) -> str:
    return f"{zlib.crc32(ascii(values).encode()):08x}"


def _leave_process_group() -> None:
    """The script's own call is never reached, and gloo's threads may abort an exit without one."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        distributed.destroy_process_group()


def can_gather(size: int) -> bool:
    """Whether that many ranks are one process group of PyTorch's. If not, it says so."""
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if size == 1 or (distributed and has_group and distributed.get_world_size() == size):
        return True
    say(f"autosave is OFF: the {size} ranks do not train by torch.distributed")
    return False
