import errno
import itertools
import os

import pytest
from support.mounts import mounted
from support.runs import (
    assert_state_at,
    litter,
    python,
    resumed_step,
    state_at,
    steps_in,
    warnings_in,
)
from support.simulated_disk import WRITING_OPERATIONS, SimulatedDisk, os_error

import surefoot

pytestmark = pytest.mark.portable


def refuse_writes(disk, code=errno.EIO):
    def refuse(operation, path):
        if operation == "write":
            raise os_error(code)

    disk.before = refuse


def mend(disk):
    disk.before = lambda operation, path: None


@pytest.mark.parametrize("size", [3_000_000, 6_000_000])  # buffered, and reserved beforehand
@pytest.mark.parametrize("background", [True, False])
def test_a_real_full_disk(tmp_path, no_pauses, caplog, size, background):
    with mounted(tmp_path / "small") as folder:
        with surefoot.Run(folder, keep=1, background=background) as run:
            run.save(1, state_at(1))
            error = run.save(2, state_at(2, size)).exception()
            assert isinstance(error, surefoot.SaveError)
            assert f"needs {size * 4 / 1e6:.1f} MB, and 8.4 MB is free" in str(error)
            assert str(error) in warnings_in(caplog)
            assert_state_at(surefoot.load(folder), 1)
            assert len(os.listdir(folder)) == 4
            run.save(3, state_at(3))
        assert (steps_in(folder), litter(folder)) == ([3], [])


def test_a_real_read_only_disk(tmp_path):
    with mounted(tmp_path / "ro", options="ro") as folder:
        for path in (folder, folder / "run"):
            with pytest.raises(surefoot.PathError, match=r"Read-only.*writable disk"):
                surefoot.Run(path)


def test_a_disk_that_fills_halfway_leaves_no_partial_file(disk):
    run = surefoot.Run(disk.folder, keep=1)
    run.save(1, state_at(1)).result()
    disk.capacity += 200_000 - disk.room()
    run.save(2, state_at(2, 100_000))
    with pytest.raises(surefoot.SaveError, match=r"needs 400.\d kB, and 200.0 kB is free"):
        run.close()
    assert (resumed_step(disk.folder), litter(disk.folder)) == (1, [])


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES, errno.ENOSPC])
def test_one_error_at_any_operation_is_ridden_out(disk, mount, code):
    for number in itertools.count():
        faulty = mount(SimulatedDisk(windows=disk.windows))
        with surefoot.Run(faulty.folder, keep=1, background=False) as run:
            run.save(1, state_at(1))
            start = len(faulty.log)
            faulty.fail_at(number, os_error(code))
            assert run.save(2, state_at(2)).exception() is None
            reached = len(faulty.log) > start + number
            mend(faulty)
            assert_state_at(surefoot.load(faulty.folder), 2)
            run.save(3, state_at(3))
        assert (steps_in(faulty.folder), litter(faulty.folder)) == ([3], [])
        if not reached:
            break


def test_refusals_from_any_write_on_never_give_a_false_receipt(disk, mount):
    outcomes = set()
    for number in range(24):
        faulty = mount(SimulatedDisk(windows=disk.windows))
        run = surefoot.Run(faulty.folder, keep=1, background=False)
        run.save(1, state_at(1))
        writes = itertools.count()

        def refuse(operation, path, writes=writes, number=number):
            if operation in WRITING_OPERATIONS and next(writes) >= number:
                raise os_error(errno.EROFS)

        faulty.before = refuse
        committed = run.save(2, state_at(2)).exception() is None
        outcomes.add(committed)
        if not committed:
            with pytest.raises(surefoot.SaveError):
                run.wait()
        after = mount(faulty.restarted(lambda: False))
        assert resumed_step(after.folder) == (2 if committed else 1)
    assert outcomes == {True, False}


