"""A run on a disk, with its mirror in a bucket."""

import threading

import pytest
from support.bucket_servers import BUCKET
from support.mirrored import COUNTER, PRUNER, Machine, Machines
from support.mounts import mounted
from support.places import names_at
from support.runs import (
    assert_state_at,
    data_of,
    flip,
    litter,
    state_at,
    steps_in,
    train,
    warnings_in,
)

import surefoot

pytestmark = pytest.mark.patient


def test_a_new_machine_resumes_from_the_bucket_and_goes_on_pruning_it(bucket, tmp_path, caplog):
    train(tmp_path / "first", [1, 2], keep=2, mirror=bucket.url)
    with surefoot.Run(tmp_path / "second", keep=2, mirror=bucket.url) as run:
        state, step = run.resume(state_at(0))
        run.save(3, state_at(3)).result().report({"loss": 0.5})
    assert_state_at(state, step)
    assert step == 2 and steps_in(bucket.url) == [2, 3]
    assert surefoot.checkpoints(bucket.url)[-1].metrics == {"loss": 0.5}
    assert [name for name in litter(bucket.url) if not name.startswith("metrics.")] == []
    assert warnings_in(caplog) == []


def test_saves_do_not_wait_for_the_bucket_and_close_does(bucket, tmp_path):
    with surefoot.Run(tmp_path, keep=2, mirror=bucket.url) as run:
        outage = bucket.proxy.refuse("")
        for step in range(1, 21):
            run.save(step, state_at(step)).result(timeout=5)
        assert outage.hits and len(steps_in(tmp_path)) <= 4
        threading.Timer(0.5, bucket.proxy.faults.clear).start()
    assert steps_in(bucket.url) == [19, 20]


def test_a_bucket_that_cannot_be_reached_is_not_an_empty_one(bucket, tmp_path):
    train(tmp_path / "first", [1], mirror=bucket.url)
    bucket.proxy.refuse("")
    with pytest.raises(surefoot.PathError, match="Cannot reach the mirror"):
        surefoot.Run(tmp_path / "second", mirror=bucket.url, patience=0.3).resume(state_at(0))


def test_damage_on_the_disk_costs_no_step(bucket, tmp_path):
    flip(data_of(train(tmp_path, [1, 2], mirror=bucket.url)[-1]), -9)
    with surefoot.Run(tmp_path, mirror=bucket.url) as run:
        state, step = run.resume(state_at(0))
    assert step == 2
    assert_state_at(state, 2)


def test_a_full_disk_sends_the_save_straight_to_the_bucket(bucket, tmp_path):
    disk = mounted(tmp_path / "small", options="size=1M")
    with disk as folder, surefoot.Run(folder, mirror=bucket.url) as run:
        run.save(1, state_at(1, 500_000)).result()
    assert_state_at(surefoot.load(bucket.url), 1, 500_000)


def test_a_bucket_that_does_not_exist_is_refused_at_once(s3, tmp_path):
    with pytest.raises(surefoot.PathError, match="There is no bucket"):
        surefoot.Run(tmp_path, mirror=s3.url.replace(BUCKET, "absent"))


def test_an_unchanged_script_goes_on_from_the_bucket_on_any_machine(bucket, tmp_path):
    machines = Machines(tmp_path, bucket.url)
    assert [machines.says(name, PRUNER + COUNTER) for name in "aba"] == ["1\n1", "2\n2", "3\n3"]
    names = [name for name in names_at(bucket.url) if not name.startswith(".")]
    assert sorted(names) == ["last.pkl", "step-2.pkl", "step-3.pkl", "train.log"]


def test_of_what_is_aside_only_a_spared_set_reaches_the_next_machine(bucket, tmp_path):
    spared, kept = (f".surefoot-aside/{shelf}/step-8/model.pkl" for shelf in ("spared", "kept-1"))
    Machine(tmp_path / "a", bucket.url).write({"step-2/model.pkl": 2, spared: 8, kept: 8}).end()
    second = Machine(tmp_path / "b", bucket.url)
    assert (second.out / spared).exists() and not (second.out / kept).exists()
    second.write({spared: None, "step-8/model.pkl": 9}).end()
    assert not names_at(bucket.url, ".surefoot-aside/spared/step-8")
