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
GUIDE = sorted(page.name for page in ROOT.glob("docs/guide/*.md"))
# The Python on these pages needs the page's other steps, so a test of the whole page runs it.
FOLLOWED = {"publish-a-model.md", "spot-machines.md"}
# What would wait for ever or for an answer, or lies outside the test's folder.
STAND_INS = {
    'name="accuracy")': 'name="accuracy", timeout=0)',
    "--mode min": "--mode min --yes",
    '"/content/': '"content/',
    " /runs/": " runs/",
    "from google.colab import drive": "from unittest import mock\ndrive = mock.Mock()",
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


@pytest.mark.parametrize("page", sorted({p for p in PAGES if blocks(p, "python")} - FOLLOWED))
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
def test_surefoots_commands_run(page, tmp_path, monkeypatch, capsys, s3):  # noqa: F811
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
    if page == "own-loop.md":  # Its first example is a whole script, which resumes.
        for done in (0, 1000):
            exec(blocks(page, "python")[0], {})
            assert capsys.readouterr().out == f"Steps already done: {done}\n"
    Path("package").mkdir()
    for script in ("train.py", "package/train.py"):
        Path(script).write_text(TRAIN)
    printed = ""
    for command in filter(is_surefoots, commands(page)):
        words = ["bash", "-c", SHELL + runnable(command)]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
        is_damaged = "runs/gpt" in command
        assert done.returncode == is_damaged, f"{command}\n{done.stdout}{done.stderr}"
        assert not is_damaged or "damaged" in done.stdout
        if page in GUIDE and "surefoot run " in command:
            assert "surefoot: protected" in done.stderr, command
        printed += done.stdout.replace(str(tmp_path), "")
    if page == "recover-after-a-crash.md":
        for line in blocks(page, "text")[0].splitlines():
            assert re.sub(r"\d+", "N", line) in re.sub(r"\d+", "N", printed)
    if page == "publish-a-model.md":
        exec("\n".join(blocks(page, "python")), {})


def test_the_colab_cells_bring_a_save_back_on_a_new_machine(launch, tmp_path):
    first, last = map(runnable, blocks("spot-machines.md", "python"))
    machines = [
        "os.makedirs('content/out', exist_ok=True)\ntorch.save([7], 'content/out/last.pt')",
        "assert torch.load('content/out/last.pt') == [7]",
    ]
    (tmp_path / "content/drive/MyDrive").mkdir(parents=True)
    for training in machines:
        start = f"import os, torch\nos.chdir({str(tmp_path)!r})"
        (tmp_path / "notebook.py").write_text("\n".join([start, first, training, last]))
        launch([[tmp_path / "notebook.py"]])
        shutil.rmtree(tmp_path / "content/out")


@pytest.mark.parametrize("page", GUIDE)
def test_a_guide_starts_with_something_to_copy_and_has_no_command_that_is_not_run(page):
    assert re.search(r"(?m)^```(sh|python)$", PAGES[page].partition("\n## ")[0])
    # tests/test_spot_machines.py runs the whole batch script, which has the line with `scontrol`.
    assert [each for each in commands(page) if not (is_surefoots(each) or "scontrol" in each)] == []


def prose(path):
    return re.sub(r"(?ms)^```.*?^```", "", path.read_text("utf-8"))


def anchors(path):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose(path))
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def test_every_link_and_anchor_resolves():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_links_to_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert pages <= set(re.findall(r"\]\(([^)#]+)", PAGES["README.md"]))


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
