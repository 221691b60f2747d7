import errno
import pickle
import shutil
import zipfile

import pytest
from support.runs import (
    assert_state_at,
    data_of,
    flip,
    index_of,
    resumed_step,
    state_at,
    steps_in,
    train,
    warnings_in,
)
from support.simulated_disk import os_error

import surefoot
from surefoot.catalog import leases
from surefoot.codec import manifest

pytestmark = pytest.mark.portable


def test_any_flipped_byte_or_cut_gives_the_step_before_and_a_warning(disk, caplog):
    _, newest = train(disk.folder, [1, 2])
    for path in (newest.path + ".index", newest.path + ".data-00000-of-00001"):
        file = disk.find(path)
        good = bytes(file.data)
        for offset in range(len(good)):
            flipped = bytearray(good)
            flipped[offset] ^= 1 << offset % 8
            for file.data in [flipped, good[:offset]][: 2 if offset % 7 == 0 else 1]:
                caplog.clear()
                assert_state_at(surefoot.load(disk.folder), 1)
                (warning,) = warnings_in(caplog)
                assert path in warning and "Falling back to step 1" in warning
                with pytest.raises(surefoot.DamagedError):
                    newest.verify()
        file.data = good


@pytest.mark.parametrize("file", [index_of, data_of])
def test_a_missing_file_falls_back_and_the_step_can_be_saved_again(tmp_path, caplog, file):
    _, newest = train(tmp_path, [100, 200])
    file(newest).unlink()
    assert resumed_step(tmp_path) == 100
    (warning,) = warnings_in(caplog)
    assert "missing" in warning and "step 100" in warning
    train(tmp_path, [200], keep=1)
    assert resumed_step(tmp_path) == 200
    assert index_of(newest).exists() or data_of(newest).exists()


def test_damage_names_the_file_the_tensor_and_the_offset(tmp_path):
    (saved,) = train(tmp_path, [1])
    flip(data_of(saved), -1)
    with pytest.raises(surefoot.DamagedError) as raised:
        saved.verify()
    offset = data_of(saved).stat().st_size - 256
    assert f"'{data_of(saved)}' is damaged: tensor 'w', at offset {offset}" in str(raised.value)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda saved: flip(data_of(saved), -1),
        lambda saved: index_of(saved).write_bytes(b""),
        lambda saved: index_of(saved).unlink(),
        lambda saved: [file(saved).unlink() for file in (index_of, data_of)],
    ],
)
def test_never_silently_starts_from_scratch(tmp_path, spoil):
    spoil(*train(tmp_path, [1]))
    state = state_at(0)
    with pytest.raises(surefoot.DamagedError, match="To start over"), surefoot.Run(tmp_path) as run:
        run.resume(state)
    assert_state_at(state, 0)


def test_a_first_save_that_never_finished_starts_fresh_with_a_warning(tmp_path, caplog):
    (saved,) = train(tmp_path, [1])
    index_of(saved).write_bytes(index_of(saved).read_bytes()[:40])
    (tmp_path / "checkpoint").unlink()
    assert resumed_step(tmp_path) == 0
    (warning,) = warnings_in(caplog)
    assert "never finished" in warning
    assert index_of(saved).exists()


def test_damaged_data_is_damage_even_without_a_state_file(tmp_path):
    flip(data_of(*train(tmp_path, [1])), -1)
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(surefoot.DamagedError):
        resumed_step(tmp_path)


def test_a_checkpoint_given_by_name_has_no_fallback(tmp_path):
    _, newest = train(tmp_path, [1, 2])
    flip(data_of(newest), -1)
    with pytest.raises(surefoot.DamagedError):
        surefoot.load(newest.path)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_a_checksum_must_fail_twice(disk, caplog, suffix):
    _, newest = train(disk.folder, [1, 2])
    file = disk.find(newest.path + suffix)
    good, reads = bytes(file.data), []

    def spoil_first_read(operation, path):
        if operation == "open_existing" and path.endswith(newest.path + suffix):
            file.data = good if reads else bytes(len(good))
            reads.append(path)

    disk.before = spoil_first_read
    assert (resumed_step(disk.folder), warnings_in(caplog)) == (2, [])


