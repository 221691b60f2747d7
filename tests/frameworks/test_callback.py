"""With Keras 2.10 or tf-keras. tests/state/test_keras.py has Keras 3's backends."""

import contextlib
import importlib.util
import math
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from frameworks import fitting
from frameworks.fitting import X, Y, fit
from support import failpoints
from support.clock import Clock
from support.runs import warnings_in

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
    clock = Clock(monkeypatch)
    tick = keras.callbacks.LambdaCallback(on_batch_end=lambda *_, **__: clock.advance(1))
    callback = surefoot.keras.CheckpointCallback(tmp_path, every_seconds=3.5)
    model.fit(X, Y, batch_size=4, epochs=3, verbose=0, callbacks=[tick, callback])
    assert saved(tmp_path) == [(4, 1), (8, 2), (9, 3)]


@pytest.mark.parametrize("known_length", [True, False])
def test_an_interrupted_epoch_goes_on_after_the_batches_that_were_done(
    keras, model, tmp_path, known_length
):
    dataset = tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)
    data = {"x": dataset if known_length else dataset.filter(lambda *_: True)}
    assert fit(keras, model, tmp_path, (1, 1), data=data)[-1] == (1, 1)
    assert saved(tmp_path) == [(3, 1), (5, 1)]
    assert fit(keras, model, tmp_path, data=data)[0] == (1, 2)
    assert saved(tmp_path)[2:] == [(6, 2), (9, 3)]


@pytest.mark.parametrize(
    ("stop_at", "known_length", "group"),
    [((1, 0), True, 1), ((0, 1), True, 2), ((1, 1), False, 1), ((1, 2), False, 1)],
)
def test_a_fit_resumed_in_mid_epoch_equals_an_unbroken_one(
    keras, tmp_path, stop_at, known_length, group
):
    fitting.check_resuming_in_mid_epoch(keras, tmp_path, stop_at, group, known_length)


def test_a_signal_in_the_last_batch_completes_the_epoch(keras, model, tmp_path):
    fit(keras, model, tmp_path, (0, 2), every_steps=100)
    assert saved(tmp_path)[-1] == (3, 1)


def test_the_best_epoch_is_kept_among_saves_that_have_no_score(keras, model, tmp_path, caplog):
    keep = surefoot.Keep(best=1, metric="val_loss", mode="max")
    data = {"x": X, "y": Y, "batch_size": 4, "validation_data": (X, Y)}
    fit(keras, model, tmp_path, data=data, every_steps=2, keep=keep)
    assert (saved(tmp_path), warnings_in(caplog)) == ([(3, 1), (9, 3)], [])


def test_a_validation_score_that_fit_does_not_log_is_warned_of(keras, model, tmp_path, caplog):
    data = {"x": X, "y": Y, "batch_size": 4, "validation_data": (X, Y)}
    fit(keras, model, tmp_path, data=data, keep=surefoot.Keep(best=1, metric="val_los"))
    (warning,) = warnings_in(caplog)
    assert "'val_los', but this epoch's logs have only 'loss', 'val_loss'" in warning


@pytest.mark.parametrize(
    "options",
    [{"every_steps": 0}, {"every_seconds": math.nan}, {"keep": 0}, {"every_steps": "epoch"}],
)
def test_a_bad_option_is_refused_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        surefoot.keras.CheckpointCallback("unused", **options)


def test_a_signal_during_validation_is_saved_before_keras_swaps_weights(keras, model, tmp_path):
    class Swapper(keras.callbacks.Callback):
        """As `EarlyStopping(restore_best_weights=True)` and `use_ema` do."""

        def on_test_end(self, logs=None):
            self.trained = self.model.get_weights()[0]
            signal.raise_signal(signal.SIGTERM)

        def on_train_end(self, logs=None):
            self.model.set_weights([weight * 0 for weight in self.model.get_weights()])

    callbacks = [Swapper(), surefoot.keras.CheckpointCallback(tmp_path, every_steps=100)]
    model.fit(X, Y, epochs=3, validation_data=(X, Y), verbose=0, callbacks=callbacks)
    assert saved(tmp_path) == [(1, 1)]
    surefoot.load(tmp_path, {"model": model})
    assert model.get_weights()[0].tolist() == callbacks[0].trained.tolist()


def test_a_fit_that_raised_swallows_no_signal_and_is_no_rival(keras, model, tmp_path, caplog):
    def fail(epoch, logs):
        if epoch == 1:
            raise ZeroDivisionError

    failing = keras.callbacks.LambdaCallback(on_epoch_begin=fail)
    callback = surefoot.keras.CheckpointCallback(tmp_path)
    earlier = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(ZeroDivisionError):
            model.fit(X, Y, batch_size=4, epochs=3, verbose=0, callbacks=[failing, callback])
        with pytest.raises(SystemExit):
            signal.raise_signal(signal.SIGTERM)
        assert signal.getsignal(signal.SIGTERM).__name__ == "<lambda>"
        fit(keras, model, tmp_path, keep=1)  # As a notebook's cell that is run again.
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert (saved(tmp_path), warnings_in(caplog)) == ([(9, 3)], [])


