"""The examples in the public docstrings run, each in an empty folder."""

import doctest

import pytest

import surefoot

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(
    "name",
    [
        "Keep",
        "PerWorker",
        "RecordWriter",
        "Run",
        "check",
        "checkpoints",
        "load",
        "read_examples",
        "read_records",
        "watch",
    ],
)
def test_the_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(surefoot, name), globs={"surefoot": surefoot}):
        runner.run(test)
    assert runner.tries and not runner.failures
