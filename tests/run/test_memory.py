import json
import sys

import pytest
from support.runs import python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's peak memory")

MEASURE = """
    import json, re, sys
    import numpy as np, surefoot

    def peak():
        with open("/proc/self/status") as status:
            return int(re.search(r"VmHWM:\\s*(\\d+)", status.read())[1]) * 1024

    state = {f"t{n}": np.full(1_000_000, n, np.float32) for n in range(125)}
    state["transposed"] = np.ones((1000, 125_000), np.float32).T
    before, extra = peak(), []
    with surefoot.Run(sys.argv[1], keep=1, background=sys.argv[2] == "background") as run:
        for step in (1, 2):
            state["t0"] += 1
            run.save(step, state).result().verify()
            extra.append(peak() - before)
    print(json.dumps(extra))
"""


@pytest.mark.parametrize(("mode", "limit"), [("blocking", 100e6), ("background", 1.1e9)])
def test_the_extra_memory_of_saving_and_verifying_1_gb(tmp_path, mode, limit):
    done = python(MEASURE, tmp_path, mode)
    for file in tmp_path.glob("*.data-*"):
        file.unlink()
    assert done.returncode == 0, done.stderr
    assert max(json.loads(done.stdout)) < limit
