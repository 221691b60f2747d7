"""Whatever happens to one worker, all agree on what was saved, what to resume and when to stop."""

import contextlib
import errno
import itertools
import re
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import failpoints
from support.clock import Clock, set_waits
from support.runs import flip, steps_in, warnings_in
from support.workers import (
    Cut,
    Spied,
    in_processes,
    is_receipt,
    on_threads,
    spy_on_stores,
    wait_until,
)

import surefoot

pytestmark = [pytest.mark.portable, pytest.mark.current]

SIZE = 3


def state_at(step, rank, size=SIZE):
    return {"w": Cut(np.full((12, 4), step, np.float32), rank, size), "seen": step}


def train(path, steps, size=SIZE, **options):
    def work(rank):
        with surefoot.Run(path, distributed=True, **options) as run:
            run.resume(state_at(0, rank, size))
            return [run.save(step, state_at(step, rank, size)).result() for step in steps]

    return on_threads(size, work)[0]


def resume(path, make=lambda rank: state_at(-1, rank)):
    """Each worker's step or error, and the values that it then has."""

    def work(rank):
        state = make(rank)
        with surefoot.Run(path, distributed=True) as run:
            try:
                outcome = run.resume(state)[1]
            except surefoot.SurefootError as error:
                outcome = error
        return outcome, set(state["w"].value.flat)

    return on_threads(SIZE, work)


def outcomes(path, steps, size=SIZE, **options):
    """For each worker, each save's step or the text of its error."""

    def work(rank):
        results = []
        run = surefoot.Run(path, distributed=True, max_failures=99, **options)
        for step in steps:
            future = run.save(step, state_at(step, rank, size))
            results.append(str(future.exception()) if future.exception() else future.result().step)
        run.close()
        return results

    return on_threads(size, work)


def messages(path):
    return sorted(file.name for file in path.glob(".surefoot/*/*"))


def test_all_get_the_leaders_checkpoint_and_nothing_piles_up(tmp_path, caplog):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True, keep=2) as run:
            for step in range(1, 7):
                future = run.save(step, state_at(step, rank, 8), metrics={"loss": rank + 0.5})
        saved = future.result()
        return saved.path, saved.step, saved.time, saved.metrics

    results = on_threads(8, work)
    last = surefoot.checkpoints(tmp_path)[-1]
    assert results == [(last.path, 6, last.time, {"loss": 0.5})] * 8
    assert len(messages(tmp_path)) == 1  # The last verdict, which a worker might not have read yet.
    train(tmp_path, [7], size=2, keep=2)
    assert steps_in(tmp_path) == [6, 7]
    assert len(messages(tmp_path)) == 1
    assert len(list(tmp_path.glob("ckpt.*"))) == (8 + 1) + (2 + 1)
    assert warnings_in(caplog) == []


def test_an_evaluator_is_waited_for_and_the_best_is_kept(tmp_path):
    watcher = surefoot.watch(tmp_path, every=True, timeout=0)

    def work(rank):
        keep = surefoot.Keep(best=1, metric="loss")
        with surefoot.Run(tmp_path, distributed=True, keep=keep) as run:
            for step in range(1, 5):  # Only worker 0's scores count, and by them step 1 leads.
                metrics = {"loss": -step if rank else step}
                saved = run.save(step, state_at(step, rank), metrics=metrics).result()
            if rank == 2:
                for checkpoint in watcher:
                    assert (checkpoint.load()["w"] == checkpoint.step).all()
                    checkpoint.report({"loss": abs(checkpoint.step - 2.2)})
                saved.report({"by": rank})
            assert not run.stop_requested

    on_threads(SIZE, work)
    assert steps_in(tmp_path) == [2, 4]
    assert surefoot.checkpoints(tmp_path)[1].metrics == {"loss": pytest.approx(1.8), "by": 2}
    train(tmp_path, [5], size=2, keep=surefoot.Keep(best=1, metric="loss"))
    assert steps_in(tmp_path) == [2, 5]
    assert len(list(tmp_path.glob("ckpt.*"))) == (SIZE + 1) + (2 + 1)


