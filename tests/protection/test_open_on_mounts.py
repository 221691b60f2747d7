"""Files written through `open` on a mount that can neither reopen nor read an open file."""

import signal
import sys

import pytest
from support.mounts import mounted
from support.real_mounts import served
from support.scripts import protected, said

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="mounts")

SCRIPT = """
    import os, pickle, resource, signal, sys, numpy as np

    os.chdir(sys.argv[1])
    writers = {
        "agent.pkl": (pickle.dump, pickle.load),
        "last.th": (lambda values, file: np.save(file, values), np.load),
    }

    def save(name, step):
        with open(name, "wb") as file:
            writers[name][0](np.full(400_000, step, "f4"), file)
            if step == 2:
                assert os.path.exists(name)

    for name, (_, load) in writers.items():
        save(name, 1)
        save(name, 2)
        if not (pid := os.fork()):  # It dies partway through the file.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
            save(name, 3)
            os._exit(0)
        print(os.waitpid(pid, 0)[1], int(load(open(name, "rb"))[-1]), end=" ")
"""


def test_a_kill_while_a_script_writes_to_rclone_leaves_the_earlier_save(tmp_path):
    with served("rclone", tmp_path) as server:
        outcomes = said(protected(SCRIPT, tmp_path, server.mount().path))
        assert outcomes.split() == [str(int(signal.SIGXFSZ)), "2"] * 2
        assert not (server.backing / ".surefoot-aside").exists()


def test_a_mount_that_drops_between_two_files_is_noticed(tmp_path):
    code = """
        import os, subprocess
        open("share/1.pkl", "wb").close()
        subprocess.run(["umount", "share"], check=True)
        try:
            open("share/2.pkl", "wb").close()
        except OSError:
            print("refused", os.listdir("share"))
        finally:
            subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "share"], check=True)
    """
    with mounted(tmp_path / "share"):
        assert said(protected(code, tmp_path, flags=["--patience", "0"])) == "refused []"
