"""Whole protected scripts on a real mount that lags or drops."""

import os
import textwrap

from support.protected import names_in, run


def protected(code, folder, *arguments):
    (folder / "script.py").write_text(textwrap.dedent(code))
    return run(folder / "script.py", *arguments)


def test_a_script_does_not_save_onto_a_bare_mount_point(drive, tmp_path):
    (drive.backing / "run").mkdir()
    code = """
        import subprocess, sys, torch
        torch.save(1, sys.argv[1] + "/run/last.pt")
        subprocess.run(["fusermount", "-uz", sys.argv[1]], check=True)
        torch.save(2, sys.argv[1] + "/run/last.pt")
    """
    done = protected(code, tmp_path, drive.path)
    assert os.listdir(drive.path) == []
    assert done.returncode == 1 and "SaveError" in done.stderr and "mounted" in done.stderr


def test_a_script_keeps_its_saves_where_listings_lag(drive, tmp_path):
    drive.set(list_lag=60)
    code = """
        import sys, torch
        for step in (1, 2, 3):
            torch.save(step, sys.argv[1] + "/last.pt")
        print(torch.load(sys.argv[1] + "/last.pt"))
    """
    done = protected(code, tmp_path, drive.path)
    assert (done.returncode, done.stdout) == (0, "3\n")
    assert done.stderr == "surefoot: protected 3 saves (3 by torch.save).\n"
    assert names_in(drive.backing) == ["last.pt"]
