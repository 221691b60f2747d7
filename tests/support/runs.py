"""Small runs whose every value tells which step it came from."""

import contextlib
import logging
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import surefoot
from surefoot.storage import open_store


def state_at(step, size=64):
    return {
        "w": np.full(size, step, np.float32),
        "b": np.arange(3, dtype=np.int64) + step,
        "seen": step,
    }


def assert_state_at(state, step, size=64):
    np.testing.assert_equal(state, state_at(step, size))


def train(path, steps, *, resume=True, **options):
    """Saves each of `steps` from one writer, and returns their checkpoints."""
    with surefoot.Run(path, **options) as run:
        if resume:
            run.resume(state_at(0))
        return [run.save(step, state_at(step)).result() for step in steps]


def resumed_step(path):
    """Resumes as a new writer would, and checks that the values are that step's."""
    with surefoot.Run(path) as run:
        state, step = run.resume(state_at(0))
    assert_state_at(state, step)
    return step


def steps_in(path):
    return [checkpoint.step for checkpoint in surefoot.checkpoints(path)]


def index_of(checkpoint):
    return Path(checkpoint.path + ".index")


def data_of(checkpoint):
    return Path(checkpoint.path + ".data-00000-of-00001")


def flip(path, offset, bit=0x10):
    data = bytearray(path.read_bytes())
    data[offset] ^= bit
    with open(path, "r+b") as file:  # Protection would take a rewrite for a save.
        file.write(data)


def litter(path):
    """Every file that is neither the state file nor part of a listed checkpoint."""
    store = open_store(path)
    wanted = {"checkpoint", ".surefoot"}
    for checkpoint in surefoot.checkpoints(path):
        prefix = checkpoint.path[len(store.locate()) + 1 :]
        wanted |= {prefix + ".index", prefix + ".data-00000-of-00001"}
    return sorted(set(store.list()) - wanted) + sorted(store.list(".surefoot"))


def warnings_in(caplog):
    """What was logged, less what says only where the tests run, or how busy the machine is."""
    ignored = ("in a temporary folder", "is slow compared to the batch time")  # The last is Keras'.
    messages = [r.getMessage() for r in caplog.records if r.levelno >= logging.WARNING]
    return [message for message in messages if not any(words in message for words in ignored)]


def python(code, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


@contextlib.contextmanager
def child(code, *arguments):
    """A process that prints "ready", and ends when its standard input closes."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline().strip() == b"ready"
        yield process


def bytes_read():
    """By this process so far, on Linux."""
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])