def test_only_the_leader_prunes_and_saving_needs_no_collective(tmp_path, monkeypatch):
    stores = spy_on_stores(monkeypatch)

    def work(rank):
        with surefoot.Run(tmp_path, distributed=True, keep=1) as run:
            run._team.group = run._team.group._replace(gather=None)
            for step in (1, 2, 3):
                run.save(step, state_at(step, rank))

    on_threads(SIZE, work)
    assert steps_in(tmp_path) == [3]
    for rank in (1, 2):
        deleted = {name for verb, name, _ in stores[rank].requests if verb == "delete"}
        assert all(name.startswith(".surefoot/receipts/") for name in deleted)


def test_eight_writers_that_prune_at_once_raise_nothing(tmp_path):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=False, keep=1) as run:
            return [run.save(step, {"w": np.full(3, step)}).result() for step in (1, 2, 3)][-1]

    assert set(on_threads(8, work)) == set(surefoot.checkpoints(tmp_path))


def test_nothing_is_visible_until_a_late_worker_has_written(tmp_path):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            if rank == 3:
                wait_until(lambda: len(list(tmp_path.glob(".surefoot/receipts/*.1.?.1.*"))) == 2)
                time.sleep(0.3)
                assert steps_in(tmp_path) == []
            run.save(1, state_at(1, rank, 4))

    on_threads(4, work)
    assert steps_in(tmp_path) == [1]


@pytest.fixture
def clock(monkeypatch):
    """The workers' time, which passes only as the test says, so that a busy machine is not late."""
    set_waits(monkeypatch, WORKER_SILENCE=1.0)
    return Clock(monkeypatch)


def wait_for_more(store, count, verb, part=""):
    first = len(store.requests)
    wait_until(lambda: sum(v == verb and part in n for v, n, _ in store.requests[first:]) >= count)


@pytest.mark.patient
@pytest.mark.parametrize("slow", [0, 1])
def test_a_slow_write_is_not_silence(tmp_path, monkeypatch, clock, slow):
    def dawdle(rank, verb, name):
        while (rank, verb) == (slow, "write") and ".data" in name and clock.passed < 1.5:
            for busy in {0, slow}:  # When the second begins, the first has been written.
                wait_for_more(stores[busy], 2, "write", "heartbeat")
            for waiting in set(range(SIZE)) - {slow}:
                wait_for_more(stores[waiting], 1, "list")
            clock.advance(0.2)

    set_waits(monkeypatch, WORKER_POLLS=(0.05, 0.05))
    stores = spy_on_stores(monkeypatch, dawdle)
    assert outcomes(tmp_path, [1]) == [[1]] * SIZE
    assert clock.passed > 1.5
    assert len(messages(tmp_path)) == 1


@pytest.mark.parametrize("late", [0, 1])
def test_storage_that_hangs_for_all_is_nobodys_silence(tmp_path, monkeypatch, clock, late):
    hanging, back = threading.Event(), threading.Event()
    looks = itertools.count()

    def hang(rank, verb, name):
        if (rank, verb) == (late, "write") and ".data" in name:
            hanging.set()
            back.wait(60)
        elif rank != late and verb == "list" and hanging.is_set():
            # One look takes ten times the patience, and the late worker is the last to recover.
            if (look := next(looks)) == 1:
                clock.advance(10)
            elif look == 4:
                back.set()

    failpoints.replace("send heartbeats", contextlib.nullcontext, monkeypatch)  # They hang.
    spy_on_stores(monkeypatch, hang)
    assert outcomes(tmp_path, [1], size=2) == [[1]] * 2
    assert clock.passed == 10


def test_a_receipt_is_sent_again_after_a_look_that_hangs(tmp_path, monkeypatch, clock, no_pauses):
    refused = []

    def fail(rank, verb, name):
        if rank and verb == "write" and ".1.1.1." in name and not clock.passed:
            refused.append(name)
            raise OSError(errno.EIO, "Injected")
        if rank and verb == "list" and refused:
            clock.passed = max(10, clock.passed + 0.02)  # The first takes ten times the patience.

    spy_on_stores(monkeypatch, fail)
    assert outcomes(tmp_path, [1], size=2) == [[1]] * 2
    assert refused


