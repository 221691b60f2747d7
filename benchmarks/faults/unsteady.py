"""Trials on a real FUSE mount that fails in bursts, lists new names late, or drops and comes back.

In each, one process saves under the fault, a second resumes under it, and a third reads what is
left once the mount is healthy. Each public function yields one outcome for each trial.

Each trial has a new mount, and a state of 1 MiB. It counts once, under its worst outcome.

1. A trainer makes two healthy saves, then one or two under the fault (up to three under a lag). A
   save that raises is not acknowledged, and the trainer carries on. After half the bursts and drops
   it saves again on the healthy mount, and may take two tries.
2. The trainer is killed, and the second process must resume from a step no older than the last
   acknowledged one, or raise. It opens its folder before the mount drops.
3. The third process loads the saves by name. An acknowledged save is lost if it does not load and
   fewer than two later saves do.

- Burst: from a random call to the mount, 1 to 10 calls in a row, or all, fail with EIO, ENOTCONN or
  ESTALE. Half the bursts come again every 15 to 44 calls. A fault that needs one exact call can
  slip through 60 bursts, and `--bursts N` runs more.
- Lag: a new file, or a name that a rename has made, opens at once but stays out of listings for
  0.1, 0.5 or 2 s. A folder that `mkdir` made is listed without delay, which spares
  `torch.distributed.checkpoint`.
- Drop: the mount goes away before the first call or in the middle of a random one, and leaves its
  mount point empty and writable. When it comes back, it hides what was written there.
- Outage: every call fails for 0.1 to 8 s, evenly on a logarithmic scale, from a random call of a
  save. A second outage hits the resume. The run has died if either raises.

A burst or a drop ends when the library has returned, or after 0.1, 0.3 or 3 s if it is still
waiting. For the peers with no manager, the campaign finds the newest step by listing the folder,
and does not count what a failed save left when it prunes.
"""

import contextlib
import errno
import math
import multiprocessing
import tempfile
import time

from tests.support import flakyfs

from .savers import KEEP
from .values import SMALL, is_state_at, state_at

_ERRORS = (errno.EIO, errno.ENOTCONN, errno.ESTALE)
_BURST_CALLS = (1, 2, 2, 3, 5, 10, None)  # With None, every call fails until the time is up.
_OUTAGE_SECONDS = (0.1, 0.1, 0.3, 0.3, 3)  # The longest outlasts a few quick retries.
_LONG_OUTAGE_SECONDS = (0.1, 8)  # the least and the most
_LAG_SECONDS = (0.1, 0.5, 2)
_PATIENCE_SECONDS = 60
_NEVER = 1 << 60


class _Process:
    """Has a saver open, save and load on request, and goes on after whatever that raises.

    An answer is a step, 0 for none, "wrong" or "error".
    """

    def __init__(self, saver, folder):
        context = multiprocessing.get_context("fork")
        self._pipe, pipe = context.Pipe()
        self._process = context.Process(target=_serve, args=(pipe, saver, folder), daemon=True)
        self._process.start()
        pipe.close()

    def ask(self, action, step=None, meanwhile=lambda: None):
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(EOFError, ConnectionError):
            self._pipe.send((action, step))
            while time.monotonic() < deadline:
                if self._pipe.poll(0.005):
                    return self._pipe.recv()
                meanwhile()
        self.close()  # It has crashed or hangs, and a late answer would pass for the next one.
        return "error"

    def close(self):
        self._process.kill()
        self._process.join()


def _serve(pipe, saver_type, folder):
    while True:
        action, step = pipe.recv()
        try:
            if action == "open":
                saver = saver_type(folder, SMALL)
            elif action == "save":
                saver.save(step, state_at(step, SMALL))
            else:
                step, arrays = saver.load(step) or (0, None)
                if step and not is_state_at(arrays, step, SMALL):
                    step = "wrong"
        except BaseException:  # PyTorch and Rust raise some that are no `Exception`.
            step = "error"
        pipe.send(step)


class _Trial:
    """A new mount, on which a trainer has made as many healthy saves as it keeps."""

    def __init__(self, saver, scratch):
        self._saver = saver
        with contextlib.ExitStack() as self._stack:
            folder = self._stack.enter_context(tempfile.TemporaryDirectory(dir=scratch))
            self.mount = self._stack.enter_context(flakyfs.mounted(folder))
            self.trainer, self.successor = self._process(), self._process()
            self._step, self._acknowledged = 0, []
            self._found, self._is_stuck = None, False
            self.trainer.ask("open")
            self.trainer.ask("load")
            if not all(self.save() for _ in range(KEEP)):
                raise RuntimeError(f"{saver.__name__} cannot save even without a fault")
            self._stack = self._stack.pop_all()

    def _process(self):
        process = _Process(self._saver, self.mount.path / "run")
        self._stack.callback(process.close)
        return process

    def close(self):
        self._stack.close()

    def save(self, **options):
        self._step += 1
        if saved := self.trainer.ask("save", self._step, **options) != "error":
            self._acknowledged.append(self._step)
        return saved

    def save_again(self):
        """The first try may raise, since a library may report an earlier failure only now."""
        self._is_stuck = not (self.save() or self.save())

    def resume(self, *, is_open=False, **options):
        is_open = is_open or self.successor.ask("open", **options) != "error"
        self._found = self.successor.ask("load", **options) if is_open else "error"

    def outcome(self):
        self.successor.close()
        self.mount.heal()
        judge = self._process()
        judge.ask("open")
        resumes = self._found, judge.ask("load")
        whole, lost = [], False
        # A save that raised may be whole all the same, and then retention rightly counts it.
        for step in range(self._step, 0, -1):
            if len(whole) < KEEP:
                found = judge.ask("load", step)
                if found == "wrong" and step in self._acknowledged:
                    return "WRONG VALUES"
                whole += [step] if found == step else []
                lost |= found != step and step in self._acknowledged
        if "wrong" in resumes:
            return "WRONG VALUES"
        if lost:
            return "LOST"
        if 0 in resumes:
            return "STARTED OVER"
        if any(found != "error" and found < self._acknowledged[-1] for found in resumes):
            return "WENT BACK"
        if self._is_stuck or resumes[1] == "error":
            return "needed help"
        raised = self._found == "error" or len(self._acknowledged) < self._step
        return "raised" if raised else "resumed"


