"""The newest checkpoint is the highest step that nothing supersedes, wherever it is looked for."""

import errno
import os
import shutil
from pathlib import Path

import pytest
from support.commands import command  # noqa: F401
from support.runs import index_of, resumed_step, state_at, steps_in, train

import surefoot
from surefoot.catalog import order
from surefoot.codec import manifest
from surefoot.formats.native import NATIVE

pytestmark = pytest.mark.portable


def submit_twice(path, **options):
    """The second job resumes from step 100, and stalls while the first goes on."""
    train(path, [100], **options)
    with surefoot.Run(path, **options) as stalled:
        stalled.resume(state_at(0))
        train(path, [9000, 10_000], **options)
        return stalled.save(101, state_at(101)).result()


def mirrored_step(path, mirror):
    with surefoot.Run(path, mirror=mirror) as run:
        return run.resume(state_at(0))[1]


def test_a_run_that_started_over_in_a_used_folder_resumes_its_own_work(tmp_path):
    train(tmp_path, [9000, 10_000])
    train(tmp_path, [2], resume=False)
    assert resumed_step(tmp_path) == 2
    assert steps_in(tmp_path) == [9000, 10_000, 2]


def test_a_job_that_was_submitted_twice_does_not_rewind_the_run(tmp_path, command):  # noqa: F811
    run = tmp_path / "run"
    submit_twice(run, keep=2)
    assert resumed_step(run) == surefoot.load(run)["seen"] == 10_000
    assert [each.step for each in surefoot.watch(run, timeout=0)] == [10_000]
    assert command("doctor", run, "--json").json["latest"].endswith("-10000")
    command("cp", run, tmp_path / "copy")
    assert steps_in(tmp_path / "copy") == steps_in(run) == [101, 9000, 10_000]
    train(run, [10_001], keep=2)
    assert steps_in(run) == [10_000, 10_001]


def test_nor_does_it_rewind_the_mirror(tmp_path):
    submit_twice(tmp_path / "run", keep=2, mirror=tmp_path / "mirror")
    assert mirrored_step(tmp_path / "new", tmp_path / "mirror") == 10_000


def test_falling_back_past_damage_keeps_to_the_order(tmp_path):
    submit_twice(tmp_path)
    index_of(surefoot.checkpoints(tmp_path)[-1]).write_bytes(b"torn")
    assert resumed_step(tmp_path) == 9000


def test_an_index_that_cannot_be_read_decides_nothing(tmp_path, monkeypatch):
    def unreadable(reference):
        monkeypatch.undo()  # The fault has passed by the time that the checkpoint is tried.
        raise surefoot.PathError(os.strerror(errno.EACCES), path=reference.path)

    submit_twice(tmp_path)
    monkeypatch.setattr(type(NATIVE), "describe", staticmethod(unreadable))
    with pytest.raises(surefoot.PathError):
        surefoot.load(tmp_path)


@pytest.mark.parametrize("mishap", ["copied", "touched"])
def test_the_times_of_files_do_not_make_a_mirrored_run_resume_an_older_step(tmp_path, mishap):
    first, mirror = tmp_path / "first", tmp_path / "mirror"
    train(first, [100], mirror=mirror)
    train(first, [110, 120, 130])  # These never reached the mirror.
    train(tmp_path / "second", [5000], mirror=mirror)
    if mishap == "copied":
        first = shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copyfile)
    for file in first.rglob("*"):
        os.utime(file, (file.stat().st_mtime + 60,) * 2)
    assert mirrored_step(first, mirror) == 5000


@pytest.mark.parametrize("resume", [True, False])
def test_what_a_superseded_checkpoint_had_left_behind_stays_behind(tmp_path, resume, monkeypatch):
    """Only the first of the runs here ever sees step 10,000, and the record has room for two."""
    monkeypatch.setattr(order, "MOST_WRITERS", 2)
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    train(mirror, [10_000])
    train(run, [1], resume=False, mirror=shutil.copytree(mirror, tmp_path / "earlier mirror"))
    for step in range(2, 7):
        [saved] = train(run, [step], keep=1, resume=resume)
        assert len(saved._about.supersedes.writers) <= 2
        assert mirrored_step(run, shutil.copytree(mirror, tmp_path / str(step))) == step


def test_checkpoints_that_record_no_order_go_by_their_names(tmp_path, monkeypatch):
    """As those of earlier releases do."""
    blocks = manifest.blocks
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "blocks", lambda m, tree: blocks(m._replace(supersedes=None), tree))
        submit_twice(tmp_path)
    assert steps_in(tmp_path) == [100, 9000, 10_000, 101]
    train(tmp_path, [102])
    assert steps_in(tmp_path) == [100, 9000, 10_000, 101, 102]


def test_a_run_can_start_over_beside_an_earlier_releases_checkpoints(tmp_path):
    run = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "format-1-run", tmp_path / "run")
    before = steps_in(run)
    train(run, [1], resume=False)
    assert steps_in(run) == [*before, 1]
