"""A bucket mounted as a folder, simulated by refusing the calls that such mounts refuse."""

import os
import sys

import pytest
from support.runs import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="refuses Linux's calls")


def test_keras_saves_where_files_can_only_be_written_in_order(tmp_path):
    code = """
        import errno, os, sys
        import keras, numpy as np, surefoot
        from support.runs import litter, steps_in
        from support import failpoints

        def model():
            return keras.Sequential([keras.Input([2100]), keras.layers.Dense(2100)])

        def refuse(*arguments, **options):
            raise OSError(errno.ENOTSUP, "Operation not supported")

        first, second, reserving = model(), model(), []
        for name in ("rename", "replace", "link", "symlink", "lseek", "pwrite", "ftruncate"):
            setattr(os, name, refuse)
        failpoints.replace("reserve space", lambda *given: reserving.append(given))  # unsupported

        with surefoot.Run(sys.argv[1], keep=1) as run:
            for step in (1, 2):
                run.save(step, {"model": first})
        with surefoot.Run(sys.argv[1]) as run:
            assert run.resume({"model": second})[1] == 2
        np.testing.assert_equal(second.get_weights(), first.get_weights())
        assert reserving, "too small to be written out of order"
        assert (steps_in(sys.argv[1]), litter(sys.argv[1])) == ([2], [])
    """
    done = python(code, tmp_path, env=os.environ | {"KERAS_BACKEND": "torch"})
    assert done.returncode == 0, done.stderr
    assert '-2"' in (tmp_path / "checkpoint").read_text()