@pytest.mark.parametrize("suffix", [".index", "-of-00001"])
def test_storage_that_discards_writes_fails_the_save(disk, suffix):
    run = surefoot.Run(disk.folder, keep=1)
    run.save(1, state_at(1)).result()
    disk.discards_writes = lambda path: path.endswith(suffix)
    run.save(2, state_at(2))
    with pytest.raises(surefoot.SaveError, match="does not list them whole"):
        run.close()
    assert steps_in(disk.folder) == [1]


@pytest.mark.parametrize("background", [True, False])
def test_training_goes_on_until_too_many_fail_in_a_row(disk, caplog, background):
    with surefoot.Run(disk.folder, keep=1, max_failures=2, background=background) as run:
        for step, fails in enumerate([False, True, False, True, True], 1):
            refuse_writes(disk) if fails else mend(disk)
            assert (run.save(step, state_at(step)).exception() is not None) == fails
        assert [w.split(" to ")[0] for w in warnings_in(caplog)] == [
            f"Could not save step {step}" for step in (2, 4, 5)
        ]
        with pytest.raises(surefoot.SaveError, match="The last 2 saves failed"):
            run.save(6, state_at(6))
        with pytest.raises(surefoot.SaveError, match="step 5"):
            run.wait()
        assert steps_in(disk.folder) == [3]
        mend(disk)
        run.save(6, state_at(6))
    assert (steps_in(disk.folder), litter(disk.folder)) == ([6], [])


def test_a_failed_save_does_not_hide_the_error_that_ends_the_run(disk):
    for raised, seen in [(KeyError(), KeyError), (SystemExit(0), surefoot.SaveError)]:
        mend(disk)
        with pytest.raises(seen), surefoot.Run(disk.folder) as run:
            refuse_writes(disk)
            run.save(1, state_at(1))
            raise raised


ENDS_WITH_A_SAVE_PENDING = """
    import atexit, errno, multiprocessing, os, sys, time
    atexit.register(print, "cleaned up")
    import surefoot
    from support.clock import set_waits
    from support.runs import state_at

    folder, how, outcome = sys.argv[1:]

    def train():
        run, write = surefoot.Run(folder), os.write
        set_waits(EXITING=0.1)

        def slow(fd, data):
            time.sleep(0.1)
            if outcome == "fails":
                raise OSError(errno.EIO, "broken")
            return write(fd, data)

        os.write = slow
        if how == "atexit":
            atexit.register(run.save, 1, state_at(1, 5_000_000 if outcome == "works" else 1))
        else:
            run.save(1, state_at(1, 5_000_000 if outcome == "works" else 1))

    if how == "fork":
        child = multiprocessing.get_context("fork").Process(target=train)
        child.start()
        child.join()
        sys.exit(child.exitcode)
    train()
"""


@pytest.mark.parametrize("how", ["returns", "atexit", *(["fork"] if os.name == "posix" else [])])
def test_a_process_finishes_its_pending_save_or_exits_non_zero(tmp_path, how):
    failed = python(ENDS_WITH_A_SAVE_PENDING, tmp_path, how, "fails")
    assert (failed.returncode, failed.stdout.strip()) == (120, "cleaned up")
    assert "Could not save step 1" in failed.stderr
    worked = python(ENDS_WITH_A_SAVE_PENDING, tmp_path, how, "works")
    assert worked.returncode == 0, worked.stderr
    assert_state_at(surefoot.load(tmp_path), 1, 5_000_000)


@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_a_forked_child_leaves_its_parents_run_alone(tmp_path):
    code = """
        import os, sys, surefoot
        from support.runs import state_at
        with surefoot.Run(sys.argv[1]) as run:
            run.save(1, state_at(1, 5_000_000))
            if not (pid := os.fork()):
                try:
                    run.save(2, state_at(2))
                except surefoot.SaveError as error:
                    print(error)
                sys.exit(0)
            assert os.waitpid(pid, 0)[1] == 0
            run.wait()
            assert len(os.listdir(sys.argv[1] + "/.surefoot")) == 1
    """
    done = python(code, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "before a fork" in done.stdout
    assert steps_in(tmp_path) == [1]
