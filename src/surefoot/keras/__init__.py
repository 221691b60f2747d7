"""Saves and resumes `model.fit`, for Keras 3 on any backend, Keras 2.10 and tf-keras."""

from __future__ import annotations

import contextlib
import json
import math
import sys
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from surefoot.catalog import retention
from surefoot.catalog.retention import Keep
from surefoot.errors import MismatchError, NotFoundError, SaveError
from surefoot.keras import callback_state, skipped_batches
from surefoot.keras.fit_frame import fit_locals, is_fitting, listing_of
from surefoot.keras.progress import Progress
from surefoot.run.checkpoint import plain_metrics
from surefoot.run.mirror import peek
from surefoot.run.run import Run
from surefoot.runtime import clock, waits
from surefoot.runtime.arguments import whole_number
from surefoot.runtime.logging import log
from surefoot.runtime.wording import quoted
from surefoot.state.frameworks.keras import adapted_state
from surefoot.state.workers import PerWorker
from surefoot.storage import outages
from surefoot.storage.paths import PathArgument

__all__ = ["CheckpointCallback", "PerWorker", "adapted_state"]


# The callbacks whose `fit` has begun and not ended, each with its thread. Keras does not tell a
# callback that `fit` raised, so the next `fit` on that thread closes the `Run` that was left open.
_begun: weakref.WeakKeyDictionary[CheckpointCallback, int] = weakref.WeakKeyDictionary()
# For each model, the folders in which it has finished a `fit`, each with how it was compiled then.
_fitted: weakref.WeakKeyDictionary[Any, dict[str, weakref.ref[Any]]] = weakref.WeakKeyDictionary()


