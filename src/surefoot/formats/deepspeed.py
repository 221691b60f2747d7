"""The folders of DeepSpeed's ZeRO, whose ranks each save a share of the float32 weights.

The model's file names the parameters in the order in which they were laid end to end. Stages 1 and
2 cut each group's row into a share for each rank. Stage 3 cuts each parameter, and a rank's share
is the row of its cuts.
"""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from surefoot.codec import torch_pickles, trees, unpickler
from surefoot.codec.dtypes import TensorInfo, byte_count
from surefoot.codec.wire import MalformedError, RefusedError
from surefoot.errors import SurefootError
from surefoot.formats import archive, folders, read_errors
from surefoot.formats.base import Listing, Reference
from surefoot.formats.files import open_file
from surefoot.formats.folders import FolderFormat
from surefoot.formats.foreign import ForeignReader, recorded_step
from surefoot.formats.joined_reader import Joined, JoinedReader, Piece, unjoined
from surefoot.formats.pytorch import TorchReader
from surefoot.runtime.compatibility import zip_exactly
from surefoot.runtime.wording import quoted
from surefoot.storage import Store

STATES, SHARE = "_states.pt", "_optim_states.pt"
MAX_RANKS = 100_000

_RANKS_FILE = re.compile(
    r"((?:bf16_)?)zero_pp_rank_([0-9]{1,5})_mp_rank_([0-9]{2,5})_(optim|model)_states\.pt"
)
_LIGHTNINGS_TAG = "checkpoint"
_REMEDY = "Convert it with DeepSpeed's `zero_to_fp32.py` or `ds_to_universal.py`."
_EXPERTS = ("num_experts", "ds_autoep_layers", "autoep_layers")
# These entries of the model's file only say how to join the weights.
_LAYOUT = (
    *("module", "buffer_names", "optimizer", "param_shapes", "shared_params"),
    *("frozen_param_shapes", "frozen_param_fragments"),
)


class _Zero(FolderFormat):
    name = "deepspeed"

    def recognise(self, folder: Listing, name: str) -> list[str] | None:
        latest = ["latest"] * folder.lists_file("latest")
        is_lightnings = latest or name.endswith(".ckpt")
        if is_lightnings and (inner := folders.subfolder(folder, _LIGHTNINGS_TAG)):
            files = list(folders.under(_LIGHTNINGS_TAG, files_among(inner.files)))
            return latest + files if files else None
        return files_among(folder.files)

    def reader(self, reference: Reference) -> JoinedReader:
        return _Reader(reference)


def files_among(names: Sequence[str]) -> list[str]:
    """The files of one save, if ZeRO made it. The last is the model's, whether or not it exists."""
    if not (ranks := list(filter(None, map(_RANKS_FILE.fullmatch, names)))):
        return []
    # In stage 3 each rank saves one, and a node with a disk of its own may not have rank 0's.
    first = min((int(match[2]) for match in ranks if match[4] == "model"), default=None)
    start = "" if first is None else f"zero_pp_rank_{first}_"
    files = (name for name in names if name.endswith(STATES))
    return folders.with_last(files, f"{start}mp_rank_00_model_states.pt")


class _Run(NamedTuple):
    """Elements that lie in a row within a tensor of a file."""

    reader: TorchReader
    name: str
    start: int
    size: int

    def open(self) -> tuple[TorchReader, str]:
        return self.reader, self.reader.part(self.name, self.start, self.size)


class _Row:
    """Tensors laid end to end."""

    def __init__(self, parts: Iterable[tuple[TorchReader, Any]]) -> None:
        self._runs = [
            _Run(reader, slot.name, 0, reader.flat_size(slot.name)) for reader, slot in parts
        ]
        self._starts = [0, *itertools.accumulate(run.size for run in self._runs)]
        self.size = self._starts[-1]
        self.types = {run.reader.tensors[run.name].dtype for run in self._runs}

    def cut(self, start: int, size: int) -> Iterator[_Run]:
        number = bisect.bisect_right(self._starts, start) - 1
        while size > 0:
            run, skipped = self._runs[number], start - self._starts[number]
            if taken := min(size, run.size - skipped):
                yield run._replace(start=skipped, size=taken)
            start, size, number = start + taken, size - taken, number + 1


