"""A `fit` saves when the job is given notice.

It saves through a `ModelCheckpoint` that monitors nothing, or else as `last.ckpt`, or else as
`preempted.ckpt`, so that it never displaces a monitored best. A signal during an evaluation is
saved at once, and again with the result. Several ranks finish the evaluation first, since they may
have different numbers of batches.
"""

from __future__ import annotations

import contextvars
import os
import signal
import sys
from types import ModuleType
from typing import Any, NoReturn

from surefoot.protection import notice, patch, sets
from surefoot.protection.hooks.lightning.checkpoints import in_trainer, model_checkpoints
from surefoot.protection.patch import Call
from surefoot.runtime.wording import quoted

_PROTECTS = "Lightning's save on notice"


class _Fit:
    def __init__(self, trainer: Any, given: notice.Notice) -> None:
        self.trainer, self.notice = trainer, given
        self.has_saved_in_validation = False


_fit: contextvars.ContextVar[_Fit | None] = contextvars.ContextVar("fit", default=None)


@patch.on_import(*in_trainer("trainer.trainer"), protects=_PROTECTS)
def _trainer(module: ModuleType) -> None:
    patch.intercept(module._TrainingEpochLoop, "on_advance_end", _end_batch)
    patch.intercept(module._FitLoop, "on_advance_end", _end_epoch)
    patch.intercept(module._EvaluationLoop, "_evaluation_step", _end_validation_batch)
    patch.intercept(module.Trainer, "_run_stage", _run_stage)


@patch.on_import(*in_trainer("strategies.launchers.multiprocessing"), protects=_PROTECTS)
def _launchers(module: ModuleType) -> None:
    patch.intercept(module._MultiProcessingLauncher, "launch", _launch, "trainer")


def _saves(trainer: Any) -> bool:
    is_saving = any(each.save_top_k or each.save_last for each in model_checkpoints(trainer))
    return is_saving and trainer.state.fn == "fit" and not trainer.fast_dev_run


def _launch(call: Call) -> Any:
    """Spawned ranks are interrupted if their parent ends, so it waits for them."""
    if not (call["trainer"] and _saves(call["trainer"])):
        return call()
    with notice.listening(pass_on=call["self"].kill) as given:
        try:
            return call()
        except sys.modules["torch"].multiprocessing.ProcessExitedException as ending:
            if ending.exit_code in (128 + given.number, -given.number):  # It has saved.
                given.end(together=False)
            raise


def _run_stage(call: Call) -> Any:
    trainer = call["self"]
    is_alone = sets.torch_workers() is sets.ALONE
    if not _saves(trainer) or (is_alone and trainer.world_size > 1):
        return call()
    # Lightning's own handler calls a collective on whichever rank gets the signal.
    is_unhandled = trainer._signal_connector._original_handlers[signal.SIGTERM] == signal.SIG_DFL
    device = trainer.strategy.root_device if trainer.world_size > 1 else None
    with notice.listening(device, replacing=[signal.SIGTERM] * is_unhandled) as given:
        token = _fit.set(_Fit(trainer, given))
        try:
            return call()
        finally:
            _fit.reset(token)


def _fit_of(loop: Any) -> _Fit | None:
    fit = _fit.get()
    return fit if fit and fit.trainer is loop.trainer else None


def _end_batch(call: Call) -> Any:
    result, loop = call(), call["self"]
    # A checkpoint holds no gradients, and a resumed run would skip the end of its epoch.
    is_between_steps = not (loop._should_accumulate() or loop._is_training_done)
    if (fit := _fit_of(loop)) and is_between_steps and fit.notice.is_given():
        _stop(fit, _save(fit.trainer))
    return result


def _end_epoch(call: Call) -> Any:
    result, loop = call(), call["self"]
    if (fit := _fit_of(loop)) and fit.notice.is_given():
        if loop.done and (path := _saved_at_this_step(fit.trainer)):
            _stop(fit, path)
        loop.epoch_loop.reset()  # Under `max_steps`, a resumed run would end this epoch again.
        _stop(fit, _save(fit.trainer))
    return result


def _end_validation_batch(call: Call) -> Any:
    """Validation may outlast the notice, so the step is saved now, and again with its result.

    Several ranks cannot agree here, since each may have its own number of batches.
    """
    result, fit = call(), _fit_of(call["self"])
    if not fit or fit.has_saved_in_validation or fit.trainer.world_size > 1:
        return result
    trainer = fit.trainer
    if fit.notice.is_given() and trainer.validating and not trainer.fit_loop._should_accumulate():
        fit.has_saved_in_validation = True
        _save(trainer)
    return result


def _saved_at_this_step(trainer: Any) -> str | None:
    whole = [each for each in model_checkpoints(trainer) if not each.save_weights_only]
    saved = [each for each in whole if each._last_global_step_saved == trainer.global_step]
    return saved[0]._last_checkpoint_saved if saved else None


def _stop(fit: _Fit, path: str) -> NoReturn:
    trainer = fit.trainer
    trainer.strategy.checkpoint_io.teardown()  # An asynchronous one finishes its saves here.
    trainer.strategy.barrier()
    if trainer.is_global_zero:
        fit.notice.announce(trainer.global_step, quoted(path))
    if fit.notice.number != signal.SIGTERM:
        fit.notice.end()
    # This is how SIGTERM ends a plain `fit`, but for the status: with 0, no scheduler requeues it.
    fit.notice.is_passed_on = True
    raise sys.modules[type(trainer.fit_loop).__module__].SIGTERMException(128 + signal.SIGTERM)


def _save(trainer: Any) -> str:
    """Saves as the script's callbacks save their latest, and never among a monitored best."""
    callbacks = model_checkpoints(trainer)
    whole = [each for each in callbacks if not each.save_weights_only]
    steps = [each._last_global_step_saved for each in whole]
    metrics = callbacks[0]._monitor_candidates(trainer)
    saver = next((each for each in whole if each.monitor is None and each.save_top_k), None)
    if saver:
        saver._save_topk_checkpoint(trainer, metrics)
    elif saver := next(
        (each for each in whole if each.save_last not in (None, False, "link")), None
    ):
        saver._save_last_checkpoint(trainer, metrics)
    if saver:
        path: str = saver._last_checkpoint_saved
    else:
        path = os.path.join(callbacks[0].dirpath, f"preempted{callbacks[0].FILE_EXTENSION}")
        trainer.save_checkpoint(path, weights_only=False)
    for each, step in zip(whole, steps):
        if each.last_model_path != path:
            each._last_checkpoint_saved = path  # A `last.ckpt` that is a link leads there.
            each._save_last_checkpoint(trainer, metrics)
        each._last_global_step_saved = step  # Or it would skip its own save of this step.
    return path
