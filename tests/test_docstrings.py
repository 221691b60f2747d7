"""The examples in the public docstrings run, each in an empty folder."""

import doctest
import re
from pathlib import Path

import pytest

import surefoot

pytestmark = pytest.mark.portable


SHOWN = [name for name in surefoot.__all__ if ">>>" in (getattr(surefoot, name).__doc__ or "")]


def test_every_example_in_the_source_is_among_them():
    sources = Path(surefoot.__file__).parent.rglob("*.py")
    shown = sum(len(re.findall(r"(?m)^ *>>> ", file.read_text("utf-8"))) for file in sources)
    found = [
        test for name in SHOWN for test in doctest.DocTestFinder().find(getattr(surefoot, name))
    ]
    assert shown == sum(len(test.examples) for test in found)


@pytest.mark.parametrize("name", SHOWN)
def test_the_example_runs(name, tmp_path, monkeypatch):
    if ">>> import torch" in getattr(surefoot, name).__doc__:
        pytest.importorskip("torch")
    monkeypatch.chdir(tmp_path)
    runner = doctest.DocTestRunner()
    for test in doctest.DocTestFinder().find(getattr(surefoot, name), globs={"surefoot": surefoot}):
        runner.run(test)
    assert runner.tries and not runner.failures
