import math
import os
import random
import shutil
import threading

import numpy as np
import psutil
import pytest
from support.runs import (
    assert_state_at,
    litter,
    resumed_step,
    state_at,
    steps_in,
    train,
    warnings_in,
)

import surefoot

pytestmark = pytest.mark.portable


def test_resume_with_nothing_saved_leaves_the_state_untouched(tmp_path, caplog):
    state = state_at(9)
    with surefoot.Run(tmp_path) as run:
        returned, step = run.resume(state)
        assert (returned is state, step, run.resumed) == (True, 0, None)
    assert_state_at(state, 9)
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("background", [True, False])
def test_save_then_resume(tmp_path, background, caplog):
    saved = train(tmp_path, [10, 20], background=background)
    state = state_at(0)
    weights = state["w"]
    with surefoot.Run(tmp_path) as run:
        state, step = run.resume(state)
    assert (step, run.resumed) == (20, saved[1])
    assert state["w"] is weights
    assert_state_at(state, 20)
    assert surefoot.checkpoints(tmp_path) == saved
    assert litter(tmp_path) == warnings_in(caplog) == []


def test_resume_from_the_checkpoint_given(tmp_path):
    first, _ = train(tmp_path / "a", [1, 2])
    for given in (first, first.path, first.path + ".index"):
        with surefoot.Run(tmp_path / "b") as run:
            state, step = run.resume(state_at(0), given)
        assert step == 1
        assert_state_at(state, 1)
    with pytest.raises(surefoot.NotFoundError), surefoot.Run(tmp_path / "a") as run:
        run.resume(state_at(0), tmp_path / "typo")


def test_a_checkpoint_describes_itself(tmp_path):
    metrics = {"loss": np.float32(0.5), "n": np.array(3), "worst": math.inf, "gone": math.nan}
    with surefoot.Run(tmp_path) as run:
        saved = run.save(np.int64(7), state_at(7), metrics=metrics).result()
    (listed,) = surefoot.checkpoints(tmp_path)
    for checkpoint in (saved, listed):
        assert (checkpoint.step, checkpoint.time) == (7, saved.time)
        assert repr(checkpoint.metrics) == "{'loss': 0.5, 'n': 3, 'worst': inf, 'gone': nan}"
        assert checkpoint.tensors["w"] == ("float32", (64,))
        np.testing.assert_array_equal(checkpoint.read("b"), [7, 8, 9])
        assert checkpoint.verify() is None
        with pytest.raises(surefoot.NotFoundError, match="no tensor 'x'"):
            checkpoint.read("x")


def test_tensors_of_every_size_and_width_round_trip(tmp_path):
    generator = np.random.default_rng(0)
    sizes = [0, 1, 3, 4 << 20, (9 << 20) + 1, 70 << 20, 5, 0]
    state = {
        f"u{n}": np.frombuffer(generator.bytes(size), np.uint8) for n, size in enumerate(sizes)
    }
    state |= {kind: np.arange(3).astype(kind) for kind in ("f2", "c16", "?", "i8", "c8", "f4")}
    with surefoot.Run(tmp_path, background=False) as run:
        run.save(1, state).result().verify()
    loaded = surefoot.load(tmp_path)
    assert list(loaded) == list(state)
    for name, array in loaded.items():
        assert array.flags.aligned and array.flags.writeable
        assert (array.dtype, array.tobytes()) == (state[name].dtype, state[name].tobytes())


def test_a_state_without_tensors_round_trips(tmp_path):
    with surefoot.Run(tmp_path) as run:
        run.save(0, {"epoch": 3})
    assert surefoot.load(tmp_path) == {"epoch": 3}


def test_a_background_save_holds_the_values_of_the_call(disk):
    go_on = threading.Event()
    state = state_at(1)
    with surefoot.Run(disk.folder) as run:
        disk.before = lambda operation, path: go_on.wait(30)
        future = run.save(1, state)
        assert not future.done() and not future.cancel()
        state["w"][:] = 2
        go_on.set()
    assert_state_at(future.result().load(), 1)


def test_one_save_is_in_flight(tmp_path):
    with surefoot.Run(tmp_path, keep=None) as run:
        futures = []
        for step in range(1, 8):
            futures.append(run.save(step, state_at(step)))
            assert all(future.done() for future in futures[:-1])
    for step, future in enumerate(futures, 1):
        assert_state_at(future.result().load(), step)


def test_order_is_by_commit_and_never_by_step_or_file_time(tmp_path):
    train(tmp_path, [500, 600, 100])
    for age, path in enumerate(sorted(tmp_path.iterdir())):
        os.utime(path, (1e9 - age, 1e9 - age))
    assert steps_in(tmp_path) == [500, 600, 100]
    assert resumed_step(tmp_path) == 100


def test_the_state_file_names_only_the_newest(tmp_path):
    name = os.path.basename(train(tmp_path, [1, 2])[1].path)
    assert name.startswith("ckpt.0002.") and name.split("-")[1:] == ["2"]
    assert (tmp_path / "checkpoint").read_bytes().decode() == (
        f'model_checkpoint_path: "{name}"\nall_model_checkpoint_paths: "{name}"\n'
    )


