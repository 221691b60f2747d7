"""New processes that need not each import their framework, which is most of what they would do.

They are forked from a process that has only imported it, and so start with no state of a test's.
"""

import contextlib
import importlib
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from support.compatibility import zip_exactly


@contextlib.contextmanager
def having_imported(*modules, **environment):
    """Yields `launch(commands, environments)`, which runs Python's arguments side by side.

    It asserts that all succeed, and returns the first one's output.
    """
    variables = {**os.environ, **environment}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Each would compile a whole framework.
    if sys.platform != "linux":  # Elsewhere these libraries may not survive a fork.
        modules = ()
    command = [sys.executable, "-m", __name__, *modules]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, env=variables, **pipes) as server,
    ):

        def launch(commands, environments=None):
            logs = [Path(scratch, str(number)) for number in range(len(commands))]
            jobs = zip_exactly(commands, environments or [{}] * len(commands), logs)
            print(json.dumps(list(jobs), default=str), file=server.stdin, flush=True)
            status = server.stdout.readline().strip()
            assert status == "0", "\n".join([f"Status {status}", *map(Path.read_text, logs)])
            return logs[0].read_text()

        try:
            yield launch
        finally:
            server.terminate()


def two_ranks():
    """The environments that torchrun would give them."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    return [{**job, "RANK": rank, "LOCAL_RANK": rank} for rank in "01"]


def _serve(replies):
    """Returns only in a child, with its job."""
    running = set()

    def end_all(number, _frame=None):
        for pid in running:
            os.kill(pid, number)

    for line in sys.stdin:
        for job in json.loads(line):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if not (pid := os.fork()):
                return job
            running.add(pid)
        signal.signal(signal.SIGTERM, lambda *_: (end_all(signal.SIGKILL), os._exit(1)))
        failure = 0
        while running:
            pid, status = os.wait()
            running.discard(pid)
            if failure := failure or os.waitstatus_to_exitcode(status):
                end_all(signal.SIGKILL)  # Or they would wait for it in a collective.
        print(failure, file=replies, flush=True)
    sys.exit()


def _main():
    with os.fdopen(os.dup(1), "w") as replies:
        os.dup2(2, 1)
        for name in sys.argv[1:]:
            importlib.import_module(name)
        sys.stdout.flush()
        arguments, environment, log = _serve(replies)
    with open(os.devnull) as nothing, open(log, "w") as output:
        for file, number in ((nothing, 0), (output, 1), (output, 2)):
            os.dup2(file.fileno(), number)
    os.environ.update(environment)
    is_module = arguments[0] == "-m"
    sys.argv = list(map(str, arguments[is_module:]))
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    _main()
