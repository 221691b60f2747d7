"""A training loop on TensorFlow's own manager."""

import tensorflow as tf


def train(folder, steps, keep=2):
    weights = tf.Variable(0.0)
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=weights), str(folder), keep)
    manager.restore_or_initialize()
    for _ in range(steps):
        weights.assign_add(1)
        manager.save()
    return float(weights)
