"""`surefoot run --mirror`, and `protect(mirror=...)`."""

import errno
import json
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.forgeries import rename_in_the_mirrors_record
from support.mirrored import COUNTER, PRUNER, Machines
from support.protected import RUN, as_script, run, wait_until

pytestmark = pytest.mark.patient
portable = pytest.mark.portable


@pytest.fixture
def machines(tmp_path):
    return Machines(tmp_path, tmp_path / "mirror")


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_an_unchanged_script_goes_on_from_its_mirror_on_any_machine(machines):
    code = """
        import os, torch
        os.makedirs("out", exist_ok=True)
        step = torch.load("out/last.pt") if os.path.exists("out/last.pt") else 0
        torch.save(step + 1, "out/last.pt")
        print(step + 1)
    """
    # The third returns to a disk that is out of date.
    assert [machines.says(name, code) for name in "aba"] == ["1", "2", "3"]


@portable
def test_a_job_moves_between_machines_and_returns(machines):
    assert [machines.says(name, COUNTER) for name in "abcad"] == list("12345")


@portable
def test_protect_does_the_same_from_inside(machines, tmp_path):
    start = f"import surefoot; surefoot.protect(mirror={{'out': {str(machines.mirror)!r}}})\n"
    for step, name in enumerate("ab", 1):
        (tmp_path / name).mkdir()
        done = run("-c", start + COUNTER, command=[sys.executable], cwd=tmp_path / name)
        assert (done.returncode, done.stdout.strip()) == (0, str(step)), done.stderr


@portable
def test_the_mirror_drops_what_was_pruned_and_so_does_an_old_machine(machines, tmp_path):
    assert [machines.says(name, PRUNER) for name in "abba"] == list("1234")
    for folder in (machines.mirror, tmp_path / "a/out"):
        assert visible(folder) == ["step-3.pkl", "step-4.pkl", "train.log"]
    assert (machines.mirror / "train.log").read_text().split() == list("1234")


@portable
def test_the_mirror_loses_nothing_because_the_folder_is_emptied(machines):
    machines.says("a", PRUNER)
    machines.says("a", "import shutil; shutil.rmtree('out')")
    assert machines.says("b", "print(1)") == "1"
    assert visible(machines.mirror) == ["step-1.pkl", "train.log"]


@portable
def test_where_both_have_changed_the_script_is_not_started(machines, tmp_path):
    machines.says("a", COUNTER)
    assert machines.says("b", COUNTER) == "2"
    (tmp_path / "a/out/last.pkl").write_bytes(pickle.dumps(70))
    done = machines.run("a", COUNTER)
    assert done.returncode and not done.stdout
    assert "have changed" in done.stderr and "To go on from the mirror" in done.stderr
    assert pickle.loads((machines.mirror / "last.pkl").read_bytes()) == 2
    assert pickle.loads((tmp_path / "a/out/last.pkl").read_bytes()) == 70
    shutil.move(tmp_path / "a/out", tmp_path / "a/aside")
    assert machines.says("a", COUNTER) == "3"


@portable
def test_work_done_without_the_mirror_is_copied_later(machines, tmp_path):
    machines.says("a", COUNTER)
    run(as_script(COUNTER, tmp_path), cwd=tmp_path / "a")
    assert [machines.says(name, COUNTER) for name in "ab"] == ["3", "4"]


@portable
def test_damage_in_the_mirror_is_never_brought_back(machines):
    machines.says("a", COUNTER)
    status = (path := machines.mirror / "last.pkl").stat()
    with open(path, "r+b") as file:
        file.write(b"\0")
    os.utime(path, (status.st_atime, status.st_mtime))
    done = machines.run("b", COUNTER)
    assert done.returncode and not done.stdout and "fails its checksum" in done.stderr
    assert [machines.says(name, COUNTER) for name in "ac"] == ["2", "3"]