@pytest.mark.parametrize("content", [None, b"", bytes(90), b"\xff\xfe\xfd", "stale"])
def test_the_listing_is_the_truth(tmp_path, content):
    train(tmp_path, [1])
    stale = (tmp_path / "checkpoint").read_bytes()
    train(tmp_path, [2])
    (tmp_path / "checkpoint").unlink()
    if content is not None:
        (tmp_path / "checkpoint").write_bytes(stale if content == "stale" else content)
    assert resumed_step(tmp_path) == 2


def test_a_moved_run_resumes(tmp_path):
    train(tmp_path / "a", [1])
    shutil.move(tmp_path / "a", tmp_path / "b")
    assert resumed_step(tmp_path / "b") == 1


def test_a_folder_deleted_under_the_run_is_made_again(tmp_path, caplog):
    with surefoot.Run(tmp_path / "run", background=False) as run:
        run.save(1, state_at(1))
        shutil.rmtree(tmp_path / "run")
        run.save(2, state_at(2))
    assert resumed_step(tmp_path / "run") == 2
    (warning,) = warnings_in(caplog)
    assert "vanished" in warning


def test_nothing_stays_open_and_loaded_arrays_are_the_callers_own(tmp_path):
    (saved,) = train(tmp_path / "run", [1])
    loaded = surefoot.load(tmp_path / "run")
    assert saved.read("w")[0] == 1
    train(tmp_path / "run", [1, 2], keep=1)
    if os.name == "posix":
        assert [f for f in psutil.Process().open_files() if str(tmp_path) in f.path] == []
    shutil.rmtree(tmp_path / "run")
    assert_state_at(loaded, 1)
    with pytest.raises(surefoot.NotFoundError):
        saved.load()


def test_saving_draws_no_random_numbers_and_seeding_repeats_no_name(tmp_path):
    names = set()
    for folder in "ab":
        random.seed(0)
        before = random.getstate()
        names.add(os.path.basename(train(tmp_path / folder, [1])[0].path))
        assert random.getstate() == before
    assert len(names) == 2


def test_identical_tensors_draw_one_warning(tmp_path, caplog):
    with surefoot.Run(tmp_path, background=False) as run:
        for step in (1, 1):
            run.save(step, state_at(1))
        assert warnings_in(caplog) == []
        for step in (2, 3):
            run.save(step, state_at(1))
    (warning,) = warnings_in(caplog)
    assert "Steps 1 and 2" in warning and "stale" in warning


@pytest.mark.parametrize(
    ("step", "state", "metrics", "error"),
    [
        (-1, {}, None, ValueError),
        (1.5, {}, None, TypeError),
        (True, {}, None, TypeError),
        (1, {"f": print}, None, TypeError),
        (1, {}, {"loss": "low"}, TypeError),
        (1, {}, {"loss": np.zeros(2)}, TypeError),
        (1, {}, {3: 1.0}, TypeError),
        (1, {}, 0.5, TypeError),
    ],
)
def test_a_bad_argument_raises_at_once_and_the_run_goes_on(tmp_path, step, state, metrics, error):
    with surefoot.Run(tmp_path) as run:
        with pytest.raises(error):
            run.save(step, state, metrics=metrics)
        run.save(2, state_at(2))
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize("options", [{"keep": 0}, {"keep": "3"}, {"max_failures": 0}])
def test_bad_options_raise_before_anything_is_made(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        surefoot.Run(tmp_path / "run", **options)
    assert os.listdir(tmp_path) == []


def test_a_closed_run_refuses_to_save(tmp_path):
    run = surefoot.Run(tmp_path)
    run.close()
    run.close()
    with pytest.raises(surefoot.SaveError, match="closed"):
        run.save(1, state_at(1))


@pytest.mark.parametrize(
    ("environment", "several"),
    [
        ({"WORLD_SIZE": "4", "RANK": "0"}, True),
        ({"WORLD_SIZE": "1", "RANK": "0"}, False),
        ({"SLURM_NTASKS": "4", "SLURM_STEP_NODELIST": "n1"}, True),
        ({"SLURM_NTASKS": "4"}, False),
        ({"TF_CONFIG": '{"cluster": {"chief": ["a"], "worker": ["b"]}}'}, True),
        ({"TF_CONFIG": '{"cluster": {"master": ["a"]}}'}, False),
        ({"TF_CONFIG": "nonsense"}, False),
    ],
)
def test_several_workers_must_choose(tmp_path, monkeypatch, environment, several):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    if several:
        with pytest.raises(surefoot.SurefootError, match=r"distributed=True.*distributed=False"):
            surefoot.Run(tmp_path)
    train(tmp_path, [1], **({"distributed": False} if several else {}))
    assert steps_in(tmp_path) == [1]


def test_resuming_into_an_optimizers_state_dict_draws_a_warning(tmp_path, caplog):
    state = {"optimizer": {"state": {}, "param_groups": []}}
    with surefoot.Run(tmp_path) as run:
        run.save(1, state)
        run.resume(state)
    (warning,) = warnings_in(caplog)
    assert "Pass the optimizer itself" in warning
