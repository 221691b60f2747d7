"""TensorBoard's projector keeps the checkpoint that it shows open, for good."""

import contextlib
import json
import re
import subprocess
import sys
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import surefoot

pytestmark = [pytest.mark.portable, pytest.mark.current]


@contextlib.contextmanager
def projector(folder, log):
    """Yields a function that asks a real server what the projector's tab would."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", folder, "--load_fast=false"]
    command += ["--host", "127.0.0.1", "--port", "0"]
    browser = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(route, **query):
        while True:
            assert board.poll() is None, log.read_text()
            if address := re.search(r"http://127\.0\.0\.1:\d+/", log.read_text()):
                url = f"{address[0]}data/plugin/projector/{route}?run=.&"
                url += urllib.parse.urlencode(query)
                # It answers with an error until it has looked through the folder.
                with contextlib.suppress(urllib.error.HTTPError), browser.open(url) as reply:
                    return reply.read()
            time.sleep(0.2)

    with log.open("w") as output, subprocess.Popen(command, stderr=output) as board:
        try:
            yield ask
        finally:
            board.terminate()


def test_the_step_that_the_projector_shows_is_resumed_and_saved_again(tmp_path):
    folder, values = tmp_path / "run", np.arange(64, dtype="f4")
    with surefoot.Run(folder, keep=1) as run:
        shown = run.save(10, {"embedding": tf.Variable(values.reshape(16, 4))}).result()

    with projector(folder, tmp_path / "log") as ask:
        (embedding,) = json.loads(ask("info"))["embeddings"]
        name = embedding["tensorName"]
        assert (name, embedding["tensorShape"]) == ("embedding/.ATTRIBUTES/VARIABLE_VALUE", [16, 4])
        assert ask("tensor", name=name) == values.tobytes()
        if sys.platform == "win32":  # What ends a stock saver's run.
            (tmp_path / "other").touch()
            with pytest.raises(PermissionError):
                (tmp_path / "other").replace(Path(shown.path + ".data-00000-of-00001"))

        state = {"embedding": tf.Variable(tf.zeros((16, 4)))}
        with surefoot.Run(folder, keep=1) as run:
            assert run.resume(state)[1] == 10
            state["embedding"].assign_add(tf.ones((16, 4)))
            again = run.save(10, state).result()
        assert tf.train.latest_checkpoint(str(folder)) == again.path != shown.path
        assert json.loads(ask("info"))["modelCheckpointPath"] == again.path
    assert surefoot.load(folder)["embedding"].tobytes() == (values + 1).tobytes()