@pytest.mark.skipif(sys.platform == "win32", reason="links take a privilege there")
def test_a_script_that_resumes_by_a_link_to_its_newest_folder_keeps_its_run(machines):
    code = """
        import os, pathlib, pickle, shutil
        out = pathlib.Path("out")
        state = out / "latest/state.pkl"
        step = 1 + (pickle.loads(state.read_bytes()) if state.exists() else 0)
        (out / f"step-{step}").mkdir(parents=True)
        (out / f"step-{step}/state.pkl").write_bytes(pickle.dumps(step))
        os.symlink(f"step-{step}", out / "next")
        os.replace(out / "next", out / "latest")
        shutil.rmtree(out / f"step-{step - 1}", ignore_errors=True)
        print(step)
    """
    assert [machines.says(name, code) for name in "aab"] == ["1", "2", "3"]


def test_sets_travel_whole_with_their_seals(machines, tmp_path):
    code = """
        import glob, os, shutil
        from support.toy_library import saving_a_checkpoint
        step = max([int(path.split("-")[-1]) for path in glob.glob("out/checkpoint-*")] + [0]) + 1
        with saving_a_checkpoint(f"out/checkpoint-{step}"):
            for name in ("a.bin", "b.json"):
                with open(f"out/checkpoint-{step}/{name}", "w") as file:
                    file.write(str(step))
            if os.path.exists("die"):
                os.kill(os.getpid(), 9)
        shutil.rmtree(f"out/checkpoint-{step - 1}", ignore_errors=True)
        print(step)
    """
    assert [machines.says(name, code) for name in "ab"] == ["1", "2"]
    (tmp_path / "b/die").touch()
    assert machines.run("b", code).returncode == -signal.SIGKILL
    assert visible(machines.mirror) == ["checkpoint-2"]
    assert len(os.listdir(machines.mirror / "checkpoint-2")) == 3
    assert machines.says("c", code) == "3"


def test_a_mirror_that_cannot_be_reached_stops_the_start(tmp_path, drive):
    machines = Machines(tmp_path, drive.path / "run")
    machines.says("a", COUNTER)
    drive.set(fail=errno.ENOTCONN)
    done = machines.run("b", COUNTER, "--patience", "0")
    assert done.returncode and not done.stdout and "may hold later work" in done.stderr


@pytest.mark.parametrize("heals", [True, False])
def test_the_script_never_waits_for_the_mirror_and_its_exit_does(tmp_path, drive, heals):
    code = f"print('ready', flush=True); input()\n{COUNTER}"
    flags = ["--patience", "600" if heals else "0", "--mirror", "out", str(drive.path / "run")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*RUN, *flags, as_script(code, tmp_path)], cwd=tmp_path, text=True, **pipes
    ) as job:
        assert job.stdout.readline() == "ready\n"
        drive.set(fail=errno.ENOTCONN)
        print(file=job.stdin, flush=True)
        assert job.stdout.readline() == "1\n"
        if heals:
            assert any("is unreachable" in line for line in job.stderr)
            drive.heal()
        said = job.stderr.read()
    assert (job.returncode, "BEHIND" in said) == ((0, False) if heals else (120, True))
    assert (drive.backing / "run/last.pkl").exists() == heals


def test_saves_are_copied_while_the_script_runs_and_after_a_signal(machines, tmp_path):
    code = f"""{COUNTER}
import signal, sys
def save(*_):
    pickle.dump(9, open("out/last.pkl", "wb"))
    sys.exit(3)
signal.signal(signal.SIGTERM, save)
print("ready", flush=True)
input()
"""
    words = [*RUN, "--mirror", "out", str(machines.mirror), as_script(code, tmp_path)]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(words, cwd=tmp_path, text=True, **pipes) as job:
        assert "ready\n" in job.stdout
        wait_until((machines.mirror / "last.pkl").exists)
        job.terminate()
        assert job.wait() == 3
    assert machines.says("b", COUNTER) == "10"


