"""Surefoot's public calls on a bucket that works."""

import collections
import json
import os
import subprocess
import sys
import textwrap
import threading

import numpy as np
import pytest
from support.bucket_servers import BUCKET, aws_client
from support.buckets import copy_tree
from support.clock import Clock, set_waits
from support.forgeries import state_file_naming
from support.places import delete_file, named_as_latest, read_file, write_file
from support.runs import (
    assert_state_at,
    litter,
    python,
    resumed_step,
    state_at,
    steps_in,
    train,
    warnings_in,
)

import surefoot


def named_by_state_file(url):
    return f"{url}/{named_as_latest(url)}"


def test_save_prune_resume_and_load(bucket, caplog):
    assert surefoot.check(bucket.url + "/") == surefoot.Report(bucket.url, None, ())
    assert surefoot.checkpoints(bucket.url) == []
    with pytest.raises(surefoot.NotFoundError):
        surefoot.load(bucket.url)
    train(bucket.url, [1, 2], keep=2)
    (last,) = train(bucket.url, [3], keep=2)
    assert steps_in(bucket.url) == [2, 3]
    assert resumed_step(bucket.url) == 3
    assert named_by_state_file(bucket.url) == last.path
    last.verify()
    for path in (bucket.url, last.path, f"{last.path}.index", f"{bucket.url}/checkpoint"):
        assert_state_at(surefoot.load(path), 3)
    with pytest.raises(surefoot.PathError, match="one checkpoint"):
        surefoot.Run(last.path)
    assert litter(bucket.url) == warnings_in(caplog) == []


def test_a_folder_with_odd_characters(bucket):
    url = f"{bucket.url}/模型 lr=1e-3,a&b+[1]%20#?*'~"
    (saved,) = train(url, [1])
    assert saved.path.startswith(url + "/")
    assert_state_at(surefoot.load(saved.path), 1)


def test_an_evaluator_is_waited_for_and_its_scores_count(bucket):
    watcher = surefoot.watch(bucket.url, every=True, name="eval", timeout=0)
    keep = surefoot.Keep(last=1, best=1, metric="loss")
    train(bucket.url, [1, 2, 3], keep=1)
    for checkpoint in watcher:
        assert_state_at(checkpoint.load(), checkpoint.step)
        checkpoint.report({"loss": abs(checkpoint.step - 2)})
    train(bucket.url, [4], keep=keep)
    assert steps_in(bucket.url) == [2, 4]
    assert [c.step for c in surefoot.watch(bucket.url, every=True, name="eval", timeout=0)] == [4]


def test_an_idle_watcher_looks_every_ten_seconds(s3, monkeypatch):
    pauses = []

    def pause(seconds):
        pauses.append(seconds)
        clock.advance(seconds)

    clock = Clock(monkeypatch, on_sleep=pause)
    assert list(surefoot.watch(s3.url, timeout=300)) == []
    assert max(pauses) == 10
    assert len(s3.proxy.requests) < 60


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
def test_gcs_gets_one_write_a_second_to_a_name(bucket, monkeypatch):
    set_waits(monkeypatch, BUCKET_REWRITE=1.0)
    saved = train(bucket.url, [1, 2, 3])
    times = [request.time for request in bucket.proxy.seen("PUT .*/checkpoint$")]
    assert min(later - earlier for earlier, later in zip(times, times[1:])) >= 1
    others = [str(request) for request in bucket.proxy.seen("PUT (?!.*/checkpoint$)")]
    assert len(others) == len(set(others))
    assert named_by_state_file(bucket.url) == saved[-1].path


def test_a_large_checkpoint_is_read_on_many_connections(s3):
    state = {"w": np.arange(8 << 20, dtype=np.int32)}
    with surefoot.Run(s3.url) as run:
        run.save(1, state)
    together = threading.Barrier(8, timeout=60)

    def once_eight_are_waiting(request):
        together.wait()
        return s3.proxy.forward(request)

    s3.proxy.on(r"GET .*\.data-", once_eight_are_waiting, times=8)
    np.testing.assert_equal(surefoot.load(s3.url), state)
    assert not together.broken


def test_damage_falls_back(s3, caplog):
    saved = train(s3.url, [1, 2, 3])
    flipped, lost = (f"{c.path.rpartition('/')[2]}.data-00000-of-00001" for c in saved[1:])
    delete_file(s3.url, lost)
    write_file(s3.url, flipped, read_file(s3.url, flipped)[:-1] + b"\xff")
    assert resumed_step(s3.url) == 1
    assert [("is missing" in w, "checksum" in w) for w in warnings_in(caplog)] == [(1, 0), (0, 1)]


