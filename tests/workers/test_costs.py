"""The figures of docs/workers.md, "What a save costs". `pytest -s` prints them.

They are counted at the storage interface, for saves that each prune one checkpoint. A bucket adds a
request for each part of a large file.
"""

import collections

import numpy as np
import pytest
from support.workers import Cut, on_threads, spy_on_stores

import surefoot

TENSORS, KEEP = 300, 5
WHOLE = np.ones((1024, 8), np.float32)


def state_of(rank, size):
    return {f"model/layers.{n}.attention.weight": Cut(WHOLE, rank, size) for n in range(TENSORS)}


@pytest.mark.parametrize("size", [2, 4, 8])
def test_requests_and_bytes_per_save(tmp_path, monkeypatch, size):
    stores = spy_on_stores(monkeypatch)

    def work(rank):
        state = state_of(rank, size)
        with surefoot.Run(tmp_path, distributed=True, keep=KEEP, background=False) as run:
            for step in range(KEEP + 1):  # Until each save also prunes one.
                run.save(step, {"step": step})
            stores[rank].requests.clear()
            run.save(99, state)
            saving = stores[rank].requests.copy()
            assert not run.stop_requested  # All have finished.
            stores[rank].requests.clear()
            run.resume(state)
            return saving, stores[rank].requests.copy()

    results = on_threads(size, work)
    saving = [request for requests, _ in results for request in requests]
    # A message may be listed before it is whole, or be deleted by both its writer and the leader.
    distinct = {
        (v, n, v == "read" and rank) for rank, (rs, _) in enumerate(results) for v, n, _ in rs
    }
    counts = collections.Counter(verb for verb, _, _ in distinct)
    polls = sum(verb == "list" and name.count("/") == 1 for verb, name, _ in saving)
    listings = sum(verb == "list" for verb, _, _ in saving) - polls

    def written(part):
        return sum(count for verb, name, count in saving if verb == "write" and part in name)

    headers = written(".data") - TENSORS * WHOLE.nbytes
    resuming = results[-1][1]
    print(
        f"\n{size} workers: {dict(counts)}, {listings} listings and {polls} polls; bytes: "
        f"{headers} of headers, {written('receipts/')} of receipts, {written('.index')} of index; "
        f"a worker resumes with {len(resuming)} requests"
    )
    assert counts["write"] == 2 * size + 4
    assert counts["read"] == 3 * size - 2
    assert counts["delete"] == 2 * size + 3
    assert listings == 5
    slices = TENSORS * size
    assert 90 < headers / slices < 130
    assert 80 < written("receipts/") / (slices - TENSORS) < 120
    assert 60 < written(".index") / slices < 160
    assert len({name for _, name, _ in resuming if ".data" in name}) == 2
