"""Runs a test's code beside a tiny Lightning module: `python lightnings.py FOLDER CODE`."""

import gc
import os
import signal
import sys
import types

import lightning.pytorch as lightning
import torch
import torch._dynamo  # Or each child would import it.
from lightning.pytorch.callbacks import ModelCheckpoint  # noqa: F401

import surefoot.catalog.scan

sys.modules["tensorboard.compat.notf"] = types.ModuleType("notf")  # Or it imports TensorFlow.


class Model(lightning.LightningModule):
    """Its process gets `number` in batch `notice_at`, counted from 1 over all epochs."""

    def __init__(self, notice_at=None, number=signal.SIGTERM, notice_in_validation=False):
        super().__init__()
        self.w = torch.nn.Parameter(torch.ones(8))
        self.notice_at, self.number, self.in_validation = notice_at, number, notice_in_validation
        self.batches = []

    def training_step(self, batch, index):
        self.batches.append(self.current_epoch * self.trainer.num_training_batches + index + 1)
        if not self.in_validation:
            self.give_notice()
        return (self.w * (index + 1) - self.current_epoch).square().mean()

    def validation_step(self, batch, index):
        if self.in_validation and index == 0:
            self.give_notice()
        self.log("loss", abs(self.global_step - 4.0))

    def give_notice(self):
        is_last_rank = self.global_rank == self.trainer.world_size - 1
        if self.batches[-1:] == [self.notice_at] and is_last_rank:
            os.kill(os.getpid(), self.number)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def fit(model=None, validates=False, **options):
    """The numbers of the batches that it trained on, and the weights at the end."""
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(**quiet, num_sanity_val_steps=0, **options)
    data = torch.utils.data.DataLoader(torch.ones(4 * options.get("devices", 1), 1))
    trainer.fit(model := model or Model(), data, data if validates else None)
    return model.batches, model.w.double().sum().item()


if __name__ != "__main__":
    gc.freeze()  # Or each forked child would copy every page that the collector looks at.
else:
    os.chdir(sys.argv[1])
    if "PLAIN" not in os.environ:
        surefoot.protect()
    exec(sys.argv[2])
    sys.stdout.flush()
    os._exit(0)  # Taking these libraries down costs more than the training did.
