"""`surefoot export`: its arguments and its report."""

import os
import re
from typing import Annotated, Optional

import typer

from surefoot.cli import output
from surefoot.runtime.wording import counted, quoted, some

_WRITTEN = (".safetensors", ".npz")
# These ask for a file of another kind. Any other ending, as of `gpt-1.5b`, is part of a name.
_NOT_WRITTEN = (
    *(".pt", ".pt2", ".pth", ".ckpt", ".bin", ".pkl", ".pickle", ".npy", ".keras", ".h5", ".hdf5"),
    *(".msgpack", ".onnx", ".gguf", ".pb", ".tflite", ".safetensor", ".json", ".txt", ".csv"),
    *(".zip", ".tar", ".gz", ".tgz"),
)
_TYPES = ("bfloat16", "float16", "float32", "float64")
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]+)?) ?(?:([kmgt])(i?))?b?", re.IGNORECASE)


def export(
    source: Annotated[str, typer.Argument(metavar="SRC")],
    out: Annotated[str, typer.Argument(metavar="OUT")],
    only: Annotated[
        Optional[str],
        typer.Option(metavar="NAME", help="Just this subtree, such as model, without its name."),
    ] = None,
    config: Annotated[
        Optional[str],
        typer.Option(metavar="FOLDER", help="Copy a model's config and tokenizer from here."),
    ] = None,
    dtype: Annotated[
        Optional[str],
        typer.Option(metavar="TYPE", help=f"Cast floats to one of {', '.join(_TYPES)}."),
    ] = None,
    max_shard_size: Annotated[
        Optional[str],
        typer.Option(metavar="SIZE", help="Of a folder's files.  [default: 5GB]"),
    ] = None,
    rename: Annotated[
        Optional[list[str]],
        typer.Option(metavar="OLD=NEW", help="Change a part of the names. May be repeated."),
    ] = None,
    average: Annotated[
        int, typer.Option(metavar="N", min=1, help="Take the mean of the last N checkpoints.")
    ] = 1,
    as_json: output.Json = False,
) -> None:
    """Write a model's folder, or .safetensors or .npz.

    An OUT with no file's suffix is a folder that from_pretrained loads. As SRC, a folder stands
    for its newest checkpoint that verifies.
    """
    from surefoot.commands import export

    is_folder = not out.lower().endswith(_WRITTEN)
    if out.lower().endswith(_NOT_WRITTEN):
        raise typer.BadParameter(
            f"{quoted(out)} must end in .safetensors or .npz, or in {os.sep} to be a folder."
        )
    if not is_folder and (config, max_shard_size) != (None, None):
        raise typer.BadParameter("--config and --max-shard-size need a folder as OUT.")
    if dtype not in (None, *_TYPES):
        raise typer.BadParameter(f"--dtype takes {some(_TYPES, 4)}, not {quoted(dtype)}.")
    renames = list(map(_old_and_new, rename or ()))
    size = None if max_shard_size is None else _bytes(max_shard_size)
    options = export.Options(is_folder, only, renames, dtype, average, config, size)
    with output.progress() as progress:
        result = export.export(source, out, options, progress)
    if as_json:
        output.print_json(result)
        return
    output.say(f"Wrote {counted(result.tensors, 'tensor')} of {result.source} to {result.output}.")
    if result.averaged:
        names = [os.path.basename(path) for path in result.averaged]
        output.say(f"Its floats are the mean of {some(names, 10)}.")
    for folder in dict.fromkeys(map(os.path.dirname, result.config)):
        names = [os.path.basename(p) for p in result.config if os.path.dirname(p) == folder]
        output.say(f"Copied {some(names, 10)} from {folder}.")
    for new_type in sorted(set(result.converted.values())):
        names = [name for name, new in result.converted.items() if new == new_type]
        output.say(f"Converted to {new_type} for the format, without loss: {some(names)}.")
    if result.skipped:
        output.say(f"Left out, as the format has no such type: {some(result.skipped)}.")
    for note in result.notes:
        output.say(note)


def _old_and_new(text: str) -> tuple[str, str]:
    old, sign, new = text.partition("=")
    if not sign:
        raise typer.BadParameter(f"--rename takes OLD=NEW, such as model.=, not {quoted(text)}.")
    return old, new


def _bytes(text: str) -> int:
    if match := _SIZE.fullmatch(text):
        power = " kmgt".index((match[2] or " ").lower())
        if size := round(float(match[1]) * (1024 if match[3] else 1000) ** power):
            return int(size)
    raise typer.BadParameter(f"--max-shard-size takes a size such as 5GB, not {quoted(text)}.")
