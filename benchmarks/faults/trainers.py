"""A training process to do harm to, forked from one that has the imports done."""

import contextlib
import multiprocessing
import resource
import shutil
import time

from .values import is_state_at, state_at

_PATIENCE_SECONDS = 60
_MAX_MEMORY = 6 << 30  # A flipped byte can make a library ask for all that the machine has.


class Trainer:
    """Resumes, says what it found, then saves as many steps as it is asked to."""

    def __init__(self, saver, folder, size, named_step=None):
        context = multiprocessing.get_context("fork")
        self._pipe, pipe = context.Pipe()
        self._process = context.Process(
            target=_train, args=(pipe, saver, folder, size, named_step), daemon=True
        )
        self._process.start()
        pipe.close()
        self.found = self._receive()  # a step, 0 for none, "wrong" or "error"
        self.acknowledged = 0
        self.seconds_per_save = 0.02

    def start(self, steps):
        self._pipe.send(steps)

    def next_save(self):
        """Waits for a save to end, and returns whether it was acknowledged."""
        if (report := self._receive()) != "error":
            self.acknowledged, self.seconds_per_save = report
        return report != "error"

    def save(self):
        self.start(1)
        return self.next_save()

    def catch_up(self):
        """Takes in the saves that have been acknowledged so far."""
        while self._pipe.poll() and self.next_save():
            pass

    def kill(self):
        self._process.kill()
        self._process.join()

    def _receive(self):
        with contextlib.suppress(EOFError, ConnectionError):
            if self._pipe.poll(_PATIENCE_SECONDS):
                return self._pipe.recv()
        return "error"  # It crashed or hangs.


def _train(pipe, saver_type, folder, size, named_step):
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY, _MAX_MEMORY))
    try:
        saver = saver_type(folder, size)
        step, arrays = saver.load(named_step) or (0, None)
    except BaseException:  # PyTorch and Rust raise some that are no `Exception`.
        return pipe.send("error")
    pipe.send(step if arrays is None or is_state_at(arrays, step, size) else "wrong")
    while True:
        for _ in range(pipe.recv()):
            step += 1
            arrays, start = state_at(step, size), time.monotonic()
            try:
                saver.save(step, arrays)
            except BaseException:
                pipe.send("error")
            else:
                pipe.send((step, time.monotonic() - start))


class Job:
    """One folder through fault after fault, so that each recovery meets what the last one left."""

    def __init__(self, saver, folder, size):
        self._arguments, self.folder = (saver, folder, size), folder
        self._start_over()

    def _start_over(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.trainer = Trainer(*self._arguments)
        if not self.trainer.save():
            self.trainer.kill()
            raise RuntimeError(f"{self._arguments[0].__name__} cannot save even without a fault")

    def recover(self):
        """Starts a new process in place of the killed one, and returns how it fared."""
        acknowledged = self.trainer.acknowledged
        self.trainer = Trainer(*self._arguments)
        self.trainer.acknowledged, found = acknowledged, self.trainer.found
        if isinstance(found, int) and found >= acknowledged:
            return "resumed"
        self.trainer.kill()
        by_hand = Trainer(*self._arguments, acknowledged)
        by_hand.kill()
        self._start_over()
        if "wrong" in (found, by_hand.found):
            return "WRONG VALUES"
        return "needed help" if by_hand.found == acknowledged else "LOST"
