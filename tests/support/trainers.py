"""Runs a test's code beside a tiny Trainer: `python trainers.py FOLDER CODE`."""

import gc
import os
import shutil
import signal
import sys
import threading
from pathlib import Path

import peft
import torch
import transformers as hf
from transformers import GPT2LMHeadModel, Trainer

import surefoot.catalog.scan
from surefoot.protection import mirror  # noqa: F401
from surefoot.protection.hooks import listing


def model(seed=0, lora=False):
    torch.manual_seed(seed)
    config = hf.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=8)
    made = GPT2LMHeadModel(config)
    options = {"target_modules": ["c_attn"], "fan_in_fan_out": True, "init_lora_weights": False}
    return peft.get_peft_model(made, peft.LoraConfig(**options)) if lora else made


def trainer(folder="out", lora=False, die_at=None, nan_at=None, stop_at=None, **options):
    """With `die_at`, it is killed between that step's weights and its optimizer."""
    made = model(lora=lora)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
    optimizer = torch.optim.AdamW(made.parameters(), lr=0.01)
    defaults = {"max_steps": 8, "save_steps": 2, "save_total_limit": 2, "disable_tqdm": True}
    arguments = hf.TrainingArguments(folder, report_to=[], use_cpu=True, **defaults | options)
    result = Trainer(
        made, arguments, train_dataset=rows, eval_dataset=rows[:8], optimizers=(optimizer, None)
    )
    optimizer.register_state_dict_pre_hook(
        lambda _: die() if result.state.global_step == die_at else None
    )

    class Events(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop_at
            if state.global_step == nan_at:
                next(p for p in made.parameters() if p.requires_grad).data.fill_(torch.nan)

    result.add_callback(Events)
    return result


def train(folder="out", resume=None, **options):
    (made := trainer(folder, **options)).train(resume_from_checkpoint=resume)
    return weights(made.model)


def weights(module):
    return sum(parameter.double().abs().sum().item() for parameter in module.parameters())


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def copy_at_every_instant(folder, work):
    """Makes `instants/N` for each state of the folder that a kill during `work` could leave."""
    seen, is_watching = [], [True]

    def look(event, _):
        is_change = event in ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")
        if is_change and is_watching and threading.current_thread() is threading.main_thread():
            is_watching.clear()
            with listing.Unfiltered():
                state = {(p, p.is_file() and p.stat().st_size) for p in Path(folder).rglob("*")}
                if [state] != seen[-1:]:
                    seen.append(state)
                    shutil.copytree(folder, f"instants/{len(seen):03}", copy_function=_copy)
            is_watching.append(True)

    sys.addaudithook(look)
    work()
    is_watching.clear()


def _copy(source, target):
    """Unlike `shutil`'s, this is none of protection's business."""
    descriptor = os.open(target, os.O_WRONLY | os.O_CREAT)
    data = Path(source).read_bytes()
    if ".surefoot-claim" in source:  # The copy stands for a process that has died.
        data = data.replace(b'"started": ', b'"started": -')
    os.write(descriptor, data)
    os.close(descriptor)
    shutil.copystat(source, target)


if __name__ != "__main__":
    gc.freeze()  # Or each forked child would copy every page that the collector looks at.
else:
    os.chdir(sys.argv[1])
    if "PLAIN" not in os.environ:
        surefoot.protect()
    exec(sys.argv[2])
    sys.stdout.flush()
    os._exit(0)  # Taking these libraries down costs more than the training did.
