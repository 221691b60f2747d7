"""Trains a tf.Module on handwritten digits. Stop it, run it again, and it ends just the same.

Usage: digits_tensorflow.py [FOLDER] [STEPS]
"""

import sys

import tensorflow as tf
from sklearn.datasets import load_digits

import surefoot


class Network(tf.Module):
    def __init__(self) -> None:
        # The state of a tf.random.Generator can be saved. That of tf.nn.dropout cannot.
        self.random = tf.random.Generator.from_seed(0)
        self.hidden = tf.Variable(self.random.normal((64, 256), stddev=0.1))
        self.output = tf.Variable(self.random.normal((256, 10), stddev=0.1))
        self.statistics = tf.Variable([tf.zeros(256), tf.ones(256)], trainable=False)

    def __call__(self, images: tf.Tensor, training: bool) -> tf.Tensor:
        x = images @ self.hidden
        statistics = tf.stack(tf.nn.moments(x, 0)) if training else self.statistics
        x = tf.nn.relu((x - statistics[0]) * tf.math.rsqrt(statistics[1] + 1e-3))
        if training:
            self.statistics.assign(0.9 * self.statistics + 0.1 * statistics)
            x = tf.nn.experimental.stateless_dropout(x, 0.3, self.random.make_seeds()[:, 0])
        return x @ self.output


def train(folder: str = "runs/digits-tensorflow", steps: str = "5000") -> None:
    images, labels = load_digits(return_X_y=True)
    images = images.astype("float32") / 16
    tf.random.set_seed(0)  # Shuffling mixes it into the seed of each later pass.
    dataset = tf.data.Dataset.from_tensor_slices((images[:1400], labels[:1400]))
    batches = iter(dataset.shuffle(1400, seed=0).repeat().batch(64))
    model = Network()
    schedule = tf.keras.optimizers.schedules.ExponentialDecay(3e-3, 1000, 0.5)
    optimizer = tf.keras.optimizers.Adam(schedule)

    @tf.function
    def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_mean(losses)
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables))
        return loss

    state = {"model": model, "optimizer": optimizer, "batches": batches}
    with surefoot.Run(folder, keep=3) as run:
        _, done = run.resume(state)
        print(f"Starting after step {done}")
        for step in range(done + 1, int(steps) + 1):
            loss = train_step(*next(batches))
            stop = run.stop_requested
            if stop or step % 100 == 0 or step == int(steps):
                run.save(step, state, metrics={"loss": loss})
            if stop:
                return

    guesses = model(images[1400:], training=False).numpy().argmax(1)
    print(f"Accuracy: {(guesses == labels[1400:]).mean():.1%}")


if __name__ == "__main__":
    train(*sys.argv[1:])