def _count_calls(saver, scratch):
    """How many calls to the mount each action takes, so that a fault can start at any of them."""
    calls = {}
    with contextlib.closing(_Trial(saver, scratch)) as trial:
        for action, step in ("save", KEEP + 1), ("open", None), ("load", None):
            trial.mount.set(fail=errno.EIO, after=_NEVER)
            (trial.trainer if step else trial.successor).ask(action, step)
            calls[action] = trial.mount.calls()
            trial.trainer.close()
    return calls


@contextlib.contextmanager
def _outage(seconds, has_begun, end):
    """Gives a function to call while waiting, which ends the outage for a saver that waits too."""
    began, ended = None, False

    def meanwhile():
        nonlocal began, ended
        if began is None:
            began = time.monotonic() if has_begun() else None
        elif not ended and time.monotonic() > began + seconds:
            ended = True
            end()

    meanwhile()
    yield meanwhile
    if not ended:
        end()


def _burst(mount, calls, draws):
    """Half come again and again, as on a mount that stutters."""
    error, times = draws.choice(_ERRORS), draws.choice(_BURST_CALLS)
    every = draws.choice([None, draws.randrange(15, 45)])
    mount.set(fail=error, after=int(draws.random() * calls), times=times, every=every)
    return _outage(draws.choice(_OUTAGE_SECONDS), mount.struck, mount.heal)


def _drop(mount, calls, draws):
    """Half come before the first call. The rest hold a call up, and drop the mount under it."""
    at_once, after, dropped = draws.random() < 0.5, int(draws.random() * calls), False

    def drop_when_due():
        nonlocal dropped
        if dropped := at_once or mount.struck():
            mount.unmount()
        return dropped

    def come_back():
        mount.mount() if dropped else mount.heal()

    mount.set(hang=True, after=after)
    return _outage(draws.choice(_OUTAGE_SECONDS), drop_when_due, come_back)


def _save_through(trial, outage, draws):
    """Few saves follow the fault, since each one excuses the loss of an older one."""
    with outage as meanwhile:
        for _ in range(draws.choice([1, 1, 2])):
            trial.save(meanwhile=meanwhile)
    if draws.random() < 0.5:
        trial.save_again()
    trial.trainer.close()


def bursts(saver, scratch, count, draws):
    calls = _count_calls(saver, scratch)
    for _ in range(count):
        with contextlib.closing(_Trial(saver, scratch)) as trial:
            _save_through(trial, _burst(trial.mount, calls["save"], draws), draws)
            with _burst(trial.mount, calls["open"] + calls["load"], draws) as meanwhile:
                trial.resume(meanwhile=meanwhile)
            yield trial.outcome()


def lags(saver, scratch, count, draws):
    for _ in range(count):
        with contextlib.closing(_Trial(saver, scratch)) as trial:
            trial.mount.set(list_lag=draws.choice(_LAG_SECONDS), only_new=True)
            for _ in range(draws.randint(1, KEEP + 1)):
                trial.save()
            trial.trainer.close()
            trial.resume()
            yield trial.outcome()


def drops(saver, scratch, count, draws):
    calls = _count_calls(saver, scratch)
    for _ in range(count):
        with contextlib.closing(_Trial(saver, scratch)) as trial:
            _save_through(trial, _drop(trial.mount, calls["save"], draws), draws)
            # The folder is opened first, since a mount that was never seen is just an empty folder.
            is_open = trial.successor.ask("open") != "error"
            with _drop(trial.mount, calls["load"], draws) as meanwhile:
                trial.resume(is_open=is_open, meanwhile=meanwhile)
            yield trial.outcome()


def outages(saver, scratch, count, draws):
    """Nothing here catches an error, so a save or a resume that raises ends the run."""
    calls = _count_calls(saver, scratch)

    def outage(mount, calls):
        error, seconds = draws.choice(_ERRORS), draws.uniform(*map(math.log, _LONG_OUTAGE_SECONDS))
        mount.set(fail=error, after=int(draws.random() * calls))
        return _outage(math.exp(seconds), mount.struck, mount.heal)

    for _ in range(count):
        with contextlib.closing(_Trial(saver, scratch)) as trial:
            with outage(trial.mount, calls["save"]) as meanwhile:
                trial.save(meanwhile=meanwhile)
            trial.trainer.close()
            with outage(trial.mount, calls["open"] + calls["load"]) as meanwhile:
                trial.resume(meanwhile=meanwhile)
            yield "DIED" if (outcome := trial.outcome()) == "raised" else outcome
