"""Tells a file that is closed because its save has failed from one that is closed when done."""

from __future__ import annotations

import dis
import sys
import traceback
from types import FrameType

_ENDS_OF_HANDLERS = ("POP_EXCEPT", "RERAISE", "RAISE_VARARGS")


def is_failure(error: BaseException | None) -> bool:
    """Whether an exception that ends a `with` block has cut the writing short."""
    if isinstance(error, SystemExit) and not error.code:
        return _came_from_signal(error)
    return error is not None and not isinstance(error, GeneratorExit)


def is_end_of_input(error: BaseException | None) -> bool:
    """A loop over `next` or `pickle.load` ends so when all has gone well."""
    is_last_pickle = isinstance(error, EOFError) and error.args == ("Ran out of input",)
    return is_last_pickle or isinstance(error, StopIteration)


def _came_from_signal(error: BaseException) -> bool:
    """A signal handler is given the frame that it interrupts."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(
        value is frame.f_back is not None for frame in frames[1:] for value in _arguments(frame)
    )


def _arguments(frame: FrameType) -> list[object]:
    code = frame.f_code
    has_rest = bool(code.co_flags & 4)  # CO_VARARGS
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + has_rest]
    values = [frame.f_locals.get(name) for name in names]
    return values + [each for value in values if type(value) is tuple for each in value]


def is_unwinding(earlier: BaseException | None) -> bool:
    """Whether this is clean-up, on the way out of a failure that is newer than `earlier`.

    A `finally` block or an `__exit__` goes on to raise the exception again. An `except` block that
    closes the file and carries on has dealt with it, and means the file to stand.
    """
    error = sys.exc_info()[1]
    if error is None or error is earlier or not (is_failure(error) and error.__traceback__):
        return False
    return (
        next((op for op in _next(error.__traceback__.tb_frame) if op in _ENDS_OF_HANDLERS), "")
        != "POP_EXCEPT"
    )


def _next(frame: FrameType) -> list[str]:
    """The names of a frame's instructions, from the one that is running."""
    instructions = list(dis.get_instructions(frame.f_code))
    done = sum(each.offset <= frame.f_lasti for each in instructions)
    return [each.opname for each in instructions[max(done - 1, 0) :]]


def is_argument_of_dump(frame: FrameType | None) -> bool:
    """Whether a file that `frame` has just dropped was opened as in `dump(value, open(...))`."""
    return frame is not None and "dump" in frame.f_code.co_names and "CALL" in _next(frame)[0]


def is_within(function: str) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


def was_being_written(file: object) -> bool:
    """Whether the exception that ended the script came out of a function that was given `file`."""
    frames = traceback.walk_tb(getattr(sys, "last_traceback", None))
    return any(value is file for frame, _ in frames for value in _arguments(frame))
