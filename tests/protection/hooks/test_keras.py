"""Keras 2 and 3 under protection."""

import gc
import importlib
import importlib.util

import numpy as np
import pytest
from support import background
from support.protected import files_in, held, names_in, seen_by_others

pytestmark = [pytest.mark.portable, pytest.mark.usefixtures("no_pauses")]
X = np.ones((4, 2), "float32")


@pytest.fixture(params=[name for name in ("keras", "tf_keras") if importlib.util.find_spec(name)])
def keras(request):
    return importlib.import_module(request.param)


def build(keras):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def same(one, other):
    return all(map(np.array_equal, one.get_weights(), other.get_weights()))


@pytest.mark.parametrize("name", ["m.keras", "m.h5", "m.weights.h5", "export", "weights"])
def test_model_checkpoint_in_every_format(keras, name, tmp_path):
    if "." not in name and keras.__version__.startswith("3"):
        pytest.skip("Keras 3 has no TensorFlow format")
    path, only_weights = str(tmp_path / name), "weights" in name
    model = build(keras)
    saving = [keras.callbacks.ModelCheckpoint(path, save_weights_only=only_weights)]

    def load():
        if not only_weights:
            return keras.models.load_model(path, compile=False)
        loaded = build(keras)
        loaded.load_weights(path)
        return loaded

    model.fit(X, X[:, 0], callbacks=saving, verbose=0)
    names, before = names_in(tmp_path), {path: path.read_bytes() for path in files_in(tmp_path)}
    with held(*before):
        model.fit(X, X[:, 0], callbacks=saving, verbose=0)
        assert before == {path: seen_by_others(path) for path in before}
        assert same(load(), model)
    background.finish_as_at_exit()
    assert same(load(), model)
    gc.collect()  # TensorFlow keeps open what it has restored from.
    assert names_in(tmp_path) == names


def test_backup_and_restore(keras, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def fit(*others):
        callbacks = [keras.callbacks.BackupAndRestore(str(tmp_path / "backup")), *others]
        return build(keras).fit(X, X[:, 0], epochs=4, callbacks=callbacks, verbose=0).epoch

    with pytest.raises(InterruptedError):
        fit(keras.callbacks.LambdaCallback(on_epoch_begin=interrupt))
    with held(*files_in(tmp_path)):
        assert fit() == [2, 3]
        assert fit() == [0, 1, 2, 3]
    background.finish_as_at_exit()
    assert files_in(tmp_path) == []


def test_a_template_may_hold_what_a_name_may_not(keras, tmp_path):
    saving = keras.callbacks.ModelCheckpoint(
        str(tmp_path / "{epoch:02d}.weights.h5"), save_weights_only=True
    )
    build(keras).fit(X, X[:, 0], callbacks=[saving], verbose=0)
    assert names_in(tmp_path) == ["01.weights.h5"]


@pytest.mark.current
def test_a_tuner_whose_files_are_held(tmp_path):
    import keras
    import keras_tuner

    def search(trials):
        def model(choices):
            choices.Int("unused", 0, 10**9)
            return build(keras)

        tuner = keras_tuner.RandomSearch(model, "loss", trials, directory=str(tmp_path))
        tuner.search(X, X[:, 0], epochs=2, verbose=0)
        return [trial.status for trial in tuner.oracle.trials.values()]

    search(1)
    with held(*files_in(tmp_path)):
        search(2)
    background.finish_as_at_exit()
    assert search(2) == ["COMPLETED"] * 2
