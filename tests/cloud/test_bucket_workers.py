"""Several workers that save to one bucket."""

import re

import numpy as np
from support.places import names_at
from support.runs import steps_in, warnings_in
from support.workers import Cut, in_processes, on_threads

import surefoot


def state_at(step, rank, size):
    whole = np.arange(48, dtype=np.float32).reshape(12, 4) + step
    return {"w": Cut(whole, rank, size), "position": surefoot.PerWorker(step + rank)}


def train(url, steps, size=2):
    """For each worker, the step that it resumed, and each save's step or the text of its error."""

    def work(rank):
        with surefoot.Run(url, distributed=True, keep=2) as run:
            state, done = run.resume(state_at(0, rank, size))
            assert (state["w"].value == state_at(done, rank, size)["w"].value).all()
            futures = [run.save(step, state_at(step, rank, size)) for step in steps]
        return [done, *(str(f.exception()) if f.exception() else f.result().step for f in futures)]

    return on_threads(size, work)


def files_in(url):
    return sum(name.startswith("ckpt.") for name in names_at(url))


def test_two_save_and_prune_and_three_resume(bucket, caplog):
    assert train(bucket.url, [1, 2, 3]) == [[0, 1, 2, 3]] * 2
    assert warnings_in(caplog) == []
    assert train(bucket.url, [4], size=3) == [[3, 4]] * 3
    assert (steps_in(bucket.url), files_in(bucket.url)) == ([3, 4], 3 + 4)
    whole = {"w": state_at(4, 0, 1)["w"].value, "position": [4, 5, 6]}
    np.testing.assert_equal(surefoot.load(bucket.url), whole)


def test_one_worker_s_outage_fails_all_alike_and_lost_replies_cost_nothing(s3, no_pauses):
    s3.proxy.refuse(r"PUT .*-2\.data-00001", 503)
    lost = [s3.proxy.lose_reply(f"PUT .*{part}") for part in ("index", "receipts/", "calls/")]
    first, second = train(s3.url, [1, 2, 3])
    assert first == second and all(fault.hits for fault in lost)
    assert first[1::2] == [1, 3] and re.search("step 2 .*on worker 1 ", first[2])
    assert (steps_in(s3.url), files_in(s3.url)) == ([1, 3], 2 * 3)


def test_a_process_killed_in_mid_save(s3, tmp_path):
    code = """
        import sys
        import surefoot
        from cloud.test_bucket_workers import state_at
        from support.workers import join_through_files
        from support import failpoints

        rank = join_through_files()
        with surefoot.Run(sys.argv[4], distributed=True) as run:
            run.save(1, state_at(1, rank, 2)).result()
            if rank:
                failpoints.die_at("checksum a tensor")
            run.save(2, state_at(2, rank, 2))
    """
    (status, output), (killed, _) = in_processes(2, code, tmp_path / "group", s3.url)
    assert (status, killed) == (1, 9) and re.search("step 2 .*worker 1 .* ended", output)
    assert train(s3.url, [3]) == [[1, 3]] * 2
    assert (steps_in(s3.url), files_in(s3.url)) == ([1, 3], 2 * 3)