class _Reader(JoinedReader):
    def __init__(self, reference: Reference) -> None:
        super().__init__(reference)
        self._folder = reference.store.child(reference.prefix)
        self._tag, self._model = posixpath.split(folders.names_in(reference)[-1])
        self._is_stage_3 = self._model.startswith("zero_pp")
        self._files: dict[str, ForeignReader] = {}
        self._require([self._model])
        names = [name for name in folders.names_in(reference) if name.endswith(STATES)]
        for name in map(posixpath.basename, names):
            self._file(name)
        state = self._state(self._model)
        self._weights: dict[Any, Any] = {}
        self._unloadable = ""
        try:
            with read_errors.explained(self._folder, posixpath.join(self._tag, self._model)):
                self._join(state)
        except _Unloadable as error:
            self._unloadable = str(error)
        kind, resume = "DeepSpeed", "engine.load_checkpoint(*os.path.split({}))"
        if "pytorch-lightning_version" in state:
            kind, resume = "Lightning", "trainer.fit(model, ckpt_path={})"
        step = recorded_step({**state, "step": state.get("global_steps")})
        checksummed = all(each.summary.checksummed for each in self._files.values())
        own = self._files[self._model].summary
        self.summary = own._replace(
            kind=kind,
            checksummed=checksummed,
            step=step,
            resume=resume,
            is_loadable=not self._unloadable,
            omits_frozen=self._omits_frozen(state),
        )

    def _omits_frozen(self, state: dict[Any, Any]) -> bool:
        """Stages 2 and 3 list their frozen parameters, even none, unless told not to."""
        stage: Any = state
        for key in ("ds_config", "zero_optimization", "stage"):
            stage = stage.get(key) if isinstance(stage, dict) else None
        return (self._is_stage_3 or stage == 2) and state.get("frozen_param_shapes", ()) is None

    def _require(self, names: Iterable[str]) -> None:
        missing = (name for name in names if name not in self._files)
        # Each name is asked for, so a count of ranks from a file must not set how many there are.
        while some := list(folders.under(self._tag, itertools.islice(missing, 64))):
            self.reference = folders.require(self.reference, "DeepSpeed", some)

    def _file(self, name: str) -> ForeignReader:
        if name not in self._files:
            self._files[name] = open_file(self._folder, posixpath.join(self._tag, name))
        return self._files[name]

    def _state(self, name: str) -> dict[Any, Any]:
        reader = self._file(name)
        value = reader.tree.value if isinstance(reader, TorchReader) else None
        return value if isinstance(value, dict) else {}

    def _join(self, state: dict[Any, Any]) -> None:
        try:
            shares = self._require_shares(state)
            others = set(self._files) - {*shares, *self._models(len(shares)), self._model}
            is_split = any(_RANKS_FILE.sub(r"\3", name) != "00" for name in others)
            has_experts = any(state.get(key) for key in _EXPERTS)
            if is_split or has_experts or state.get("mp_world_size", 1) != 1:
                raise _Unloadable("its model is also split by tensors, pipeline stages or experts")
            self._weights = self._gather(state, shares)
        except (MalformedError, SurefootError):
            raise
        except unpickler.WRONG_FORM:
            raise _Unloadable("its files are not laid out as Surefoot knows ZeRO's to be") from None

    def _require_shares(self, state: dict[Any, Any]) -> list[str]:
        """Returns the files of the first model-parallel rank's optimizers."""
        matches = list(filter(None, map(_RANKS_FILE.fullmatch, self._files)))
        present = [match for match in matches if match[4] == "optim"]
        share = self._state(present[0][0]).get("optimizer_state_dict", {}) if present else {}
        counts = share.get("partition_count", state.get("dp_world_size"))
        ranks = max(counts) if type(counts) is list else counts
        if type(ranks) is not int or not 0 < ranks <= MAX_RANKS:
            raise ValueError
        settings = state.get("ds_config")
        is_local = isinstance(settings, dict) and settings.get("checkpoint", {})
        is_local = is_local and is_local.get("use_node_local_storage")
        start = present[0][1] if present else ""
        shares = [f"{start}zero_pp_rank_{rank}_mp_rank_00{SHARE}" for rank in range(ranks)]
        needed = [*shares, *self._models(ranks)]
        if is_local and not self._files.keys() >= set(needed):
            raise _Unloadable("each node saved its own ranks' shares, and not all are here")
        for part in sorted({"00", *(match[3] for match in matches)}):
            self._require(name.replace("mp_rank_00", f"mp_rank_{part}") for name in needed)
        return shares

    def _models(self, ranks: int) -> list[str]:
        names = (f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(ranks))
        return list(names) if self._is_stage_3 else []

    def _gather(self, state: dict[Any, Any], shares: list[str]) -> dict[Any, Any]:
        model = self._file(self._model)
        module = trees.rebuild(state["module"], functools.partial(unjoined, model))
        optimizers = [(self._torch(n), self._state(n)["optimizer_state_dict"]) for n in shares]
        if self._is_stage_3:
            models = [(self._torch(n), self._state(n)) for n in self._models(len(shares))]
            if any(each.get("global_steps") != state.get("global_steps") for _, each in models):
                raise MalformedError("the other ranks' files are not all from the same step")
            joined = dict(_frozen_in_stage_3(models))
            joined.update(_trained_in_stage_3(state["param_shapes"], optimizers))
        else:
            joined = dict(_trained_in_stage_2(state["param_shapes"], optimizers))
        tied = dict(state.get("shared_params") or {})
        for name, source in tied.items():
            if source in joined:
                joined.setdefault(name, joined[source])
        for name, leaf in list(module.items()) if self._is_stage_3 else ():
            # Stage 3 leaves an empty tensor in the place of each parameter.
            is_empty = type(leaf) is Joined and not math.prod(leaf.info.shape)
            if not is_empty or name in joined or name.endswith("_extra_state"):
                continue
            if name in tied:  # It is tied to a frozen one, and the script had those left out.
                del module[name]
            elif name not in state["buffer_names"]:
                raise _Unloadable(f"it holds no values for {quoted(name[:255])}")
        return {name: _widened(leaf) for name, leaf in {**module, **joined}.items()}

    def _torch(self, name: str) -> TorchReader:
        if not isinstance(reader := self._file(name), TorchReader):
            raise TypeError
        return reader

    def value(self) -> dict[Any, Any]:
        if self._unloadable:
            raise RefusedError(self._unloadable, remedy=_REMEDY)
        # Any number of names may be tied to one tensor, and a load copies it for each.
        infos = (each.info for each in self._weights.values() if type(each) is Joined)
        stored = sum(self._folder.stat(name).size for name in folders.under(self._tag, self._files))
        archive.check_expansion(sum(byte_count(*info) for info in infos), stored)
        rest = {key: each for key, each in self._state(self._model).items() if key not in _LAYOUT}
        rest = trees.rebuild(rest, functools.partial(unjoined, self._file(self._model)))
        return {
            **rest,
            "state_dict" if self.summary.kind == "Lightning" else "model": self._weights,
        }

    def verify(self, copy: Store | None = None) -> None:
        for reader in self._files.values():
            reader.verify()