def test_a_second_fit_in_one_folder_is_warned_of(keras, model, tmp_path, caplog):
    callback = surefoot.keras.CheckpointCallback(tmp_path)
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[callback])
    assert not warnings_in(caplog)
    assert model.fit(X, Y, initial_epoch=2, epochs=3, verbose=0, callbacks=[callback]).epoch == [2]
    assert fit(keras, model, tmp_path) == []
    first, second = warnings_in(caplog)
    assert "ended after 2 epoch" in first and "ended after 3 epoch" in second


def test_a_model_that_was_compiled_again_needs_another_folder(keras, model, tmp_path):
    fit(keras, model, tmp_path / "first", (0, "end"))
    model.compile("sgd", "mse", run_eagerly=True)  # That fit did not finish, and so goes on.
    assert len(fit(keras, model, tmp_path / "first")) == 6

    model.compile(keras.optimizers.SGD(0.5), "mse", run_eagerly=True)
    with pytest.raises(surefoot.MismatchError, match=r"compiled again.*another folder"):
        fit(keras, model, tmp_path / "second" / ".." / "first")
    assert model.optimizer.learning_rate.numpy() == 0.5
    assert len(fit(keras, model, tmp_path / "second")) == 9
    shutil.rmtree(tmp_path / "first")
    assert len(fit(keras, model, tmp_path / "first")) == 9


def test_a_rate_that_a_callback_set_is_resumed_and_batches_may_be_grouped(keras, tmp_path):
    def fitted(folder, epochs):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("adam", "mse", steps_per_execution=2, jit_compile=False)
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: float(rate) / 2)
        callbacks = [halving, surefoot.keras.CheckpointCallback(tmp_path / folder)]
        model.fit(X, Y, 4, epochs, verbose=0, callbacks=callbacks, shuffle=False, initial_epoch=1)
        return [weight.tolist() for weight in model.get_weights()]

    fitted("stopped", 2)
    assert fitted("stopped", 3) == fitted("unbroken", 3)
    assert saved(tmp_path / "stopped") == [(3, 2), (6, 3)]


class Crash(Exception):
    pass


def fit_beside(keras, folder, others, crash_at=None, is_first=False, epochs=6, **optimizer):
    def crash(epoch, logs):
        if epoch == crash_at:
            raise Crash

    ones = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((3,)), ones])
    model.compile(keras.optimizers.SGD(0.1, **optimizer), "mse", run_eagerly=True)
    ours = [surefoot.keras.CheckpointCallback(folder, background=False)]
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=crash)]
    callbacks += [*ours, *others] if is_first else [*others, *ours]
    history = model.fit(X, -Y, 12, epochs, verbose=0, callbacks=callbacks, shuffle=False)
    return history.epoch, [each.tolist() for each in model.get_weights()]


@pytest.mark.parametrize("is_first", [False, True])
def test_keras_own_callbacks_go_on_where_they_were(keras, tmp_path, is_first):
    def run(name, **options):
        stuck = {"monitor": "loss", "min_delta": 100}
        others = [
            keras.callbacks.ReduceLROnPlateau(patience=2, **stuck),
            keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True, **stuck),
        ]
        found = fit_beside(keras, tmp_path / name, others, is_first=is_first, **options)
        return *found, surefoot.checkpoints(tmp_path / name)[-1].metrics["loss"]

    unbroken = run("unbroken")
    with pytest.raises(Crash):
        run("broken", crash_at=2)
    assert unbroken[0] == [0, 1, 2, 3, 4]
    assert run("broken") == ([2, 3, 4], *unbroken[1:])
    assert run("broken") == ([], *unbroken[1:])


def test_a_fit_that_stopped_early_goes_on_only_with_more_patience_or_none(keras, tmp_path):
    def epochs(*patiences):
        others = [keras.callbacks.EarlyStopping("loss", 100, each) for each in patiences]
        return fit_beside(keras, tmp_path, others)[0]

    found = [epochs(1), epochs(1), epochs(2), epochs(2), epochs()]
    assert found == [[0, 1], [], [2], [], [3, 4, 5]]


def test_averaged_weights_that_are_swapped_in_resume_exactly(keras, tmp_path):
    if not hasattr(keras.callbacks, "SwapEMAWeights"):
        pytest.skip("needs Keras 3")

    def run(name, **options):
        others = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]
        return fit_beside(keras, tmp_path / name, others, use_ema=True, epochs=4, **options)

    with pytest.raises(Crash):
        run("broken", crash_at=2)
    assert run("broken") == ([2, 3], run("unbroken")[1])


