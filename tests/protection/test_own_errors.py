"""An error that the script's own code raises inside a save is not one of storage."""

import json

from support.scripts import protected, said

ERRORS = [
    'RuntimeError("camera 2: Input/output error")',
    'RuntimeError("PytorchStreamWriter failed: No space left on device")',
    'OSError("tracker: API quota exceeded")',
    'ConnectionRefusedError(errno.ECONNREFUSED, "tracker")',
    'TimeoutError(errno.ETIMEDOUT, "tracker")',
    'OSError(errno.EIO, "Input/output error", "/elsewhere/camera")',
    'OSError(errno.ENOSPC, "No space left on device", "/elsewhere/log")',
    'FileNotFoundError(errno.ENOENT, "No such file", "vocabulary.txt")',
]
SCRIPT = """
    import errno, json, sys, torch
    from lightning.fabric.plugins import TorchCheckpointIO
    class Environment:
        def __getstate__(self):
            raised.append(eval(error))
            raise raised[-1]
    outcomes = []
    for save in (torch.save, TorchCheckpointIO().save_checkpoint):
        for error in sys.argv[1:]:
            raised = []
            try:
                save({"environment": Environment()}, "last.pt")
            except Exception as caught:
                outcomes.append([error, caught is raised[0], len(raised)])
    print(json.dumps(outcomes))
"""


def test_it_is_raised_once_and_as_it_is(tmp_path, rescue_root):
    done = protected(SCRIPT, tmp_path, *ERRORS, flags=["--patience", "3"])
    assert json.loads(said(done)) == [[error, True, 1] for error in ERRORS] * 2
    assert "unreachable" not in done.stderr and not rescue_root.exists()