class CheckpointCallback:
    """Resumes `fit` from a folder, saves as it goes, and saves and stops it on preemption.

    Put it last among the callbacks, so that it saves what the others changed. An epoch that was
    interrupted goes on after the batches that were done.

    Args:
        path: The folder, which belongs to one call of `fit`.
        every_steps: Save every so many batches, rather than after every epoch.
        every_seconds: Save once this long has passed, rather than after every epoch.
        keep, background, max_failures, patience, distributed, mirror: As for `Run`.
    """

    # It derives from no `Callback`, since a process can hold two Kerases and either may call it.
    _supports_tf_logs = True  # Or Keras 2 would wait for the device after every batch.

    def __init__(
        self,
        path: PathArgument,
        *,
        every_steps: int | None = None,
        every_seconds: float | None = None,
        keep: int | Keep | None = 5,
        background: bool = True,
        max_failures: int | None = 3,
        patience: float = waits.PATIENCE,
        distributed: bool | None = None,
        mirror: PathArgument | None = None,
    ) -> None:
        if every_steps is not None:
            whole_number("every_steps", every_steps, 1)
        if every_seconds is not None and not every_seconds > 0:
            raise ValueError(f"every_seconds must be None or above 0, not {every_seconds!r}.")
        retention.as_rule(keep)  # So that a mistake shows here.
        self._path = path
        self._every_steps, self._every_seconds = every_steps, every_seconds
        self._options: dict[str, Any] = {
            "keep": keep,
            "background": background,
            "max_failures": max_failures,
            "patience": outages.check_patience(patience),
            "distributed": distributed,
            "mirror": mirror,
        }
        metric = keep.metric if isinstance(keep, Keep) else None
        self._score = metric if metric and metric.startswith("val_") else None
        self._every_epoch = bool(metric) or not (every_steps or every_seconds)
        self._run: Run | None = None
        self._loggers: list[Any] = []
        self._preempted = self._finished = False

    @property
    def preempted(self) -> bool:
        """Whether a signal ended the last `fit`, so that the model may not be fully trained."""
        return self._preempted

    def set_model(self, model: Any) -> None:
        self._model = model

    def set_params(self, params: Mapping[str, Any]) -> None:
        self._params = params
        # The caller is Keras's list of callbacks, none of which has begun yet.
        listing = sys._getframe(1).f_locals.get("self")
        self._loggers += callback_state.spare_logs(getattr(listing, "callbacks", ()))

    def on_train_begin(self, logs: Any = None) -> None:
        listing = listing_of(self)
        if listing and self._let_others_go_first(listing):
            return
        for other, thread in list(_begun.items()):
            if thread == threading.get_ident() and not is_fitting(other):
                with contextlib.suppress(SaveError):  # It has been logged.
                    other._close()  # Or its `Run` would pass for a second writer.
        self._close()
        self._run = run = Run(self._path, **self._options)
        if listing:  # Rather than called from a loop of the user's own.
            _begun[self] = threading.get_ident()
            callback = weakref.ref(self)  # A handler must not keep the model in memory.
            run._signals.is_heeded = lambda: is_fitting(callback())
        others = listing.callbacks if listing else ()
        self._progress = Progress(self._model, others, self._params.get("epochs"))
        self._state = {"model": self._model, "fit": self._progress}
        try:
            self._folder = run._store.locate()
            self._refuse_a_new_phase()
            self._build_as_saved()
            _, self._step = run.resume(self._state)
            self._progress.require_same_vocabularies(str(self._path))
        except BaseException:
            self._close()
            raise
        self._saved_step, self._saved_at = self._step, clock.monotonic()
        self._logs: Any = None
        self._preempted = self._metric_checked = False
        run._signals.listen()
        self._steps: Any = self._params.get("steps") or math.inf
        self._data: skipped_batches.Batches | None = None
        self._shuffler = skipped_batches.shuffler_of(fit_locals(self))
        loggers, self._loggers = self._loggers, []
        if not run.resumed:
            callback_state.empty_logs(loggers)
        else:
            self._plan_to_skip(others)
            if self._shuffler and self._progress.passes is not None:
                self._shuffler._epoch = self._progress.epochs + self._progress.passes
            log.info("Resuming at epoch %d from %s.", self._progress.epochs + 1, run.resumed)
            has_stopped = self._progress.others.has_stopped()
            self._start_at(self._params.get("epochs") if has_stopped else self._progress.epochs)
            if has_stopped:
                log.warning(
                    "%s holds a fit that EarlyStopping ended after %d epoch(s). It has been "
                    "loaded, and trains no further unless that callback is removed or its "
                    "patience is raised.",
                    quoted(self._path),
                    self._progress.epochs,
                )
            elif self._finished or self._progress.epochs >= (
                self._params.get("epochs") or math.inf
            ):
                log.warning(
                    "%s holds a fit that ended after %d epoch(s). Its weights and optimizer, "
                    "learning rate included, have been loaded, and those epochs are not repeated. "
                    "Give a new fit a folder of its own.",
                    quoted(self._path),
                    self._progress.epochs,
                )
            if self._progress.has_only_averages():
                log.warning(
                    "%s holds a fit whose last epoch ended with SwapEMAWeights dropping the raw "
                    "weights, so the further epochs start from the averaged ones.",
                    quoted(self._path),
                )
        self._finished = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start_at(None)
        data, self._data, self._batches = self._data, None, 0
        if data and epoch == self._progress.epochs:
            self._batches = data.skip(fit_locals(self), self._progress.set_generators)
        self._progress.epochs, self._progress.batches = epoch, self._batches
        self._note_passes()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        batches = min(batch + 1, self._steps)  # One call may stand for several batches.
        self._step += batches - self._batches
        self._batches, self._logs = batches, logs
        is_last = batches == self._steps
        self._progress.epochs += is_last
        self._progress.batches = 0 if is_last else batches
        # Validation may take longer than a preempted job has left. Any other save can wait for it.
        if self._stop_if_asked() or (self._is_due() and not is_last):
            self._save()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._logs = logs
        if self._model.stop_training and self._batches < self._steps < math.inf:
            return
        if self._preempted and self._steps == math.inf:
            return
        self._progress.epochs, self._progress.batches = epoch + 1, 0
        if not self._model.stop_training:  # Otherwise Keras has not counted this pass.
            self._note_passes()
        self._check_metric(logs or {})
        self._stop_if_asked()
        # Afterwards Keras may swap other weights in, such as averaged ones or the best epoch's.
        is_final = self._model.stop_training or epoch + 1 == self._params.get("epochs")
        if self._every_epoch or is_final or self._is_due() or self._saved_step == self._step:
            self._save()
            self._stop_if_asked()  # The signal may have come during the save.

    def on_train_end(self, logs: Any = None) -> None:
        self._start_at(None)
        self._finished = not self._preempted
        if self._finished and (compilation := _compilation(self._model)) is not None:
            _fitted.setdefault(self._model, {})[self._folder] = weakref.ref(compilation)
        try:
            if self._saved_step != self._step:
                self._save()
        finally:
            self._close()

    def _ignore(self, *args: Any, **kwargs: Any) -> None:
        pass

    on_batch_begin = on_batch_end = on_train_batch_begin = _ignore
    on_test_begin = on_test_end = on_test_batch_begin = on_test_batch_end = _ignore
    on_predict_begin = on_predict_end = on_predict_batch_begin = on_predict_batch_end = _ignore
    _implements_test_batch_hooks = _implements_predict_batch_hooks = _ignore

    def _implements_train_batch_hooks(self) -> bool:
        return True

    def _let_others_go_first(self, listing: Any) -> bool:
        """Moves this callback after the last of Keras's whose state it saves, if one follows it.

        Keras is going through the old list, and so comes to this callback again in its new place.
        """
        old = listing.callbacks
        own = old.index(self)
        last = max((n for n, each in enumerate(old) if callback_state.kind_of(each)), default=0)
        if last > own:
            old.insert(last + 1, self)
            listing.callbacks = old[:own] + old[own + 1 :]
        return bool(last > own)

    def _build_as_saved(self) -> None:
        """Keras 3 on TensorFlow builds a model only at its first batch, too late to load it."""
        is_unbuilt = not self._model.built and hasattr(self._model, "_initial_epoch")
        if is_unbuilt and self._peek({"fit": self._progress}):
            self._model.build_from_config(json.loads(self._progress.saved_build))

    def _refuse_a_new_phase(self) -> None:
        """Resuming would undo the new `compile`, and count the first fit's epochs as done."""
        earlier = _fitted.get(self._model, {}).get(self._folder)
        if earlier and earlier() is not _compilation(self._model) and self._peek({"fit": None}):
            raise MismatchError(
                f"Cannot go on from {quoted(self._path)}: this model has finished a fit there, and "
                "has been compiled again since. Nothing was loaded.",
                path=str(self._path),
                remedy="Give this fit another folder, in a CheckpointCallback of its own.",
            )

    def _peek(self, into: Any) -> bool:
        """Loads a part of what would be resumed, and says whether there is anything."""
        mirror, patience = self._options["mirror"], self._options["patience"]
        with contextlib.suppress(NotFoundError):
            with outages.Waiter(str(self._path), patience).watching():
                outages.wait_out(lambda: peek(self._path, mirror, into, patience))
            return True
        return False

    def _note_passes(self) -> None:
        if self._shuffler:
            self._progress.passes = int(self._shuffler._epoch) - self._progress.epochs

    def _plan_to_skip(self, others: Iterable[Any]) -> None:
        progress = self._progress
        data = skipped_batches.Batches.of(fit_locals(self), progress.batches)
        if not data or progress.epochs >= (self._params.get("epochs") or math.inf):
            return
        if data.are_all(self._steps):
            progress.epochs, progress.batches = progress.epochs + 1, 0
            progress.set_generators()
        elif not progress.others.has_stopped():
            self._data = data
            callback_state.keep_rate_once(others)

    def _start_at(self, epoch: int | None) -> None:
        """By the means that each Keras gives its own `BackupAndRestore`."""
        if hasattr(self._model, "_initial_epoch"):
            self._model._initial_epoch = epoch
        else:
            self._model._training_state = None if epoch is None else _Counters(epoch)

    def _check_metric(self, logs: Mapping[str, Any]) -> None:
        """Pruning does not wait for a validation score, so nothing else would tell of a slip."""
        if self._score and self._score not in logs and not self._metric_checked:
            log.warning(
                "Keep asks for %s, but this epoch's logs have only %s. An epoch without it is "
                "never kept as the best in %s. Check its spelling, and fit's validation data.",
                quoted(self._score),
                ", ".join(map(quoted, logs)),
                quoted(self._path),
            )
        self._metric_checked = True

    def _is_due(self) -> bool:
        steps, seconds = self._every_steps, self._every_seconds
        if steps and self._step // steps > self._saved_step // steps:
            return True
        if not (seconds and self._run):
            return False
        # Each worker has a clock of its own, and `due` tells all if one is late.
        return self._run.due(0 if clock.monotonic() - self._saved_at >= seconds else math.inf)

    def _stop_if_asked(self) -> bool:
        if self._run and self._run.stop_requested and not self._preempted:
            log.warning("Asked to stop. Saving step %d, and ending fit.", self._step)
            self._preempted = self._model.stop_training = True
        return self._preempted

    def _save(self) -> None:
        assert self._run
        metrics: dict[str, float] = {}
        if self._score:
            metrics[self._score] = math.nan  # Or pruning would wait for a score that never comes.
        for name, value in (self._logs or {}).items():
            with contextlib.suppress(TypeError):  # Logs may hold arrays.
                metrics.update(plain_metrics({name: value}))
        self._run.save(self._step, self._state, metrics=metrics)
        self._saved_step, self._saved_at = self._step, clock.monotonic()

    def _close(self) -> None:
        _begun.pop(self, None)
        self._shuffler = None  # It holds the training data.
        run, self._run = self._run, None
        if run:
            run.close()


def _compilation(model: Any) -> Any:
    """An object that each `compile` makes anew, in Keras 3 and in Keras 2."""
    is_keras_3 = hasattr(model, "_initial_epoch")
    return getattr(model, "_compile_config" if is_keras_3 else "compiled_loss", None)


class _Counters:
    """Where Keras 2 asks which epoch and batch to start at."""

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch

    def maybe_load_initial_counters_from_ckpt(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return self._epoch, 0
