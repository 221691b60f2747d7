import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.clock import Clock
from support.runs import flip, litter, python, state_at, steps_in, train, warnings_in

import surefoot
from surefoot import Keep
from surefoot.catalog import retention
from surefoot.catalog.entries import Entry
from surefoot.codec.manifest import Manifest
from surefoot.formats.native import Name

pytestmark = pytest.mark.portable


def train_scored(path, scores, keep):
    with surefoot.Run(path, keep=keep) as run:
        run.resume(state_at(0))
        for step, score in scores:
            run.save(step, state_at(step), metrics={} if score is None else {"loss": score})


@pytest.mark.parametrize(("mode", "best"), [("min", [2, 7]), ("max", [1, 5])])
def test_the_best_are_kept_across_restarts(tmp_path, mode, best):
    scores = [8, 1, 5, math.nan, 9, -math.inf, 2, math.inf, 4, 5]
    for part in (range(1, 4), range(4, 8), range(8, 11)):
        keep = Keep(best=2, metric="loss", mode=mode)
        train_scored(tmp_path, [(step, scores[step - 1]) for step in part], keep)
    assert (steps_in(tmp_path), litter(tmp_path)) == ([*best, 10], [])


def test_the_best_of_epoch_2_outlasts_50(disk):
    scores = [(epoch, abs(epoch - 2)) for epoch in range(1, 51)]
    train_scored(disk.folder, scores, Keep(last=3, best=1, metric="loss"))
    assert steps_in(disk.folder) == [2, 48, 49, 50]
    best = min(surefoot.checkpoints(disk.folder), key=lambda c: c.metrics["loss"])
    assert best.load()["seen"] == 2


@settings(derandomize=True, max_examples=80)
@given(
    st.lists(st.none() | st.sampled_from([math.nan, 0, 1, 2, 3]), max_size=40), st.integers(1, 3)
)
def test_pruning_as_one_goes_keeps_the_true_best(scores, count):
    rule, left, kept = Keep(best=count, metric="loss"), [], {}
    for step, score in enumerate(scores):
        metrics = {} if score is None else {"loss": score}
        about = Manifest("history", step, 0, metrics, ())
        left.append(Entry(None, Name(step, "writer", step), about, {}, 0, metrics=metrics))
        kept = retention.reasons_to_keep(left, [rule])
        left = [each for each in left if each in kept]
    ranked = sorted((s, step) for step, s in enumerate(scores) if s is not None and s == s)
    best = [each.about.step for each, why in kept.items() if "best" in why]
    assert sorted(best) == sorted(step for _, step in ranked[:count])


def test_a_step_saved_again_counts_once_and_keeps_its_score(tmp_path):
    keep = Keep(best=2, metric="loss")
    train_scored(tmp_path, [(1, 5), (2, 1), (2, 1), (3, 9)], keep)
    assert steps_in(tmp_path) == [1, 2, 3]
    train_scored(tmp_path, [(2, math.nan), (4, 9)], keep)
    assert [c.metrics["loss"] for c in surefoot.checkpoints(tmp_path)] == [5, 1, 9]


def test_a_late_score_from_another_process_counts(tmp_path):
    evaluator = """
        import sys, surefoot
        for checkpoint in surefoot.checkpoints(sys.argv[1]):
            checkpoint.report({"accuracy": 0.0})
            checkpoint.report({"accuracy": 1 / checkpoint.step, "n": 7})
    """
    keep = Keep(best=1, metric="accuracy", mode="max")
    with surefoot.Run(tmp_path, keep=keep, background=False) as run:
        saved = [run.save(s, state_at(s), metrics={"loss": 2}).result() for s in (10, 20, 30)]
        assert steps_in(tmp_path) == [10, 20, 30]
        assert python(evaluator, tmp_path).returncode == 0
        run.save(40, state_at(40))
    assert steps_in(tmp_path) == [10, 40]
    assert saved[0].metrics == {"loss": 2, "accuracy": 0.1, "n": 7}
    assert len(litter(tmp_path)) == 2  # The reports on step 10; the others went with their steps.
    with pytest.raises(surefoot.NotFoundError):
        saved[1].report({"accuracy": 1})


def test_a_damaged_report_gives_no_score(tmp_path):
    (saved,) = train(tmp_path, [1])
    saved.report({"loss": 5})
    assert saved.metrics == {"loss": 5}
    flip(*(tmp_path / ".surefoot").iterdir(), offset=8, bit=1)
    assert surefoot.checkpoints(tmp_path)[0].metrics == {}


def test_waiting_for_a_score_has_a_cap_and_a_missing_one_never_wins(disk, caplog):
    scores = [(step, 100 if step == 2 else None) for step in range(1, 31)]
    train_scored(disk.folder, scores, Keep(best=2, metric="loss"))
    assert steps_in(disk.folder) == [2, *range(15, 31)]
    (warning,) = warnings_in(caplog)
    assert "no metric 'loss'" in warning


@pytest.mark.parametrize(
    ("steps", "left"), [(range(26), [0, 10, 20, 25]), (range(3, 30, 3), [12, 21, 27])]
)
def test_every_so_many_steps(disk, steps, left):
    train(disk.folder, steps, keep=Keep(every_steps=10))
    assert steps_in(disk.folder) == left


def test_every_so_many_seconds(disk, monkeypatch):
    clock = Clock(monkeypatch)
    for step in range(1, 11):
        clock.advance(25)
        train(disk.folder, [step], keep=Keep(last=0, every_seconds=100))
    assert steps_in(disk.folder) == [1, 5, 9, 10]


@pytest.mark.parametrize(
    "options",
    [{"best": 1}, {"metric": "x"}, {"mode": "best"}, {"last": -1}, {"every_seconds": 0}],
)
def test_a_rule_that_makes_no_sense_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Keep(**options)
