"""Trains a Flax model on handwritten digits. Stop it, run it again, and it ends just the same.

Usage: digits_jax.py [FOLDER] [STEPS]
"""

import functools
import sys
from typing import Any

import jax
import optax
from flax import linen as nn
from sklearn.datasets import load_digits

import surefoot


class Network(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        x = nn.relu(nn.BatchNorm(not training, momentum=0.9)(nn.Dense(256)(x)))
        return nn.Dense(10)(nn.Dropout(0.3, deterministic=not training)(x))


def train(folder: str = "runs/digits-jax", steps: str = "5000") -> None:
    images, labels = map(jax.numpy.asarray, load_digits(return_X_y=True))
    model = Network()
    optimizer = optax.adam(optax.exponential_decay(3e-3, 1000, 0.5))

    @functools.partial(jax.jit, donate_argnums=0)
    def train_step(state: dict[str, Any]) -> tuple[dict[str, Any], jax.Array]:
        key, picking, dropping = jax.random.split(state["key"], 3)
        batch = jax.random.randint(picking, (64,), 0, 1400)

        def loss_of(params: Any) -> tuple[jax.Array, Any]:
            variables = {**state["model"], "params": params}
            logits, statistics = model.apply(
                variables, images[batch], True, rngs={"dropout": dropping}, mutable="batch_stats"
            )
            losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels[batch])
            return losses.mean(), statistics

        params = state["model"]["params"]
        (loss, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, state["optimizer"])
        variables = {**statistics, "params": optax.apply_updates(params, updates)}
        return {"model": variables, "optimizer": moments, "key": key}, loss

    variables = jax.jit(model.init, static_argnums=2)(jax.random.key(0), images[:1], False)
    moments = optimizer.init(variables["params"])
    state = {"model": variables, "optimizer": moments, "key": jax.random.key(1)}
    with surefoot.Run(folder, keep=3) as run:
        state, done = run.resume(state)  # JAX's arrays cannot be filled, so take what it returns.
        print(f"Starting after step {done}")
        for step in range(done + 1, int(steps) + 1):
            state, loss = train_step(state)
            stop = run.stop_requested
            if stop or step % 100 == 0 or step == int(steps):
                run.save(step, state, metrics={"loss": loss})
            if stop:
                return

    guesses = model.apply(state["model"], images[1400:], False).argmax(1)
    print(f"Accuracy: {(guesses == labels[1400:]).mean():.1%}")


if __name__ == "__main__":
    train(*sys.argv[1:])
