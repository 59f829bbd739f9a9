"""Autosave for Lightning's Trainer.

By itself, Lightning resumes an epoch from its first batch and with new random numbers. So every
checkpoint also gets each rank's random states, with which a resume finds the very next batch.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import importlib
import json
import os
import random
import shutil
import sys
from typing import Any, Callable

from .. import layouts
from .training import MOST_KEPT, Training, can_gather, is_inside

OLDEST, NEWEST = (2, 5), (2, 6)
# What we add to a checkpoint.
_KEY = "trainlaunch_autosave"


def patch(trainer_class: Any, package: str) -> None:
    def class_in(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"{package}.{module}"), name)

    connector = class_in("trainer.connectors.checkpoint_connector", "_CheckpointConnector")
    _wrap(connector, "_restore_modules_and_callbacks", _restore)
    _wrap(connector, "dump_checkpoint", _dump)
    _wrap(
        class_in("callbacks.model_checkpoint", "ModelCheckpoint"), "load_state_dict", _load_scores
    )
    _wrap(trainer_class, "_run_stage", _run)
    _wrap(trainer_class, "save_checkpoint", _save)
    _wrap(class_in("loops.fetchers", "_PrefetchDataFetcher"), "__iter__", _begin_epoch)
    _wrap(class_in("loops.training_epoch_loop", "_TrainingEpochLoop"), "advance", _advance)
    _wrap(class_in("loops.training_epoch_loop", "_TrainingEpochLoop"), "on_run_start", _run_epoch)


def _wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """``wrapper`` takes the original method, and then that method's own arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*arguments: Any, **named: Any) -> Any:
        return wrapper(original, *arguments, **named)

    setattr(owner, name, method)


#: The fit that has chosen its checkpoint, and the one whose loop is running.
_prepared: _LightningTraining | None = None
_running: _LightningTraining | None = None
#: For the checkpoint that is being saved.
_positions = ""


def _restore(original: Any, connector: Any, path: Any = None, *more: Any, **named: Any) -> None:
    """Lightning calls this once the ranks are connected."""
    global _prepared
    trainer = connector.trainer
    # The Tuner's searches are fits too.
    is_search = any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)
    is_training = trainer.state.fn == "fit" and not (is_search or trainer.fast_dev_run)
    if not (is_training and can_gather(trainer.world_size)):
        original(connector, path, *more, **named)
        return
    _prepared = training = _LightningTraining(trainer)
    own = os.fspath(path) if path else None
    training.resumes_itself = bool(own)
    chosen = training.begin(trainer.lightning_module, own, saves=True)
    if trainer.checkpoint_callbacks:
        training.advise_if_unkept()
    if chosen and not own and "weights_only" in original.__code__.co_varnames:
        # The job has written it itself, and it may hold any of the script's hyperparameters.
        more, named = (), {"weights_only": False}
    original(connector, chosen, *more, **named)
    training.take_position(connector._loaded_checkpoint)


def _load_scores(original: Any, callback: Any, state: dict[str, Any]) -> None:
    """Goes on in the earlier run's folder. In a new one, Lightning would forget the best scores."""
    folder = state.get("dirpath")
    is_ours = _prepared and _prepared.is_versioned and not _prepared.resumes_itself
    if _prepared and is_ours and folder and is_inside(folder, _prepared.output):
        callback.dirpath = folder
    original(callback, state)


def _run(original: Any, trainer: Any) -> Any:
    global _prepared, _running
    if not (_prepared and _prepared.trainer is trainer):
        return original(trainer)
    training, outer, _running, _prepared = _prepared, _running, _prepared, None
    try:
        training.agree_on(trainer.global_step, trainer.ckpt_path and os.fspath(trainer.ckpt_path))
        if training.counter:
            # Lightning has just set a handler, whose broadcast can deadlock the ranks.
            training.counter.shield()
        result = original(trainer)
    finally:
        _running = outer
    training.finish(trainer.global_step if trainer.should_stop else 0)
    return result


def _save(original: Any, trainer: Any, *arguments: Any, **named: Any) -> None:
    """Every rank calls this. Some scripts call ``dump_checkpoint`` on one alone."""
    global _positions
    _positions = _running.position() if _running and _running.trainer is trainer else ""
    try:
        original(trainer, *arguments, **named)
    finally:
        _positions = ""


def _dump(original: Any, connector: Any, *arguments: Any, **named: Any) -> Any:
    checkpoint = original(connector, *arguments, **named)
    # One that holds only the weights has no schedulers.
    if _positions and "lr_schedulers" in checkpoint:
        checkpoint[_KEY] = _positions
    return checkpoint


def _begin_epoch(original: Any, fetcher: Any) -> Any:
    if _running and fetcher is _running.trainer.fit_loop._data_fetcher:
        _running.states = [_random_states()]
    return original(fetcher)


def _run_epoch(original: Any, loop: Any, fetcher: Any) -> None:
    original(loop, fetcher)
    if _running and _running.trainer is loop.trainer:
        _running.find_position(fetcher)


def _advance(original: Any, loop: Any, fetcher: Any) -> None:
    if _running and _running.trainer is loop.trainer:
        _running.before_batch()
    original(loop, fetcher)


