"""Autosave for Hugging Face's Trainer, and so for those of TRL and other subclasses."""

from __future__ import annotations

import contextlib
import functools
import glob
import inspect
import os
import sys
from typing import Any, Callable, Iterator

from .. import layouts
from .training import MOST_KEPT, Training, can_gather

OLDEST, NEWEST = (4, 46), (5, 27)


def patch(trainer_class: Any, package: str) -> None:
    original = trainer_class.train

    @functools.wraps(original)
    def train(
        self: Any, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **named: Any
    ) -> Any:
        # A search's trials are not one training that could be resumed.
        if trial is not None or not can_gather(self.args.world_size):
            return original(self, resume_from_checkpoint, trial, *more, **named)
        training = _HuggingFaceTraining(self)
        checkpoint = training.choose_checkpoint(resume_from_checkpoint)
        with training.watching():
            result = original(self, checkpoint, trial, *more, **named)
        training.finish(self.state.global_step * (self.state.global_step < self.state.max_steps))
        return result

    trainer_class.train = train
    module: Any = sys.modules[trainer_class.__module__]
    if hasattr(module, "skip_first_batches"):
        module.skip_first_batches = _keeping_epoch(module.skip_first_batches)


def _keeping_epoch(skip: Callable[..., Any]) -> Callable[..., Any]:
    """An older accelerate would shuffle the rest of a resumed epoch as it did the first epoch."""

    def skip_first_batches(loader: Any, *arguments: Any, **named: Any) -> Any:
        shorter = skip(loader, *arguments, **named)
        if hasattr(loader, "iteration"):
            shorter.iteration = loader.iteration
        return shorter

    return skip_first_batches


class _HuggingFaceTraining(Training):
    """One call of ``Trainer.train``."""

    def __init__(self, trainer: Any) -> None:
        args = trainer.args
        super().__init__(
            args.process_index, args.local_process_index, args.world_size, args.output_dir
        )
        self._trainer = trainer
        self._checkpoint: str | None = None
        self._is_our_resume = False
        #: The step at which it has begun, the last to have ended, and the last that it has saved.
        self._first_step = self._ended_step = self._saved_step = 0

    def checkpoints_in(self, folder: str) -> list[str]:
        return sorted(glob.glob(os.path.join(glob.escape(folder), "checkpoint-[0-9]*")))

    def step_of(self, checkpoint: str) -> int | None:
        named = layouts.step_in_name(os.path.basename(os.path.normpath(checkpoint)))
        # With save_only_model it has no optimizer either.
        is_complete = glob.glob(os.path.join(glob.escape(checkpoint), "rng_state*.pth"))
        return named[1] if named and is_complete else None

    def best_checkpoints(self) -> list[str]:
        return list(filter(None, [self._trainer.state.best_model_checkpoint]))

    def choose_checkpoint(self, given: Any) -> Any:
        """``given`` is what the script has passed. True means the last in its output folder."""
        args, own = self._trainer.args, given
        if given is True:
            last = sys.modules["transformers.trainer_utils"].get_last_checkpoint
            own = last(args.output_dir) if os.path.isdir(args.output_dir) else None
        saves = not getattr(args, "enable_jit_checkpoint", False)
        chosen = self.begin(self._trainer.model, os.fspath(own) if own else None, saves=saves)
        if args.save_strategy != "no":
            self.advise_if_unkept()
        self._checkpoint, self._is_our_resume = chosen, bool(chosen and not own)
        # Where there is none, a script that insists gets Trainer's own error.
        return chosen or given

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Looks for a stop after each step and its evaluation, and after each batch of that."""
        trainer, handler = self._trainer, self._trainer.callback_handler

        def training_began() -> None:
            self._first_step = trainer.state.global_step
            self.agree_on(self._first_step, self._checkpoint)
            if self._is_our_resume:
                self._restore_callbacks()
            self._finish_evaluation()

        def step_ended() -> None:
            # After an epoch's last step it is called again, once that has been evaluated and saved.
            if trainer.state.epoch % 1 or self._ended_step == trainer.state.global_step:
                self._stop_if_asked()
            self._ended_step = trainer.state.global_step

        def saved() -> None:
            self._saved_step = trainer.state.global_step

        with contextlib.ExitStack() as stack:
            stack.enter_context(_followed(handler, "on_train_begin", training_began))
            stack.enter_context(_followed(handler, "on_prediction_step", self._stop_if_asked))
            stack.enter_context(_followed(handler, "on_save", saved))
            stack.enter_context(_followed(trainer, "_maybe_log_save_evaluate", step_ended))
            yield

    def _restore_callbacks(self) -> None:
        """Trainer saves a state such as early stopping's patience, but by default ignores it."""
        for callback in self._trainer.callback_handler.callbacks:
            saved = self._trainer.state.stateful_callbacks.get(type(callback).__name__)
            if isinstance(saved, dict):
                vars(callback).update(saved.get("attributes", {}))

    def _finish_evaluation(self) -> None:
        """Repeats an evaluation that the stop has cut short, whose score may be the best."""
        trainer, checkpoint = self._trainer, self._checkpoint
        due = trainer.state.stateful_callbacks.get("TrainerControl")
        if not (checkpoint and isinstance(due, dict) and due["args"].get("should_evaluate")):
            return
        trainer.control.should_evaluate, trainer.control.should_log = True, False
        trainer.control.should_save = due["args"].get("should_save", False)
        method = trainer._maybe_log_save_evaluate
        known = {"model": trainer.model_wrapped, "epoch": int(trainer.state.epoch)}
        names = inspect.signature(method).parameters
        # A save replaces the checkpoint's random states, which Trainer has yet to load.
        with _followed(trainer, "_evaluate", lambda: trainer._load_rng_state(checkpoint)):
            method(**{name: known.get(name) for name in names})

    def _stop_if_asked(self) -> None:
        trainer = self._trainer
        step = trainer.state.global_step
        # A training that is all but over may as well finish.
        if trainer.control.should_training_stop or not self.must_stop():
            return
        folder = self.output if self.may_save_in_output else self.folder
        path = os.path.join(folder, f"checkpoint-{step}")
        is_saved = self.may_save_in_output and step == self._saved_step
        if step > self._first_step and not (is_saved and not trainer.args.save_only_model):
            trainer.args.save_only_model = trainer.args.push_to_hub = False
            if not self.may_save_in_output:
                trainer.args.save_total_limit = MOST_KEPT
                trainer._get_output_dir = lambda trial: folder
            trainer._save_checkpoint(trainer.model_wrapped, None)
        self.exit_saved(step, path if step > self._first_step else "")


@contextlib.contextmanager
def _followed(owner: Any, name: str, then: Callable[[], None]) -> Iterator[None]:
    """Calls a function after each call of an object's method, whichever class defines that."""
    original, own = getattr(owner, name), vars(owner).get(name)

    @functools.wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        then()
        return result

    setattr(owner, name, method)
    try:
        yield
    finally:
        if own:
            setattr(owner, name, own)
        else:
            delattr(owner, name)
