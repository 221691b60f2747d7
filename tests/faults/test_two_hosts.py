"""A short version of the trial in benchmarks/faults/two_hosts.py."""

import os
import shutil
from pathlib import Path

from support.mounts import cannot_mount, require_root
from support.runs import python


def test_two_workers_over_sshfs_survive_a_kill_of_each(tmp_path):
    require_root()
    if not shutil.which("sshfs"):
        cannot_mount("sshfs is missing")
    run = "import runpy; runpy.run_module('benchmarks.faults.two_hosts', run_name='__main__')"
    options = {"cwd": Path(__file__).parents[2], "env": os.environ | {"TMPDIR": str(tmp_path)}}
    done = python(run, "--kills=2", **options)
    assert done.returncode == 0 and "the weights of an unbroken run" in done.stdout, done.stderr