@pytest.mark.parametrize("late", [0, 2])
def test_a_silent_worker_is_named_and_later_saves_are_in_step(tmp_path, late):
    given_up, failed = threading.Barrier(SIZE), threading.Barrier(SIZE)

    def work(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            if rank == late:
                given_up.wait(60)
            elif 0 in (rank, late):  # Those that wait for it.
                run._team.patience = 0.5
            error = run.save(1, state_at(1, rank)).exception()
            if rank != late:
                given_up.wait(60)
            run._team.patience = 300
            failed.wait(60)
            assert steps_in(tmp_path) == []
            run.save(2, state_at(2, rank))
        return str(error)

    for message in on_threads(SIZE, work):
        assert re.search(rf"step 1 .*(worker|,) {late} .*gave no sign for [\d.]+ s", message)
    assert steps_in(tmp_path) == [2]
    assert len(list(tmp_path.glob("ckpt.*"))) == SIZE + 1
    assert len(messages(tmp_path)) == 1


@pytest.mark.parametrize("culprit", [0, 1])
def test_any_one_failed_request_costs_no_save_and_reuses_no_name(
    tmp_path, monkeypatch, no_pauses, culprit
):
    for fail_at in range(1, 100):
        count, fired = 0, []

        def fail(rank, verb, name, fail_at=fail_at, fired=fired):
            nonlocal count
            # Not while opening, nor when looking for messages again.
            counts = threading.current_thread().name.startswith("surefoot")
            if rank == culprit and counts and (verb, name) not in fired:
                count += 1
                fired.append((verb, name))
                if count == fail_at:
                    raise OSError(errno.EIO, "Injected")

        stores = spy_on_stores(monkeypatch, fail)
        path = tmp_path / str(fail_at)
        assert outcomes(path, [1], size=2) == [[1]] * 2
        surefoot.checkpoints(path)[-1].verify()
        written = [n for s in stores.values() for verb, n, _ in s.requests if verb == "write"]
        assert len(written) - len(set(written)) == max(0, written.count("checkpoint") - 1)
        if count < fail_at:
            break
    assert 5 < fail_at < 99


def test_a_full_disk_on_one_worker_fails_all_alike(tmp_path, monkeypatch, no_pauses):
    def fail(rank, verb, name):
        if (rank, verb) == (2, "write") and "-2.data" in name:
            raise OSError(errno.ENOSPC, "No space left on device")

    spy_on_stores(monkeypatch, fail)
    first, *others = outcomes(tmp_path, [1, 2, 3], keep=None)
    assert others == [first] * 2
    assert first[::2] == [1, 3] and re.search("on worker 2 .*No space.*Free some", first[1])
    assert len(list(tmp_path.glob("ckpt.*"))) == 2 * (SIZE + 1)


def test_a_lost_verdict_is_made_up_for_by_the_index(tmp_path, monkeypatch):
    def fail(rank, verb, name):
        if verb == "write" and ".1.0.verdict." in name:
            raise OSError(errno.EIO, "Injected")

    spy_on_stores(monkeypatch, fail)
    assert outcomes(tmp_path, [1, 2]) == [[1, 2]] * SIZE


def test_different_steps_are_not_committed(tmp_path):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            run.save(5 + (rank == 1), state_at(5, rank))

    for error in on_threads(SIZE, work, raising=True):
        assert re.search("step 5 .*worker 1 .* saved step 6 instead", str(error))
    assert steps_in(tmp_path) == []


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_value_that_one_worker_cannot_save(tmp_path, culprit):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True, max_failures=1) as run:
            errors = []
            for step in (1, 2, 3):
                try:
                    extra = object() if (step, rank) == (1, culprit) else 0
                    run.save(step, {**state_at(step, rank), "extra": extra}).result()
                except surefoot.SurefootError as error:
                    errors.append(str(error))
            return errors

    for first, second in on_threads(SIZE, work):
        assert "'extra'" in first and second.startswith("The last 1 saves failed")
    assert steps_in(tmp_path) == [3]


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_worker_that_raises_spares_the_others_the_wait(tmp_path, culprit):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            run.save(1, state_at(1, rank))
            if rank == culprit:
                raise ZeroDivisionError("in the loss")
            run.save(2, state_at(2, rank))

    errors = on_threads(SIZE, work, raising=True)
    assert isinstance(errors.pop(culprit), ZeroDivisionError)
    for error in errors:
        assert re.search(rf"worker {culprit} .*gave up \(ZeroDivisionError: in the", str(error))
    assert steps_in(tmp_path) == [1]


