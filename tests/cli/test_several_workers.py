"""The commands on what several workers wrote."""

import numpy as np
from support.commands import contents
from support.runs import flip, steps_in
from support.workers import Cut, on_threads

import surefoot

WHOLE = np.arange(35, dtype=np.float32).reshape(5, 7)


def test_every_command_on_a_checkpoint_of_three_workers(tmp_path, command):
    run, copy = tmp_path / "run", tmp_path / "copy"

    def work(rank):
        with surefoot.Run(run, distributed=True) as writer:
            for step in (1, 2):
                model = {
                    "rows": Cut(WHOLE, rank, 3),
                    "columns": Cut(WHOLE * step, rank, 3, axis=1),
                    "short": Cut(WHOLE[:2], rank, 3),  # One worker has none of it.
                }
                own = surefoot.PerWorker({"at": rank * step, "seen": np.full(rank, step)})
                writer.save(step, {"model": model, "own": own})

    on_threads(3, work)
    first, second = surefoot.checkpoints(run)
    assert "2 verified" in command("verify", run).out
    assert command("doctor", run, "--json").json["checkpoints"] == 2
    assert "nothing to repair" in command("repair", run).out

    shown = command("show", run, "--stats", "--json").json
    assert shown["values"] == {"own/0/at": 0, "own/1/at": 2, "own/2/at": 4}
    assert shown["tensors"]["worker.2/own/seen"]["shape"] == [2]
    assert shown["tensors"]["model/columns"]["statistics"]["mean"] == 34
    changed = command("diff", first.path, run, "--json", status=1).json["tensors"]
    assert {change["name"]: change["elements"] for change in changed} == {
        "model/columns": 34,
        "worker.1/own/seen": 1,
        "worker.2/own/seen": 2,
    }
    command("export", run, tmp_path / "model.npz", "--only", "model")
    with np.load(tmp_path / "model.npz") as exported:
        expected = {"rows": WHOLE, "columns": WHOLE * 2, "short": WHOLE[:2]}
        np.testing.assert_equal(dict(exported), expected)

    command("cp", run, copy)
    command("prune", copy, "--last=1", "--yes")
    assert steps_in(copy) == [2]
    assert len([name for name in contents(copy) if ".data-" in name]) == 3
    command("diff", run, copy)

    flip(next(run.glob("*-2.data-00002-*")), -1)
    assert "00002-of-00003' is damaged" in command("verify", second.path, status=1).out
    next(run.glob("*-1.data-00001-*")).unlink()
    assert "00001-of-00003' is damaged: it is missing" in command("ls", run, status=1).out


def test_an_export_has_worker_0s_copy_of_what_differed(tmp_path, command):
    def work(rank):
        with surefoot.Run(tmp_path / "run", distributed=True) as writer:
            writer.save(1, {"mean": np.full(2, rank), "at": rank})

    on_threads(2, work)
    assert command("show", tmp_path / "run", "--json").json["values"] == {"at": 0}
    command("export", tmp_path / "run", tmp_path / "model.npz")
    with np.load(tmp_path / "model.npz") as exported:
        np.testing.assert_equal(dict(exported), {"mean": [0, 0]})
