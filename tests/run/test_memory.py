import json
import sys

import numpy as np
import pytest
from support.limits import imitate_control_groups, memory_limit
from support.runs import python, steps_in

import surefoot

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


UNDER_A_LIMIT = """
    import logging, sys
    import numpy as np, surefoot

    logging.basicConfig()
    state = {"w": np.ones(int(sys.argv[2]) << 20, np.uint8)}
    with surefoot.Run(sys.argv[1], keep=1) as run:
        for step in (1, 2):
            run.save(step, state)
"""


@pytest.mark.parametrize(("megabytes", "waits"), [(300, True), (100, False)])
def test_a_copy_that_would_pass_the_containers_limit_is_not_made(tmp_path, megabytes, waits):
    with memory_limit(512 << 20) as enter:
        done = python(UNDER_A_LIMIT, tmp_path, megabytes, preexec_fn=enter)
    assert done.returncode == 0, done.stderr
    assert ("training waits" in done.stderr) == waits
    assert steps_in(tmp_path) == [2]


@pytest.mark.parametrize(
    ("limit", "cached", "workers", "waits"),
    [
        ("max", 0, 1, False),
        (1100 << 20, 0, 1, True),
        (1100 << 20, 100 << 20, 1, False),
        (1100 << 20, 100 << 20, 8, True),
    ],
)
def test_a_limit_on_a_parent_in_cgroup_v2(
    tmp_path, monkeypatch, caplog, limit, cached, workers, waits
):
    """The files are imitated, since a machine has its memory under only one version."""
    for group, most in [("job", limit), ("job/step", "max")]:
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{most}\n")
        (tmp_path / group / "memory.current").write_text(f"{1000 << 20}\n")
        (tmp_path / group / "memory.stat").write_text(f"anon 1\ninactive_file {cached}\n")
    (tmp_path / "membership").write_text("0::/job/step\n")
    imitate_control_groups(monkeypatch, tmp_path / "membership", tmp_path)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(workers))
    with surefoot.Run(tmp_path / "run") as run:
        run.save(1, {"w": np.ones(20 << 20, np.uint8)})
    assert ("training waits" in caplog.text) == waits
