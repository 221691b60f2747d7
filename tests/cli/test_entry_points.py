import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support.commands import MAIN
from support.runs import python, state_at, steps_in, train

import surefoot

pytestmark = pytest.mark.portable


def real(*arguments, status=0, **variables):
    ended = subprocess.run(
        [sys.executable, "-m", "surefoot", *map(str, arguments)],
        capture_output=True,
        stdin=subprocess.DEVNULL,
        env=os.environ | variables,
    )
    assert ended.returncode == status, ended.stdout + ended.stderr
    assert b"Traceback" not in ended.stderr
    return ended.stdout.decode("ascii", "replace")


def test_each_command_in_a_process_of_its_own(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    with surefoot.Run(run, keep=None) as writer:
        for step in (1, 2, 3):
            writer.save(step, state_at(step), metrics={"损失": 1 / step})
    first = surefoot.checkpoints(run)[0].path

    assert r"\u635f\u5931  #-_  1 to 0.3333" in real("ls", run, PYTHONIOENCODING="cp1252")
    assert json.loads(real("show", run, "--stats", "--json"))["values"] == {"seen": 3}
    assert "3 verified, 0 problems" in real("verify", run)
    assert "64 of 64" in real("diff", first, run, status=1)
    assert "3 checkpoints" in real("cp", run, copy)
    real("export", copy, tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as exported:
        assert exported["w"][0] == 3
    (run / "checkpoint").unlink()
    assert "it is missing" in real("doctor", run)
    assert "Rebuilt" in real("repair", run)
    real("prune", run, "--last", "1", status=2)
    assert steps_in(run) == [1, 2, 3]
    real("prune", run, "--last", "1", "--yes")
    assert steps_in(run) == [3]


def test_piped_tables_are_aligned_unwrapped_and_free_of_markup(tmp_path, command):
    long = "x" * 300
    state = {"[bold]a": np.ones(1), ":smile:": np.ones(1000, "u1")}
    state |= {"损失": np.ones(()), "\x1b[2J\t": np.ones(1), long: np.ones(1)}
    with surefoot.Run(tmp_path) as run:
        run.save(1, state)
    assert command("show", tmp_path).out.splitlines()[3:] == [
        f"{'name':300}  type     shape     size",
        f"{':smile:':300}  uint8    [1000]  1.0 kB",
        f"{'[bold]a':300}  float64  [1]        8 B",
        r"\x1b[2J\t".ljust(300) + "  float64  [1]        8 B",
        f"{long}  float64  [1]        8 B",
        f"{'损失':298}  float64  []         8 B",
    ]


def test_help_imports_nothing_slow():
    code = """
        import atexit, runpy, sys
        slow = {"numpy", "rich", "google.protobuf", "psutil", "surefoot.commands"}
        atexit.register(lambda: print("imported", sorted(slow & set(sys.modules))))
        runpy.run_module("surefoot", run_name="__main__")
    """
    out = python(code, "--help").stdout
    assert "imported []" in out
    assert all(f"  {name} " in out for name in ("doctor", "ls", "prune", "cp", "export"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_on_a_terminal(tmp_path):
    import pty

    def on_terminal(*arguments, typed=b"", **variables):
        ours, theirs = pty.openpty()
        code = "from support import thresholds; thresholds.set_thresholds(progress_bar_bytes=0)\n"
        code += MAIN
        environment = {k: v for k, v in os.environ.items() if k != "NO_COLOR"} | {"TERM": "xterm"}
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command = [sys.executable, "-c", code, *map(str, arguments)]
        with subprocess.Popen(command, env=environment | variables, **streams):
            os.close(theirs)
            os.write(ours, typed)
            shown = b""
            with open(ours, "rb", buffering=0) as screen, pytest.raises((OSError, EOFError)):
                while chunk := screen.read(4096):
                    shown += chunk
                raise EOFError
        return shown.decode()

    train(tmp_path, [1, 2], keep=None)
    coloured = on_terminal("verify", tmp_path)
    assert "\x1b[32mok" in coloured
    assert "100%" in coloured
    assert "\x1b[32m" not in on_terminal("verify", tmp_path, NO_COLOR="1")
    narrow = on_terminal("ls", tmp_path, COLUMNS="30")
    assert "latest" in narrow
    assert max(map(len, narrow.splitlines())) <= 30
    assert "Delete 1 item" in on_terminal("prune", tmp_path, "--last", "1", typed=b"\n")
    assert steps_in(tmp_path) == [1, 2]
    on_terminal("prune", tmp_path, "--last", "1", typed=b"y\n")
    assert steps_in(tmp_path) == [2]
