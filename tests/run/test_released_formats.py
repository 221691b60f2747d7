"""What a release stored must open in every later one. Never regenerate these fixtures."""

import collections
import math
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.runs import steps_in

import surefoot

pytestmark = pytest.mark.portable

FIXTURES = Path(__file__).parent.parent / "fixtures"


def version_1_state():
    return {
        "model": collections.OrderedDict(
            w=np.arange(6, dtype="f4").reshape(2, 3), half=np.array([1.5], ml_dtypes.bfloat16)
        ),
        "moments": {0: np.array(2.5), (1, "a"): np.array([True, False])},
        "words": np.array(["é", "模型"]),
        "plain": [None, True, 2**100, -math.inf, 1 + 2j, "text", b"\xff", (1, 2), np.int8(3)],
        "counts": collections.Counter(a=2),
    }


def test_version_1_from_two_workers():
    (checkpoint,) = surefoot.checkpoints(FIXTURES / "format-1-workers")
    checkpoint.verify()
    expected = {"w": np.arange(12.0).reshape(3, 4), "own": [{"at": np.array([n])} for n in (5, 6)]}
    np.testing.assert_equal(checkpoint.load(), expected)


def test_version_1(tmp_path):
    folder = shutil.copytree(FIXTURES / "format-1", tmp_path / "run")
    (checkpoint,) = surefoot.checkpoints(folder)
    checkpoint.verify()
    assert (checkpoint.step, checkpoint.metrics) == (3500, {"loss": 0.25, "worst": math.inf})
    assert repr(checkpoint.load()) == repr(version_1_state())
    with surefoot.Run(folder, keep=1) as run:
        state, step = run.resume(version_1_state())
        run.save(step + 1, state)
    assert steps_in(folder) == [3501]
