"""Short versions of the trials in benchmarks/faults/script_mirror.py."""

import os
import sys
from pathlib import Path

import pytest
from support.buckets import no_real_cloud  # noqa: F401
from support.runs import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the trials need Linux")


def trial(tmp_path, *words, before=""):
    run = "runpy.run_module('benchmarks.faults.script_mirror', run_name='__main__')"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"TMPDIR": str(tmp_path)}}
    done = python(f"import runpy\n{before}\n{run}", *words, **options)
    assert done.stdout, done.stderr
    return done.returncode, done.stdout


@pytest.mark.parametrize("place", ["folder", "s3"])
def test_a_new_machine_receives_exactly_one_instant(tmp_path, place):
    status, said = trial(tmp_path, "ranks", "--machines=5", "--to", place)
    assert status == 0 and "5 lost machines" in said, said


def test_files_of_two_instants_do_show(tmp_path):
    before = (
        "from support import failpoints\n"
        "def mixing(restore, folder, mirror):\n"
        "    restore(folder, mirror)\n"
        "    folder.store.make_folders('')\n"
        "    __import__('os').symlink('step-0', folder.store.locate(str(mirror.run)))\n"
        "failpoints.intercept('restore a mirrored folder', mixing)"
    )
    status, said = trial(tmp_path, "ranks", "--machines=1", "--to=folder", before=before)
    assert status == 1 and "MIXED" in said


def test_a_trainer_that_loses_its_machine_ends_with_the_same_weights(tmp_path):
    status, said = trial(tmp_path, "trainer", "--kills=1", "--steps=200")
    assert status == 0 and "the weights of an unbroken run" in said
