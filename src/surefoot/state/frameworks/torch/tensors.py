"""PyTorch's dense tensors, on any device."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from surefoot.codec.dtypes import BY_NAME, Array, TensorInfo
from surefoot.codec.slices import Region
from surefoot.codec.tensors import SMALL, Dense, Memory
from surefoot.state.adapters import Leaf
from surefoot.state.places import Refusal
from surefoot.state.sources import BlockSource, Index

DTYPES = {
    str(dtype).removeprefix("torch."): dtype
    for dtype in vars(torch).values()
    if isinstance(dtype, torch.dtype)
}
NAMES = {dtype: name for name, dtype in DTYPES.items()}
_WIDTHS = {
    dtype: BY_NAME[name].width
    for dtype, name in NAMES.items()
    if name in BY_NAME and not name.startswith("q")
}
_CUDA_BLOCK_BYTES = 16 << 20
_this_thread = threading.local()
_PLAIN_CLASSES = (torch.Tensor, torch.nn.Parameter)
_increment_version = getattr(
    torch.autograd.graph, "increment_version", lambda tensor: tensor.detach().view(-1)[:0].zero_()
)


class TensorLeaf(Leaf):
    def __init__(self, value: Any) -> None:
        self.value, self.dtype, self.shape = value, NAMES[value.dtype], tuple(value.shape)

    def source(self) -> BlockSource:
        if self.value.is_meta:
            raise Refusal("is on the meta device, so it has no values.", "Leave it out.")
        return CudaSource(self) if self.value.is_cuda else TensorSource(self)

    def annotations(self) -> dict[str, Any]:
        return {"from": "torch"}

    def obstacle(self) -> str | None:
        if self.value.is_meta:
            return "the target is on the meta device; give it memory first, with to_empty()"
        return None

    @property
    def in_place(self) -> bool:
        """An expanded tensor's elements share memory, so it cannot be filled."""
        tensor = self.value
        return bool(tensor.is_contiguous()) or all(
            step or length < 2 for length, step in zip(self.shape, tensor.stride())
        )

    def memory(self) -> Memory | None:
        tensor = self.value
        if not (_is_in_a_row(tensor) or _is_in_a_row(tensor, on_cuda=True)):
            return None
        _note_change(tensor)
        if tensor.is_cuda:
            return CudaMemory(tensor)
        return _bytes_at(tensor.data_ptr(), tensor.numel() * tensor.element_size(), tensor)

    def fill_region(self, region: Region, block: Array) -> None:
        with self._changing():
            self.value[region].copy_(from_array(TensorInfo(self.dtype, block.shape), block))

    def fill(self, array: Array) -> Any:
        tensor, size = self.value, array.nbytes
        # For a small tensor, going through PyTorch takes ten times as long as the copy.
        is_small = 0 < size <= SMALL and array.flags.c_contiguous and _is_in_a_row(tensor)
        if is_small and size == tensor.numel() * tensor.element_size():
            _note_change(tensor)
            _chars(size).from_address(tensor.data_ptr()).raw = array
            return tensor
        if not self.in_place:
            return TensorLeaf.like(self, array)
        with self._changing():
            tensor.copy_(self.on_host(array))
        return tensor

    def _changing(self) -> Any:
        return torch.inference_mode() if self.value.is_inference() else torch.no_grad()

    def like(self, array: Array) -> Any:
        tensor = self.on_host(array).to(self.value.device)
        if isinstance(self.value, torch.nn.Parameter):
            return torch.nn.Parameter(tensor, self.value.requires_grad)
        return tensor.requires_grad_(self.value.requires_grad and self.value.is_leaf)

    def on_host(self, array: Array) -> Any:
        return from_array(TensorInfo(self.dtype, self.shape), array)


def is_ordinary(tensor: Any) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)


def _is_in_a_row(tensor: Any, on_cuda: bool = False) -> bool:
    """Whether the memory at its address holds just its values, in order."""
    return bool(
        type(tensor) in _PLAIN_CLASSES
        and (tensor.is_cuda if on_cuda else tensor.is_cpu)
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        and _has_storage(tensor)
    )


def _has_storage(tensor: Any) -> bool:
    """FSDP frees the memory of a tensor that keeps its shape."""
    try:
        return bool(tensor.data_ptr() > tensor.storage_offset() * 16)
    except RuntimeError:  # It is being traced.
        return False


def _note_change(tensor: Any) -> None:
    """Autograd has to know, or it would differentiate at the old values."""
    if not tensor.is_inference():
        _increment_version(tensor)


def dense(tensor: Any) -> Dense | None:
    width = _WIDTHS.get(tensor.dtype)
    if not (width and tensor.layout is torch.strided and not tensor.is_nested):
        return None
    size = tensor.numel() * width
    if not (0 < size <= SMALL and _is_in_a_row(tensor)):
        return None
    memory = _chars(size).from_address(tensor.data_ptr())
    owner = tensor.detach()  # The tensor itself may be given other memory, as by `.data = `.
    return tuple.__new__(Dense, (NAMES[tensor.dtype], tuple(tensor.shape), size, memory, owner))


@functools.lru_cache(1024)
def _chars(size: int) -> Any:
    return ctypes.c_char * size


def from_array(info: TensorInfo, array: Array) -> Any:
    """Shares the array's memory. It goes by way of bytes, since NumPy lacks some of the types."""
    if not array.size:
        return torch.empty(info.shape, dtype=DTYPES[info.dtype], device="cpu")
    data = np.require(array, requirements=["C", "A", "W"]).reshape(-1).view(np.uint8)
    return torch.from_numpy(data).view(DTYPES[info.dtype]).reshape(info.shape)


