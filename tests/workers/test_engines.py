"""The real engines, on loopback. The programs that the workers run hold most of the assertions."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from support.compatibility import zip_exactly
from support.forking import having_imported
from support.runs import python, steps_in
from support.workers import side_by_side

import surefoot

PROGRAMS = Path(__file__).parent / "programs"

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface"),
    pytest.mark.timeout(600),
]


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def test_four_torchrun_workers_save_and_two_resume(tmp_path):
    import torch

    modules = ["pytest", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor"]
    with having_imported(*modules, GLOO_SOCKET_IFNAME="lo") as launch:
        for size, action in ((4, "save"), (2, "resume")):
            torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", size]
            torchrun += ["--master-addr", "127.0.0.1", "--master-port", *free_ports(1)]
            if action == "save":  # Quicker, but a forked worker may not end with `os._exit`.
                torchrun += ["--start-method", "fork", "--run-path"]
            output = launch([[*torchrun, PROGRAMS / "torch_worker.py", tmp_path, action]])
    assert "2 workers start after step 5" in output
    assert steps_in(tmp_path / "example") == [5, 10]

    for name in ("fsdp", "hybrid", "tensor-parallel", "ddp"):
        weights, moments = torch.load(tmp_path / f"{name}.0.pt")[0]
        whole = surefoot.load(tmp_path / name)
        np.testing.assert_equal(dict(whole["model"]), {k: v.numpy() for k, v in weights.items()})
        np.testing.assert_equal(
            whole["optimizer"]["state"][0]["exp_avg"], moments[0]["exp_avg"].numpy()
        )
        assert len(list((tmp_path / name).glob("*.data-*-of-00004"))) == 4


def test_two_jax_processes_save_and_resume_with_other_shardings(tmp_path):
    with having_imported("optax", "keras", JAX_PLATFORMS="cpu", KERAS_BACKEND="jax") as launch:
        for action in ("save", "resume"):
            program = [PROGRAMS / "jax_worker.py", tmp_path, action, *free_ports(1)]
            launch([[*program, rank] for rank in (0, 1)])
    assert steps_in(tmp_path / "fit") == [1, 2, 3]
    table = 3 * np.arange(96, dtype=np.float32).reshape(8, 12)
    whole = surefoot.load(tmp_path)
    np.testing.assert_equal(whole["weights"], [table] * 5)
    assert whole["position"] == [3, 4]

    import tensorflow as tf

    stock = tf.train.load_checkpoint(str(tmp_path))
    np.testing.assert_equal([stock.get_tensor(f"weights/{n}") for n in range(5)], [table] * 5)


def test_two_tensorflow_workers_save_and_resume(tmp_path):
    with having_imported("tf_keras") as launch:
        for action in ("save", "resume"):
            cluster = {role: [] for role in ("chief", "worker")}
            for addresses, port in zip_exactly(cluster.values(), free_ports(2)):
                addresses.append(f"127.0.0.1:{port}")
            tasks = [{"cluster": cluster, "task": {"type": role, "index": 0}} for role in cluster]
            environments = [{"TF_CONFIG": json.dumps(task)} for task in tasks]
            launch([[PROGRAMS / "tensorflow_worker.py", tmp_path, action]] * 2, environments)
    assert steps_in(tmp_path / "fit") == [4, 8]
    sizes = [file.stat().st_size for file in (tmp_path / "loop").glob("*.data-*")]
    assert len(sizes) == 2 and min(sizes) > 0.8 * max(sizes)


def test_the_ray_train_example_survives_a_killed_worker(tmp_path):
    isolated = ["unshare", "-n" if os.geteuid() == 0 else "-rn", "sh", "-c"]
    isolated += ['ip link set lo up && exec "$@"', "-"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        reason = "Ray is run only in a network namespace, which needs `unshare` and `ip`"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    # Without this file Ray asks the clouds' metadata services where it is, usage statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    environment = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or it swaps 127.0.0.1 for a routed address.
        "GLOO_SOCKET_IFNAME": "lo",
        "RAY_worker_niceness": "0",  # Or its workers starve beside the other suites.
    }
    with tempfile.TemporaryDirectory() as scratch:  # Short, since it is to hold Unix sockets.
        driver = [sys.executable, PROGRAMS / "ray_driver.py", tmp_path / "run", scratch, 500]
        ((status, output),) = side_by_side([isolated + driver], [environment])
    assert status == 0, output
    last = surefoot.checkpoints(tmp_path / "run")[-1]
    assert last.step == 500 and 100 <= last.metrics["resumed_at"] < 500, output
    assert last.load()["seen"] == [500 * 64] * 2
    np.testing.assert_equal(dict(last.load()["model"]), unbroken_ray_example(500))


def unbroken_ray_example(steps):
    """Its two workers' arithmetic in one process, which saves starting Ray again."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 128), nn.Tanh(), nn.Linear(128, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    generators = [torch.Generator().manual_seed(rank) for rank in range(2)]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in Ray's workers, so that sums are taken in the same order
    for _ in range(steps):
        optimizer.zero_grad()
        for inputs in (torch.randn(64, 8, generator=each) for each in generators):
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            (loss / 2).backward()
        optimizer.step()
    torch.set_num_threads(threads)
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def test_gloo_without_an_interface_names_its_variable(tmp_path):
    code = """
        import sys, torch.distributed as ranks, surefoot
        from torch.testing._internal.distributed import fake_pg  # It stands in for NCCL.
        ranks.init_process_group("fake", rank=0, world_size=2, store=ranks.HashStore())
        try:
            surefoot.Run(sys.argv[1], distributed=True)
        except surefoot.SurefootError as error:
            print(isinstance(error, RuntimeError), error)
    """
    done = python(code, tmp_path, env=os.environ | {"GLOO_SOCKET_IFNAME": "absent0"})
    assert done.stdout.startswith("True") and "Set GLOO_SOCKET_IFNAME" in done.stdout, done.stderr
