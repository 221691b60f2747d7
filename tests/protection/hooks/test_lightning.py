"""Lightning and Fabric under protection."""

import errno
import importlib
import os
import threading

import pytest
import torch
from support import mounts, runs
from support.protected import held, names_in

import surefoot

pytestmark = [pytest.mark.usefixtures("no_pauses"), pytest.mark.filterwarnings("ignore")]

BOTH_NAMES = pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
FABRICS = pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])


def fit(folder, epochs, path="last", package="lightning.pytorch", plugins=None, more=(), **saving):
    """The step that it resumed from, and a weight at the end."""
    lightning = importlib.import_module(package)

    class Model(lightning.LightningModule):
        resumed = 0

        def __init__(self):
            super().__init__()
            self.w = torch.nn.Parameter(torch.ones(5000))

        def training_step(self, batch, _):
            return (self.w * batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

        def on_load_checkpoint(self, checkpoint):
            self.resumed = checkpoint["global_step"]

    saving = {"save_last": True, "save_top_k": -1, "filename": "{step}"} | saving
    trainer = lightning.Trainer(
        max_epochs=epochs,
        callbacks=[lightning.callbacks.ModelCheckpoint(folder, **saving), *more],
        plugins=plugins,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
    )
    trainer.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(1, 1)), ckpt_path=path)
    return model.resumed, model.w[0].item()


def fabric(package="lightning.fabric"):
    return importlib.import_module(package).Fabric(accelerator="cpu")


def flip(path):
    runs.flip(path, path.stat().st_size // 2)


def cut(path):
    os.truncate(path, 10_000)


def empty(path):
    os.truncate(path, 0)


def overwrite(path):
    path.write_bytes(bytes(range(1, 256)) * 40)


@BOTH_NAMES
@pytest.mark.parametrize("harm", [cut, flip, empty, overwrite])
def test_last_falls_back_and_ends_as_an_unbroken_run(tmp_path, said, package, harm):
    _, unbroken = fit(tmp_path / "unbroken", 4, package=package)
    fit(run := tmp_path / "run", 3, package=package)
    assert fit(run, 3, package=package)[0] == 3 and not said()
    harm(run / "last.ckpt")
    harm(run / "step=3.ckpt")
    assert fit(run, 4, package=package) == (2, unbroken)
    assert all(word in said() for word in ("last.ckpt", "step=3", "Falling back", "step=2"))
    assert fit(run, 4, package=package) == (4, unbroken)


@pytest.mark.parametrize("harm", [flip, os.remove])
def test_last_as_a_link(tmp_path, said, harm):
    fit(tmp_path, 3, save_last="link")
    assert os.readlink(tmp_path / "last.ckpt") == "step=3.ckpt"
    harm(tmp_path / "step=3.ckpt")
    assert fit(tmp_path, 4, save_last="link")[0] == 2 and "Falling back" in said()
    assert os.readlink(tmp_path / "last.ckpt") == "step=4.ckpt"


def test_a_second_runs_last_falls_back_within_that_run(tmp_path):
    fit(tmp_path, 4)
    fit(tmp_path, 2, path=None)
    flip(tmp_path / "last-v1.ckpt")
    assert fit(tmp_path, 5)[0] == 2


def test_fitting_does_not_fall_back_to_weights_alone_or_to_a_stray_file(tmp_path):
    from lightning.pytorch.callbacks import ModelCheckpoint

    weights = ModelCheckpoint(tmp_path, "weights", save_weights_only=True, every_n_train_steps=3)
    fit(tmp_path, 3, more=[weights])
    torch.save({"global_step": 9}, tmp_path / "stray.ckpt")
    for name in ("last.ckpt", "step=3.ckpt"):
        flip(tmp_path / name)
    assert fit(tmp_path, 4)[0] == 2


def test_with_none_that_verifies_it_does_not_start_over(tmp_path):
    fit(tmp_path, 1)
    for path in tmp_path.iterdir():
        flip(path)
    with pytest.raises(surefoot.DamagedError, match=r"No checkpoint in .*last\.ckpt.*step=1"):
        fit(tmp_path, 2)


def test_with_no_last_checkpoint_it_starts_over_as_lightning_does(tmp_path):
    fit(tmp_path, 1, save_last=False)
    assert fit(tmp_path, 2, save_last=False)[0] == 0


@BOTH_NAMES
def test_a_named_checkpoint_is_never_substituted(tmp_path, package):
    fit(tmp_path, 2, package=package)
    flip(tmp_path / "last.ckpt")
    with pytest.raises(surefoot.DamagedError, match=r"last\.ckpt.*newest good.*step=2") as caught:
        fit(tmp_path, 3, tmp_path / "last.ckpt", package)
    assert isinstance(caught.value, RuntimeError)


def test_the_link_always_leads_to_a_checkpoint(tmp_path, monkeypatch):
    seen = []

    def watching(change):
        def changed(*arguments, **options):
            change(*arguments, **options)
            if seen or (tmp_path / "last.ckpt").exists():
                seen.append((tmp_path / "last.ckpt").exists())

        return changed

    for name in ("remove", "unlink", "rename", "replace"):
        monkeypatch.setattr(os, name, watching(getattr(os, name)))
    fit(tmp_path, 3, save_last="link", save_top_k=1)
    assert seen and all(seen)
    assert names_in(tmp_path) == ["last.ckpt", "step=3.ckpt"]


def test_where_links_are_forbidden_last_is_a_copy(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EPERM, "No links")

    monkeypatch.setattr(os, "symlink", refuse)
    fit(tmp_path, 2, save_last="link", save_top_k=1)
    assert names_in(tmp_path) == ["last.ckpt", "step=2.ckpt"]
    assert (tmp_path / "last.ckpt").read_bytes() == (tmp_path / "step=2.ckpt").read_bytes()


@pytest.mark.parametrize("fails", [False, True])
def test_a_save_in_the_background_comes_before_the_removal(tmp_path, fails):
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    asked = threading.Event()

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *arguments):
            asked.wait()
            if fails:
                raise OSError("The disk is gone")
            super().save_checkpoint(*arguments)

    torch.save(1, tmp_path / "old.ckpt")
    plugin = AsyncCheckpointIO(Slow())
    plugin.save_checkpoint({}, tmp_path / "new.ckpt")
    plugin.remove_checkpoint(tmp_path / "old.ckpt")
    meanwhile = names_in(tmp_path)
    asked.set()
    plugin._executor.shutdown()
    assert (meanwhile, names_in(tmp_path)) == (["old.ckpt"], ["old.ckpt" if fails else "new.ckpt"])