class _Unloadable(Exception):
    """The files are whole, and DeepSpeed may well load them."""


_Ranks = Sequence[tuple[TorchReader, Any]]  # each rank's file, and a dict in it


def _trained_in_stage_2(groups: Any, optimizers: _Ranks) -> Iterator[tuple[Any, Joined]]:
    key, alignment = "single_partition_of_fp32_groups", 2 * len(optimizers)
    paddings = optimizers[0][1].get("param_alignment_paddings")
    if any(len(share[key]) != len(groups) for _, share in optimizers):
        raise _mismatch()
    for number, shapes in enumerate(groups):
        row, start = _Row((reader, share[key][number]) for reader, share in optimizers), 0
        gaps = paddings[number] if paddings else [0] * len(shapes)
        for (name, shape), gap in zip_exactly(shapes.items(), gaps):
            size = _size(shape)
            if start + size > row.size:
                raise _mismatch()
            yield name, _tensor(shape, row.types, functools.partial(row.cut, start, size))
            start += size + _size((gap,))
        if math.ceil(start / alignment) != math.ceil(row.size / alignment):
            raise _mismatch()


def _trained_in_stage_3(groups: Any, optimizers: _Ranks) -> Iterator[tuple[Any, Joined]]:
    rows = [_Row((file, each) for each in share["fp32_flat_groups"]) for file, share in optimizers]
    types, start = {name for row in rows for name in row.types}, 0
    for name, shape in itertools.chain.from_iterable(shapes.items() for shapes in groups):
        yield name, _tensor(shape, types, functools.partial(_cuts, rows, start, _size(shape)))
        start += -(-_size(shape) // len(rows))
    if any(row.size != start for row in rows):
        raise _mismatch()


def _frozen_in_stage_3(models: _Ranks) -> Iterator[tuple[Any, Joined]]:
    for name, shape in (models[0][1].get("frozen_param_shapes") or {}).items():
        row = _Row((file, state["frozen_param_fragments"][name]) for file, state in models)
        if not _size(shape) <= row.size < _size(shape) + len(models):
            raise _mismatch()
        yield name, _tensor(shape, row.types, functools.partial(row.cut, 0, _size(shape)))


def _cuts(rows: Sequence[_Row], start: int, size: int) -> Iterator[_Run]:
    """All ranks have a cut of one length, so the last ones may end in padding."""
    length = -(-size // len(rows))
    for rank, row in enumerate(rows):
        yield from row.cut(start, min(length, size - rank * length))


def _mismatch() -> _Unloadable:
    return _Unloadable("the ranks' shares do not add up to the model's parameters")


def _size(shape: Any) -> int:
    """Raises unless the shape is a possible one."""
    if type(shape) is not tuple:
        raise TypeError
    torch_pickles.view_like("torch.float32", shape)
    size: int = math.prod(shape)
    return size


def _tensor(shape: Any, types: set[str], runs: Callable[[], Iterable[_Run]]) -> Joined:
    def pieces() -> list[Piece]:
        found, start = [], 0
        for run in runs():
            found.append(Piece((slice(start, start + run.size),), run.open))
            run.reader.check(run.name)  # Otherwise each of several threads would check the share.
            start += run.size
        return found

    (dtype,) = types
    return Joined(TensorInfo(dtype, shape), trees.Slot("", "torch"), pieces, is_flat=True)


def _widened(leaf: Any) -> Any:
    """Buffers and frozen parameters are saved in the type that training used."""
    if type(leaf) is not Joined or leaf.info.dtype not in ("float16", "bfloat16"):
        return leaf
    return Joined(leaf.info._replace(dtype="float32"), leaf.slot, leaf.pieces, leaf.is_flat)


ZERO = _Zero()
