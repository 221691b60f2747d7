import errno
import os

import pytest
from support.places import named_as_latest, names_at, path_of
from support.protected import wait_until
from support.runs import (
    assert_state_at,
    child,
    litter,
    resumed_step,
    state_at,
    steps_in,
    train,
    warnings_in,
)
from support.simulated_disk import File, os_error

import surefoot

pytestmark = pytest.mark.portable

# Opens every file that it can see, for `seconds` or for good. It answers each line of input
# once it has looked through the whole folder again.
HOLDER = """
    import os, sys, threading, time
    folder, seconds = sys.argv[1], float(sys.argv[2])
    held, lock = {}, threading.Lock()

    def look():
        with lock:
            for parent in (folder, os.path.join(folder, ".surefoot")):
                for name in os.listdir(parent) if os.path.isdir(parent) else ():
                    if name not in held:
                        try:
                            held[name] = open(os.path.join(parent, name), "rb")
                        except OSError:
                            continue
                        if seconds:
                            threading.Timer(seconds, held[name].close).start()

    def keep_looking():
        while True:
            look()
            time.sleep(0.02 if seconds else 0.2)

    threading.Thread(target=keep_looking, daemon=True).start()
    print("ready", flush=True)
    for _ in sys.stdin:
        look()
        print(len(held), flush=True)
    os._exit(0)
"""


def named_step(folder):
    latest = named_as_latest(folder)
    return int(latest.split("-")[1])


@pytest.mark.timeout(900)
def test_200_saves_beside_a_process_that_holds_every_file(tmp_path, caplog):
    steps = [step for step in range(1, 181) for _ in range(2 if step % 9 == 0 else 1)]
    assert len(steps) == 200
    with surefoot.Run(tmp_path, keep=2) as run:
        run.save(0, state_at(0)).result()
        with child(HOLDER, tmp_path, 0) as holder:
            for step in steps:
                holder.stdin.write(b"\n")
                holder.stdin.flush()
                held = int(holder.stdout.readline())
                assert run.save(step, state_at(step)).result().step == step
            assert held >= 400
            assert_state_at(surefoot.load(tmp_path), 180)
            if os.name == "nt":  # The hold must really have bitten.
                assert (len(steps_in(tmp_path)), named_step(tmp_path)) == (201, 0)
                assert len(warnings_in(caplog)) == 2
        wait_until(lambda: not any(tmp_path.glob(".surefoot/lease.*")))  # If it held that too.
        run.save(181, state_at(181)).result()
        assert (steps_in(tmp_path), named_step(tmp_path)) == ([180, 181], 181)
    assert litter(tmp_path) == []


def test_50_saves_beside_a_scanner_that_opens_each_new_file(tmp_path):
    with surefoot.Run(tmp_path, keep=2) as run:
        with child(HOLDER, tmp_path, 0.2):
            for step in range(1, 51):
                assert run.save(step, state_at(step)).exception() is None
        run.save(51, state_at(51))
    assert (steps_in(tmp_path), named_step(tmp_path), litter(tmp_path)) == ([50, 51], 51, [])


@pytest.mark.parametrize("shares_delete", [False, True])
def test_holds_under_windows_and_smb_rules(disk, caplog, shares_delete):
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        for step in range(1, 21):
            assert run.save(step, state_at(step)).exception() is None
            for file in disk.nodes(File):
                file.holders.append(shares_delete)
        assert_state_at(surefoot.load(disk.folder), 20)
        assert named_step(disk.folder) == 1
        assert_state_at(surefoot.checkpoints(disk.folder)[0].load(), 1)  # What it names is spared.
        assert "it is open in 'viewer.exe (pid 77)'" in warnings_in(caplog)[0]
        assert len(warnings_in(caplog)) <= 2
        disk.release_all()
    # Closing had one more try.
    assert (steps_in(disk.folder), named_step(disk.folder), litter(disk.folder)) == ([20], 20, [])


def test_a_lease_that_was_held_when_it_ended_goes_once_it_is_free(disk):
    train(disk.folder, [1])
    watcher = surefoot.watch(disk.folder, every=True)
    (lease,) = names_at(disk.folder, ".surefoot")
    disk.hold(path_of(disk.folder, f".surefoot/{lease}"))
    watcher.close()
    assert litter(disk.folder) == [lease]
    disk.release_all()
    wait_until(lambda: not litter(disk.folder))


def test_data_stays_for_as_long_as_its_index_is_held(disk):
    (first,) = train(disk.folder, [1])
    disk.hold(first.path + ".index")
    train(disk.folder, [2, 3], keep=1)
    assert steps_in(disk.folder) == [1, 3]
    first.verify()


def test_a_state_file_that_can_never_be_written_draws_one_warning(disk, caplog):
    def refuse(operation, path):
        if operation == "rename" and path.endswith("checkpoint"):
            raise os_error(errno.EACCES)

    disk.before = refuse
    train(disk.folder, [1, 2, 3], keep=1)
    (warning,) = warnings_in(caplog)
    assert "Could not update the state file" in warning
    assert (resumed_step(disk.folder), steps_in(disk.folder), litter(disk.folder)) == (3, [3], [])


def test_a_mount_that_cannot_rename(disk, caplog):
    def refuse(operation, path):
        if operation == "rename":
            raise os_error(errno.ENOTSUP)

    disk.before = refuse
    train(disk.folder, [1, 2, 3], keep=1)
    assert (resumed_step(disk.folder), named_step(disk.folder)) == (3, 3)
    assert litter(disk.folder) == warnings_in(caplog) == []


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
def test_locks_on_the_last_save_are_no_obstacle(tmp_path):
    import fcntl

    train(tmp_path, [1])
    with open(tmp_path / "checkpoint") as state, open(*tmp_path.glob("*.data-*")) as data:
        for file in (state, data):
            fcntl.flock(file, fcntl.LOCK_EX)
        train(tmp_path, [1, 2], keep=1)
    assert resumed_step(tmp_path) == 2


def test_the_reports_of_a_half_pruned_checkpoint_go_with_its_data(disk):
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        first = run.save(1, state_at(1)).result()
        first.report({"accuracy": 0.5})
        disk.hold(first.path + ".data-00000-of-00001")
        run.save(2, state_at(2))
        disk.release_all()
    assert litter(disk.folder) == []


def test_a_passing_error_leaves_no_held_index_half_deleted(disk):
    (first,) = train(disk.folder, [1])
    disk.hold(first.path + ".index", shares_delete=True)
    errors = [os_error(errno.EIO)]

    def stutter(operation, path):
        if operation == "rename" and path.endswith(".surefoot-old") and errors:
            raise errors.pop()

    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        run.resume(state_at(0))
        disk.before = stutter
        run.save(2, state_at(2))
    assert not errors and steps_in(disk.folder) == [2]
