import errno
import os
import time

import pytest
from support import failpoints
from support.clock import set_waits
from support.commands import stock_run
from support.runs import (
    assert_state_at,
    child,
    index_of,
    litter,
    python,
    state_at,
    steps_in,
    train,
    warnings_in,
)
from support.simulated_disk import os_error

import surefoot

pytestmark = pytest.mark.portable

READS_FOR_GOOD = """
    import sys, surefoot
    watcher = surefoot.watch(sys.argv[1], every=True)
    next(watcher)
    print("ready", flush=True)
    sys.stdin.read()
"""


def watched(path, **options):
    return [checkpoint.step for checkpoint in surefoot.watch(path, timeout=0, **options)]


def test_a_slow_evaluator_reads_every_checkpoint_with_keep_1(tmp_path):
    evaluator = """
        import sys, time, surefoot
        from support.runs import assert_state_at
        watcher = surefoot.watch(sys.argv[1], every=True, timeout=120)
        print("ready", flush=True)
        for checkpoint in watcher:
            time.sleep(float(sys.stdin.readline()))
            assert_state_at(checkpoint.load(), checkpoint.step)
            print(checkpoint.step, flush=True)
            if checkpoint.step == 20:
                break
    """
    with (
        child(evaluator, tmp_path / "run") as process,
        surefoot.Run(tmp_path / "run", keep=1) as run,
    ):
        for step in range(1, 21):
            start = time.monotonic()
            time.sleep(0.02)
            run.save(step, state_at(step)).result()
            process.stdin.write(f"{5 * (time.monotonic() - start)}\n".encode())
            process.stdin.flush()
        assert process.stdout.read().split() == [b"%d" % step for step in range(1, 21)]
        assert process.wait() == 0
    assert (steps_in(tmp_path / "run"), litter(tmp_path / "run")) == ([20], [])


def test_a_checkpoint_is_spared_until_the_next_is_asked_for(disk):
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        run.save(1, state_at(1))
        watcher = surefoot.watch(disk.folder, timeout=0)
        first = next(watcher)
        for step in range(2, 6):
            run.save(step, state_at(step))
        assert steps_in(disk.folder) == [1, 5]
        assert_state_at(first.load(), 1)
        assert next(watcher).step == 5
        run.save(6, state_at(6))
        assert steps_in(disk.folder) == [5, 6]
        del watcher
    assert (steps_in(disk.folder), litter(disk.folder)) == ([6], [])


@pytest.mark.parametrize("restarts", [False, True])
def test_a_save_that_a_second_writer_overtook_is_yielded_when_it_ends(disk, restarts):
    def watch():
        return surefoot.watch(disk.folder, every=True, name="a", timeout=0)

    def overtake(operation, path):
        if operation == "open_new" and path.endswith(".index"):
            disk.before = lambda operation, path: None
            train(disk.folder, [20, 21], keep=None)
            assert [next(watcher).step, next(watcher).step] == [20, 21]
            if restarts:
                assert not list(watcher)

    watcher = watch()
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        disk.before = overtake
        run.save(1, state_at(1))
        if restarts:
            watcher = watch()
        run.save(30, state_at(30))
    assert [checkpoint.step for checkpoint in watcher] == [1, 30]
    assert not list(watch())


def test_a_plain_load_is_spared_too(disk):
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        first = run.save(1, state_at(1)).result()

        def save_meanwhile(operation, path):
            if operation == "open_existing" and path.endswith("-of-00001"):
                disk.before = lambda operation, path: None
                run.save(2, state_at(2))

        disk.before = save_meanwhile
        assert_state_at(first.load(), 1)
    assert steps_in(disk.folder) == [2]


def test_a_killed_evaluator_on_this_host_holds_nothing_back(tmp_path):
    train(tmp_path, [1])
    with child(READS_FOR_GOOD, tmp_path) as process:
        train(tmp_path, [2, 3], keep=1)
        assert steps_in(tmp_path) == [1, 2, 3]
        process.kill()
    train(tmp_path, [4], keep=1)
    assert (steps_in(tmp_path), litter(tmp_path)) == ([4], [])


def test_the_lease_of_a_killed_evaluator_on_another_host_expires(tmp_path, monkeypatch):
    train(tmp_path, [1])
    with child(READS_FOR_GOOD, tmp_path) as process:
        process.kill()
    failpoints.replace("host name", lambda: "another", monkeypatch)
    (lease,) = (tmp_path / ".surefoot").iterdir()
    for step, age, left in [(2, 10, [1, 2]), (3, 61, [3])]:
        os.utime(lease, (time.time() - age,) * 2)
        train(tmp_path, [step], keep=1)
        assert steps_in(tmp_path) == left
    assert litter(tmp_path) == []


