"""Scores every checkpoint that digits.py saves. Run it beside digits.py, in another terminal.

Usage: evaluator.py [FOLDER] [SECONDS TO WAIT FOR THE NEXT CHECKPOINT]

However slow it is, nothing is pruned before it has been read, and after a restart it goes on
where it was. A trainer with `keep=surefoot.Keep(best=1, metric="accuracy", mode="max")` would keep
the checkpoint that scores highest.
"""

import sys

from digits import load_data, make_model

import surefoot


def evaluate(folder: str = "runs/digits", timeout: str = "60") -> None:
    _, images, _, labels = load_data()
    model = make_model().eval()
    for checkpoint in surefoot.watch(folder, every=True, name="accuracy", timeout=float(timeout)):
        checkpoint.load({"model": model})
        accuracy = (model(images).argmax(dim=1) == labels).float().mean()
        checkpoint.report({"accuracy": accuracy})
        print(f"Step {checkpoint.step}: {accuracy:.1%}")


if __name__ == "__main__":
    evaluate(*sys.argv[1:])
