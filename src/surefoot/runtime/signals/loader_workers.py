"""Keeps a PyTorch `DataLoader`'s workers alive through a signal that is sent to a whole job.

The step under way may still need their batches, and PyTorch raises wherever the main process
happens to be when one of them dies. A worker catches the signal rather than ignoring it, since a
program that it starts would inherit the ignoring.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from surefoot.runtime import clock, threads, waits
from surefoot.runtime.signals.preemptions import PREEMPTIONS

_TORCH_HANDLERS = "torch.utils.data._utils.signal_handling"
_SET_PARENT_DEATH_SIGNAL = 1


@contextlib.contextmanager
def sparing_loader_workers(
    *, is_listening: bool = True, has_heard: Callable[[], object] = bool
) -> Iterator[None]:
    """Workers that start in the block outlive SIGTERM and SIGUSR1 while some block is listening.

    The death of an earlier worker by those signals then raises only in its loader's `next`.
    If a signal has come by the end, as `has_heard` tells, the living workers stay spared: one that
    is in native code handles its signal only later.
    Blocks may end in any order. Does nothing on Windows, or before PyTorch is imported.
    """
    if sys.platform == "win32" or _TORCH_HANDLERS not in sys.modules:
        yield
        return
    _hook()
    parent = _parent(os.getpid())
    parent.blocks.append(is_listening)
    try:
        parent.announce()
        yield
    finally:
        if parent is _parent(os.getpid()):  # A fork must not speak for the process that it left.
            if has_heard():
                parent.freeze_flag()
            parent.blocks.remove(is_listening)
            parent.announce()


class _Parent:
    """A process whose loaders start workers."""

    def __init__(self) -> None:
        self.blocks: list[bool] = []  # for each that is open, whether it is listening
        self._flag: Any = None
        self._frozen: list[Any] = []  # kept, or their memory would be used again

    def flag(self) -> Any:
        """Shared memory, which tells a worker whether this process is listening."""
        import multiprocessing

        if self._flag is None:
            self._flag = multiprocessing.RawValue("b")
            self.announce()
        return self._flag

    def freeze_flag(self) -> None:
        """Only workers that start from now on hear of a change."""
        self._frozen.append(self._flag)
        self._flag = None

    def announce(self) -> None:
        if self._flag is not None:
            self._flag.value = any(self.blocks)

    @functools.cached_property
    def fork_server(self) -> Any:
        """The shared one would die of the signal, or hand its blocked signals to every pool."""
        from multiprocessing import forkserver

        server = forkserver.ForkServer()
        vars(server).update(
            (name, value)
            for name, value in vars(forkserver._forkserver).items()
            if "preload" in name
        )
        return server


@functools.cache
def _parent(pid: int) -> _Parent:
    return _Parent()


if sys.platform != "win32":
    _starting = threading.local()

    @functools.cache
    def _hook() -> None:
        """The hooks stay, and pass every call on unchanged while no block is open."""
        from multiprocessing import forkserver, process, resource_tracker

        def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
            if original := getattr(owner, name, None):
                setattr(owner, name, functools.wraps(original)(lambda *a: around(original, *a)))

        wrap(process.BaseProcess, "start", _start)
        wrap(forkserver, "connect_to_new_process", _connect)
        wrap(resource_tracker._resource_tracker, "_send", _track)
        wrap(sys.modules[_TORCH_HANDLERS], "_error_if_any_worker_fails", _check_workers)

    def _start(start: Callable[[Any], None], process: Any) -> None:
        parent = _parent(os.getpid())
        loop: Any = getattr(process, "_target", None)
        library = str(getattr(loop, "__module__", "")).partition(".")[0]
        is_worker = (
            library in ("torch", "torchdata") and getattr(loop, "__name__", "") == "_worker_loop"
        )
        if not (parent.blocks and is_worker):
            return start(process)
        is_tied = sys.platform == "linux" and threading.current_thread() is threading.main_thread()
        flag = parent.flag()
        # A spawned worker takes seconds to reach its handler. Until then the signals must wait.
        with _blocking(PREEMPTIONS) as mask:
            process._target = functools.partial(_work, loop, flag, mask, is_tied)
            try:
                _starting.is_worker = True
                start(process)
            finally:
                _starting.is_worker = False
            process._popen.terminate = functools.partial(_end, weakref.proxy(process._popen))

    @contextlib.contextmanager
    def _blocking(numbers: list[int]) -> Iterator[set[int]]:
        """A process that starts in the block inherits this. Yields what was blocked before."""
        mask = set(signal.pthread_sigmask(signal.SIG_BLOCK, []))
        try:
            signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            yield mask
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _track(send: Callable[..., None], *args: Any) -> None:
        """This may start the process that tracks the workers' locks, which ignores only SIGTERM."""
        with _blocking([signal.SIGUSR1] if _parent(os.getpid()).blocks else []):
            send(*args)

    def _connect(connect: Callable[[Any], Any], descriptors: Any) -> Any:
        if getattr(_starting, "is_worker", False):
            connect = _parent(os.getpid()).fork_server.connect_to_new_process
        return connect(descriptors)

    def _check_workers(check: Callable[[], None]) -> None:
        """PyTorch calls this on SIGCHLD. A worker's signal may arrive before its parent's."""
        try:
            check()
        except RuntimeError as error:
            is_preempted = any(f"signal: {signal.strsignal(n)}." in str(error) for n in PREEMPTIONS)
            if not (is_preempted and any(_parent(os.getpid()).blocks)):
                raise

    def _end(popen: Any) -> None:
        """Stands for `terminate`, which PyTorch and `multiprocessing` count on to end a worker."""
        for number, seconds in (
            (signal.SIGTERM, waits.LOADER_TERMINATION),
            (signal.SIGKILL, waits.LOADER_DEATH),
        ):
            with contextlib.suppress(RuntimeError):  # from PyTorch's handler of SIGCHLD
                popen._send_signal(number)
                popen.wait(seconds)

    def _work(
        loop: Callable[..., None],
        flag: Any,
        mask: set[int],
        is_tied: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        """Runs in the worker, in place of PyTorch's loop."""
        pid = os.getpid()
        earlier = {number: signal.getsignal(number) or signal.SIG_DFL for number in PREEMPTIONS}
        earlier[signal.SIGTERM] = signal.SIG_DFL  # PyTorch lets no inherited handler see it.

        def handle(number: int, frame: object) -> None:
            if not (flag.value and os.getpid() == pid):
                signal.signal(number, earlier[number])
                signal.raise_signal(number)

        handlers: Any = importlib.import_module(_TORCH_HANDLERS)
        handlers._set_worker_signal_handlers()
        handlers._set_worker_signal_handlers = lambda: None  # The loop would replace `handle`.
        for number in PREEMPTIONS:
            if earlier[number] != signal.SIG_IGN:
                signal.signal(number, handle)
        _end_with_parent(is_tied)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        loop(*args, **kwargs)

    def _end_with_parent(is_tied: bool) -> None:
        """PyTorch looks for the parent only between batches, and a batch may never end."""
        import ctypes
        import multiprocessing

        # This reaches into native code too, but acts once the parent's starting thread ends.
        if is_tied:
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        parent, parent_pid = multiprocessing.parent_process(), os.getppid()

        def watch() -> None:
            while parent and parent.is_alive() and os.getppid() == parent_pid:
                clock.sleep(waits.LOADER_PARENT_POLL)
            os._exit(0)

        threads.start(watch, "parent", daemon=True)