def test_a_run_copied_to_a_bucket_and_back_resumes_and_strangers_survive(bucket, tmp_path):
    train(tmp_path / "first", [1, 2], keep=2)
    copy_tree(tmp_path / "first", bucket.url)
    strangers = ["tmp/part.data-00000-of-00001", "notes.txt"]
    for name in strangers:
        write_file(bucket.url, name, b"mine")
    train(bucket.url, [3], keep=2)
    assert steps_in(bucket.url) == [2, 3]
    assert [read_file(bucket.url, name) for name in strangers] == [b"mine", b"mine"]
    copy_tree(bucket.url, tmp_path / "back")
    assert resumed_step(tmp_path / "back") == 3


def test_tensorflows_checkpoints_read_from_a_bucket(s3, corpus):
    cases = json.loads((corpus / "expected.json").read_text("utf-8"))["checkpoints"]
    for number, case in enumerate(cases):
        prefix = corpus / case["prefix"]
        copy_tree(prefix.parent, f"{s3.url}/{number}")
        expected = {name: array.tolist() for name, array in surefoot.load(prefix).items()}
        for path in (f"{s3.url}/{number}", f"{s3.url}/{number}/{prefix.name}"):
            found = {name: array.tolist() for name, array in surefoot.load(path).items()}
            assert repr(found) == repr(expected), path


def test_a_state_file_leads_only_to_folders_below(s3, tmp_path):
    (local,) = train(tmp_path, [1])
    (below,) = train(f"{s3.url}/sub", [2])
    name = below.path.rpartition("/")[2]
    for path in (local.path, f"../run/sub/{name}", below.path):
        write_file(s3.url, "checkpoint", state_file_naming(path))
        assert surefoot.checkpoints(s3.url) == []
    write_file(s3.url, "checkpoint", state_file_naming(f"./sub/{name}"))
    assert surefoot.checkpoints(s3.url) == [below]
    s3.proxy.refuse("HEAD")
    with pytest.raises(surefoot.PathError, match="503"):
        surefoot.checkpoints(s3.url)


