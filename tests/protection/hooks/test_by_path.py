"""Savers that write by path from compiled code, which the hook on `open` never sees."""

import mmap

import numpy as np
import pytest
import safetensors.numpy
from support import background
from support.protected import held, wait_until, wait_until_tidy

pytestmark = pytest.mark.usefixtures("no_pauses")


def weights(value):
    return {"w": np.full(1000, value, "f4")}


def value_in_place(path):
    """What an unprotected program finds."""
    with safetensors.safe_open.__wrapped__(path, "np") as file:
        return file.get_tensor("w")[0]


@pytest.mark.portable
def test_a_held_safetensors_file(tmp_path):
    safetensors.numpy.save_file(weights(1), path := tmp_path / "m.safetensors")
    with held(path):
        safetensors.numpy.save_file(weights(2), filename=path)
        assert value_in_place(path) == 1
        assert safetensors.numpy.load_file(path)["w"][0] == 2
    wait_until(background.no_save_waits)
    assert value_in_place(path) == 2


@pytest.mark.portable
@pytest.mark.parametrize("mapper", ["safetensors", "mmap"])
def test_a_safetensors_file_that_is_still_mapped_can_be_saved_over(tmp_path, mapper):
    safetensors.numpy.save_file(weights(1), path := tmp_path / "m.safetensors")
    with open(path, "rb") as file:
        is_own = mapper == "safetensors"
        mapped = (
            safetensors.safe_open(path, "np")
            if is_own
            else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        )
    with mapped:
        safetensors.numpy.save_file(weights(2), path)
        assert safetensors.numpy.load_file(path)["w"][0] == 2
        old = mapped.get_tensor("w") if is_own else np.frombuffer(mapped[-4:], "f4")
        assert old[0] == 1
    del mapped
    wait_until(background.no_save_waits)
    assert value_in_place(path) == 2


def test_xgboost_saves_past_a_holder_in_the_format_that_the_name_asks_for(tmp_path, monkeypatch):
    xgboost = pytest.importorskip("xgboost")
    monkeypatch.setenv("HOME", str(tmp_path))
    rows = np.arange(8.0).reshape(8, 1)

    def model(trees):
        return xgboost.XGBRegressor(n_estimators=trees, n_jobs=1).fit(rows, rows)

    model(1).save_model("~/m.json")
    with held(path := tmp_path / "m.json"):
        model(2).save_model(path)
        assert '"num_trees":"1"' in path.read_text()
    wait_until_tidy(tmp_path)
    assert xgboost.Booster(model_file=path).num_boosted_rounds() == 2
