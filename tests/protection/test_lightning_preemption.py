"""A Lightning `fit` is given notice, and is started again under `--resume`."""

import ast
import re
import signal
import sys
from pathlib import Path

import pytest
from support import forking

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Windows gives no notice")

PROGRAM = Path(forking.__file__).with_name("lightnings.py")
RESUME = "surefoot.protect(resume=True); "
TERMINATED = 128 + signal.SIGTERM
BEST = "validates=True, callbacks=[ModelCheckpoint(monitor='loss')]"


@pytest.fixture(scope="module")
def launch():
    with forking.having_imported("support.lightnings") as launch:
        yield launch


@pytest.fixture
def run(launch, tmp_path):
    def run(arguments, before=RESUME, ranks=1, status=0):
        commands = [[PROGRAM, tmp_path, f"{before}print('outcome', fit({arguments}))"]] * ranks
        environments = forking.two_ranks() if ranks > 1 else None
        if not status:
            return launch(commands, environments)
        with pytest.raises(AssertionError, match=f"Status {int(status)}\n") as ending:
            launch(commands, environments)
        return str(ending.value)

    return run


def outcome(output):
    return ast.literal_eval(re.search(r"outcome (.*)", output)[1])


def saved(folder):
    return sorted(path.name for path in folder.glob("lightning_logs/*/checkpoints/*"))


@pytest.mark.parametrize(
    ("notice", "options", "done"),
    [
        ("6", "max_epochs=3", 6),
        ("4", "max_epochs=3", 4),
        ("4", "max_steps=10, validates=True", 4),
        ("12", "max_epochs=3", 12),
        ("5", "max_epochs=3, accumulate_grad_batches=3", 7),
        ("6, notice_in_validation=True", "max_epochs=3, validates=True, val_check_interval=2", 6),
        ("6", "max_epochs=3, devices=2, strategy='ddp'", 6),
    ],
    ids=[
        "mid-epoch",
        "epoch",
        "max_steps",
        "last",
        "accumulating",
        "validating",
        "one rank of two",
    ],
)
def test_no_step_is_lost_or_repeated(run, tmp_path, notice, options, done):
    ranks = 2 if "ddp" in options else 1
    batches, weights = outcome(run(f"{options}, default_root_dir='unbroken'", ranks=ranks))
    said = run(f"Model({notice}), {options}", ranks=ranks, status=TERMINATED)
    assert "SIGTERM has come" in said
    said = run(options, ranks=ranks)
    assert outcome(said) == (batches[done:], weights) and "Resuming from" in said
    assert saved(tmp_path) == saved(tmp_path / "unbroken")


def test_the_save_on_notice_displaces_no_best(run, tmp_path):
    run(f"Model(6, signal.SIGUSR1), max_epochs=3, {BEST}", status=-signal.SIGUSR1)
    assert saved(tmp_path) == ["epoch=0-step=4.ckpt", "preempted.ckpt"]
    assert outcome(run(f"max_epochs=3, {BEST}"))[0][0] == 7
    assert saved(tmp_path) == ["epoch=0-step=4.ckpt", "preempted.ckpt"]


def test_resume_falls_back_past_damage_and_never_starts_over(run, tmp_path):
    options = "max_epochs=3, callbacks=[ModelCheckpoint('saved', '{step}', save_top_k=-1)]"
    run(f"Model(6), {options}", status=TERMINATED)
    (tmp_path / "saved/step=6.ckpt").write_bytes(bytes(range(1, 256)))
    assert outcome(run(options))[0][0] == 5
    for path in (tmp_path / "saved").iterdir():
        path.write_bytes(b"torn")
    assert "DamagedError" in run(options, status=1)


def test_without_the_flag_it_starts_over_and_names_the_flag(run):
    assert "--resume" not in run("max_epochs=1", before="")
    said = run("max_epochs=1", before="")
    assert outcome(said)[0] == [1, 2, 3, 4] and "--resume" in said


def test_the_scripts_own_handler_is_left_alone(run):
    own = "signal.signal(signal.SIGTERM, lambda *_: print('mine') or os._exit(7)); "
    assert "has come" not in run("Model(2), max_epochs=1", before=own, status=7)


def test_resume_says_that_a_fit_without_checkpoints_starts_afresh(run):
    assert "Starting afresh" in run("max_epochs=1, enable_checkpointing=False")
