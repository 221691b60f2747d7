"""Runs CPython's own tests of files, and fails if one ends otherwise under protection.

The third run takes every file for a checkpoint, since few of those tests use such a name.
"""

import json
import os
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

TESTS = ("test_io", "test_shutil", "test_pathlib", "test_tempfile", "test_zipfile")
LAUNCHERS = {"plain": [], "protected": ["-m", "surefoot", "run"]}
LAUNCHERS["every name"] = LAUNCHERS["protected"]


def child(way, report, *names):
    from test import support

    support.use_resources, support.verbose = [], 0
    if way == "every name":
        from surefoot.protection.hooks import open as open_hook

        open_hook.SUFFIXES = tuple(chr(code) for code in range(32, 256) if chr(code) != "/")
    suite = unittest.defaultTestLoader.loadTestsFromNames([f"test.{name}" for name in names])
    suite.run(result := unittest.TestResult())
    failed = {test.id(): trace for test, trace in result.failures + result.errors}
    Path(report).write_text(json.dumps([result.testsRun, len(result.skipped), failed]))


def main(*names):
    paths = map(os.path.abspath, os.environ["PYTHONPATH"].split(os.pathsep))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    with tempfile.TemporaryDirectory() as top:
        children = {}
        for way, launcher in LAUNCHERS.items():  # They sleep much of the time, so run side by side.
            (folder := Path(top, way)).mkdir()
            command = [sys.executable, *launcher, "-m", __spec__.name, "--child", way]
            children[way] = subprocess.Popen(
                [*command, f"{folder}.json", *(names or TESTS)], cwd=folder, env=environment
            )
        statuses = {way: process.wait() for way, process in children.items()}
        results = {way: json.loads(Path(top, f"{way}.json").read_text()) for way in children}
    differences = 0
    for way, (count, skipped, failed) in results.items():
        for name in sorted(failed.keys() - results["plain"][2].keys()):
            print(f"\n{way}: {name}\n{failed[name]}")
            differences += 1
        print(f"{way}: {count} run, {skipped} skipped, {len(failed)} failed, exit {statuses[way]}")
    sys.exit(bool(differences) or len(set(statuses.values())) > 1)


if __name__ == "__main__":
    child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main(*sys.argv[1:])
