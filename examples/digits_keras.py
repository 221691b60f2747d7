"""Trains a Keras model on handwritten digits. Stop it, run it again, and `fit` goes on.

Usage: [KERAS_BACKEND=tensorflow|jax|torch] digits_keras.py [FOLDER] [EPOCHS]
"""

import sys

import keras
from sklearn.datasets import load_digits

import surefoot


def train(folder: str = "runs/digits-keras", epochs: str = "50") -> None:
    images, labels = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(256, activation="relu"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.3),
            keras.layers.Dense(10, activation="softmax"),
        ]
    )
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.ExponentialDecay(3e-3, 1000, 0.5))
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    keep = surefoot.Keep(last=2, best=1, metric="val_loss")
    checkpoints = surefoot.keras.CheckpointCallback(folder, keep=keep)
    model.fit(
        images,
        labels,
        epochs=int(epochs),
        validation_split=0.2,
        shuffle=False,  # Keras's own shuffling starts over in every process.
        callbacks=[checkpoints],
        verbose=2,
    )
    if not checkpoints.preempted:
        print(f"Accuracy: {model.evaluate(images[-360:], labels[-360:], verbose=0)[1]:.1%}")


if __name__ == "__main__":
    train(*sys.argv[1:])