def test_a_lease_is_renewed_while_the_reader_works(tmp_path, monkeypatch):
    set_waits(monkeypatch, LEASE=0.2)
    watcher = surefoot.watch(tmp_path, every=True)
    seen, deadline = set(), time.monotonic() + 60
    while len(seen) < 4 and time.monotonic() < deadline:
        seen.update(n for n in os.listdir(tmp_path / ".surefoot") if n.startswith("lease.from.1."))
        time.sleep(0.01)
    watcher.close()
    assert len(seen) >= 4
    assert os.listdir(tmp_path) == []


def test_a_named_watcher_goes_on_from_its_cursor_after_a_kill(tmp_path):
    name = "../é: *\n"
    code = f"""
        import os, sys, surefoot
        for checkpoint in surefoot.watch(sys.argv[1], every=True, name={name!r}):
            if checkpoint.step == 3:
                os._exit(9)
    """
    train(tmp_path, range(1, 6))
    assert python(code, tmp_path).returncode == 9
    assert watched(tmp_path, every=True, name=name) == [3, 4, 5]
    assert watched(tmp_path, every=True, name=name) == watched(tmp_path, name=name) == []
    assert watched(tmp_path, every=True, name="other") == [1, 2, 3, 4, 5]
    assert watched(tmp_path) == [5]
    assert sum(file.startswith("cursor.") for file in litter(tmp_path)) == 2


def test_what_was_pruned_while_a_watcher_was_down_is_said(disk, caplog):
    train(disk.folder, [1])
    assert watched(disk.folder, every=True, name="a") == [1]
    train(disk.folder, [2, 3], keep=1)
    assert watched(disk.folder, every=True, name="a") == [3]
    (warning,) = warnings_in(caplog)
    assert "Skipping to step 3" in warning


@pytest.mark.parametrize(("every", "steps"), [(True, [10, 20]), (False, [20])])
def test_a_cursor_that_outlived_its_run_hides_nothing_of_the_next(tmp_path, caplog, every, steps):
    train(tmp_path, [1, 2, 3])
    assert watched(tmp_path, every=every, name="a")[-1] == 3
    for file in tmp_path.glob("c*"):  # As `rm folder/*`, which leaves what is hidden.
        file.unlink()
    train(tmp_path, [10, 20])
    assert watched(tmp_path, every=every, name="a") == steps
    assert watched(tmp_path, every=every, name="a") == []
    (warning,) = warnings_in(caplog)
    assert "was cleared" in warning


def test_without_write_access_a_reader_works_unleased(disk, caplog):
    def read_only(operation, path):
        if operation == "open_new" and any(k in path for k in ("lease.", "cursor.", "metrics.")):
            raise os_error(errno.EACCES)

    train(disk.folder, [1, 2])
    disk.before = read_only
    watcher = surefoot.watch(disk.folder, every=True, name="a", timeout=0)
    first = next(watcher)
    assert_state_at(first.load(), 1)
    with pytest.raises(surefoot.SaveError, match="write access"):
        first.report({"loss": 1})
    train(disk.folder, [3], keep=1)
    assert [checkpoint.step for checkpoint in watcher] == [3]
    assert [w.split(" ")[0] for w in warnings_in(caplog)] == ["Could", "Skipping"]


def test_a_damaged_index_is_skipped_with_one_warning(tmp_path, caplog):
    index_of(train(tmp_path, [1, 2, 3])[1]).write_bytes(b"torn")
    assert watched(tmp_path, every=True) == [1, 3]
    assert len(warnings_in(caplog)) == 1


def test_a_folder_that_cannot_be_listed_for_a_moment_does_not_end_the_watch(disk):
    train(disk.folder, [1])
    watcher = surefoot.watch(disk.folder, timeout=60)
    disk.fail_at(0, os_error(errno.EIO))
    assert next(watcher).step == 1


def test_watching_ends_after_the_timeout_and_refuses_one_checkpoint(tmp_path):
    start = time.monotonic()
    assert list(surefoot.watch(tmp_path / "absent", timeout=0.2)) == []
    assert time.monotonic() - start >= 0.18
    assert os.listdir(tmp_path) == []
    with pytest.raises(surefoot.PathError, match="Pass its folder"):
        surefoot.watch(train(tmp_path, [1])[0].path)


def test_the_newest_of_tensorflows_is_the_one_that_load_takes(tmp_path):
    stock_run(tmp_path, [900])  # An abandoned run's.
    watcher = surefoot.watch(stock_run(tmp_path, [100]), timeout=0)
    assert next(watcher).step == surefoot.load(tmp_path)["w"][0] == 100
    stock_run(tmp_path, [200])
    assert [checkpoint.step for checkpoint in watcher] == [200]