class _LightningTraining(Training):
    """One call of ``Trainer.fit``."""

    def __init__(self, trainer: Any) -> None:
        folders = [getattr(one, "dirpath", None) for one in trainer.checkpoint_callbacks]
        output = os.fspath(next(filter(None, folders), trainer.default_root_dir))
        super().__init__(trainer.global_rank, trainer.local_rank, trainer.world_size, output)
        # By default each run has its own VERSION/checkpoints, which rank 0's logger names.
        version = None if self.rank or not trainer.loggers else trainer.loggers[0].version
        endings = f"/{version}/checkpoints", f"/version_{version}/checkpoints"
        self.is_versioned = self.gather(self.output.endswith(endings))[0]
        if self.is_versioned:
            self.output = os.path.dirname(os.path.dirname(self.output))
        self.trainer, self.resumes_itself = trainer, False
        #: The random states when this epoch's loader was started, and before its first batch.
        self.states: list[str] = []
        #: Where the checkpoint was made, until training has got there.
        self._position: dict[str, Any] | None = None

    def checkpoints_in(self, folder: str) -> list[str]:
        patterns = ["*.ckpt", *(["*/checkpoints/*.ckpt"] if self.is_versioned else [])]
        return sorted(p for one in patterns for p in glob.glob(f"{glob.escape(folder)}/{one}"))

    def step_of(self, checkpoint: str) -> int | None:
        return layouts.lightning_step(checkpoint)

    def best_checkpoints(self) -> list[str]:
        callbacks = self.trainer.checkpoint_callbacks
        kept = [path for one in callbacks for path in getattr(one, "best_k_models", ())]
        return [*kept, *(getattr(one, "best_model_path", "") for one in callbacks)]

    def position(self) -> str:
        """Every rank's, as text, which any ``torch.load`` accepts."""
        own = {
            "epoch": self.trainer.current_epoch,
            "states": [*self.states, _random_states()],
            "metrics": self._monitored_metrics(),
        }
        return json.dumps(self.gather(self._position or own))

    def take_position(self, checkpoint: dict[str, Any]) -> None:
        positions = json.loads(checkpoint.get(_KEY, "[]"))
        self._position = positions[self.rank] if len(positions) == self.size else None

    def find_position(self, fetcher: Any) -> None:
        """At the start of an epoch: after a resume, reads past the batches that are done."""
        loop, position = self.trainer.fit_loop, self._position
        done = loop.epoch_loop.batch_progress.current.ready
        if position:
            self._resume_plateau_schedulers(position)
        if not position or loop.epoch_loop.done:
            return
        *earlier, last = position["states"]
        self._position = None
        is_stateful = all(
            hasattr(one, "load_state_dict") for one in loop._combined_loader.flattened
        )
        if position["epoch"] != self.trainer.current_epoch:
            _set_random_states(last)
            iter(fetcher)
            return
        if earlier and not is_stateful:
            _set_random_states(earlier[0])
            iter(fetcher)
            _set_random_states(earlier[-1])
            for _ in range(done):
                next(fetcher, None)
        self.states = earlier
        _set_random_states(last)

    def before_batch(self) -> None:
        trainer, loop = self.trainer, self.trainer.fit_loop.epoch_loop
        if len(self.states) == 1:
            self.states.append(_random_states())
        # Gradients that are being accumulated are in no checkpoint.
        is_between_steps = not loop.batch_progress.current.ready % trainer.accumulate_grad_batches
        if is_between_steps and not loop.restarting and self.must_stop():
            path = self._path_to_save()
            trainer.save_checkpoint(path)
            self._remove_older()
            self.exit_saved(trainer.global_step, path)

    def _resume_plateau_schedulers(self, position: dict[str, Any]) -> None:
        """Lightning would leave out their step at the end of the checkpoint's epoch."""
        trainer, metrics = self.trainer, position["metrics"]
        trainer.fit_loop._restarting, position["metrics"] = False, {}
        for name, value in metrics.items():
            trainer.callback_metrics.setdefault(name, sys.modules["torch"].tensor(value))
        if metrics and position["epoch"] != trainer.current_epoch:
            trainer.fit_loop.epoch_loop.update_lr_schedulers("epoch", True)

    def _monitored_metrics(self) -> dict[str, float]:
        """Those that a ReduceLROnPlateau follows."""
        names = {one.monitor for one in self.trainer.lr_scheduler_configs if one.reduce_on_plateau}
        metrics = self.trainer.callback_metrics
        return {name: float(metrics[name]) for name in names if name in metrics}

    def _path_to_save(self) -> str:
        """The script's own last.ckpt if it has one, because its own resume looks there."""
        for callback in self.trainer.checkpoint_callbacks if self.may_save_in_output else ():
            is_full = (
                getattr(callback, "save_last", None) is True and not callback.save_weights_only
            )
            if is_full and is_inside(callback.dirpath, self.output):
                usual = callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST)
                return str(callback.last_model_path or usual)
        return os.path.join(self.folder, f"step={self.trainer.global_step}.ckpt")

    def _remove_older(self) -> None:
        own = sorted(
            self.checkpoints_in(self.folder),
            key=lambda p: layouts.step_in_name(os.path.basename(p)) or (),
        )
        for path in own[:-MOST_KEPT] if not self.rank else ():
            with contextlib.suppress(OSError):
                (shutil.rmtree if os.path.isdir(path) else os.unlink)(path)


def _random_states() -> str:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    states = {"python": random.getstate(), "torch": torch.get_rng_state().tolist()}
    if numpy:
        name, keys, *rest = numpy.random.get_state()
        states["numpy"] = name, keys.tolist(), *rest
    if torch.cuda.is_initialized():
        states["cuda"] = torch.cuda.get_rng_state().tolist()
    return json.dumps(states)


def _set_random_states(text: str) -> None:
    torch, numpy, states = sys.modules["torch"], sys.modules.get("numpy"), json.loads(text)
    version, words, rest = states["python"]
    random.setstate((version, tuple(words), rest))
    torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8, device="cpu"))
    if numpy and "numpy" in states:
        numpy.random.set_state(tuple(states["numpy"]))
    if "cuda" in states and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(torch.tensor(states["cuda"], dtype=torch.uint8, device="cpu"))