class TensorSource(BlockSource):
    def __init__(self, leaf: TensorLeaf) -> None:
        tensor = leaf.value
        viewed = tensor.is_cpu and tensor.is_contiguous() and not _is_lazy_view(tensor)
        super().__init__(leaf.dtype, leaf.shape, tensor.element_size(), viewed)
        self.is_thread_safe = tensor.is_cpu  # Two threads that use MPS at once crash the process.
        self._tensor = tensor.detach() if tensor.requires_grad else tensor

    def read(self, index: Index) -> Array:
        block = self._tensor[index] if index else self._tensor
        if type(block) in _PLAIN_CLASSES and block.is_cpu and not block.is_contiguous():
            # PyTorch aligns its memory, and glibc reuses such blocks so badly that they pile up.
            out = np.empty(block.numel() * self._width, np.uint8)
            _typed_like(block, out).copy_(block)
            return out
        block = _resolved(block).cpu()
        # After `block.numpy()`, the user's tensor could never be resized again.
        return _bytes_at(block.data_ptr(), block.numel() * self._width, block)

    def location(self) -> Hashable:
        tensor = self._tensor
        if type(tensor) not in _PLAIN_CLASSES or _is_lazy_view(tensor) or not _has_storage(tensor):
            return id(tensor)
        if _is_in_a_row(tensor):
            return int(tensor.data_ptr())  # as for a `Dense`
        # On MPS the pointer is a buffer's handle plus the offset, so two buffers' may be equal.
        start = tensor.data_ptr(), tensor.storage_offset()
        return tensor.device, start, tensor.stride(), tensor.dtype


def _resolved(block: Any) -> Any:
    if _is_lazy_view(block):
        block = block.resolve_conj().resolve_neg()
    return block.contiguous()


def _typed_like(block: Any, memory: Array) -> Any:
    return torch.from_numpy(memory).view(block.dtype).view(block.shape)


class _Memory:
    def __init__(self, interface: dict[str, Any], owner: Any) -> None:
        self.__array_interface__, self._owner = interface, owner


def _bytes_at(address: int, size: int, owner: Any) -> Array:
    """A tensor's memory, as an array that keeps `owner` alive."""
    interface = {"version": 3, "typestr": "|u1", "shape": (size,), "data": (address, False)}
    return np.asarray(_Memory(interface, owner))


def _is_lazy_view(tensor: Any) -> bool:
    """Whether its memory holds values that have yet to be conjugated or negated."""
    return bool(tensor.is_conj() or tensor.is_neg())


class CudaStream(NamedTuple):
    stream: Any

    def pinned(self, size: int) -> Array:
        with self.current():
            owner = [_pinned(size)]
        buffer = _bytes_at(owner[0].data_ptr(), size, None)
        weakref.finalize(buffer.base, _give_back, owner, os.getpid()).atexit = False
        return buffer

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """A new thread starts on GPU 0. Going back to its stream would make a context there."""
        with torch.cuda.device(self.stream.device), torch.cuda.stream(self.stream):
            yield

    def synchronize(self) -> None:
        self.stream.synchronize()


def _pinned(size: int) -> Any:
    """PyTorch keeps what is freed, so each thread gets the same few buffers again and again."""
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    except RuntimeError:  # Where that much cannot be locked, ordinary memory is only slower.
        return torch.empty(size, dtype=torch.uint8, device="cpu")


def _own_stream(device: Any) -> CudaStream:
    """The calling thread's, so that its copies do not wait for those of the others."""
    streams: dict[Any, CudaStream] = vars(_this_thread)
    if (key := str(device)) not in streams:
        streams[key] = CudaStream(torch.cuda.Stream(device))
    return streams[key]


class CudaMemory:
    def __init__(self, tensor: Any) -> None:
        torch.cuda.synchronize(tensor.device)  # Work on any stream may still be using the tensor.
        self._bytes = tensor.detach().view(-1).view(torch.uint8)
        self.address, self.size = tensor.data_ptr(), len(self._bytes)

    @contextlib.contextmanager
    def window(self, start: int, size: int) -> Iterator[Array]:
        with _own_stream(self._bytes.device).current(), torch.inference_mode():
            host = _pinned(size)
            yield host.numpy()
            self._bytes[start : start + size].copy_(host)  # This waits for the copy.


def _give_back(owner: list[Any], pid: int) -> None:
    """PyTorch keeps pinned memory for its own later use, locked, unless it is told otherwise."""
    owner.clear()
    if os.getpid() == pid:
        with contextlib.suppress(AttributeError, RuntimeError):  # Older releases have no way to.
            torch._C._host_emptyCache()


class CudaSource(TensorSource):
    """Copies after the work that is queued on the stream that was current at the save.

    Each thread has a current stream of its own, and the copying may be done by another.
    """

    stream: CudaStream

    def __init__(self, leaf: TensorLeaf) -> None:
        super().__init__(leaf)
        self.stream = CudaStream(torch.cuda.current_stream(leaf.value.device))
        self.is_thread_safe = True
        # Other tensors are first put in order on the device, which takes memory there.
        self._is_direct = self.size > SMALL and _is_in_a_row(leaf.value, on_cuda=True)
        if self._is_direct:
            self._limit = _CUDA_BLOCK_BYTES

    def read(self, index: Index) -> Array:
        if not self._is_direct:
            with self.stream.current():
                return super().read(index)
        block = self._tensor[index] if index else self._tensor
        self.stream.synchronize()
        with _own_stream(block.device).current():
            out: Array = _pinned(block.numel() * self._width).numpy()
            _typed_like(block, out).copy_(block)  # This waits for the copy.
        return out

    def copy(self, index: Index, out: Array) -> None:
        with self.stream.current():
            block = _resolved(self._tensor[index] if index else self._tensor)
            _typed_like(block, out).copy_(block, non_blocking=True)
