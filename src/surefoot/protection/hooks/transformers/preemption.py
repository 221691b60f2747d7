"""Trainer saves when the job is given notice, and goes on from there under `--resume`."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from surefoot.protection import calls, launcher, notice, patch, resume, sets
from surefoot.protection.hooks.transformers import checkpoints
from surefoot.protection.patch import Call
from surefoot.protection.session import session
from surefoot.runtime.wording import quoted


class _Training:
    """One call to `train` that saves checkpoints."""

    def __init__(self, trainer: Any, trial: Any, given: notice.Notice) -> None:
        self.trainer, self.trial, self.notice = trainer, trial, given
        self.step = -1  # the last that has ended
        self.is_saved = self.is_ending_step = self.has_saved_in_evaluation = False

    def save(self) -> None:
        trainer = self.trainer
        changes: dict[str, Any] = {"save_only_model": False}
        if trainer.args.save_strategy == "best" and not trainer.state.best_model_checkpoint:
            changes["save_total_limit"] = (
                None  # transformers 4 would not know its best to spare it.
            )
        with _overriding(trainer.args, **changes):
            trainer._save_checkpoint(trainer.model_wrapped, self.trial)
        handler = trainer.callback_handler
        trainer.control = handler.on_save(trainer.args, trainer.state, trainer.control)


_training: contextvars.ContextVar[_Training | None] = contextvars.ContextVar("train", default=None)


@patch.on_import("transformers.trainer", protects="Trainer's save on notice, and --resume")
def _trainer(module: ModuleType) -> None:
    if not hasattr(module.Trainer, "_maybe_log_save_evaluate"):
        raise LookupError("Trainer has no _maybe_log_save_evaluate")
    patch.intercept(module.CallbackHandler, "on_prediction_step", _end_evaluation_step)
    patch.intercept(module.CallbackHandler, "on_save", _note_save)
    patch.intercept(module.Trainer, "train", _train, "resume_from_checkpoint", "trial")


def _train(call: Call) -> Any:
    trainer = call["self"]
    arguments, workers = trainer.args, checkpoints.workers_of(trainer)
    found = None
    is_first = call["trial"] is None and resume.is_first_call(arguments.output_dir)
    if launcher.resumes() and is_first and not call["resume_from_checkpoint"]:
        saved = checkpoints.checkpoints_in(arguments.output_dir)
        found = sets.newest(saved, last=checkpoints.STATE, workers=workers)
        if workers.leads:
            resume.announce(found, arguments.output_dir)
            if found and arguments.save_only_model:
                _warn_of_weights_alone(found)
    can_agree = arguments.world_size == 1 or workers is not sets.ALONE
    with contextlib.ExitStack() as stack:
        training = None
        if arguments.save_strategy != "no" and can_agree:
            device = None if workers is sets.ALONE else arguments.device
            given = stack.enter_context(notice.listening(device))
            training = _Training(trainer, call["trial"], given)
            # On the object, since a subclass's own method need not call Trainer's.
            end_step = functools.partial(_end_step, trainer, trainer._maybe_log_save_evaluate)
            stack.enter_context(_overriding(trainer, _maybe_log_save_evaluate=end_step))
        stack.callback(_training.reset, _training.set(training))
        if not found:
            return call()
        state = json.loads(Path(sets.readable(found), checkpoints.STATE).read_bytes())
        plan = functools.partial(_plan, trainer, state["global_step"])
        with _overriding(trainer, set_initial_training_values=plan):
            return call(resume_from_checkpoint=found)


@contextlib.contextmanager
def _overriding(owner: Any, **attributes: Any) -> Iterator[None]:
    """The values must survive pickling, since a loader's spawned workers may be sent the owner."""
    own = vars(owner)
    earlier = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(earlier)


def _warn_of_weights_alone(checkpoint: str) -> None:
    schedule = os.path.abspath(os.path.join(sets.readable(checkpoint), "scheduler.pt"))
    if not calls.load(checkpoint, lambda: session.disk.find(schedule)):
        session.report.warn(
            f"{quoted(checkpoint)} was saved under save_only_model, so the optimizer and the "
            "learning rate's schedule start over."
        )


def _plan(trainer: Any, done: int, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Trainer looks at `max_steps` only after a step, so it would add one to a finished run."""
    epochs, *others, steps = type(trainer).set_initial_training_values(trainer, *args, **kwargs)
    return (0 if done >= steps else epochs, *others, steps)


def _end_step(trainer: Any, end: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Trainer calls this after each step, and once more after an epoch's last."""
    training = _training.get()
    if not training or training.trainer is not trainer:
        return end(*args, **kwargs)
    state, control = trainer.state, trainer.control
    is_called_again = False
    if training.step != state.global_step:
        training.step, training.is_saved = state.global_step, False
        is_stopping = control.should_epoch_stop or control.should_training_stop
        is_called_again = is_stopping or state.epoch % 1 == 0
    training.is_ending_step = True
    try:
        result = end(*args, **kwargs)
    finally:
        training.is_ending_step = False
    # A resumed run would skip what happens at the end of this epoch.
    if not is_called_again and training.notice.is_given():
        if not training.is_saved or trainer.args.save_only_model:
            training.save()
        if trainer.args.should_save:
            folder = trainer._get_output_dir(trial=training.trial)
            where = os.path.join(folder, f"checkpoint-{state.global_step}")
            training.notice.announce(state.global_step, quoted(where))
        training.notice.end()
    return result


def _end_evaluation_step(call: Call) -> Any:
    """An evaluation may outlast the notice, so the step is saved now, and again with its result."""
    result, training = call(), _training.get()
    if training and training.is_ending_step and call["self"] is training.trainer.callback_handler:
        if not training.has_saved_in_evaluation and training.notice.is_given():
            training.has_saved_in_evaluation = True
            is_due = training.trainer.control.should_save
            training.save()
            training.trainer.control.should_save = is_due
        training.is_saved = False
    return result


def _note_save(call: Call) -> Any:
    if (training := _training.get()) and call["self"] is training.trainer.callback_handler:
        training.is_saved = True
    return call()