def test_a_save_in_the_middle_of_another_is_refused(tmp_path):
    def work(rank):
        class Interrupting:
            load_state_dict = print

            def state_dict(self):
                with pytest.raises(surefoot.SaveError, match="stop_requested"):
                    run.save(9, {})
                return {}

        with surefoot.Run(tmp_path, distributed=True) as run:
            run.save(1, {"x": Interrupting()})

    on_threads(2, work)
    assert steps_in(tmp_path) == [1]


KILLED = """
    import os, signal, sys
    import numpy as np
    import surefoot
    from support.workers import Cut, join_through_files
    from support import failpoints

    rank, path, victim, moment = join_through_files(), sys.argv[4], int(sys.argv[5]), sys.argv[6]
    die = lambda *_: os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
    state = lambda step: {"w": Cut(np.full((12, 4), step, np.float32), rank, 3), "seen": step}
    with surefoot.Run(path, distributed=True) as run:
        run.save(1, state(1)).result()
        if rank == victim:
            point = "checksum a tensor" if moment == "writing" else "leader decides"
            failpoints.replace(point, die)
        print("step", run.save(2, state(2)).result().step)
"""


@pytest.mark.parametrize("victim", [0, 2])
def test_a_worker_killed_in_mid_save(tmp_path, victim):
    path = tmp_path / "run"
    results = in_processes(SIZE, KILLED, tmp_path / "group", path, victim, "writing")
    results.pop(victim)
    for status, output in results:
        assert status == 1 and re.search(rf"SaveError: .*step 2 .*worker {victim} .* ended", output)
    assert steps_in(path) == [1]
    assert resume(path) == [(1, {1})] * SIZE
    train(path, [3])
    assert len(list(path.glob("ckpt.*"))) == 2 * (SIZE + 1)
    assert len(messages(path)) == 1


def test_a_leader_killed_just_after_the_commit(tmp_path):
    results = in_processes(SIZE, KILLED, tmp_path / "group", tmp_path / "run", 0, "deciding")
    assert [(status, "step 2" in output) for status, output in results[1:]] == [(0, True)] * 2
    assert resume(tmp_path / "run") == [(2, {2})] * SIZE


def test_a_signal_to_one_worker_stops_all_at_one_step(tmp_path):
    code = """
        import signal, sys
        import numpy as np
        import surefoot
        from support.workers import join_through_files

        rank = join_through_files()
        # Each process hashes in its own way, and all must share these out alike.
        tables = {name: np.ones(10_000) for name in set("abcdefgh")}
        with surefoot.Run(sys.argv[4], distributed=True) as run:
            for step in range(1, 20):
                if (rank, step) == (1, 4):
                    signal.raise_signal(signal.SIGTERM)
                if run.stop_requested:
                    run.save(step, {"step": surefoot.PerWorker(step), **tables})
                    break
        assert run.stop_requested
    """
    results = in_processes(SIZE, code, tmp_path / "group", tmp_path / "run")
    assert [status for status, _ in results] == [0] * SIZE, results
    expected = {"step": [4] * SIZE, **dict.fromkeys("abcdefgh", np.ones(10_000))}
    np.testing.assert_equal(surefoot.load(tmp_path / "run"), expected)


