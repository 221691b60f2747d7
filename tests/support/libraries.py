"""Checkpoints written by real, tiny runs of other libraries. Each returns its folder.

The libraries are imported only when a maker is called. Use `made_by` to run each once a session.
"""

import functools
import shutil
import tempfile
from pathlib import Path

from surefoot import DamagedError
from surefoot.catalog.scan import Catalog
from surefoot.storage import open_store

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijk"]
TEMPLATE = "{% for message in messages %}{{ message['content'] + '}}' }}{% endfor %}"


def tiny_model():
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": len(WORDS), "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(**sizes, bos_token_id=2, eos_token_id=3)
    return transformers.GPT2LMHeadModel(config)


def with_adapter(model, name="default"):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(model, config, adapter_name=name)


def trainer_run(folder, model=None, **arguments):
    """`checkpoint-2` and `checkpoint-4`, with the final model and its state beside them."""
    import torch
    import transformers

    tokenizer = transformers.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS)})
    tokenizer.chat_template = TEMPLATE
    settings = {"max_steps": 4, "save_steps": 2, "report_to": [], "disable_tqdm": True}
    trainer = transformers.Trainer(
        tiny_model() if model is None else model,
        transformers.TrainingArguments(str(folder), use_cpu=True, **settings | arguments),
        data_collator=transformers.default_data_collator,
        train_dataset=[{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8,
        processing_class=tokenizer,
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    return folder


def peft_run(folder):
    return trainer_run(folder, with_adapter(tiny_model()))


def model_only_run(folder):
    return trainer_run(folder, save_only_model=True)


def sharded_model(folder):
    tiny_model().save_pretrained(folder, max_shard_size=2000)
    return folder


def trained():
    import torch

    torch.manual_seed(0)
    model = torch.nn.Linear(4, 64)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    return model, optimizer


def accelerate_run(folder):
    """`checkpoints/checkpoint_0`, with safetensors, and `checkpoint_1` there, with a pickle."""
    import accelerate
    import torch

    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    project = accelerate.utils.ProjectConfiguration(str(folder), automatic_checkpoint_naming=True)
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    model, optimizer = trained()
    accelerator.prepare(model, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1))
    accelerator.register_for_checkpointing(torch.nn.Linear(2, 2))
    accelerator.save_state()
    accelerator.save_state(safe_serialization=False)
    return folder


def lightning_run(folder):
    """`epoch=0-step=2.ckpt` and `epoch=1-step=4.ckpt`."""
    import lightning
    import torch

    class Module(lightning.LightningModule):
        def __init__(self, rate=0.1):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(4, 64)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), self.hparams.rate)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(2, 4)))
    return folder


def dcp_run(folder):
    """`step-2` and `step-4`, with two shards each."""
    import torch.distributed.checkpoint as dcp

    model, optimizer = trained()
    for step in (2, 4):
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
        writer = dcp.FileSystemWriter(folder / f"step-{step}", thread_count=2)
        dcp.save(state, storage_writer=writer, no_dist=True)
    return folder


def orbax_run(folder, **handler):
    """`2` and `4`, from a CheckpointManager. One array is too large to be kept within a node."""
    import jax.numpy as jnp
    import orbax.checkpoint as ocp

    handlers = {
        "state": ocp.PyTreeCheckpointHandler(**handler),
        "notes": ocp.JsonCheckpointHandler(),
    }
    with ocp.CheckpointManager(folder, item_handlers=handlers) as manager:
        for step in (2, 4):
            state = {"w": jnp.sin(jnp.arange(5000.0)), "layer": {"b": jnp.ones(3)}, "step": step}
            items = {"state": ocp.args.PyTreeSave(state), "notes": ocp.args.JsonSave({"a": 1})}
            manager.save(step, args=ocp.args.Composite(**items))
    return folder


def keras_run(folder):
    """`model.keras`, `model.weights.h5` and `legacy.h5`."""
    import keras

    folder.mkdir(exist_ok=True)
    model = keras.Sequential([keras.Input([4]), keras.layers.Dense(64)])
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    model.save(folder / "legacy.h5")
    return folder


@functools.cache
def _made(maker):
    scratch = tempfile.TemporaryDirectory()  # It is removed at exit, since the cache holds it.
    return scratch, maker(Path(scratch.name) / "run")


def made_by(maker, folder):
    """Copies what `maker` wrote into `folder`. It runs only once in a process."""
    return shutil.copytree(_made(maker)[1], folder, dirs_exist_ok=True)


def checked(folder):
    """Other libraries' checkpoints in a folder, by name, with their headers read."""
    catalog = Catalog(open_store(folder))
    return {entry.prefix: entry for entry in catalog.others(catalog.scan())}


def problem(folder):
    """The first damage that verifying those finds, or nothing."""
    try:
        for entry in checked(folder).values():
            entry.reference.open().verify()
    except DamagedError as error:
        return str(error)
    return ""


def assert_cuts_are_caught(folder, but=None):
    assert checked(folder) and not problem(folder)
    for path in folder.rglob("*"):
        if path.is_file() and path.name != but:
            data = path.read_bytes()
            for size in (0, len(data) // 2, len(data) - 2):
                path.write_bytes(data[:size])
                assert path.name in problem(folder), (path, size)
            path.write_bytes(data)
