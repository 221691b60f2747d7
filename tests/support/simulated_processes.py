"""Processes that share a simulated disk, and take turns at the operations that a test chooses."""

import contextlib
import errno
import threading

from support.simulated_disk import WRITING_OPERATIONS, os_error

_running = threading.local()


class Killed(BaseException):
    pass


def current():
    """None for the test itself."""
    return getattr(_running, "process", None)


def before_operation(operation, path):
    """For `SimulatedDisk.before`. The test itself may only read, so looking changes nothing."""
    if process := current():
        process.take_turn()
    elif operation in WRITING_OPERATIONS:
        raise os_error(errno.EROFS, path)


class Process:
    """Runs one call at a time on a thread, and only while the test waits for it."""

    def __init__(self):
        self.alive, self.busy, self.faulted = True, False, False
        self._go, self._paused = threading.Semaphore(0), threading.Semaphore(0)
        self._operations = 0
        self._error = None
        self._faults = []

    def start(self, call):
        def work():
            _running.process = self
            self._go.acquire()
            try:
                with contextlib.suppress(Killed):
                    call()
            except BaseException as error:
                self._error = error
            self.busy = False
            self._paused.release()

        self.busy, self.faulted = True, False
        threading.Thread(target=work, daemon=True).start()

    def fail(self, *errors):
        """Its next operations raise these. None lets one through."""
        self._faults = list(errors)

    def proceed(self, operations=1 << 30):
        """Lets it do so many operations."""
        if self.busy:
            self._operations = operations
            self._go.release()
            self._paused.acquire()
        if error := self._error:
            self._error = None
            raise error

    def kill(self, *clean_ups):
        """The `clean_ups` free what it had, and cannot reach the disk."""
        self.alive = False
        self.proceed()
        for clean_up in clean_ups:
            self.start(clean_up)
            self.proceed()

    def take_turn(self):
        if self.alive and not self._operations:
            self._paused.release()
            self._go.acquire()
        if not self.alive:
            raise Killed
        self._operations -= 1
        if self._faults and (error := self._faults.pop(0)):
            self.faulted = True
            raise error
