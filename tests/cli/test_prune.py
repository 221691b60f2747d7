import os

import pytest
from support.commands import contents, stock_run, use_terminal
from support.compatibility import zip_exactly
from support.protected import held, undo_holding_afterwards
from support.runs import data_of, flip, index_of, litter, python, state_at, steps_in, train

import surefoot

pytestmark = pytest.mark.portable


def scored(folder, losses, keep):
    with surefoot.Run(folder, keep=keep) as run:
        for step, loss in enumerate(losses, 1):
            run.save(step, state_at(step), metrics={"loss": loss})


def test_nothing_goes_without_a_rule_and_a_yes(tmp_path, command):
    train(tmp_path, [1, 2, 3], keep=None)
    before = contents(tmp_path)
    assert "only if you give one" in command("prune", tmp_path, "--yes").out
    refused = command("prune", tmp_path, "--last", "1", status=2)
    assert refused.out.count(" delete ") == 2 and "--yes" in refused.err
    looked = command("prune", tmp_path, "--last", "1", "--dry-run", "--yes", "--json").json
    assert (len(looked["planned"]), looked["deleted"]) == (2, [])
    for wrong in (["--last", "0"], ["--best", "1"], ["--best", "1", "--metric", "loss"]):
        command("prune", tmp_path, *wrong, "--yes", status=2)
    assert contents(tmp_path) == before


def test_the_runs_own_best_stays_whatever_is_asked(tmp_path, command):
    scored(tmp_path, [5, 1, 9, 3, 4], surefoot.Keep(last=5, best=1, metric="loss"))
    command("prune", tmp_path, "--last=1", "--best=1", "--metric=loss", "--mode=max", "--yes")
    assert steps_in(tmp_path) == [2, 3, 5]
    command("prune", tmp_path, "--last=1", "--yes")
    assert steps_in(tmp_path) == [2, 5]


def test_reported_metrics_count_and_a_misspelt_one_stops_it(tmp_path, command):
    for checkpoint, score in zip_exactly(train(tmp_path, [1, 2, 3], keep=None), [2, 1, 0]):
        checkpoint.report({"acc": score})
    rule = ["--best=1", "--mode=max", "--yes"]
    assert "It has 'acc'" in command("prune", tmp_path, *rule, "--metric=ac", status=1).err
    command("prune", tmp_path, *rule, "--metric=acc")
    assert steps_in(tmp_path) == [1, 3]
    assert len(litter(tmp_path)) == 2  # the reports of those two


def test_each_history_keeps_its_own(tmp_path, command):
    train(tmp_path, [100, 200, 300])
    train(tmp_path, [1, 2], resume=False)
    command("prune", tmp_path, "--last=1", "--yes")
    assert steps_in(tmp_path) == [300, 2]


def test_a_damaged_newest_does_not_count(tmp_path, command):
    flip(data_of(train(tmp_path, [1, 2, 3])[2]), -1)
    assert "fails its checksum" in command("prune", tmp_path, "--last=1", "--yes").out
    assert steps_in(tmp_path) == [2, 3]


def test_a_lease_counts_even_if_taken_after_the_plan(tmp_path, command, monkeypatch):
    def read_and_confirm():
        watchers.append(watcher := surefoot.watch(tmp_path, every=True, timeout=0))
        assert (next(watcher).step, next(watcher).step) == (1, 2)
        return "y"

    train(tmp_path, [1, 2, 3])
    watchers = []
    use_terminal(monkeypatch, answer=read_and_confirm)
    assert "Delete 2 items" in command("prune", tmp_path, "--last=1").out
    assert "in use" in command("prune", tmp_path, "--last=1", "--yes").out
    assert steps_in(tmp_path) == [2, 3]
    watchers.pop().close()


def test_only_leftovers_that_nobody_will_finish_go(tmp_path, command):
    die_before_the_index = """
        import sys, surefoot
        from support import failpoints
        failpoints.die_at("build the index", status=0)
        surefoot.Run(sys.argv[1]).save(2, {}).result()
    """
    train(tmp_path, [1])
    python(die_before_the_index, tmp_path)
    spared = ["ckpt.0009.remote-9.data-00000-of-00001", "ckpt.0009.remote-9.pending", "notes.txt"]
    for name in [*spared, ".surefoot-probe.0"]:
        (tmp_path / name).write_bytes(b"x")
    assert len(litter(tmp_path)) == 7
    command("prune", tmp_path, "--yes")
    assert litter(tmp_path) == spared


def test_tensorflows_own_go_only_when_asked_for(tmp_path, command):
    stock_run(tmp_path, [1, 2, 3])
    for name in ("ckpt-1.meta", "ckpt-1.data-00000-of-00001.tempstate7"):
        (tmp_path / name).write_bytes(b"x")
        os.utime(tmp_path / name, (1e9, 1e9))
    assert "--tensorflow" in command("prune", tmp_path, "--last=2", "--yes").out
    assert steps_in(tmp_path) == [1, 2, 3]
    command("prune", tmp_path, "--last=2", "--yes", "--tensorflow")
    assert {name.partition(".")[0] for name in contents(tmp_path)} == {
        "checkpoint",
        "ckpt-2",
        "ckpt-3",
    }


@pytest.mark.parametrize(("times_kept", "left"), [(True, {3, 4}), (False, {1, 2, 4})])
def test_saves_that_the_state_file_missed_are_not_the_oldest(tmp_path, command, times_kept, left):
    stock_run(tmp_path, [1, 2, 3, 4])
    for path in stock_run(tmp_path, [1, 2]).iterdir():
        os.utime(path, (1e9, 1e9 + 60 * (times_kept and path.name[5] in "34")))
    command("prune", tmp_path, "--last=2", "--yes", "--tensorflow")
    assert set(steps_in(tmp_path)) == left | {2}  # The state file names 2.


def test_nothing_is_pruned_by_a_metric_that_it_lacks(tmp_path, command):
    stock_run(tmp_path, range(20))
    rule = ["--best=1", "--metric=loss", "--mode=min", "--tensorflow", "--yes"]
    assert "It has no metrics" in command("prune", tmp_path, *rule, status=1).err
    scored(tmp_path, [2, 1, 3, 4], None)
    assert "is not pruned" in command("prune", tmp_path, *rule).out
    assert steps_in(tmp_path) == [*range(20), 2, 4]


def test_a_score_counts_even_if_reported_after_the_plan(tmp_path, command, monkeypatch):
    def report_and_confirm():
        surefoot.checkpoints(tmp_path)[1].report({"loss": 0})
        return "y"

    scored(tmp_path, [5, 4, 3, 2], surefoot.Keep(last=4, best=1, metric="loss"))
    use_terminal(monkeypatch, answer=report_and_confirm)
    command("prune", tmp_path, "--last=1")
    assert steps_in(tmp_path) == [2, 4]


def test_a_held_checkpoint_stays_whole(tmp_path, command, no_pauses, monkeypatch):
    undo_holding_afterwards(monkeypatch)
    first = train(tmp_path, [1, 2, 3])[0]
    with held(index_of(first)):
        assert "Cannot delete" in command("prune", tmp_path, "--last=1", "--yes", status=1).out
    assert steps_in(tmp_path) == [1, 3]
    first.verify()
