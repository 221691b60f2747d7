"""Light workers for testing the protocol: threads or plain processes, joined by no framework."""

import contextlib
import itertools
import os
import subprocess
import sys
import textwrap
import threading
import time
from pathlib import Path

import numpy as np

from surefoot.catalog import names
from surefoot.runtime import distributed_engines
from surefoot.state.adapters import ShardedLeaf, Stateful
from surefoot.state.sources import ArraySource, Part, sharded

_here = threading.local()


def on_threads(size, work, *, raising=False):
    """Calls `work(rank)` as each of `size` workers. With `raising`, errors are results too."""
    barrier, rows, results = threading.Barrier(size), [None] * size, [None] * size

    def run(rank):
        def gather(row):
            rows[rank] = row
            barrier.wait(120)
            gathered = np.stack(rows[::-1])  # No order is promised.
            barrier.wait(120)
            return gathered

        _here.group = distributed_engines.Group(rank, size, gather) if size > 1 else None
        try:
            results[rank] = work(rank)
        except BaseException as error:
            results[rank] = error
            if not raising:
                barrier.abort()

    threads = [threading.Thread(target=run, args=[rank], daemon=True) for rank in range(size)]
    find, distributed_engines.find = distributed_engines.find, lambda: getattr(_here, "group", None)
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        distributed_engines.find = find
    errors = [result for result in results if isinstance(result, BaseException)]
    if errors and not raising:
        raise min(errors, key=lambda error: "lost touch" in str(error))
    return results


def own_rank():
    """Of the calling thread, which must be a worker's own."""
    return _here.group.rank if _here.group else 0


def join_through_files():
    """Makes a process that `in_processes` started a worker, and returns its rank."""
    folder, rank, size = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    rounds = itertools.count()

    def gather(row):
        files = [folder / f"{number}.{n}" for number in [next(rounds)] for n in range(size)]
        files[rank].write_bytes(row.tobytes())
        # Not a rename: Windows shows the new name while it still refuses a plain `open` of it.
        Path(f"{files[rank]}.whole").touch()
        wait_until(lambda: all(Path(f"{file}.whole").exists() for file in files))
        return np.stack([np.frombuffer(file.read_bytes(), np.int32) for file in files])

    distributed_engines.find = lambda: distributed_engines.Group(rank, size, gather)
    return rank


def in_processes(size, code, scratch, *arguments):
    """Runs `code` in each of `size` processes, with `arguments` from `sys.argv[4]` on."""
    scratch.mkdir()
    start = [sys.executable, "-c", textwrap.dedent(code), scratch]
    return side_by_side([[*start, rank, size, *arguments] for rank in range(size)])


def side_by_side(commands, environments=None):
    """Each command's exit status and output."""
    results = [None] * len(commands)

    def run(number):
        environment = {**os.environ, **(environments[number] if environments else {})}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # Each would compile a whole framework.
        done = subprocess.run(
            list(map(str, commands[number])),
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=550,
        )
        results[number] = done.returncode, done.stdout

    threads = [threading.Thread(target=run, args=[n]) for n in range(len(commands))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return results


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Cut(ShardedLeaf):
    """One worker's block of an array, cut along `axis` as evenly as it goes."""

    def __init__(self, whole, rank, size, axis=0):
        self.dtype, self.shape = whole.dtype.name, whole.shape
        start, stop = (whole.shape[axis] * n // size for n in (rank, rank + 1))
        box = [(0, length) for length in whole.shape]
        box[axis] = start, stop - start
        self.regions = [tuple(box)]
        self.value = whole[tuple(slice(a, a + n) for a, n in box)].copy()

    def source(self):
        width, start = self.value.itemsize, tuple(a for a, _ in self.regions[0])
        part = Part(start, ArraySource(self.value, self.dtype, width), 0, 1)
        return sharded(self.dtype, self.shape, width, [part])

    def fill_parts(self, arrays):
        self.value[...] = arrays[0]
        return self

    like_parts = fill_parts


class Spied:
    """A store that records each request, and calls `before(verb, name)` ahead of it."""

    def __init__(self, store, before=None):
        self._store, self._before = store, before
        self.requests = []  # verb, name and bytes

    def __getattr__(self, name):
        return getattr(self._store, name)

    def _note(self, verb, name, size=0):
        if self._before:
            self._before(verb, name)
        self.requests.append((verb, name, size))

    def list(self, folder=""):
        self._note("list", folder)
        return self._store.list(folder)

    def stat(self, name):
        self._note("read", name)
        return self._store.stat(name)

    def read_into(self, name, offset, buffer):
        if self._before:
            self._before("read", name)
        count = 0
        try:
            count = self._store.read_into(name, offset, buffer)
        finally:
            self.requests.append(("read", name, count))
        return count

    @contextlib.contextmanager
    def create(self, name, size=None, **options):
        self._note("write", name, size)
        with self._store.create(name, size, **options) as sink:
            yield sink

    def replace(self, name, size=None):
        self._note("write", name)
        return self._store.replace(name, size)

    def delete(self, name, **options):
        self._note("delete", name)
        self._store.delete(name, **options)


def spy_on_stores(monkeypatch, before=None):
    """Returns each worker's `Spied` store by rank. `before` takes the rank first."""
    from surefoot.run.workers import handshake
    from surefoot.storage import open_store

    stores = {}

    def open_spied(path, **options):
        rank = own_rank()
        hook = before and (lambda verb, name: before(rank, verb, name))
        stores[rank] = Spied(open_store(path, **options), hook)
        return stores[rank]

    monkeypatch.setattr(handshake, "open_store", open_spied)
    return stores


class Replicas(Stateful):
    """A model whose engine keeps it equal, as DDP does."""

    def state(self):
        return dict(self.value)

    def replicated(self):
        return self.value.values()


def timeout_of_the_group_beside(group):
    """Of the Gloo group that Surefoot makes for its own messages."""
    import torch

    return (
        distributed_engines._gloo_beside(group)._get_backend(torch.device("cpu")).options._timeout
    )


def is_receipt(name):
    """Whether a worker reports its part of a save in this file."""
    message = names.parse_message(name.rpartition("/")[2])
    return bool(message) and message.subject.isdecimal()
