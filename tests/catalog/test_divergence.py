"""One value that turns to inf or NaN is noticed, and the checkpoint before it is spared."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support.commands import command  # noqa: F401
from support.runs import steps_in

import surefoot
from surefoot.codec import dtypes
from surefoot.codec.finite import is_finite
from surefoot.formats import native

pytestmark = pytest.mark.portable


@pytest.mark.parametrize(("rows", "value"), [(slice(None), np.inf), (1234, np.nan)])
def test_a_run_that_diverges_keeps_its_last_healthy_checkpoint(tmp_path, rows, value):
    embedding, mask = np.ones((2048, 128), "f4"), np.array([0, -np.inf])
    with surefoot.Run(tmp_path, keep=2) as run:
        for step in range(1, 7):
            embedding += 1
            if step > 2:
                embedding[rows] = value
            run.save(step, {"embedding": embedding, "mask": mask})
    assert steps_in(tmp_path) == [2, 5, 6]


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "c8", ml_dtypes.bfloat16])
@pytest.mark.parametrize(("count", "size"), [(1, 1), (500, 16), (2, 300_001)])
def test_one_value_is_noticed_until_the_run_recovers(tmp_path, dtype, count, size):
    state = {f"t{n}": np.zeros(size, dtype) for n in range(count)} | {"i": np.full(3, -1)}
    with surefoot.Run(tmp_path, keep=1, background=False) as run:
        run.save(1, state)
        for step, value, kept in [(2, np.nan, [1, 2]), (3, -np.inf, [1, 3]), (4, -1, [4])]:
            state[f"t{count // 2}"][-1] = value
            saved = run.save(step, state).result()
            assert saved._about.nan == (f"t{count // 2}",) * (step < 4)
            assert steps_in(tmp_path) == kept


@pytest.mark.parametrize("name", [n for n in dtypes.BY_NAME if "float" in n or "complex" in n])
def test_the_check_of_bits_agrees_with_numpy(name):
    if not (hasattr(np, name) or hasattr(ml_dtypes, name)):
        pytest.skip(f"This ml_dtypes has no {name}.")
    width = dtypes.BY_NAME[name].width
    tops = [
        bytes([n, top]) for top in (0, 0x7B, 0x7C, 0x7F, 0x80, 0xFB, 0xFC, 0xFF) for n in range(256)
    ]
    patterns = [bytes([n]) for n in range(256)] if width == 1 else tops
    for pattern in patterns:
        for filler in b"\0", b"\xff":
            data = pattern.rjust(width, filler)
            with np.errstate(invalid="ignore"):
                expected = np.isfinite(np.frombuffer(data, dtypes.numpy_dtype(name))).all()
            assert is_finite(memoryview(data), name) == expected, data


@pytest.mark.parametrize("value", [np.nan, np.inf, 2.0])
def test_doctor_and_export_say_whether_the_newest_has_diverged(tmp_path, command, value):  # noqa: F811
    with surefoot.Run(tmp_path / "run") as run:
        saved = [
            run.save(step, {"w": np.array([weight]), "mask": np.array([-np.inf])}).result()
            for step, weight in enumerate([1.0, value])
        ]
    findings = command("doctor", tmp_path / "run", "--json").json["findings"]
    said = [f["message"] + f["remedy"] for f in findings if f["topic"] == "diverged"]
    said += command("export", tmp_path / "run", tmp_path / "w.npz", "--json").json["notes"]
    assert len(said) == (0 if value == 2 else 2)
    for words in said:
        assert "inf or NaN in 'w'," in words and Path(saved[0].path).name in words


@pytest.mark.parametrize(("weight", "kept"), [(1.0, [5]), (np.inf, [1, 5])])
def test_a_mask_that_an_earlier_release_did_not_record_is_no_divergence(
    tmp_path, monkeypatch, caplog, weight, kept
):
    def train(steps, weight):
        state = {"w": np.array([weight]), "mask": np.array([0, -np.inf])}
        with surefoot.Run(tmp_path, keep=1) as run:
            run.resume({name: np.zeros_like(value) for name, value in state.items()})
            for step in steps:
                run.save(step, state)

    with monkeypatch.context() as patch:
        patch.setattr(native, "is_finite", lambda *_: True)
        train([1], 1.0)
    train([2, 3], weight)
    train([4, 5], weight)
    assert steps_in(tmp_path) == kept
    assert "'mask'" not in caplog.text