@pytest.mark.parametrize("kind", ["TextVectorization", "StringLookup"])
def test_a_vocabulary_that_has_changed_is_refused(keras, tmp_path, kind):
    def fit_words(words):
        (lookup := getattr(keras.layers, kind)()).adapt(words)
        layers = keras.layers.Embedding(8, 1), keras.layers.GlobalAveragePooling1D()
        model = keras.Sequential([keras.Input((1,), dtype="string"), lookup, *layers])
        model.compile("sgd", "mse", run_eagerly=True)
        data = tf.data.Dataset.from_tensors(([["good"], ["bad"]], [[1.0], [-1.0]]))
        callbacks = [surefoot.keras.CheckpointCallback(tmp_path)]
        return model.fit(data, verbose=0, shuffle=False, callbacks=callbacks).epoch

    assert [fit_words(["good", "good", "bad"]) for _ in range(2)] == [[0], []]
    with pytest.raises(surefoot.MismatchError, match="adapted differently"):
        fit_words(["good", "bad", "bad"])


@pytest.mark.current
def test_a_layer_that_was_never_adapted_takes_what_was_saved(tmp_path, monkeypatch):
    import keras

    def layers():
        text = keras.layers.TextVectorization(output_mode="tf_idf")
        return [text, keras.layers.IntegerLookup(), keras.layers.Discretization(num_bins=3)]

    data, adapted = [["a b", "a", "c a"], [5, 5, 7], [0.0, 1.0, 4.0, 9.0]], layers()
    for layer, each in zip(adapted, data):
        layer.adapt(each)
    with surefoot.Run(tmp_path) as run:
        saved = run.save(1, adapted).result()
        with monkeypatch.context() as patch:
            failpoints.replace("find adapted layers", lambda _: False, patch)
            as_first_released = run.save(2, adapted).result()
    as_first_released.load(adapted)
    for layer, back, each in zip(adapted, saved.load(layers()), data):
        assert np.array_equal(layer(tf.constant(each)), back(tf.constant(each)))


@pytest.mark.current
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("StringLookup", {"encoding": "latin-1", "mask_token": ""}),
        ("TextVectorization", {}),
        (
            "TextVectorization",
            {"output_mode": "tf_idf", "max_tokens": 9, "pad_to_max_tokens": True},
        ),
    ],
)
@pytest.mark.parametrize("word", [b"caf\xe9", "caf\xe9".encode()])
def test_a_vocabulary_comes_back_in_any_encoding(tmp_path, kind, options, word):
    import keras

    words = tf.constant([word, b"a", b"a"])
    saved, fresh = (getattr(keras.layers, kind)(**options) for _ in range(2))
    saved.adapt(words)
    with surefoot.Run(tmp_path) as run:
        run.save(1, [saved]).result().load([fresh])
        run.resume([fresh])
    assert np.array_equal(saved(words), fresh(words))


@pytest.mark.current
def test_equal_bins_are_the_same_bins(tmp_path):
    import keras

    with surefoot.Run(tmp_path) as run:
        run.save(1, [keras.layers.Discretization([0, 1.5])])
        assert run.resume([keras.layers.Discretization([0.0, 1.5])])[1] == 1


def test_a_callback_of_the_users_is_not_taken_for_one_of_keras(keras, tmp_path):
    members = {"best": {"loss": 1.0}, "__module__": "keras_utils"}
    own = type("EarlyStopping", (keras.callbacks.Callback,), members)
    assert fit_beside(keras, tmp_path, [own()], epochs=1)[0] == [0]


@pytest.mark.parametrize("is_first", [False, True])
def test_a_log_is_emptied_by_a_new_fit_and_not_by_a_resume(keras, tmp_path, is_first):
    (log := tmp_path / "log.csv").write_text("of,another,fit\n")
    for epochs in 1, 2:
        logger = keras.callbacks.CSVLogger(str(log))
        fit_beside(keras, tmp_path / "run", [logger], epochs=epochs, is_first=is_first)
    assert [row.partition(",")[0] for row in log.read_text().split()] == ["epoch", "0", "1"]


@pytest.mark.current
def test_going_on_from_averaged_weights_alone_is_warned_of(tmp_path, caplog):
    import keras

    def is_warned(**options):
        others = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)]
        with contextlib.suppress(Crash):
            fit_beside(keras, tmp_path, others, use_ema=True, **options)
        return any("averaged ones" in each for each in warnings_in(caplog))

    assert not (is_warned(epochs=2, crash_at=1) or is_warned(epochs=2) or is_warned(epochs=2))
    assert is_warned(epochs=3)
