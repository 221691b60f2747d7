"""Runs the Ray Train example on a cluster of its own, and kills a worker after the first save."""

import contextlib
import runpy
import sys
import threading
import time
from pathlib import Path

import psutil
import ray

folder, scratch, steps = sys.argv[1:]
assert [name for name, link in psutil.net_if_stats().items() if link.isup] == ["lo"]


def descendants():
    return psutil.Process().children(recursive=True)


def kill_a_worker():
    while not list(Path(folder).glob("*.index")):
        time.sleep(0.01)
    for process in descendants():
        with contextlib.suppress(psutil.NoSuchProcess):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                return process.kill()


try:
    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        resources={"TPU": 0},
        include_dashboard=False,
        object_store_memory=80 << 20,
        _node_ip_address="127.0.0.1",
        _temp_dir=scratch,
    )
    threading.Thread(target=kill_a_worker, daemon=True).start()
    example = str(Path(__file__).parents[3] / "examples" / "ray_train.py")
    sys.argv = [example, "--folder", folder, "--steps", steps]
    runpy.run_path(example, run_name="__main__")
finally:
    started = descendants()
    ray.shutdown()
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
