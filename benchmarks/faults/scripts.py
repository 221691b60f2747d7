"""Ordinary training scripts, which know nothing of Surefoot. Each resumes in its library's way.

Each saves after every step, and returns its model. It calls `tell("resumed", step)` once, and
`tell("saving", step)` and `tell("saved", step)` around each save.
"""

import os

import torch

STEPS = 3


def _network():
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Linear(8, 2048), torch.nn.Dropout(), torch.nn.Linear(2048, 1)
    )


def trainer(folder, tell):
    import transformers
    from transformers.trainer_utils import get_last_checkpoint

    class Telling(transformers.TrainerCallback):
        def on_train_begin(self, _arguments, state, _control, **_):
            tell("resumed", state.global_step)

        def on_step_end(self, _arguments, state, _control, **_):
            tell("saving", state.global_step)

        def on_save(self, _arguments, state, _control, **_):
            tell("saved", state.global_step)

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 8}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (64, 8))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=1,
        save_total_limit=1,
        learning_rate=0.01,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    runner = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Telling()])
    last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
    if last and last.endswith(f"-{STEPS}"):  # Trainer would take a step too many.
        tell("resumed", STEPS)
        return transformers.GPT2LMHeadModel.from_pretrained(last)
    runner.train(resume_from_checkpoint=last)
    return model


def lightning(folder, tell, save_last=True):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = _network()

        def training_step(self, batch, _):
            torch.manual_seed(self.global_step)  # Lightning saves no random state.
            return self.network(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

        def on_load_checkpoint(self, checkpoint):
            tell("resumed", checkpoint["global_step"])

    class Telling(lightning.pytorch.callbacks.ModelCheckpoint):
        def on_train_epoch_end(self, runner, model):
            tell("saving", runner.global_step)
            super().on_train_epoch_end(runner, model)
            tell("saved", runner.global_step)

    runner = lightning.Trainer(
        max_epochs=STEPS,
        callbacks=[Telling(folder, save_last=save_last)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        accelerator="cpu",
    )
    runner.fit(model := Model(), torch.utils.data.DataLoader(torch.ones(1, 8)), ckpt_path="last")
    return model


def lightning_with_a_link(folder, tell):
    return lightning(folder, tell, save_last="link")


def accelerate(folder, tell, numbered=False):
    import accelerate

    project = accelerate.utils.ProjectConfiguration(
        folder, automatic_checkpoint_naming=numbered, total_limit=1
    )
    accelerator = accelerate.Accelerator(project_config=project, cpu=True)
    model = _network()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    model, optimizer, _ = accelerator.prepare(model, optimizer, schedule)
    state = os.path.join(folder, "checkpoints" if numbered else "state")
    if os.path.isdir(state) and os.listdir(state):
        accelerator.load_state(None if numbered else state)
    project.iteration = schedule.last_epoch
    tell("resumed", schedule.last_epoch)
    for step in range(schedule.last_epoch + 1, STEPS + 1):
        optimizer.zero_grad()
        accelerator.backward(model(torch.randn(4, 8)).square().mean())
        optimizer.step()
        schedule.step()
        tell("saving", step)
        accelerator.save_state(state)
        tell("saved", step)
    return model


def accelerate_with_numbers(folder, tell):
    return accelerate(folder, tell, numbered=True)


SCRIPTS = {  # Each with the module that it imports.
    "trainer": (trainer, "transformers.trainer"),
    "lightning": (lightning, "lightning"),
    "lightning-link": (lightning_with_a_link, "lightning"),
    "accelerate": (accelerate, "accelerate"),
    "accelerate-numbered": (accelerate_with_numbers, "accelerate"),
}
