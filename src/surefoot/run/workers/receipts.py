"""What a worker says of the data file that it wrote, and the index that all receipts add up to."""

from collections.abc import Iterator
from typing import Any

from surefoot.catalog import commit
from surefoot.codec import bundle, slices
from surefoot.codec.bundle import Piece
from surefoot.codec.dtypes import TensorInfo
from surefoot.codec.manifest import Shard, dump_json
from surefoot.formats import native
from surefoot.formats.native import Name
from surefoot.run.committer import HopelessError
from surefoot.run.workers.team import Team
from surefoot.runtime.wording import quoted
from surefoot.state import Captured, worker_differences
from surefoot.state.workers import scope_of

_SAME_STATE = (
    "Every worker must save the same state. Wrap what is a worker's own in surefoot.PerWorker."
)


def digests(captured: Captured) -> dict[str, Any]:
    """Worker 0 sends these with its call, so that each of the others sees where it differs."""
    assert captured.share
    tensors = [
        worker_differences.tensor_digest(captured.tensors[n]) for n in captured.share.compared
    ]
    return {"tree": worker_differences.tree_digest(captured.tree), "tensors": tensors}


def write_share(team: Team, name: Name, captured: Captured, first: Any = None) -> dict[str, Any]:
    """Writes and flushes this worker's data file, and returns the receipt.

    `first` has worker 0's `digests`, and is None on that worker.
    """
    assert captured.share
    rank, size = team.worker
    tensors, unlike, tree = dict(captured.tensors), [], {}
    if first:
        own = digests(captured)
        compared = {key: tensors.pop(key) for key in captured.share.compared}
        unlike = [key for key, a, b in zip(compared, own["tensors"], first["tensors"]) if a != b]
        tensors.update((worker_differences.copy_name(key, rank), compared[key]) for key in unlike)
        tree = {} if own["tree"] == first["tree"] else {"tree": captured.tree}
    file = name.at(team.store, size).files[rank]
    [(shard, layout, checksums, nan)] = native.write_shards(team.store, [file], tensors)
    pieces = layout.pieces(rank, checksums)
    places = captured.share.slices
    # A copy that comes and goes must not look like a tensor that has just diverged.
    wholes = {worker_differences.copy_name(key, rank): key for key in unlike}
    wholes.update((key, whole) for key, (whole, _) in places.items())
    return {
        "shard": shard,
        "pieces": [(*piece[1:6], *places.get(piece.name, (piece.name, None))) for piece in pieces],
        "nan": [wholes.get(name, name) for name in nan],
        "entries": captured.share.entries,
        "digest": captured.share.digest,
        "unlike": unlike,
        **tree,
    }


def add_up(team: Team, captured: Captured, receipts: list[Any]) -> commit.Written:
    """Raises `HopelessError` unless the workers' files hold every element of every tensor."""
    assert captured.share
    if odd := [rank for rank, r in enumerate(receipts) if r["digest"] != captured.share.digest]:
        reason = f"{team.named(odd)} saved other names, shapes or types than worker 0"
        raise HopelessError(reason, _SAME_STATE)
    contents = bundle.Contents(len(receipts), dict(captured.share.common), {})
    for rank, receipt in enumerate(receipts):
        for offset, size, crc, dtype, shape, name, box in receipt["pieces"]:
            extents = None if box is None else tuple((start, length) for start, length in box)
            piece = Piece(rank, offset, size, crc, dtype, tuple(shape), name, extents)
            contents.tensors.setdefault(name, TensorInfo(dtype, piece.shape))
            contents.pieces.setdefault(name, []).append(piece)
    for name, (_, shape) in contents.tensors.items():
        # Replicas that no mesh knows of each write their own copy. Equal ones count once.
        copies = {(p.extents, p.shape, p.crc): p for p in contents.pieces.get(name, [])}
        contents.pieces[name] = list(copies.values())
        if not _fit(contents.pieces[name], shape):
            reason = f"the workers' parts of {quoted(name)} do not make up one tensor"
            raise HopelessError(reason, "Shard it over all the workers, in the same way on each.")

    def fill(node: Any) -> Any:
        if isinstance(node, list):
            return [fill(item) for item in node]
        if not isinstance(node, dict):
            return node
        if node["kind"] != "workers":
            return {key: fill(value) for key, value in node.items()}
        items = [receipt["entries"][node["entry"]] for receipt in receipts]
        values = {_fingerprint(item, scope_of(rank), contents) for rank, item in enumerate(items)}
        return {"kind": "workers", "items": items, "alike": len(values) == 1}

    trees = [receipt.get("tree", captured.tree) for receipt in receipts]
    unlike = {name for receipt in receipts for name in receipt["unlike"]}
    tree = worker_differences.recorded(trees, unlike, captured.share.buffers)
    # A new tree, since the next attempt needs this one as it is.
    tree = fill(tree) if captured.share.entries else tree
    nan = {name for receipt in receipts for name in receipt["nan"]}
    return commit.described(tuple(Shard(*r["shard"]) for r in receipts), contents, tree, nan)


def _fit(pieces: list[Piece], shape: tuple[int, ...]) -> bool:
    if any(piece.extents is None for piece in pieces):
        return len(pieces) == 1
    regions = [slices.region(piece.extents or (), shape) for piece in pieces]
    distinct = len({piece.extents for piece in pieces}) == len(pieces)
    return bool(pieces) and distinct and slices.cover(regions, shape)


def _fingerprint(tree: Any, scope: str, contents: bundle.Contents) -> Any:
    pieces = [contents.pieces[scope + name][0] for name in _tensors_in(tree)]
    return dump_json(tree), tuple((piece.dtype, piece.shape, piece.crc) for piece in pieces)


def _tensors_in(node: Any) -> Iterator[str]:
    if isinstance(node, dict) and node["kind"] == "tensor":
        yield node["name"]
    elif isinstance(node, (dict, list)):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _tensors_in(child)
