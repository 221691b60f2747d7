"""Runs a pickle's instructions so that they import, call and hash nothing.

What would have done so is only written down, as a `Name` or a `Call`. This takes the standard
library's unpickler in its Python form, since the one in C lets no instruction be replaced: it
allocates whatever a length or a memo index claims, and crashes on hashing a deep tuple.
"""

from __future__ import annotations

import io
import pickle
import struct
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from surefoot.codec.wire import MalformedError, RefusedError

MAX_INSTRUCTIONS = 2_000_000  # A tensor takes about 30.
# An object costs far more time and memory than other instructions do. A tensor takes three.
INSTRUCTIONS_PER_OBJECT = 8
TUPLES_PER_OBJECT = 2  # A tensor takes seven, counting the marks that start the longer ones.

# Python raises one of these when data has the wrong form.
WRONG_FORM = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, struct.error)


class CutShortError(MalformedError):
    """The bytes ended before the pickle did."""


class Name:
    """A class or a function, such as `collections.OrderedDict`."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name


class Call:
    """An object that `name(*args)` would have made, and what would then have been put in it."""

    __slots__ = ("args", "items", "name", "pairs", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = ()) -> None:
        self.name, self.args = name, args
        # These become lists once they hold something, which spares the garbage collector.
        self.items: Any = ()
        self.pairs: Any = ()  # a key, its value, the next key, and so on
        self.state: Any = None


class Unpickled(NamedTuple):
    value: Any  # made of scalars, lists, tuples, `Name` and `Call`, perhaps with cycles
    persistent_ids: list[Any]  # Each is also in `value`, as the arguments of a `PERSISTENT` call.
    end: int
    instructions: int


PERSISTENT = "persistent id"

_MAKE_OBJECTS = frozenset(
    (pickle.EMPTY_DICT + pickle.DICT + pickle.EMPTY_SET + pickle.FROZENSET)
    + (pickle.REDUCE + pickle.NEWOBJ + pickle.NEWOBJ_EX + pickle.OBJ + pickle.INST)
    + (pickle.GLOBAL + pickle.STACK_GLOBAL + pickle.EXT1 + pickle.EXT2 + pickle.EXT4)
    + (pickle.PERSID + pickle.BINPERSID + pickle.EMPTY_LIST + pickle.LIST)
)
_MAKE_TUPLES = frozenset(pickle.MARK + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3)
_index_in = struct.Struct("<I").unpack


def unpickle(data: bytes, start: int = 0, limit: int = MAX_INSTRUCTIONS) -> Unpickled:
    file = io.BytesIO(data)
    file.seek(start)
    unpickler = _Unpickler(file)
    try:
        count = unpickler.run(limit)
        return Unpickled(unpickler.stack.pop(), unpickler.persistent_ids, file.tell(), count)
    except (*WRONG_FORM, pickle.UnpicklingError, EOFError, DeprecationWarning):
        if file.tell() >= len(data):
            raise CutShortError("its pickle is cut short") from None
        raise MalformedError(f"its pickle is malformed at byte {file.tell():,}") from None


class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[Any] = dict(pickle._Unpickler.dispatch)
    memo: dict[int, Any]
    pop_mark: Callable[[], list[Any]]

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Reading from memory allocates no more than is there, whatever length is asked for.
        self.read, self.readline = file.read, file.readline
        self.stack: list[Any] = []
        self.metastack: list[list[Any]] = []
        self.append = self.stack.append
        self.persistent_ids: list[Any] = []

    def run(self, limit: int) -> int:
        """Leaves the value on the stack, and returns how many instructions that took."""
        read, dispatch, memo = self.read, self.dispatch, self.memo
        stop, put, get = pickle.STOP + pickle.LONG_BINPUT + pickle.BINGET
        objects, tuples, most = 0, 0, max(limit, MAX_INSTRUCTIONS) // INSTRUCTIONS_PER_OBJECT
        for count in range(limit):
            code = read(1)[0]
            # Half of a model's instructions are these two, and calls would double what they cost.
            if code == put:
                memo[_index_in(read(4))[0]] = self.stack[-1]
            elif code == get:
                self.append(memo[read(1)[0]])
            elif code == stop:
                return count
            elif code in _MAKE_OBJECTS and (objects := objects + 1) > most:
                raise RefusedError(f"its pickle is over the limit of {most:,} objects")
            elif code in _MAKE_TUPLES and (tuples := tuples + 1) > TUPLES_PER_OBJECT * most:
                raise RefusedError(f"its pickle is over the limit of {tuples - 1:,} tuples")
            else:
                dispatch[code](self)
        raise RefusedError(
            f"its pickle is over the limit of {max(limit, MAX_INSTRUCTIONS):,} instructions"
        )

    def find_class(self, module: str, name: str) -> Name:
        module = "builtins" if module == "__builtin__" else module[:200]
        return Name(f"{module}.{name[:200]}")

    def get_extension(self, code: int) -> None:
        self.append(Name(f"copyreg.extension_{code}"))

    def persistent_load(self, pid: Any) -> Any:
        if type(pid) is not tuple:
            return Call(PERSISTENT, (pid,))
        if len(pid) == 4 and pid[0] == "module":  # The older torch.save adds a class's source.
            return pid[1]
        self.persistent_ids.append(pid)
        return Call(PERSISTENT, pid)

    def _decode_string(self, value: bytes) -> str | bytes:
        """Python 2 had one type for text and for bytes."""
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value

    def _instantiate(self, function: Any, args: Any) -> None:
        self.append(_call(function, tuple(args)))

    def _reduce(self) -> None:
        args = self.stack.pop()
        self.stack[-1] = _call(self.stack[-1], args)

    def _reduce_with_keywords(self) -> None:
        keywords, args = self.stack.pop(), self.stack.pop()
        self.stack[-1] = _call(self.stack[-1], (args, keywords))

    def _build(self) -> None:
        state = self.stack.pop()
        self.stack[-1].state = state  # Only a `Call` has room for it.

    def _extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if type(target) is list:
            target.extend(items)
        else:
            target.items = target.items or []
            target.items.extend(items)

    def _set_items(self, pairs: list[Any]) -> None:
        if len(pairs) % 2:
            raise ValueError
        target = self.stack[-1]
        target.pairs = target.pairs or []
        target.pairs.extend(pairs)

    def _dict(self) -> None:
        pairs = self.pop_mark()
        self.append(Call("builtins.dict"))
        self._set_items(pairs)

    def _frozenset(self) -> None:
        items = self.pop_mark()
        self.append(Call("builtins.frozenset", (items,)))

    def _bytearray(self) -> None:
        self.append(self.read(int.from_bytes(self.read(8), "little")))

    def _put(self) -> None:
        if not 0 <= (index := int(self.readline())) < 1 << 32:  # Larger ones can share a hash.
            raise ValueError
        self.memo[index] = self.stack[-1]


def _call(function: Any, args: Any) -> Call:
    if type(args) is not tuple:
        raise TypeError
    return Call(function.name, args) if type(function) is Name else Call("call", (function, args))


_REPLACED: dict[bytes, Callable[[_Unpickler], object]] = {
    pickle.REDUCE: _Unpickler._reduce,
    pickle.NEWOBJ: _Unpickler._reduce,
    pickle.NEWOBJ_EX: _Unpickler._reduce_with_keywords,
    pickle.BUILD: _Unpickler._build,
    pickle.EMPTY_DICT: lambda self: self.append(Call("builtins.dict")),
    pickle.EMPTY_SET: lambda self: self.append(Call("builtins.set")),
    pickle.DICT: _Unpickler._dict,
    pickle.FROZENSET: _Unpickler._frozenset,
    pickle.APPEND: lambda self: self._extend([self.stack.pop()]),
    pickle.APPENDS: lambda self: self._extend(self.pop_mark()),
    pickle.ADDITEMS: lambda self: self._extend(self.pop_mark()),
    pickle.SETITEM: lambda self: self._set_items([self.stack.pop(-2), self.stack.pop()]),
    pickle.SETITEMS: lambda self: self._set_items(self.pop_mark()),
    pickle.BYTEARRAY8: _Unpickler._bytearray,
    pickle.READONLY_BUFFER: lambda self: None,
    pickle.FRAME: lambda self: self.read(8),
    pickle.PUT: _Unpickler._put,
}
_Unpickler.dispatch.update({code[0]: action for code, action in _REPLACED.items()})
