"""The examples and commands in the README and the docs run as they are shown."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.bucket_servers import BUCKET
from support.buckets import no_real_cloud, s3, servers  # noqa: F401
from support.forking import having_imported

ROOT = Path(__file__).parent.parent
PAGES = {
    page.name: page.read_text("utf-8") for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]
}
# What would wait for ever or for an answer, or lies outside the test's folder.
STAND_INS = {
    'name="accuracy")': 'name="accuracy", timeout=0)',
    "--mode min": "--mode min --yes",
    '"/content/': '"content/',
    " /runs/": " runs/",
    "s3://my-bucket": f"s3://{BUCKET}",
    "examples/trainer.py": f"{ROOT}/examples/trainer.py runs/trainer 10",
}
SHELL = f"""set -eu
surefoot() {{ {shlex.quote(sys.executable)} -m surefoot "$@"; }}
srun() {{ "$@"; }}
TMPDIR=$PWD SCRATCH=$PWD/scratch
"""
TRAIN = "import os, numpy\nos.makedirs('out', exist_ok=True)\nnumpy.save('out/w.npy', [1])\n"


def blocks(page, *languages):
    found = re.findall(r"^```(\w*)\n(.*?)^```", PAGES[page], re.DOTALL | re.MULTILINE)
    return [text for language, text in found if language in languages]


def commands(page):
    lines = [line for text in blocks(page, "sh", "bash") for line in text.splitlines()]
    lines += [c for text in blocks(page, "console") for c in re.findall(r"(?m)^\$ (.*)", text)]
    lines += re.findall(r"`((?:sudo )?python (?:-m )?benchmarks[^`]*)`", PAGES[page])
    return [line for line in lines if not line.startswith("#")]


def is_surefoots(command):
    return command.startswith(("surefoot ", "srun surefoot "))


def runnable(text):
    for shown, used in STAND_INS.items():
        text = text.replace(shown, used)
    return text


@pytest.fixture(scope="module")
def launch():
    with having_imported("torch", "torch._dynamo", "safetensors.torch") as launch:
        yield launch


def test_no_block_is_in_a_language_that_is_passed_over():
    languages = {name for text in PAGES.values() for name in re.findall(r"(?m)^ *```(\w+)", text)}
    assert languages <= {"python", "sh", "bash", "console", "text", "json"}


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_the_python_examples_run(page, launch, tmp_path, s3):  # noqa: F811
    examples = [runnable(text) for text in blocks(page, "python")]
    if page == "keras.md":  # The second loads what the first has saved.
        examples = ["\n".join(examples)]
    files = [tmp_path / str(number) / "example.py" for number in range(len(examples))]
    for file, text in zip(files, examples):
        file.parent.mkdir()
        file.write_text(text)
    launch([[ROOT / "tests/support/manual.py", *files]], [dict(os.environ)])


@pytest.mark.parametrize("page", sorted(p for p in PAGES if any(map(is_surefoots, commands(p)))))
def test_surefoots_commands_run(page, tmp_path, monkeypatch, s3):  # noqa: F811
    from support import libraries, manual

    monkeypatch.chdir(tmp_path)
    manual.earlier_saves(manual.pytorch_training())
    os.rename("runs/pretraining", "runs/demo")
    if any("runs/gpt" in command for command in commands(page)):
        libraries.made_by(libraries.trainer_run, tmp_path / "runs/gpt")
        os.truncate(max(tmp_path.glob("runs/gpt/*/optimizer.pt")), 9000)
    if page == "publish-a-model.md":
        libraries.made_by(libraries.trainer_run, tmp_path / "runs/chat")
        libraries.tiny_model().config.save_pretrained("base")
        shutil.copytree("runs/demo", "runs/pretraining")
    Path("package").mkdir()
    for script in ("train.py", "package/train.py"):
        Path(script).write_text(TRAIN)
    for command in filter(is_surefoots, commands(page)):
        words = ["bash", "-c", SHELL + runnable(command)]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        is_damaged = "runs/gpt" in command
        assert done.returncode == is_damaged, f"{command}\n{done.stdout}{done.stderr}"
        assert not is_damaged or "damaged" in done.stdout


@pytest.mark.parametrize("page", sorted(PAGES))
def test_the_commands_that_install_test_or_measure_name_real_scripts_and_options(page):
    """They take from minutes to hours, and one of them is running this test."""
    for command in (each for each in commands(page) if not is_surefoots(each)):
        shown = command.partition(" #")[0]
        for extra in re.findall(r"\.\[(\w+)\]", shown):
            assert f"\n{extra} = [" in (ROOT / "pyproject.toml").read_text()
        for name in re.findall(r"\b(?:benchmarks|examples|scripts)[./][\w./-]+", shown):
            path = ROOT / (name if "/" in name else name.replace(".", "/"))
            choices = [path / "__main__.py", path, path.with_suffix(".py")]
            source = next(each for each in choices if each.is_file()).read_text()
            if name.startswith("benchmarks"):
                assert all(flag in source for flag in re.findall(r" --([\w-]+)", shown)), command
            elif part := re.search(r"scripts/test (\w+)", shown):
                assert f"scripts/test {part[1]}" in source