def test_a_record_cannot_name_a_file_outside_the_folder(machines, tmp_path):
    machines.says("a", COUNTER)
    newest = rename_in_the_mirrors_record(machines.mirror, "last.pkl", "../x")
    done = machines.run("b", COUNTER)
    assert done.returncode and "outside the folder" in done.stderr
    assert json.loads(newest.read_text())["version"] == 2 and not (tmp_path / "b/x").exists()


@portable
@pytest.mark.parametrize("remote", ["out", "out/copy", "."])
def test_a_mirror_that_would_be_lost_with_the_folder_is_refused(tmp_path, remote):
    done = run("--mirror", "out", remote, as_script("print(1)", tmp_path), cwd=tmp_path)
    assert done.returncode and not done.stdout and "one holds the other" in done.stderr


@portable
def test_the_released_records_of_a_mirror_are_read(machines, tmp_path):
    released = Path(__file__).parents[1] / "fixtures/script-mirror-1"
    shutil.copytree(released / "mirror", machines.mirror)
    shutil.copytree(released / "out", tmp_path / "a/out")  # It is one save behind.
    assert machines.says("a", COUNTER) == "3"


def test_a_mirror_that_is_always_behind_is_pruned_all_the_same(tmp_path, drive):
    code = """
        import os, sys, time
        os.makedirs("out")
        for step in range(14):
            with open(f"out/step-{step}.bin", "wb") as file:
                file.write(bytes(1_000_000))
            if step:
                os.remove(f"out/step-{step - 1}.bin")
            time.sleep(0.7)
            print(sum(name[0] != "." for name in os.listdir(sys.argv[1])))
    """
    drive.set(rate=0.6e6)
    flags = ["--mirror", "out", drive.path / "run"]
    done = run(*flags, as_script(code, tmp_path), drive.backing / "run", cwd=tmp_path)
    assert 1 <= max(map(int, done.stdout.split())) <= 3, done.stderr
    assert visible(drive.backing / "run") == ["step-13.bin"]


def test_a_save_after_the_whole_folder_was_lost_costs_the_mirror_nothing(machines):
    save = "import os, pathlib, shutil\nos.makedirs('out', exist_ok=True)\n"
    save += "for name in {}: pathlib.Path('out', name).write_bytes(b'1')\n"
    kept = ["best.pkl", "config.json", "milestone-100.pkl"]
    machines.says("a", save.format(kept))
    machines.says("a", f"{save.format([])}shutil.rmtree('out')\n{save.format(['step-2.pkl'])}")
    assert visible(machines.mirror) == [*kept, "step-2.pkl"]


def test_a_bare_mount_point_is_not_an_empty_mirror(tmp_path, drive):
    machines = Machines(tmp_path, drive.path / "run")
    machines.says("a", COUNTER)
    drive.unmount()
    done = machines.run("a", COUNTER, "--patience", "0")
    assert done.returncode and not done.stdout and "no longer there" in done.stderr
    assert os.listdir(drive.path) == []


@portable
def test_protecting_again_waits_for_the_mirror(machines, tmp_path):
    call = f"import surefoot; surefoot.protect(mirror={{'out': {str(machines.mirror)!r}}})\n"
    look = f"print(os.path.exists({str(machines.mirror / 'last.pkl')!r}))\n"
    done = run("-c", call + COUNTER + call + look + COUNTER, command=[sys.executable], cwd=tmp_path)
    assert done.stdout.split() == ["1", "True", "2"], done.stderr
    assert machines.says("b", COUNTER) == "3"


def test_a_signal_to_the_whole_job_reaches_the_script_once(machines, tmp_path):
    code = """
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("signal", flush=True))
        print("ready", flush=True)
        time.sleep(2)
    """
    words = [*RUN, "--mirror", "out", machines.mirror, as_script(code, tmp_path)]
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(words, cwd=tmp_path, **options) as job:
        assert job.stdout.readline() == "ready\n"
        os.killpg(job.pid, signal.SIGTERM)
        assert job.stdout.read() == "signal\n"
