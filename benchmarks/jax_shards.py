"""A blocking save of one JAX array, whole and sharded: python -m benchmarks.jax_shards

The eight devices are one host's processor. The layouts take turns, and the times are medians.
"""

import argparse
import logging
import os
import statistics
import tempfile
import time

import numpy as np

import surefoot


def layouts():
    os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=8", JAX_PLATFORMS="cpu")
    import jax
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    found = {"unsharded": None}
    for axes in (AxisType.Explicit, AxisType.Auto):
        mesh = jax.make_mesh((8,), ("x",), axis_types=(axes,))
        for name, spec in [("rows", ("x",)), ("columns", (None, "x"))]:
            found[f"{axes.name} {name}"] = NamedSharding(mesh, PartitionSpec(*spec))
    return jax, found


def main():
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--mebibytes", type=int, nargs="+", default=[32, 128, 512])
    options.add_argument("--rounds", type=int, default=9)
    arguments = options.parse_args()
    logging.disable()
    jax, shardings = layouts()
    for size in arguments.mebibytes:
        values = np.random.default_rng(0).random((size * 64, 4096), np.float32)
        times = {name: [] for name in shardings}
        scratch = tempfile.TemporaryDirectory()
        with scratch as folder, surefoot.Run(folder, keep=1, background=False) as run:
            for step in range(arguments.rounds):
                for name, sharding in shardings.items():
                    array = jax.device_put(values, sharding).block_until_ready()
                    began = time.perf_counter()
                    run.save(step, {"w": array})
                    times[name].append(time.perf_counter() - began)
        medians = {name: statistics.median(each) for name, each in times.items()}
        ratios = ", ".join(f"{n} {t / medians['unsharded']:.2f}" for n, t in medians.items())
        print(f"{size} MiB: unsharded {medians['unsharded'] * 1e3:.0f} ms; as ratios: {ratios}")


if __name__ == "__main__":
    main()
