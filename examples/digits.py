"""Trains a small PyTorch network on scikit-learn's handwritten digits.

Stop it at any moment, with Ctrl-C or `kill -9`, and run it again. It goes on from its last
checkpoint, and ends with exactly the weights of a run that was never stopped.
"""

import argparse

import torch
from rich.progress import Progress
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import surefoot

BATCH_SIZE = 64
SAVE_EVERY = 250


def load_data() -> list[torch.Tensor]:
    digits = load_digits()
    split = train_test_split(digits.data.astype("float32") / 16, digits.target, random_state=0)
    return [torch.tensor(part) for part in split]


def make_model() -> nn.Module:
    hidden = [nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Dropout(0.3)]
    return nn.Sequential(*hidden, nn.Linear(256, 10))


def train(folder: str, steps: int) -> None:
    images, test_images, labels, test_labels = load_data()

    torch.set_num_threads(1)  # a network this small gains nothing from more
    torch.manual_seed(0)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9998)

    loader = DataLoader(TensorDataset(images, labels), BATCH_SIZE, shuffle=True, drop_last=True)
    data = surefoot.Resumable(loader)

    # All that the next step depends on. The global generators drive dropout.
    state = {
        "model": model,
        "optimizer": optimizer,
        "schedule": schedule,
        "data": data,
        "rng": surefoot.RandomState(),
    }

    with surefoot.Run(folder, keep=3) as run, Progress() as progress:
        _, step = run.resume(state)
        print(f"Resumed from step {step}" if run.resumed else "Starting from scratch")
        bar = progress.add_task("Training", total=steps, completed=step)

        while step < steps:
            for inputs, targets in data:
                loss = nn.functional.cross_entropy(model(inputs), targets)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                progress.advance(bar)

                step += 1
                if step % SAVE_EVERY == 0 or step == steps:
                    run.save(step, state, metrics={"loss": loss.item()})
                if step == steps:
                    break

    model.eval()
    accuracy = (model(test_images).argmax(dim=1) == test_labels).float().mean()
    print(f"Accuracy on {len(test_labels)} unseen digits: {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="runs/digits", help="for checkpoints (%(default)s)")
    parser.add_argument("--steps", type=int, default=12_000, help="in all (%(default)s)")
    arguments = parser.parse_args()
    try:
        train(arguments.folder, arguments.steps)
    except KeyboardInterrupt:
        parser.exit(130, "Stopped. Run this again to resume.\n")
