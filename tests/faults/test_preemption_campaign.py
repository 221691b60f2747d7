"""A short version of the campaign in benchmarks/faults/preemption.py."""

import sys
from pathlib import Path

import pytest
from support.buckets import no_real_cloud  # noqa: F401
from support.runs import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the campaign needs Linux")


def test_two_ranks_that_lose_their_machine_repeat_no_step():
    run = "import runpy; runpy.run_module('benchmarks.faults.preemption', run_name='__main__')"
    words = ["--scripts=ranks", "--modes=protected", "--preemptions=1", "--steps=20"]
    options = {"cwd": Path(__file__).parents[2]}
    done = python(run, *words, **options)
    assert ": 0 steps lost, the weights of an unbroken run, 0 processes" in done.stdout, done.stderr
    assert done.returncode == 0