def test_workers_that_are_out_of_step_are_told(tmp_path):
    def work(rank):
        with surefoot.Run(tmp_path, distributed=True) as run:
            return run.stop_requested if rank else run.resume({})

    for error in on_threads(2, work, raising=True):
        assert "worker 0 is at resume(), and worker 1 at stop_requested" in str(error)


def test_a_fresh_start(tmp_path):
    assert resume(tmp_path) == [(0, {-1})] * SIZE


@pytest.mark.parametrize("harm", [lambda file: flip(file, -1), Path.unlink])
def test_damage_that_one_worker_finds_sends_all_back(tmp_path, caplog, harm):
    newest = train(tmp_path, [100, 200])[-1]
    harm(Path(f"{newest.path}.data-00002-of-00003"))
    assert resume(tmp_path) == [(100, {100})] * SIZE
    (message,) = warnings_in(caplog)
    assert re.match("On worker 2: .*damaged.*Falling back to step 100", message)


def test_if_all_is_damaged_all_raise_and_nothing_is_assigned(tmp_path):
    flip(Path(f"{train(tmp_path, [1])[0].path}.data-00001-of-00003"), -1)
    for error, values in resume(tmp_path):
        assert isinstance(error, surefoot.DamagedError) and values == {-1}


def test_a_mismatch_on_one_worker_outweighs_damage_and_assigns_on_none(tmp_path):
    flip(Path(f"{train(tmp_path, [1, 2])[-1].path}.data-00001-of-00003"), -1)
    results = resume(tmp_path, lambda rank: state_at(-1, rank) | ({"x": 0} if rank == 2 else {}))
    for error, values in results:
        assert isinstance(error, surefoot.MismatchError) and values == {-1}
        assert str(error).startswith("On worker 2: Cannot load")


def test_a_checkpoint_hidden_from_one_worker_raises_on_all(tmp_path, monkeypatch):
    train(tmp_path, [100, 200])

    def hide(rank, verb, name):
        if rank == 1 and "-200." in name:
            raise FileNotFoundError

    spy_on_stores(monkeypatch, hide)
    for error, values in resume(tmp_path):
        assert isinstance(error, surefoot.NotFoundError) and values == {-1}
        assert "On worker 1" in str(error)


def test_pruning_spares_what_the_slowest_worker_is_still_reading(tmp_path, monkeypatch):
    train(tmp_path, [1])
    with surefoot.Run(tmp_path, keep=1) as other:
        other.resume({})
        once = [2]

        def prune(rank, verb, name):
            if rank == 2 and ".data" in name and once:
                other.save(once.pop(), {}).result()

        spy_on_stores(monkeypatch, prune)
        assert resume(tmp_path) == [(1, {1})] * SIZE
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize(
    ("environment", "hint"),
    [
        ({}, "in a bucket."),
        ({"AIP_CHECKPOINT_DIR": "gs://b/out"}, "AIP_CHECKPOINT_DIR offers 'gs://b/out'."),
        ({"TF_CONFIG": '{"job": {"job_dir": "gs://b/job"}}'}, "TF_CONFIG offers 'gs://b/job'."),
        ({"SM_HOSTS": '["a", "b"]'}, "use an s3:// URL."),
    ],
)
def test_one_path_that_means_different_folders(tmp_path, monkeypatch, environment, hint):
    train(tmp_path / "shared", [1])
    shutil.copytree(tmp_path / "shared", tmp_path / "local")  # Equal contents prove nothing.
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    set_waits(monkeypatch, SHOW_ON_OTHER_HOST=0.1)

    def work(rank):
        surefoot.Run(tmp_path / ("local" if rank in (1, 3) else "shared"), distributed=True)

    for error in on_threads(4, work, raising=True):
        assert isinstance(error, surefoot.PathError) and str(error).endswith(hint)
        assert re.search(
            r"workers 1 \([^)]+\), 3 \([^)]+\) and worker 0 .*1 has .*local", str(error)
        )
    assert len(messages(tmp_path / "shared")) == len(messages(tmp_path / "local")) == 1


