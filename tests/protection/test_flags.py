"""Flags that a script accepts and ignores."""

import pytest
from support.protected import run

ABSL = """
import os
from absl import app, flags
flags.DEFINE_string("model_dir", "out", "")
flags.DEFINE_string("data_dir", None, "")
flags.DEFINE_integer("steps", 3, "")
def main(argv):
    os.makedirs(flags.FLAGS.model_dir, exist_ok=True)
    print("trained")
app.run(main, flags_parser=lambda a: flags.FLAGS(a, known_only=True))
"""
ARGPARSE = """
import argparse, pathlib
parser = argparse.ArgumentParser()
parser.add_argument("--model_dir", default="out")
parser.add_argument("--data_dir")
parser.add_argument("--steps")
options, rest = parser.parse_known_args()
pathlib.Path(options.model_dir).mkdir(exist_ok=True)
print("trained")
"""
BOTH = """
import argparse, sys
from absl import app, flags
flags.DEFINE_string("vocabulary", None, "")
first = argparse.ArgumentParser()
first.add_argument("--model_dir")
rest = first.parse_known_args()[1]
second = argparse.ArgumentParser()
second.add_argument("--later")
app.run(lambda argv: print("trained"), [sys.argv[0], *second.parse_known_args(rest)[1]])
"""
either = pytest.mark.parametrize("text", [ABSL, ARGPARSE], ids=["absl", "argparse"])


@pytest.fixture
def train(tmp_path):
    def train(text, *arguments, options=()):
        (tmp_path / "train.py").write_text(text)
        done = run(*options, "train.py", *arguments, cwd=tmp_path)
        assert (done.returncode == 0) == (done.stdout == "trained\n")
        assert "Traceback" not in done.stderr
        return done.returncode == 0, done.stderr

    return train


@pytest.mark.portable
@either
def test_an_ignored_path_stops_the_script(train, text, tmp_path):
    trained, said = train(text, "--train_dir=gs://bucket/run")
    assert not trained and "Did you mean --model_dir?" in said
    assert not (tmp_path / "out").exists()


@either
def test_the_value_may_be_a_word_of_its_own(train, text):
    assert not train(text, "--modle_dir", "run")[0]


@either
def test_otherwise_it_is_a_warning(train, text):
    for arguments, options, words in [
        (["--train_dir=a/b"], ["--warn-only"], "Did you mean --model_dir?"),
        (["--train_dir=a/b", "--model_dir=c"], [], "No parser has taken --train_dir"),
        (["--vocabulary=a/b"], [], "No parser has taken --vocabulary"),
        (["--stesp=5"], [], "Did you mean --steps?"),
    ]:
        trained, said = train(text, *arguments, options=options)
        assert trained and words in said


def test_a_flag_that_another_parser_takes_is_not_ignored(train):
    assert train(BOTH, "--vocabulary=a/b", "--later=c/d") == (True, "")
    assert train(ABSL, "--steps=1", "a/b", "--", "--for_another=c/d") == (True, "")


@pytest.mark.parametrize("flag", ["--split_dir", "--log_dir", "--log_d", "--model_dirs"])
def test_a_flag_that_a_later_parser_takes_stops_nothing(train, flag):
    later = """
second = argparse.ArgumentParser()
for name in ("split_dir", "log_dir", "model_dirs"):
    second.add_argument(f"--{name}")
second.parse_args(rest)
pathlib.Path("""
    assert train(ARGPARSE.replace("\npathlib.Path(", later), flag, "data/train")[0]


def test_a_default_that_cannot_be_compared(train):
    array = '"--steps", default=__import__("numpy").ones(2)'
    assert train(ARGPARSE.replace('"--steps"', array), "word") == (True, "")
