"""An ordinary Trainer script, which knows nothing of Surefoot. Kill it, and run it again.

    surefoot run examples/trainer.py [FOLDER] [STEPS]

It teaches a tiny GPT-2 to count, and downloads nothing. However often it is killed, it ends with
the same weights. With plain Python, a kill during a save leaves a folder that stops the next run.
"""

import os
import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

folder = sys.argv[1] if sys.argv[1:] else "runs/trainer"
steps = int(sys.argv[2]) if sys.argv[2:] else 2000

torch.manual_seed(0)
config = GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2, n_positions=8)
model = GPT2LMHeadModel(config)
rows = [torch.arange(start, start + 8) % 100 for start in range(100)]
arguments = TrainingArguments(
    folder,
    max_steps=steps,
    learning_rate=0.003,
    save_steps=10,
    save_total_limit=1,
    report_to=[],
    use_cpu=True,
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": r, "labels": r} for r in rows])

last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
print(f"Resuming from {last}" if last else "Starting from scratch", flush=True)
trainer.train(resume_from_checkpoint=last)
trainer.save_model()
print("Sum of the weights:", sum(p.double().abs().sum().item() for p in model.parameters()))