@FABRICS
def test_the_file_is_stocks_and_is_flushed(tmp_path, monkeypatch, package):
    save = importlib.import_module(f"{package}.utilities.cloud_io")._atomic_save
    save.__wrapped__({"step": 1}, tmp_path / "stock.ckpt")
    flushed, fsync = [], os.fsync
    monkeypatch.setattr(
        os, "fsync", lambda file: flushed.append(os.fstat(file).st_ino) or fsync(file)
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    fabric(package).save("~/ours.ckpt", {"step": 1})
    assert (tmp_path / "ours.ckpt").read_bytes() == (tmp_path / "stock.ckpt").read_bytes()
    assert {(tmp_path / "ours.ckpt").stat().st_ino, tmp_path.stat().st_ino} <= set(flushed)
    assert fabric(package).load("~/ours.ckpt") == {"step": 1}


@FABRICS
def test_a_refusal_is_not_swallowed(tmp_path, monkeypatch, package):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied")

    saver = fabric(package)
    with (
        monkeypatch.context() as patch,
        pytest.raises(surefoot.SaveError, match="denied") as caught,
    ):
        for name in ("os.mkdir", "os.rename", "builtins.open"):  # Root may write in any folder.
            patch.setattr(name, refuse)
        saver.save(tmp_path / "m.ckpt", {"step": 1})
    assert isinstance(caught.value, PermissionError)


def test_a_full_disk_spares_the_old_file(tmp_path):
    with mounts.mounted(tmp_path / "disk") as disk:
        fabric().save(disk / "m.ckpt", {"w": 1})
        with pytest.raises(surefoot.SaveError, match="full") as caught:
            fabric().save(disk / "m.ckpt", {"w": torch.zeros(3_000_000)})
        assert caught.value.errno == errno.ENOSPC
        assert (fabric().load(disk / "m.ckpt"), names_in(disk)) == ({"w": 1}, ["m.ckpt"])


def test_saving_over_a_link_spares_what_it_leads_to(tmp_path):
    fabric().save(tmp_path / "1.ckpt", {"step": 1})
    (tmp_path / "last.ckpt").symlink_to("1.ckpt")
    fabric().save(tmp_path / "last.ckpt", {"step": 2})
    assert [fabric().load(tmp_path / name)["step"] for name in ("1.ckpt", "last.ckpt")] == [1, 2]


def test_held_files_are_saved_over_and_pruned(tmp_path):
    fit(tmp_path, 2, save_top_k=1)
    with held(tmp_path / "last.ckpt", tmp_path / "step=2.ckpt"):
        fit(tmp_path, 3, save_top_k=1)
        assert fabric().load(tmp_path / "last.ckpt")["global_step"] == 3
    assert fabric().load(tmp_path / "last.ckpt")["global_step"] == 3
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["last.ckpt", "step=3.ckpt"]


def test_urls_pass_through():
    assert fit("memory://surefoot-test", 1, path=None)[0] == 0
    assert fabric().load("memory://surefoot-test/last.ckpt")["global_step"] == 1
