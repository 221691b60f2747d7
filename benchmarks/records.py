"""Reads the same files with Surefoot and with tf.data, in turns, and prints ratios of medians.

The files are cached and uncompressed, and both read them in batches of 256. A record has a label, a
weight and one bulk feature. tf.data runs `TFRecordDataset`, `batch` and `parse_example` with
default options, and hands over NumPy. It parses on every core, in C++, and Surefoot on one. Older
releases of protobuf hand over long lists of integers more slowly.

PYTHONPATH=src python benchmarks/records.py [--rounds 7] [--megabytes 100]
"""

import argparse
import statistics
import tempfile
import time
from collections import deque
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import tensorflow as tf

import surefoot

BATCH = 256
MOST_RECORDS = 50_000
SIZES = {"100 B": 100, "3 kB": 3_000, "100 kB": 100_000}
TF_TYPES = {"bytes": tf.string, "float32": tf.float32, "int64": tf.int64}


def bulk(kind, size, random):
    """A feature of about `size` bytes, and its shape."""
    if kind == "bytes":
        return random.bytes(size), ()
    if kind == "float32":
        return random.random(size // 4, np.float32), (size // 4,)
    tokens = random.integers(0, 30_000, int(size / 2.45))
    return tokens, tokens.shape


def write(path, kind, size, count):
    """Returns the features: the bulk, a label and a weight."""
    random = np.random.default_rng(0)
    distinct = min(count, 500)
    with surefoot.RecordWriter(path) as writer:
        for n in range(distinct):
            data, shape = bulk(kind, size - 56, random)
            writer.write({"data": data, "label": n, "weight": n / 7})
    path.write_bytes(path.read_bytes() * (count // distinct))
    return {"data": (kind, shape), "label": ("int64", ()), "weight": ("float32", ())}


def tf_raw(path):
    return tf.data.TFRecordDataset(str(path)).batch(BATCH)


def tf_parsed(path, features):
    spec = {k: tf.io.FixedLenFeature(shape, TF_TYPES[t]) for k, (t, shape) in features.items()}
    return tf_raw(path).map(lambda batch: tf.io.parse_example(batch, spec))


def seconds(make, items):
    """Stops the clock at the last item: tf.data can take as long again to wind down."""
    start = time.perf_counter()
    iterator = make()
    deque(islice(iterator, items), maxlen=0)
    elapsed = time.perf_counter() - start
    assert next(iterator, None) is None
    return elapsed


def compare(label, ours, dataset, rounds):
    """Both sides hand Python their data as bytes or NumPy. Counting the items warms them up."""
    sides = [(make, sum(1 for _ in make())) for make in (ours, dataset.as_numpy_iterator)]
    times = [[seconds(*side) for side in sides] for _ in range(rounds)]
    own, peer = map(statistics.median, zip(*times))
    print(f"| {label} | {own * 1e3:.0f} ms | {peer * 1e3:.0f} ms | {peer / own:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    print("| Case | Surefoot | tf.data | Times as fast |\n|---|---|---|---|")
    for name, size in SIZES.items():
        count = min(MOST_RECORDS, options.megabytes * 10**6 // size)
        for kind in TF_TYPES:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "data.tfrecord")
                features = write(path, kind, size, count)
                if kind == "bytes":
                    ours = partial(surefoot.read_records, path)
                    compare(f"{name} raw", ours, tf_raw(path), options.rounds)
                ours = partial(surefoot.read_examples, path, features, batch_size=BATCH)
                compare(f"{name} parsed, {kind}", ours, tf_parsed(path, features), options.rounds)


if __name__ == "__main__":
    main()