@pytest.mark.parametrize("code", [errno.EIO, errno.EACCES])
@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_unreadable_is_not_damaged(disk, code, suffix):
    _, newest = train(disk.folder, [1, 2])

    def refuse(operation, path):
        if operation == "open_existing" and path.endswith(newest.path + suffix):
            raise os_error(code)

    disk.before = refuse
    with pytest.raises(surefoot.PathError, match="Cannot read"):
        resumed_step(disk.folder)


def test_an_unreadable_folder_is_not_an_empty_one(disk):
    train(disk.folder, [1])

    def refuse(operation, path):
        if operation == "scan":
            raise os_error(errno.EIO)

    with surefoot.Run(disk.folder) as run:
        disk.fail_at(1, os_error(errno.EIO))
        assert run.resume(state_at(0))[1] == 1
        disk.before = refuse
        with pytest.raises(surefoot.PathError):
            run.resume(state_at(0))


def test_a_mismatch_raises_rather_than_falls_back(tmp_path):
    train(tmp_path, [1])
    with surefoot.Run(tmp_path) as run:
        run.save(2, state_at(2, size=5))
    with pytest.raises(surefoot.MismatchError):
        resumed_step(tmp_path)


def test_a_newer_format_raises_and_is_never_pruned(tmp_path, monkeypatch):
    (first,) = train(tmp_path, [1])
    with monkeypatch.context() as patch:
        patch.setattr(manifest, "FORMAT_VERSION", 3)
        (newer,) = train(tmp_path, [2])
    with pytest.raises(surefoot.SurefootError, match="Upgrade Surefoot") as raised:
        resumed_step(tmp_path)
    assert not isinstance(raised.value, surefoot.DamagedError)
    with surefoot.Run(tmp_path, keep=1) as run:
        run.resume(state_at(0), first)
        run.save(3, state_at(3))
    assert index_of(newer).exists() and not index_of(first).exists()


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_an_unleased_reader_that_loses_a_race_lists_again(disk, caplog, suffix, monkeypatch):
    monkeypatch.setattr(leases.Lease, "cover", lambda self, claim: None)
    with surefoot.Run(disk.folder, keep=1, background=False) as run:
        run.save(1, state_at(1))

        def save_meanwhile(operation, path):
            if operation == "open_existing" and path.endswith(suffix):
                disk.before = lambda operation, path: None
                run.save(2, state_at(2))

        disk.before = save_meanwhile
        assert_state_at(surefoot.load(disk.folder), 2)
    assert warnings_in(caplog) == []


def test_listing_passes_over_a_torn_index_with_a_warning(tmp_path, caplog):
    index_of(train(tmp_path, [1, 2])[0]).write_bytes(b"torn")
    assert steps_in(tmp_path) == [2]
    assert len(warnings_in(caplog)) == 1


def test_load_finds_nothing(tmp_path):
    for path in (tmp_path, tmp_path / "absent" / "run"):
        assert surefoot.checkpoints(path) == []
        with pytest.raises(surefoot.NotFoundError, match="no checkpoint"):
            surefoot.load(path)
    assert list(tmp_path.iterdir()) == []


def test_a_pickle_is_refused_and_never_run(tmp_path):
    class Marks:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    (tmp_path / "model.ckpt").write_bytes(pickle.dumps(Marks()))
    with zipfile.ZipFile(tmp_path / "model.pt", "w") as archive:
        archive.write(tmp_path / "model.ckpt", "model/data.pkl")
    for name in ("model.ckpt", "model.pt"):
        for call in (surefoot.load, surefoot.checkpoints):
            with pytest.raises(surefoot.SurefootError, match="pickle") as refused:
                call(tmp_path / name)
            # The zip is PyTorch's with a member missing, and the bare pickle is healthy.
            assert isinstance(refused.value, surefoot.DamagedError) == (name == "model.pt")
    shutil.copy(tmp_path / "model.ckpt", tmp_path / "ckpt.0001.abcdef-1.index")
    assert surefoot.checkpoints(tmp_path) == []
    assert not (tmp_path / "marker").exists()


@pytest.mark.parametrize(
    "spoil", [lambda index: index.unlink(), lambda index: index.write_text("")]
)
def test_a_later_commit_is_never_taken_for_an_unfinished_first_save(tmp_path, spoil):
    _, saved = train(tmp_path, [1, 2], keep=1)
    spoil(index_of(saved))
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(surefoot.DamagedError):
        resumed_step(tmp_path)
    train(tmp_path, [1], resume=False)
    assert data_of(saved).exists()
