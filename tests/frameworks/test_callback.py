"""With Keras 2.10 or tf-keras. tests/state/test_keras.py has Keras 3's backends."""

import importlib.util
import itertools
import math
import signal
import subprocess
import sys

import pytest
import tensorflow as tf
from frameworks import fitting
from frameworks.fitting import X, Y, fit

import surefoot

pytestmark = pytest.mark.portable

OLD = tf.__version__.startswith("2.10.")


@pytest.fixture(params=["keras", "tf_keras"])
def keras(request):
    if not importlib.util.find_spec(request.param):
        pytest.skip(f"needs {request.param}")
    return importlib.import_module(request.param)


@pytest.fixture
def model(keras):
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", run_eagerly=True)
    return model


def saved(folder):
    """Each checkpoint's step, and its count of complete epochs."""
    return [(c.step, c.load()["fit"]["epochs"]) for c in surefoot.checkpoints(folder)]


def test_keras_2_resumes_exactly_in_a_new_process(tmp_path):
    keras = tf.keras if OLD else pytest.importorskip("tf_keras")
    keras.backend.experimental.enable_tf_random_generator()
    try:
        fitting.stop_early(keras, tmp_path)
    finally:
        keras.backend.experimental.disable_tf_random_generator()
    package = "tensorflow.keras" if OLD else "tf_keras"
    command = [sys.executable, "-m", "frameworks.fitting", package, tmp_path]
    subprocess.run(command, check=True)


def test_every_epoch_is_saved_with_its_logs(keras, model, tmp_path):
    earlier = signal.getsignal(signal.SIGTERM)
    fit(keras, model, tmp_path)
    assert saved(tmp_path) == [(3, 1), (6, 2), (9, 3)]
    losses = [checkpoint.metrics["loss"] for checkpoint in surefoot.checkpoints(tmp_path)]
    assert losses == model.history.history["loss"]
    assert signal.getsignal(signal.SIGTERM) == earlier

    assert fit(keras, model, tmp_path) == []
    assert len(saved(tmp_path)) == 3
    assert len(model.fit(X, Y, epochs=2, verbose=0).epoch) == 2  # No trace is left on the model.


def test_every_few_steps_and_at_the_end(keras, model, tmp_path):
    fit(keras, model, tmp_path, every_steps=2)
    assert saved(tmp_path) == [(2, 0), (4, 1), (6, 2), (8, 2), (9, 3)]


def test_every_few_seconds(keras, model, tmp_path, monkeypatch):
    batches = itertools.count(1)
    clock = type("Clock", (), {"now": 0, "monotonic": lambda self: self.now})()
    monkeypatch.setattr(surefoot.keras, "time", clock)
    tick = keras.callbacks.LambdaCallback(
        on_batch_end=lambda *_, **__: setattr(clock, "now", next(batches))
    )
    callback = surefoot.keras.CheckpointCallback(tmp_path, every_seconds=3.5)
    model.fit(X, Y, batch_size=4, epochs=3, verbose=0, callbacks=[tick, callback])
    assert saved(tmp_path) == [(4, 1), (8, 2), (9, 3)]


@pytest.mark.parametrize("known_length", [True, False])
def test_an_interrupted_epoch_starts_again(keras, model, tmp_path, known_length):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    data = {"x": dataset if known_length else dataset.filter(lambda *_: True)}
    assert fit(keras, model, tmp_path, (1, 1), data=data)[-1] == (1, 1)
    assert saved(tmp_path) == [(3, 1), (5, 1)]
    assert fit(keras, model, tmp_path, data=data)[0] == (1, 0)
    assert saved(tmp_path)[2:] == [(8, 2), (11, 3)]


def test_a_signal_in_the_last_batch_completes_the_epoch(keras, model, tmp_path):
    fit(keras, model, tmp_path, (0, 2), every_steps=100)
    assert saved(tmp_path)[-1] == (3, 1)


def test_the_best_epoch_is_kept_among_saves_that_have_no_score(keras, model, tmp_path):
    keep = surefoot.Keep(best=1, metric="val_loss", mode="max")
    data = {"x": X, "y": Y, "batch_size": 4, "validation_data": (X, Y)}
    fit(keras, model, tmp_path, data=data, every_steps=2, keep=keep)
    assert saved(tmp_path) == [(3, 1), (9, 3)]


@pytest.mark.parametrize(
    "options",
    [{"every_steps": 0}, {"every_seconds": math.nan}, {"keep": 0}, {"every_steps": "epoch"}],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        surefoot.keras.CheckpointCallback("unused", **options)
