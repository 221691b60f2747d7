"""Neither going back to an earlier step nor turning to NaN costs the good checkpoints."""

import numpy as np
import pytest
from support.commands import command  # noqa: F401
from support.runs import state_at, steps_in, train, warnings_in

import surefoot

pytestmark = pytest.mark.portable


def test_going_back_deletes_neither_the_work_ahead_nor_the_point_gone_back_to(tmp_path, command):  # noqa: F811
    train(tmp_path, [100, 5000, 10_000], keep=3)
    with surefoot.Run(tmp_path, keep=3, background=False) as run:
        run.resume(state_at(0), surefoot.checkpoints(tmp_path)[0])
        run.save(101, state_at(101))
    train(tmp_path, [102], keep=3)  # through a restart too
    assert steps_in(tmp_path) == [100, 5000, 10_000, 101, 102]
    command("prune", tmp_path, "--last=1", "--yes")
    rows = command("ls", tmp_path, "--json").json["checkpoints"]
    assert [row["kept"] for row in rows] == [["ahead"], ["ahead"], ["latest"]]
    train(tmp_path, [6000, 6001], keep=2)
    assert steps_in(tmp_path) == [10_000, 6000, 6001]
    train(tmp_path, [10_001], keep=2)
    assert steps_in(tmp_path) == [6001, 10_001]


def test_an_old_checkpoint_copied_back_does_not_cost_the_newer_ones(tmp_path, command):  # noqa: F811
    train(tmp_path / "run", [100], keep=2)
    command("cp", tmp_path / "run", tmp_path / "second")
    train(tmp_path / "run", [5000, 10_000], keep=2)
    train(tmp_path / "second", [101, 102, 103], keep=1)
    command("cp", tmp_path / "second", tmp_path / "run")
    assert steps_in(tmp_path / "run") == [103, 5000, 10_000]
    assert "-10000" in (tmp_path / "run" / "checkpoint").read_text()
    train(tmp_path / "run", [10_001], keep=2)
    assert steps_in(tmp_path / "run") == [10_000, 10_001]


def test_resume_says_so_when_it_passes_over_a_later_step(tmp_path, caplog):
    (finished,) = train(tmp_path, [10_000])
    train(tmp_path, [1], resume=False)
    caplog.clear()
    train(tmp_path, [])
    (warning,) = warnings_in(caplog)
    assert "step 10000" in warning and f"resume(state, {finished.path!r})" in warning


def test_a_run_that_turns_to_nan_keeps_its_last_finite_checkpoint(tmp_path, caplog, command):  # noqa: F811
    for steps in ([1, 2, 3, 4, 5], [6, 7, 8]):  # through a restart too
        with surefoot.Run(tmp_path, keep=2, background=False) as run:
            assert run.resume({"w": np.zeros(64), "mask": np.zeros(3)})[1] == steps[0] - 1
            for step in steps:
                weights = np.full(64, step if step <= 3 else np.nan)
                run.save(step, {"w": weights, "mask": np.array([step, -np.inf, np.nan])})
    warnings = [warning for warning in warnings_in(caplog) if "NaN" in warning]
    assert warnings and all("'w'" in w and "step 3" in w for w in warnings)
    assert not any("'mask'" in warning for warning in warnings)
    command("prune", tmp_path, "--yes")
    assert steps_in(tmp_path) == [3, 7, 8]
    rows = command("ls", tmp_path, "--json").json["checkpoints"]
    assert [row["kept"] for row in rows] == [["before NaN"], ["last"], ["latest"]]
