"""Runs Python examples beside what their reader already has: `python manual.py FILE...`."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

import surefoot


def pytorch_training():
    model = torch.nn.ModuleDict({"fc": torch.nn.Linear(2, 2)})
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model.fc(torch.ones(2)).sum().backward()
    optimizer.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


def earlier_saves(state):
    """The files that the examples name, in the working folder."""
    for folder in ("runs/digits", "runs/pretraining"):
        with surefoot.Run(folder) as run:
            run.save(500, state, metrics={"loss": 1.0})
    saved = {name: each.state_dict() for name, each in state.items()}
    folder = Path("old/checkpoint-500")
    folder.mkdir(parents=True)
    for name in ("last.pt", "old/last.pt"):
        torch.save(saved | {"step": 500}, name)
    lightning = {"optimizer_states": [saved["optimizer"]], "lr_schedulers": [saved["scheduler"]]}
    torch.save(lightning | {"state_dict": saved["model"], "global_step": 500}, "old/last.ckpt")
    safetensors.torch.save_file(saved["model"], folder / "model.safetensors")
    for name in ("optimizer", "scheduler"):
        torch.save(saved[name], folder / f"{name}.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 500}')


def _names_for(code):
    state = pytorch_training()
    earlier_saves(state)
    safetensors.torch.save_file(state["model"].state_dict(), "model.safetensors")
    names = {"surefoot": surefoot, "torch": torch, "safetensors": safetensors, **state}
    names |= {"state": state, "run": surefoot.Run("runs/own"), "done": 0, "steps": 1000}
    names |= {"train_step": lambda *_: 0.5, "evaluate": lambda _: 0.9}
    names["loader"] = torch.utils.data.DataLoader(torch.ones(60, 2))
    names["data"] = surefoot.Resumable(names["loader"])
    if 'load("runs/a"' in code:  # The script at the top of its page has made this folder.
        shutil.copytree("runs/digits", "runs/a")
    names["pairs"] = [(np.zeros((28, 28), np.float32), label) for label in range(600)]
    if "distributed=True" in code:
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    if "tf." in code:
        import tensorflow as tf

        names["tf"] = tf
        if "tf.train.Checkpoint" in code:
            names["state"] = {"w": tf.Variable(1.0)}
            names["checkpoint"] = names["run"].save(1, names["state"]).result()
    if "old/orbax" in code:
        names["train_state"] = _saved_by_orbax("old/orbax")
    if "keras" in code:
        names |= {"model": _keras_model(), "x": np.ones((4, 2)), "y": np.ones((4, 1))}
    if "keras" in code or "read_examples" in code:  # These begin a run of their own.
        os.rename("runs/digits", "runs/other")
    return names


def _saved_by_orbax(folder):
    import orbax.checkpoint as ocp

    tree = {"params": {"kernel": np.ones((2, 2), np.float32)}}
    ocp.PyTreeCheckpointer().save(os.path.abspath(folder), tree)
    return tree


def _keras_model():
    import keras

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    return model


if __name__ == "__main__":
    for file in map(Path, sys.argv[1:]):
        os.chdir(file.parent)
        code = file.read_text()
        given = _names_for(code)
        saved = surefoot.checkpoints("runs/digits")
        prefix = saved[-1].path if saved else ""
        with given["run"]:
            exec(
                compile(code.replace("runs/digits/ckpt.0007.k3f9x2-3500", prefix), file, "exec"),
                given,
            )
