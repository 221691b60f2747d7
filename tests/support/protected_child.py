"""A pytest under `surefoot run` that runs each test it is sent, and sends back the reports."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support.protected import RUN


def is_protected():
    return "SUREFOOT_PROTECT" in os.environ


class Child:
    def __init__(self, config, paths):
        self._folder = Path(tempfile.mkdtemp(prefix="protected"))
        # The child's time limit is the shorter one, so that a test that hangs fails by itself.
        options = ["-q", "-pno:cacheprovider", "--timeout=200", f"--basetemp={self._folder / 't'}"]
        self._process = subprocess.Popen(
            [*RUN, "-m", __name__, self._folder / "log", *options, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd=config.rootpath,
            text=True,
        )

    def has_ended(self):
        return self._process.poll() is not None

    def _ending(self):
        status = self._process.wait()
        log = (self._folder / "log").read_text(errors="replace")
        return f"The protected child ended with status {status}:\n{log[-5000:]}"

    def run(self, item):
        print(json.dumps(item.nodeid), file=self._process.stdin, flush=True)
        if line := self._process.stdout.readline():
            load = item.config.hook.pytest_report_from_serializable
            reports = [load(config=item.config, data=data) for data in json.loads(line)]
            for report in reports:
                if isinstance(report.longrepr, list):  # A skip's tuple came through JSON.
                    report.longrepr = tuple(report.longrepr)
            return reports
        return [pytest.TestReport(item.nodeid, item.location, {}, "failed", self._ending(), "call")]

    def close(self):
        """Returns what went wrong, unless the child ends well."""
        self._process.stdin.close()
        failure = self._ending() if self._process.wait() else None
        self._process.stdout.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        return failure


class Server(logging.Handler):
    """A plugin of the child's pytest. A warning that a hook did not fit fails the current test."""

    def __init__(self, requests, replies):
        super().__init__()
        self._requests, self._replies = requests, replies
        self._reports, self._unprotected = [], []

    def emit(self, record):
        if "Unprotected:" in record.getMessage():
            self._unprotected.append(record.getMessage())

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and self._unprotected:
            report.outcome, report.longrepr = "failed", "\n".join(self._unprotected)
            self._unprotected.clear()
        self._reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        items, config = {item.nodeid: item for item in session.items}, session.config
        for line in self._requests:
            config.hook.pytest_runtest_protocol(item=items[json.loads(line)], nextitem=None)
            dump = config.hook.pytest_report_to_serializable
            reports = [dump(config=config, report=report) for report in self._reports]
            print(json.dumps(reports), file=self._replies, flush=True)
            self._reports.clear()
        return True


def serve(log, *arguments):
    server = Server(os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w"))
    with open(os.devnull) as nothing, open(log, "w") as output:
        os.dup2(nothing.fileno(), 0)
        for descriptor in (1, 2):
            os.dup2(output.fileno(), descriptor)
    logging.getLogger("surefoot").addHandler(server)
    status = pytest.main(list(arguments), plugins=[server])
    sys.exit(0 if status == pytest.ExitCode.TESTS_FAILED else status)  # The parent reports those.


if __name__ == "__main__":
    serve(*sys.argv[1:])