def test_folders_that_differ_though_their_paths_are_spelt_alike(tmp_path, monkeypatch):
    set_waits(monkeypatch, SHOW_ON_OTHER_HOST=0.1)
    monkeypatch.setattr(Spied, "locate", lambda _, name="": f"/out/{name}", raising=False)
    spy_on_stores(monkeypatch)

    def work(rank):
        surefoot.Run(tmp_path / f"host-{rank}", distributed=True)

    for error in on_threads(2, work, raising=True):
        assert isinstance(error, surefoot.PathError)
        assert re.search(r"'/out/': worker 1 .* and worker 0 .* files there\. Give", str(error))


def test_a_mount_that_is_slow_to_show_new_files(tmp_path, monkeypatch):
    listing, listed = Spied.list, set()

    def stale(store, folder=""):
        entries = listing(store, folder)
        shown = {name: e for name, e in entries.items() if (store, name) in listed or not folder}
        listed.update((store, name) for name in entries)
        return shown

    monkeypatch.setattr(Spied, "list", stale)
    spy_on_stores(monkeypatch)
    assert outcomes(tmp_path, [1, 2]) == [[1, 2]] * SIZE


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("bad", ["", "file/run"])
def test_a_path_that_one_worker_cannot_use(tmp_path, culprit, bad):
    (tmp_path / "file").touch()

    def work(rank):
        surefoot.Run(bad and tmp_path / bad if rank == culprit else tmp_path, distributed=True)

    errors = on_threads(2, work, raising=True)
    assert all(isinstance(error, surefoot.PathError) for error in errors)
    assert str(errors[1 - culprit]) == f"On worker {culprit}: {errors[culprit]}"


def test_workers_that_no_engine_joins_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with pytest.raises(surefoot.SurefootError, match=r"WORLD_SIZE is 2.*init_process_group"):
        surefoot.Run(tmp_path, distributed=True)


@pytest.mark.parametrize("failures", [5, 10**9])
def test_a_receipt_that_cannot_be_sent_hangs_nobody(tmp_path, monkeypatch, failures):
    left = iter(range(failures))

    def fail(rank, verb, name):
        if rank and verb == "write" and is_receipt(name) and next(left, None) is not None:
            raise OSError(errno.EIO, "Input/output error")

    def work(rank):
        with contextlib.suppress(surefoot.SaveError):
            with surefoot.Run(tmp_path, distributed=True) as run:
                run._team.patience = 300 if failures == 5 else 1
                run.save(1, state_at(1, rank, 2))
            return True

    spy_on_stores(monkeypatch, fail)
    assert on_threads(2, work) == [failures == 5 or None] * 2


def test_each_worker_keeps_its_own_place_in_the_records(tmp_path):
    with surefoot.RecordWriter(tmp_path / "data" / "part", shard_records=10) as writer:
        for number in range(20):
            writer.write(bytes([number]))

    def work(rank):
        reader = surefoot.read_records(tmp_path / "data", worker=(rank, 2))
        with surefoot.Run(tmp_path / "run", distributed=True) as run:
            _, step = run.resume({"data": reader})
            taken = [next(reader)[0] for _ in range(2 + rank)]
            run.save(step + 1, {"data": reader})
        return taken

    assert on_threads(2, work) == [[0, 1], [10, 11, 12]]
    assert on_threads(2, work) == [[2, 3], [13, 14, 15]]


@pytest.mark.parametrize("verb", ["write", "read"])
def test_an_error_has_the_same_path_and_remedy_on_every_worker(tmp_path, monkeypatch, verb):
    def fail(rank, doing, name):
        if rank == 1 and doing == verb and ".data-" in name:
            raise OSError(errno.EACCES, "Permission denied")

    def work(rank):
        run = surefoot.Run(tmp_path, distributed=True)
        with pytest.raises(surefoot.SurefootError) as caught, run:
            run.resume(state_at(-1, rank))
            run.save(2, state_at(2, rank))
        return caught.value.path, caught.value.remedy

    train(tmp_path, [1])
    spy_on_stores(monkeypatch, fail)
    first, *others = on_threads(SIZE, work)
    assert all(first) and others == [first] * (SIZE - 1)
