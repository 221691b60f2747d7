"""Which numbers in the names of other libraries' files are steps."""

import numpy as np
import pytest
import safetensors.numpy

import surefoot

pytestmark = pytest.mark.portable


def save(path, value, **metadata):
    safetensors.numpy.save_file({"w": np.full(2, value)}, f"{path}.safetensors", metadata or None)


@pytest.mark.parametrize(("name", "metadata"), [("epoch_5", {}), ("model_5", {"step": "5"})])
def test_a_bare_number_is_no_step_beside_one_that_is_named_or_recorded(tmp_path, name, metadata):
    save(tmp_path / "vit_base_patch16_224", 0)
    save(tmp_path / name, 1, **metadata)
    assert [each.step for each in surefoot.checkpoints(tmp_path)] == [5]
    assert [each.step for each in surefoot.watch(tmp_path, every=True, timeout=0)] == [5]
    assert surefoot.load(tmp_path)["w"][0] == 1


def test_bare_numbers_are_steps_where_there_are_no_others(tmp_path):
    for step in (9, 10):
        save(tmp_path / f"model_{step}", step)
    assert [each.step for each in surefoot.checkpoints(tmp_path)] == [9, 10]