def test_credentials_that_reach_only_the_runs_folder(s3, monkeypatch, caplog):
    arn, inside = f"arn:aws:s3:::{BUCKET}", f"{s3.key}/*"
    rights = [
        {"Action": ["s3:*"], "Resource": [f"{arn}/{inside}"]},
        {
            "Action": ["s3:ListBucket"],
            "Resource": [arn],
            "Condition": {"StringLike": {"s3:prefix": [inside]}},
        },
    ]
    policy = {"Version": "2012-10-17", "Statement": [{"Effect": "Allow"} | r for r in rights]}
    narrow = aws_client("sts", s3.port).assume_role(
        RoleArn="arn:aws:iam::0:role/unused", RoleSessionName="test", Policy=json.dumps(policy)
    )["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", narrow["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", narrow["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", narrow["SessionToken"])

    watcher = surefoot.watch(s3.url, timeout=0)  # of a folder that is still empty
    saved = train(s3.url, [1, 2], keep=1)
    assert list(watcher) == surefoot.checkpoints(s3.url) == saved[1:]
    assert_state_at(surefoot.load(saved[1].path), 2)
    assert warnings_in(caplog) == []
    with surefoot.RecordWriter(f"{s3.url}/a") as writer:
        writer.write(b"first")
    assert next(surefoot.read_records(s3.url)) == b"first"
    for call in (surefoot.Run, surefoot.checkpoints, surefoot.read_records):
        with pytest.raises(surefoot.PathError, match="403 AccessDenied"):
            call(s3.url + "2")


def test_a_reader_needs_no_write_access(s3):
    train(s3.url, [1])
    s3.proxy.refuse("PUT|POST|DELETE", 403, "AccessDenied")
    assert_state_at(surefoot.load(s3.url), 1)
    assert [c.step for c in surefoot.watch(s3.url, every=True, timeout=0)] == [1]
    with pytest.raises(surefoot.PathError, match="writing and deleting"):
        surefoot.Run(s3.url)


def test_a_name_that_cannot_be_listed(s3):
    aws_client("s3", s3.port).put_object(Bucket=BUCKET, Key=f"{s3.key}/a\tb", Body=b"")
    assert surefoot.checkpoints(f"{s3.url}/new") == []
    with pytest.raises(surefoot.PathError, match=r"a\\tb.*Rename that object"):
        surefoot.checkpoints(s3.url)


def test_a_second_writer_is_noticed(s3, caplog):
    with surefoot.Run(s3.url, keep=1) as first, surefoot.Run(s3.url, keep=1) as second:
        for step, run in enumerate([first, second, first, second], 1):
            run.save(step, state_at(step)).result()
    assert steps_in(s3.url) == [3, 4]
    assert sum("Another Run" in warning for warning in warnings_in(caplog)) == 2


TRAINER = """
    import sys, surefoot
    from support.runs import state_at
    with surefoot.Run(sys.argv[1], keep=1) as run:
        for step in (1, 2):
            run.save(step, state_at(step, 2_200_000 if step == 2 else 64))
"""


@pytest.mark.parametrize(
    ("moment", "survivor"),
    [(r"PUT .*-2\.data.*(partNumber=|comp=block&)", 1), (r"PUT .*-2\.index", 2)],
    ids=["in mid-upload", "as the index arrives"],
)
def test_a_killed_run_resumes(bucket, moment, survivor):
    def kill(request):
        trainer.kill()
        bucket.proxy.forward(request)
        arrived.set()

    arrived = threading.Event()
    bucket.proxy.on(moment, kill, times=1)
    trainer = subprocess.Popen([sys.executable, "-c", textwrap.dedent(TRAINER), bucket.url])
    assert trainer.wait() == -9
    arrived.wait()
    size = 2_200_000 if survivor == 2 else 64
    with surefoot.Run(bucket.url, keep=1) as run:
        state, step = run.resume(state_at(0, size))
        assert_state_at(state, survivor, size)
        run.save(step + 1, state_at(step + 1))
    assert steps_in(bucket.url) == [survivor + 1]
    assert litter(bucket.url) == []


@pytest.mark.parametrize("works", [True, False])
def test_a_save_that_is_pending_at_exit_finishes_or_the_exit_fails(s3, works):
    code = """
        import atexit, sys, threading, surefoot
        from support.runs import state_at
        from support import failpoints
        def after_the_script_ends(*arguments):
            if threading.current_thread() is not threading.main_thread():
                threading.main_thread().join()
        failpoints.before("save", after_the_script_ends)
        run = surefoot.Run(sys.argv[1])
        run.save(1, state_at(1, 2_200_000))
        atexit.register(run.save, 2, state_at(2, 2_200_000))
    """
    if not works:
        s3.proxy.refuse(r"PUT .*\.index", 403, "AccessDenied")
    done = python(code, s3.url)
    assert (done.returncode == 0) == works, done.stderr
    assert steps_in(s3.url) == ([1, 2] if works else [])
    assert works or "AccessDenied" in done.stderr


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(s3):
    code = """
        import os, sys, surefoot
        from support.runs import state_at
        with surefoot.Run(sys.argv[1]) as run:
            saved = run.save(1, state_at(1)).result()
            if not os.fork():
                for call in (saved.load, lambda: surefoot.load(sys.argv[1])):
                    try:
                        call()
                    except surefoot.PathError as error:
                        print(error)
                sys.exit()
            assert os.wait()[1] == 0
            run.save(2, state_at(2))
    """
    done = python(code, s3.url)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("multiprocessing's 'spawn'") == 2
    assert steps_in(s3.url) == [1, 2]


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's peak memory")
@pytest.mark.parametrize("bucket", ["az"], indirect=True)  # the server that spares the disk
def test_the_extra_memory_of_a_blocking_save_is_bounded(bucket):
    code = """
        import re, sys, numpy as np, surefoot
        def peak():
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        state = {"w": np.ones(512 << 20, np.uint8)}
        with surefoot.Run(sys.argv[1], background=False) as run:
            before = peak()
            run.save(1, state).result()
        print(peak() - before)
    """
    done = python(code, bucket.url)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < 128 << 20


def test_the_requests_of_a_save_are_as_documented(s3):
    with surefoot.Run(s3.url, keep=1) as run:
        run.save(1, state_at(1)).result()
        s3.proxy.requests.clear()
        run.save(2, state_at(2)).result()
        kinds = collections.Counter(request.method for request in s3.proxy.requests)
    assert (kinds["GET"], kinds["HEAD"]) == (4 + 2, 2)  # four listings and four small reads
    assert (kinds["PUT"], kinds["POST"] + kinds["DELETE"], kinds.total()) == (4, 3, 15)
