"""TensorFlow's protobuf messages, built in private pools.

Generated modules would tie Surefoot to one protobuf release and clash with TensorFlow's own.
"""

from types import SimpleNamespace
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from surefoot.codec.wire import MalformedError

_Field = descriptor_pb2.FieldDescriptorProto


def define(**messages: str) -> SimpleNamespace:
    """Makes message classes from fields such as `"1 name bytes; 2 dim Dim*; 3 length int64?"`.

    `*` marks a repeated field. Fields marked `?` form one oneof, named `kind`.
    """
    file = descriptor_pb2.FileDescriptorProto(name="own.proto", package="own", syntax="proto3")
    for name, fields in messages.items():
        message = file.message_type.add(name=name)
        for number, field_name, spelling in map(str.split, fields.split(";")):
            kind = spelling.rstrip("*?")
            field = message.field.add(name=field_name, number=int(number))
            field.label = _Field.LABEL_REPEATED if "*" in spelling else _Field.LABEL_OPTIONAL
            if kind in messages:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".own.{kind}"
            else:
                field.type = getattr(_Field, f"TYPE_{kind.upper()}")
            if "?" in spelling:
                field.oneof_index = 0
                if not message.oneof_decl:
                    message.oneof_decl.add(name="kind")
    pool: Any = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    factories: Any = message_factory
    build = getattr(factories, "GetMessageClass", None)  # Protobuf has this from 4.22 on.
    build = build or factories.MessageFactory(pool).GetPrototype
    return SimpleNamespace(
        **{name: build(pool.FindMessageTypeByName(f"own.{name}")) for name in messages}
    )


def parse(message_class: Any, data: bytes) -> Any:
    message = message_class()
    try:
        if message.MergeFromString(data) != len(data):  # Protobuf 3.19 can stop early, and warn.
            raise DecodeError
        return message
    except (DecodeError, UnicodeDecodeError, RecursionError):
        raise MalformedError(f"a {message_class.__name__} message does not parse") from None


checkpoint = define(
    Version="1 producer int32; 2 min_consumer int32",
    Dim="1 size int64",
    Shape="2 dim Dim*",
    Extent="1 start int64; 2 length int64?",
    Slice="1 extent Extent*",
    Header="1 num_shards int32; 2 endianness int32; 3 version Version",
    Entry="""1 dtype int32; 2 shape Shape; 3 shard_id int32; 4 offset int64; 5 size int64;
        6 crc32c fixed32; 7 slices Slice*""",
    Values="""5 floats float*; 6 doubles double*; 7 ints int32*; 8 strings bytes*;
        9 complex64s float*; 10 int64s int64*; 11 bools bool*; 12 complex128s double*;
        13 halves int32*; 16 uint32s uint32*; 17 uint64s uint64*""",
    SliceMeta="1 name bytes; 2 shape Shape; 3 dtype int32; 4 slices Slice*",
    SlicesMeta="1 tensors SliceMeta*",
    SavedSlice="1 name bytes; 2 slice Slice; 3 values Values",
    SavedSlices="1 meta SlicesMeta; 2 data SavedSlice",
    CheckpointState="""1 model_checkpoint_path string; 2 all_model_checkpoint_paths string*;
        3 all_model_checkpoint_timestamps double*; 4 last_preserved_timestamp double""",
)
